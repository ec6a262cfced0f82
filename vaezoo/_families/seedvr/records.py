"""The published checkpoints."""

from ..record import APACHE, Record

RECORDS = (
    Record(
        "seedvr2-vae",
        {"_class_name": "VideoAutoencoderKLWrapper"},
        ("seedvr", "4x8x8", 16),
        APACHE,
        "ByteDance-Seed/SeedVR2-3B",
        file="ema_vae.pth",
        stem="ema_vae",
    ),
)
