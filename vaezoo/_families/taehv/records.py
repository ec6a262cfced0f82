"""The published checkpoints."""

from ..record import Record

RECORDS = (
    Record(
        "taew2.1",
        {"_class_name": "TAEHV"},
        ("taehv", "4x8x8", 16),
        "MIT",
        url="https://github.com/madebyollin/taehv/raw/main/safetensors/taew2_1.safetensors",
        previews=("wan2.1-vae", "qwen-image-vae"),
    ),
)
