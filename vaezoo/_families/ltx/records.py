"""The published checkpoints."""

from ..record import Record

_LTX2_LICENCE = "LTX-2 Community; paid from $10M of yearly revenue"
_LTX23 = {
    "_class_name": "AutoencoderKLLTX2Video",
    "block_out_channels": (256, 512, 1024, 1024),
    "layers_per_block": (4, 6, 4, 2, 2),
    "decoder_block_out_channels": (256, 512, 512, 1024),
    "decoder_layers_per_block": (4, 6, 4, 2, 2),
    "decoder_spatio_temporal_scaling": (True,) * 4,
    "decoder_inject_noise": (False,) * 5,
    "decoder_causal": False,
    "decoder_spatial_padding_mode": "zeros",
    "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
    "upsample_residual": (False,) * 4,
    "upsample_factor": (2, 2, 1, 2),
    "spatial_compression_ratio": 32,
    "temporal_compression_ratio": 8,
}

RECORDS = (
    Record(
        "ltx-video-0.9.5-vae",
        {
            "_class_name": "AutoencoderKLLTXVideo",
            "block_out_channels": (128, 256, 512, 1024, 2048),
            "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
            "layers_per_block": (4, 6, 6, 2, 2),
            "spatio_temporal_scaling": (True,) * 4,
            "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
            "decoder_block_out_channels": (256, 512, 1024),
            "decoder_layers_per_block": (5,) * 4,
            "decoder_spatio_temporal_scaling": (True,) * 3,
            "decoder_inject_noise": (False,) * 4,
            "upsample_residual": (True,) * 3,
            "upsample_factor": (2,) * 3,
            "timestep_conditioning": True,
            "spatial_compression_ratio": 32,
            "temporal_compression_ratio": 8,
        },
        ("ltx", "8x32x32", 128),
        "OpenRAIL-M",
        "Lightricks/LTX-Video-0.9.5",
    ),
    Record(
        "ltx-2-vae",
        {
            "_class_name": "AutoencoderKLLTX2Video",
            "decoder_causal": False,
            "spatial_compression_ratio": 32,
            "temporal_compression_ratio": 8,
        },
        ("ltx", "8x32x32", 128),
        _LTX2_LICENCE,
        "Lightricks/LTX-2",
    ),
    Record(
        "ltx-2.3-vae",
        _LTX23,
        ("ltx", "8x32x32", 128),
        _LTX2_LICENCE,
        "diffusers/LTX-2.3-Diffusers",
        original=("Kijai/LTX2.3_comfy", "vae/LTX23_video_vae_bf16.safetensors"),
    ),
    Record(
        "ltx-2.3-pruna-vae",
        _LTX23 | {"decoder_block_out_channels": (128, 256, 384, 1024)},
        ("ltx", "8x32x32", 128),
        _LTX2_LICENCE,
        "PrunaAI/PrunaVAED",
        original=("Kijai/LTX2.3_comfy", "vae/pruna_ltx2.3_vae_comfy_bf16.safetensors"),
    ),
)
