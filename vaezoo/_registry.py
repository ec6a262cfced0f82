"""One record per published checkpoint. This is plain data, and imports no torch.

Licences and gating are as we know them. Each record links to its model card, and the card decides.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._errors import UsageError

WAN_MEAN = (
    -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715, 0.5517, -0.3632,
    -0.1922, -0.9497, 0.2503, -0.2921,
)  # fmt: skip
WAN_STD = (
    2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652, 1.5579,
    1.6382, 1.1253, 2.8251, 1.916,
)  # fmt: skip
_WAN22_MEAN = (
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
    0.157, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
    -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.123, -0.0313, -0.1649, 0.0117, 0.0723,
    -0.2839, -0.2083, -0.052, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
)  # fmt: skip
_WAN22_STD = (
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

DATA = Path(__file__).parent / "_data"
RENAMED = {"THUDM": "zai-org", "zai-org": "THUDM"}
"""Organisations that the hub knows under two names."""


@dataclass(frozen=True)
class Record:
    name: str
    config: dict[str, Any]
    """A diffusers config, without the keys that have their default."""
    summary: tuple[str, str, int]
    """Family, compression and latent channels, for listing."""
    licence: str
    repo: str | None = None
    """In the diffusers layout. None for a model that ships in `DATA`."""
    subfolder: str | None = "vae"
    gated: bool = False
    original: tuple[str, str] | None = None
    """The repo and file of the authors' own layout."""

    @property
    def card(self) -> str | None:
        return self.repo and f"https://huggingface.co/{self.repo}"


def _kl(name: str, config: dict[str, Any], *where: Any, **more: Any) -> Record:
    common = {
        "_class_name": "AutoencoderKL",
        "block_out_channels": (128, 256, 512, 512),
        "down_block_types": ("DownEncoderBlock2D",) * 4,
        "up_block_types": ("UpDecoderBlock2D",) * 4,
        "layers_per_block": 2,
        "sample_size": 1024,
    }
    return Record(name, common | config, ("kl", "8x8", config.get("latent_channels", 4)), *where, **more)


def _cogvideox(name: str, licence: str, repo: str, **config: Any) -> Record:
    return Record(name, {"_class_name": "AutoencoderKLCogVideoX", **config}, ("cogvideox", "4x8x8", 16), licence, repo)


def _dc(factor: int, latents: int, flavour: str, scale: float) -> Record:
    stages = factor.bit_length()
    widths, attending = (128, 256, 512, 512, 1024, 1024, 2048, 2048)[:stages], stages - 3
    config: dict[str, Any] = {"_class_name": "AutoencoderDC", "latent_channels": latents, "scaling_factor": scale}
    for half in ("encoder", "decoder"):
        config[f"{half}_block_out_channels"] = widths
        config[f"{half}_block_types"] = ("ResBlock",) * 3 + ("EfficientViTBlock",) * attending
    if flavour.startswith("sana"):
        config |= {"downsample_block_type": "Conv", "upsample_block_type": "interpolate"}
    else:
        config |= {
            "encoder_layers_per_block": (0, 4, 8) + (2,) * attending,
            "decoder_layers_per_block": (0, 5, 10) + (2,) * attending,
            "encoder_qkv_multiscales": ((),) * stages,
            "decoder_qkv_multiscales": ((),) * stages,
            "decoder_norm_types": ("batch_norm",) * 3 + ("rms_norm",) * attending,
            "decoder_act_fns": ("relu",) * 3 + ("silu",) * attending,
        }
    name = f"dc-ae-f{factor}c{latents}-{flavour}"
    repo, summary = f"mit-han-lab/{name}", ("dc", f"{factor}x{factor}", latents)
    return Record(
        name, config, summary, "See the model card", f"{repo}-diffusers", None, False, (repo, "model.safetensors")
    )


_APACHE = "Apache-2.0"
_SIXTEEN = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
_WAN = ("wan", "4x8x8", 16)

_RECORDS = (
    _kl("sd15-vae", {"sample_size": 512}, "CreativeML OpenRAIL-M", "stable-diffusion-v1-5/stable-diffusion-v1-5"),
    _kl(
        "sd-vae-ft-mse",
        {"sample_size": 256},
        "MIT",
        "stabilityai/sd-vae-ft-mse",
        None,
        original=("stabilityai/sd-vae-ft-mse-original", "vae-ft-mse-840000-ema-pruned.safetensors"),
    ),
    _kl(
        "sdxl-vae",
        {"scaling_factor": 0.13025},
        "MIT",
        "stabilityai/sdxl-vae",
        None,
        original=("stabilityai/sdxl-vae", "sdxl_vae.safetensors"),
    ),
    _kl(
        "sdxl-vae-fp16-fix",
        {"scaling_factor": 0.13025, "sample_size": 512, "force_upcast": False},
        "MIT",
        "madebyollin/sdxl-vae-fp16-fix",
        None,
    ),
    _kl(
        "playground-v2.5-vae",
        {
            "scaling_factor": 0.5,
            "latents_mean": (-1.6574, 1.886, -1.383, 2.5155),
            "latents_std": (8.4927, 5.9022, 6.5498, 5.2299),
        },
        "Playground v2.5 Community",
        "playgroundai/playground-v2.5-1024px-aesthetic",
    ),
    _kl(
        "sd3-vae",
        _SIXTEEN | {"scaling_factor": 1.5305, "shift_factor": 0.0609},
        "Stability AI's own",
        "stabilityai/stable-diffusion-3-medium-diffusers",
        gated=True,
    ),
    _kl(
        "flux1-vae",
        _SIXTEEN | {"scaling_factor": 0.3611, "shift_factor": 0.1159},
        _APACHE,
        "black-forest-labs/FLUX.1-schnell",
        gated=True,
        original=("black-forest-labs/FLUX.1-schnell", "ae.safetensors"),
    ),
    _kl(
        "flux2-vae",
        {"_class_name": "AutoencoderKLFlux2", "latent_channels": 32},
        _APACHE,
        "black-forest-labs/FLUX.2-dev",
        gated=True,
        original=("black-forest-labs/FLUX.2-dev", "ae.safetensors"),
    ),
    Record("qwen-image-vae", {"_class_name": "AutoencoderKLQwenImage"}, _WAN, _APACHE, "Qwen/Qwen-Image"),
    Record(
        "qwen-image-layered-vae",
        {"_class_name": "AutoencoderKLQwenImage", "input_channels": 4},
        _WAN,
        _APACHE,
        "Qwen/Qwen-Image-Layered",
    ),
    Record(
        "wan2.1-vae",
        {"_class_name": "AutoencoderKLWan"},
        _WAN,
        _APACHE,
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
            "latents_mean": _WAN22_MEAN,
            "latents_std": _WAN22_STD,
        },
        ("wan", "4x16x16", 48),
        _APACHE,
        "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
        original=("Wan-AI/Wan2.2-TI2V-5B", "Wan2.2_VAE.pth"),
    ),
    _cogvideox("cogvideox-2b-vae", _APACHE, "zai-org/CogVideoX-2b"),
    _cogvideox("cogvideox-5b-vae", "CogVideoX's own", "zai-org/CogVideoX-5b", scaling_factor=0.7),
    _cogvideox(
        "cogvideox1.5-vae", "CogVideoX's own", "zai-org/CogVideoX1.5-5B", scaling_factor=0.7, invert_scale_latents=True
    ),
    _dc(32, 32, "sana-1.0", 0.41407),
    _dc(32, 32, "sana-1.1", 0.41407),
    _dc(32, 32, "in-1.0", 0.3189),
    _dc(32, 32, "mix-1.0", 0.4552),
    _dc(64, 128, "in-1.0", 0.2889),
    _dc(64, 128, "mix-1.0", 0.4538),
    _dc(128, 512, "in-1.0", 0.4883),
    _dc(128, 512, "mix-1.0", 0.362),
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
        _APACHE,
    ),
)
RECORDS = {record.name: record for record in _RECORDS}


def list_models() -> list[str]:
    """The names that `load`, `create` and `like=` take."""
    return list(RECORDS)


def record_of(name: str) -> Record:
    if not isinstance(name, str) or name not in RECORDS:
        raise UsageError(f"No model is called {name!r}.{suggestion(str(name))}")
    return RECORDS[name]


def suggestion(name: str) -> str:
    import difflib

    close = difflib.get_close_matches(name.lower(), RECORDS, n=1, cutoff=0.5)
    return f" Did you mean {close[0]!r}?" if close else " `vaezoo list` shows the names."
