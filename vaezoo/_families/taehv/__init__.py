"""TAEHV: TAESD's counterpart for video, which diffusers does not have."""
