"""The published checkpoints."""

from ..record import APACHE, Record

WAN_MEAN = (
    -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715, 0.5517, -0.3632,
    -0.1922, -0.9497, 0.2503, -0.2921,
)  # fmt: skip
WAN_STD = (
    2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652, 1.5579,
    1.6382, 1.1253, 2.8251, 1.916,
)  # fmt: skip
WAN22_MEAN = (
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
    0.157, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
    -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.123, -0.0313, -0.1649, 0.0117, 0.0723,
    -0.2839, -0.2083, -0.052, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
)  # fmt: skip
WAN22_STD = (
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.499, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
    0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
    0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
    0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.06, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
)  # fmt: skip
_DEMO_MEAN = (
    -0.0738, 0.7283, 1.6799, -0.0923, -0.3544, 0.6577, -0.8235, -0.1778, -0.3856, 0.0629, 1.7293, -0.0273,
    -1.8018, -0.7954, -0.0197, 0.3839,
)  # fmt: skip
_DEMO_STD = (
    0.5532, 0.9187, 1.2187, 0.8497, 0.7033, 0.9337, 1.4932, 0.5297, 1.4214, 0.5751, 1.5768, 0.4441,
    2.0002, 1.6731, 0.3661, 0.683,
)  # fmt: skip
_WAN = ("wan", "4x8x8", 16)

RECORDS = (
    Record("qwen-image-vae", {"_class_name": "AutoencoderKLQwenImage"}, _WAN, APACHE, "Qwen/Qwen-Image"),
    Record(
        "qwen-image-layered-vae",
        {"_class_name": "AutoencoderKLQwenImage", "input_channels": 4},
        _WAN,
        APACHE,
        "Qwen/Qwen-Image-Layered",
    ),
    Record(
        "wan2.1-vae",
        {"_class_name": "AutoencoderKLWan"},
        _WAN,
        APACHE,
        "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
        original=("Wan-AI/Wan2.1-T2V-14B", "Wan2.1_VAE.pth"),
    ),
    Record(
        "wan2.2-vae",
        {
            "_class_name": "AutoencoderKLWan",
            "base_dim": 160,
            "decoder_base_dim": 256,
            "z_dim": 48,
            "is_residual": True,
            "in_channels": 12,
            "out_channels": 12,
            "patch_size": 2,
            "scale_factor_spatial": 16,
            "latents_mean": WAN22_MEAN,
            "latents_std": WAN22_STD,
        },
        ("wan", "4x16x16", 48),
        APACHE,
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
        original=("Wan-AI/Wan2.2-TI2V-5B", "Wan2.2_VAE.pth"),
    ),
    Record(
        "lightvaew2.1",
        {"_class_name": "AutoencoderKLWan", "base_dim": 24},
        _WAN,
        APACHE,
        "lightx2v/Autoencoders",
        file="lightvaew2_1.safetensors",
        stem="lightvaew2_1",
    ),
    Record(
        "demo-vae",
        {
            "_class_name": "AutoencoderKLWan",
            "base_dim": 24,
            "dim_mult": (1, 2, 2),
            "num_res_blocks": 1,
            "temperal_downsample": (True, True),
            "is_residual": True,
            "in_channels": 12,
            "out_channels": 12,
            "patch_size": 2,
            "latents_mean": _DEMO_MEAN,
            "latents_std": _DEMO_STD,
        },
        _WAN,
        APACHE,
    ),
)
