"""LTX-2.5: a diffusion decoder of window attention, for the latents of LTX-2.3's encoder."""
