"""One entry for each small model. A family's entry is all that the laws in the other test files need to know of it."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Entry:
    name: str
    """The published model that it is a small copy of."""
    config: dict
    wide: dict | None = None
    """Widths at which the CPU's kernels pack weights. Every law runs on the one entry of a family that has them."""
    fewest: dict = field(default_factory=dict)
    """One of each block, for tests whose time goes into compiling."""
    comfyui_tensor: str | None = None
    """A name that ComfyUI looks for in a file."""
    steps: str | None = None
    """How it streams: "any" for steps of any length, "fixed" if it takes only some, None if it has no cache."""
    least_side: int = 1
    """Of its latents. A mirrored border needs two."""
    cache_growth: int = 0
    """The values that each latent position adds to its cache for good."""
    in_diffusers: bool = True
    diffusers_takes_batches: bool = True
    fewest_latent_frames_in_diffusers: int = 1
    pixel_statistics: tuple | None = None
    """The means and deviations that standardise pixels in [0, 1], if diffusers' class takes and gives those."""
    frames_in_comfyui: tuple = (1, 11, 23)
    """The lengths at which to compare with a real ComfyUI, which departs from the authors at others."""
    for_comfyui: dict = field(default_factory=dict)
    """Changes after which ComfyUI's model shows the whole config, as it does for the published sizes."""
    joins_by_cat: frozenset = frozenset()
    """The last two sizes of the tensors that it copies with `cat` on a GPU, for 16×16 latents."""


def _without_first_stage(config):
    return {key: value[1:] for key, value in config.items() if isinstance(value, tuple)}


KL = {"block_out_channels": (8, 16, 16), "layers_per_block": 1, "norm_num_groups": 4}
KL_WIDE, KL_FEWEST = {"block_out_channels": (64, 64, 128)}, {"block_out_channels": (8, 8)}
WAN = {"base_dim": 8, "dim_mult": (1, 2, 2), "num_res_blocks": 1, "temperal_downsample": (True, True)}
WAN_FEWEST = {"dim_mult": (1, 1), "temperal_downsample": (True,)}
DC = {
    "latent_channels": 4,
    "attention_head_dim": 4,
    "encoder_block_types": ("ResBlock", "ResBlock", "EfficientViTBlock"),
    "decoder_block_types": ("ResBlock", "ResBlock", "EfficientViTBlock"),
    "encoder_block_out_channels": (8, 16, 16),
    "decoder_block_out_channels": (8, 16, 16),
    "encoder_layers_per_block": (1, 1, 1),
    "decoder_layers_per_block": (1, 1, 1),
    "encoder_qkv_multiscales": ((), (), (5,)),
    "decoder_qkv_multiscales": ((), (), (5,)),
    "scaling_factor": 0.41407,
}
DC_BATCH_NORM = DC | {
    "encoder_layers_per_block": (0, 1, 1),
    "decoder_layers_per_block": (0, 1, 1),
    "decoder_norm_types": ("batch_norm", "batch_norm", "rms_norm"),
    "decoder_act_fns": ("relu", "relu", "silu"),
    "scaling_factor": 0.3189,
}
LTX = {
    "latent_channels": 8,
    "patch_size": 2,
    "layers_per_block": (1, 1, 1),
    "spatio_temporal_scaling": (True, True),
    "downsample_type": ("spatiotemporal", "temporal"),
    "decoder_block_out_channels": (16, 32),
    "decoder_layers_per_block": (1, 1, 1),
    "decoder_spatio_temporal_scaling": (True, True),
    "decoder_inject_noise": (False,) * 3,
    "upsample_residual": (True, True),
    "upsample_factor": (2, 2),
    "spatial_compression_ratio": 8,
    "temporal_compression_ratio": 4,
}
LTX_1 = LTX | {
    "block_out_channels": (8, 16, 32),
    "downsample_type": ("spatiotemporal",) * 2,
    "down_block_types": ("LTXVideo095DownBlock3D",) * 2,
}
LTX_STRIDED = LTX_1 | {
    "block_out_channels": (8, 16),
    "down_block_types": ("LTXVideoDownBlock3D",) * 2,
    "downsample_type": ("conv",) * 2,
    "decoder_block_out_channels": (8, 16),
    "upsample_residual": (False, False),
    "upsample_factor": (1, 1),
    "timestep_conditioning": False,
}
LTX_2 = LTX | {
    "block_out_channels": (16, 32),
    "upsample_type": ("temporal", "spatiotemporal"),
    "spatial_compression_ratio": 4,
}
LTX_TRAITS = {"steps": "any", "joins_by_cat": frozenset({(16, 16)})}
TINY = {
    "encoder_block_out_channels": (8,) * 3,
    "decoder_block_out_channels": (8,) * 3,
    "num_encoder_blocks": (1,) * 3,
    "num_decoder_blocks": (1,) * 3,
}
H3 = KL | {
    "spatial_downsample_factors": (2, 2, 1),
    "temporal_downsample_factors": (2, 2, 1),
    "decoder_num_layers": 2,
    "decoder_num_attention_heads": 1,
    "decoder_ffn_mult": 1,
}
H3_FEWEST = {"block_out_channels": (8, 8), "decoder_num_layers": 1} | dict.fromkeys(
    ("spatial_downsample_factors", "temporal_downsample_factors"), (2, 2)
)
H3_TRAITS = {"least_side": 2, "pixel_statistics": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))}
H3_PICTURE_JOINS = frozenset({(64, 64), (4, 64), (16 * 16, 64)})

ENTRIES = {
    "kl": Entry("sd15-vae", KL, KL_WIDE, KL_FEWEST, "decoder.mid.block_1.conv1.weight"),
    "flux2": Entry("flux2-vae", KL | {"latent_channels": 4}, fewest=KL_FEWEST),
    "wan": Entry(
        "wan2.1-vae",
        WAN | {"scale_factor_spatial": 4},
        {"base_dim": 64},
        WAN_FEWEST,
        "decoder.middle.0.residual.0.gamma",
        steps="any",
    ),
    "qwen": Entry("qwen-image-vae", WAN, fewest=WAN_FEWEST),
    "wan22": Entry(
        "wan2.2-vae", WAN | {"decoder_base_dim": 16, "scale_factor_spatial": 8}, fewest=WAN_FEWEST, steps="any"
    ),
    "cogvideox": Entry(
        "cogvideox-5b-vae",
        KL | {"latent_channels": 4, "scaling_factor": 0.7},
        KL_WIDE,
        KL_FEWEST,
        "decoder.mid_block.resnets.0.norm1.conv_y.conv.weight",
        steps="fixed",
        frames_in_comfyui=(1,),
    ),
    "dc": Entry(
        "dc-ae-f32c32-sana-1.0",
        DC,
        {"encoder_block_out_channels": (64, 64, 128), "decoder_block_out_channels": (64, 64, 128)},
        _without_first_stage(DC),
    ),
    "dc-bn": Entry("dc-ae-f32c32-in-1.0", DC_BATCH_NORM, fewest=_without_first_stage(DC_BATCH_NORM)),
    "qwen21": Entry(
        "qwen-image-2.1-vae",
        WAN | {"decoder_base_dim": 16, "scale_factor_spatial": 4},
        {"base_dim": 64, "decoder_base_dim": 64},
        WAN_FEWEST,
        "decoder.middle.0.residual.0.gamma",
    ),
    "taesd": Entry(
        "taesd",
        TINY,
        {"encoder_block_out_channels": (64,) * 3, "decoder_block_out_channels": (64,) * 3},
        _without_first_stage(TINY),
        "taesd_decoder.1.weight",
    ),
    "taehv": Entry(
        "taew2.1",
        {"latent_channels": 4, "encoder_width": 8, "decoder_widths": (16, 8, 8, 8)},
        {"encoder_width": 64, "decoder_widths": (64,) * 4},
        comfyui_tensor="decoder.22.bias",
        steps="any",
        in_diffusers=False,
    ),
    "ltx": Entry(
        "ltx-video-0.9.5-vae",
        LTX_1,
        {"block_out_channels": (64, 64, 128), "decoder_block_out_channels": (128, 256)},
        _without_first_stage(LTX_1) | {"decoder_block_out_channels": (16,)},
        "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight",
        **LTX_TRAITS,
    ),
    "ltx-strided": Entry("ltx-video-0.9.5-vae", LTX_STRIDED, **LTX_TRAITS),
    "ltx2": Entry(
        "ltx-2-vae",
        LTX_2,
        least_side=2,
        for_comfyui={"upsample_residual": (True, False)},
        **LTX_TRAITS,
    ),
    "hunyuan": Entry(
        "hunyuan-video-vae",
        KL | {"latent_channels": 4, "spatial_compression_ratio": 4, "scaling_factor": 0.476986},
        KL_WIDE,
        comfyui_tensor="decoder.mid.block_1.conv1.conv.weight",
        frames_in_comfyui=(1,),
        joins_by_cat=frozenset({(16 * 16, 16)}),
    ),
    "hunyuan15": Entry(
        "hunyuan-video-1.5-vae",
        {
            "block_out_channels": (8, 16, 32),
            "layers_per_block": 1,
            "latent_channels": 4,
            "spatial_compression_ratio": 4,
            "scaling_factor": 1.03682,
        },
        KL_WIDE,
        {"block_out_channels": (8, 16), "spatial_compression_ratio": 2, "temporal_compression_ratio": 2},
        "decoder.mid.block_1.norm1.gamma",
        steps="any",
        cache_growth=2 * 32,
        diffusers_takes_batches=False,
        frames_in_comfyui=(1,),
        joins_by_cat=frozenset({(16 * 16, 32)}),
    ),
    "seedvr": Entry(
        "seedvr2-vae",
        KL,
        KL_WIDE,
        KL_FEWEST | {"temporal_scale_num": 1},
        "decoder.up_blocks.0.upsamplers.0.upscale_conv.weight",
        steps="any",
        in_diffusers=False,
        joins_by_cat=frozenset({(128, 8), (128, 16)}),  # Its upsamplers' weights.
    ),
    "h3": Entry(
        "minimax-h3-vae",
        H3,
        KL_WIDE,
        H3_FEWEST,
        "decoder.x_embedder.weight",
        steps="any",
        fewest_latent_frames_in_diffusers=3,
        frames_in_comfyui=(11, 23),
        joins_by_cat=frozenset({(64, 64), (4, 64), (7 * 16 * 16, 64)}),  # Its weights and windows, and its tokens.
        for_comfyui={
            "block_out_channels": (32,) * 4,
            "spatial_downsample_factors": (2, 2, 2, 1),
            "temporal_downsample_factors": (1, 2, 2, 1),
        },
        **H3_TRAITS,
    ),
    "h3-image": Entry("minimax-h3-image-vae", H3, fewest=H3_FEWEST, joins_by_cat=H3_PICTURE_JOINS, **H3_TRAITS),
    "h3-pruna": Entry("p-h3-image-vae", H3, fewest=H3_FEWEST, joins_by_cat=H3_PICTURE_JOINS, **H3_TRAITS),
}

_NARROW_TAEHV = {"encoder_width": 8, "decoder_widths": (16, 8, 8, 8)}
IN_NO_OTHER_LIBRARY = {
    **dict.fromkeys(("taew2.2", "taeltx2", "taecvx", "taeh3", "lighttaew2.1", "lighttaehy1.5"), _NARROW_TAEHV),
    **{name: {} for name in ("taef2", "taesana", "taeqi2.1")},
    "qwen2d-vae": {"base_dim": 8, "dim_mult": (1, 2, 2), "num_res_blocks": 1},
    "ltx-2.3-pruna-vae": {
        "block_out_channels": (16, 32, 64, 64),
        "decoder_block_out_channels": (8, 16, 24, 64),
        "layers_per_block": (1,) * 5,
        "decoder_layers_per_block": (1,) * 5,
    },
}
"""Variants of the families above that diffusers cannot run, and the changes that make them small."""
