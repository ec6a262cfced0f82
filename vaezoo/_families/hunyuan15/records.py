"""The published checkpoints."""

from ..hunyuan.records import LICENCE
from ..record import Record

RECORDS = (
    Record(
        "hunyuan-video-1.5-vae",
        {"_class_name": "AutoencoderKLHunyuanVideo15"},
        ("hunyuan15", "4x16x16", 32),
        LICENCE,
        "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v",
        original=("tencent/HunyuanVideo-1.5", "vae/diffusion_pytorch_model.safetensors"),
    ),
)
