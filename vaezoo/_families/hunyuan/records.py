"""The published checkpoints."""

from ..record import Record

LICENCE = "Tencent Hunyuan Community; not in the EU, the UK or South Korea"

RECORDS = (
    Record(
        "hunyuan-video-vae",
        {"_class_name": "AutoencoderKLHunyuanVideo"},
        ("hunyuan", "4x8x8", 16),
        LICENCE,
        "hunyuanvideo-community/HunyuanVideo",
        original=("tencent/HunyuanVideo", "hunyuan-video-t2v-720p/vae/pytorch_model.pt"),
    ),
)
