"""What is measured, and the targets."""

from typing import NamedTuple

FLUX, QWEN, WAN21, WAN22 = "flux1-vae", "qwen-image-vae", "wan2.1-vae", "wan2.2-vae"
COG, DC, QWEN21 = "cogvideox-5b-vae", "dc-ae-f32c32-sana-1.0", "qwen-image-2.1-vae"
LTX, LTX2, HUNYUAN, HUNYUAN15 = "ltx-video-0.9.5-vae", "ltx-2-vae", "hunyuan-video-vae", "hunyuan-video-1.5-vae"
TAEF1, TAEW, SEEDVR, H3, SDXL = "taef1", "taew2.1", "seedvr2-vae", "minimax-h3-vae", "sdxl-vae"
LTX25 = "ltx-2.5-vae"


class Row(NamedTuple):
    section: str
    model: str
    task: str
    size: tuple[int, ...]
    """Of the pixels: (H, W) or (T, H, W)."""
    target: float
    batch: int = 1
    budget: int | None = None
    """In GiB."""
    region: tuple[tuple[int, int], ...] = ()
    """Its start and its stop on each axis."""

    @property
    def slices(self) -> tuple[slice, ...] | None:
        return tuple(slice(*axis) for axis in self.region) or None

    @property
    def serving(self) -> bool:
        """True if the other engines and our own prepacked and compiled calls run too."""
        return self.section in ("speed", "quick") and self.task != "train"

    @property
    def key(self) -> str:
        size = "x".join(map(str, self.size)) + f"-batch{self.batch}" * (self.batch > 1)
        size += f"-in{self.budget}GiB" if self.budget else ""
        size += "-part" + "x".join(str(stop - start) for start, stop in self.region) if self.region else ""
        return f"{self.section}/{self.model}/{self.task}/{size}"


def _both(section: str, model: str, size: tuple[int, ...], encode: float, decode: float, batch: int = 1) -> list[Row]:
    return [Row(section, model, "encode", size, encode, batch), Row(section, model, "decode", size, decode, batch)]


TRAFFIC = [
    *_both("traffic", FLUX, (1024, 1024), 11, 19),
    *_both("traffic", QWEN, (1024, 1024), 8, 11),
    *_both("traffic", DC, (1024, 1024), 21, 25),
    *_both("traffic", WAN21, (17, 480, 832), 60, 55 * 4 / 3),
    *_both("traffic", WAN22, (17, 704, 1280), 60, 140),
    *_both("traffic", COG, (17, 480, 720), 70, 100),
]
"""The target is the most gigabytes that the `triton` backend moves between its products.

Wan decodes in short chunks to stay below diffusers' peak, which is worth a third more traffic.
"""
OVERHEAD = [
    row
    for model, size in (
        (QWEN21, (1024, 1024)),
        (TAEF1, (1024, 1024)),
        (TAEW, (17, 480, 832)),
        (LTX, (33, 512, 768)),
        (LTX2, (33, 512, 768)),
        (HUNYUAN, (17, 480, 832)),
        (HUNYUAN15, (17, 480, 832)),
    )
    for row in _both("overhead", model, size, 2.2, 2.2)
]
"""The same counts. The target is the most bytes between the products for each byte that they move themselves."""
TILES = _both("tiles", H3, (39, 768, 1344), 0.5, 0.5)
"""The same counts. The target is the most launches, and bytes between the products, for each of diffusers'."""
UPSCALING = Row("upscaling", SEEDVR, "decode", (33, 1080, 1920), 0.85, budget=21)
"""The target is the most arithmetic, as a share of what the network's definition takes."""
CALLS = [
    Row("calls", model, "decode", size, target)
    for model, size, target in (
        (FLUX, (1024, 1024), 3900),
        (QWEN, (1024, 1024), 3900),
        (DC, (1024, 1024), 6600),
        (TAEF1, (1024, 1024), 2000),
        (WAN21, (17, 480, 832), 23_000),
        (COG, (17, 480, 720), 24_000),
        (LTX2, (121, 512, 768), 30_000),
    )
]
"""The target is the most Python calls in a warm decode."""
GRADIENTS = [
    Row("gradients", model, "decode", size, work, budget=budget)
    for model, size, budget, work in (
        (WAN21, (81, 480, 832), 12, 5.5),
        (WAN21, (81, 480, 832), 20, 4.5),
        (WAN21, (161, 480, 832), 12, 6.5),
        (WAN22, (121, 704, 1280), 22, 5.5),
        (COG, (49, 480, 720), 22, 4.5),
        (HUNYUAN15, (33, 480, 832), 22, 5.5),
        (FLUX, (1024, 1024), 4, 2.7),
        (FLUX, (1024, 1024), 9, 2.2),
    )
]
GRADIENTS.append(Row("gradients", WAN21, "decode", (81, 720, 1280), 1, 1, 12, ((0, 81), (248, 472), (528, 752))))
"""The target is the most arithmetic of both passes through a frozen decoder, in forward passes."""
REGIONS = [
    Row("region", WAN21, "decode", (81, 480, 832), 0.3, region=((0, 81), (128, 352), (256, 480))),
    Row("region", WAN21, "decode", (81, 480, 832), 0.1, region=((0, 5), (0, 480), (0, 832))),
    Row("region", LTX2, "decode", (121, 704, 1280), 0.5, region=((0, 121), (0, 256), (0, 256))),
]
"""The target is the most arithmetic, as a share of the whole decode's."""
PEAKS = [
    Row("peaks", model, task, size, 1)
    for model, task, size in (
        (FLUX, "decode", (1024, 1024)),
        (QWEN, "decode", (1024, 1024)),
        (DC, "decode", (1024, 1024)),
        (WAN21, "decode", (81, 480, 832)),
        (WAN22, "decode", (121, 704, 1280)),
        (WAN22, "encode", (9, 64, 64)),
        (COG, "decode", (49, 480, 720)),
        (LTX2, "decode", (121, 512, 768)),
    )
]
"""The target is the most bytes that a default call allocates, for each of diffusers'."""
DIFFUSION_DECODER = [
    Row("peaks", LTX25, "decode", (121, 512, 768), 1, budget=3),
    Row("peaks", LTX25, "decode", (121, 1088, 1920), 1, budget=8),
]
"""diffusers would need NATTEN. The target is the most that a default call allocates, as a share of the budget."""
CARDS = [
    Row("card", model, task, size, 1, budget=card)
    for model, task, size, card in (
        (FLUX, "encode", (4096, 4096), 3),
        (FLUX, "decode", (4096, 4096), 3),
        (SDXL, "encode", (4096, 4096), 3),
        (SDXL, "decode", (4096, 4096), 3),
        (COG, "decode", (17, 768, 1360), 4),
        (SEEDVR, "decode", (21, 1080, 1920), 6),
        (WAN21, "stream", (49, 1080, 1920), 4),
        (WAN22, "stream", (49, 1088, 1920), 6),
    )
]
"""The budget is the size of the card. The target is the most that the allocator reserves, as a share of it."""
PLANNING = [
    Row("planning", model, "decode", size, 2)
    for model, size in (
        (FLUX, (4096, 4096)),
        (WAN21, (81, 480, 832)),
        (HUNYUAN15, (121, 1088, 1920)),
        (LTX2, (121, 1088, 1920)),
    )
]
"""The target is the most seconds that planning takes."""
SIMULATED = [
    *PEAKS,
    *DIFFUSION_DECODER,
    *CARDS,
    *PLANNING,
    *(Row("length", model, "decode", (241, 512, 768), 1.05) for model in (LTX, LTX2)),
    Row("length", HUNYUAN15, "decode", (33, 480, 832), 1.1),
    Row("length", SEEDVR, "decode", (33, 1080, 1920), 1.05),
    UPSCALING,
    *GRADIENTS,
    *REGIONS,
    *CALLS,
    *(row._replace(section="host", target=2) for row in CALLS),
    *TRAFFIC,
    *OVERHEAD,
    *TILES,
]
"""The rows of the simulated GPU. None of them needs a kernel's time."""


def rows(gpu: bool, quick: bool) -> list[Row]:
    """Those of a CPU or of a real GPU."""
    image, clip, short = (
        ((1024, 1024), (81, 480, 832), (49, 480, 720)) if gpu else ((512, 512), (17, 256, 256), (17, 128, 192))
    )
    pictures, clips = (FLUX, QWEN, DC), (WAN21, WAN22, COG)
    side = 256 if gpu else 128
    found = [
        *(row for model in pictures for row in _both("speed", model, (image[0] // 2,) * 2, 1.3, 1.3)),
        *_both("speed", FLUX, image, 1.8, 2.0),
        *_both("speed", QWEN, image, 6, 7),
        *_both("speed", WAN21, clip, 2, 2),
        *_both("speed", WAN22, clip, 2, 2),
        *_both("speed", COG, short, 2, 2.5),
        *_both("speed", DC, image, 1.5, 1.6),
        Row("decoding", QWEN21, "decode", (image[0] // 2,) * 2, 2),
        *(Row("decoding", model, "decode", (17, side, side), 2) for model in (WAN21, COG)),
        Row("narrow", H3, "decode", (22, 256, 448), 1),
        Row("narrow", H3, "encode", (22, 128, 128), 1),
        Row("narrow", LTX25, "decode", (17, 96, 128), 1),
        Row("decoding", TAEF1, "decode", image, 1.5),
        Row("decoding", TAEW, "decode", clip, 1),  # diffusers lacks it.
        *(Row("decoding", model, "decode", clip, 2) for model in (LTX, LTX2)),
        *(Row("decoding", model, "decode", clip if gpu else (9, 96, 128), 2) for model in (HUNYUAN, HUNYUAN15)),
        *(Row("training", model, "train", (side * 3 // 2,) * 2, 3 if model == QWEN else 1.3) for model in pictures),
        *(Row("training", model, "train", (9, side // 2, side // 2), 1.3) for model in (WAN21, COG)),
        *(row for model in pictures for row in _both("small", model, (64, 64), 1, 1)),
        *(row for model in clips for row in _both("small", model, (9, 64, 64), 1, 1)),
        *(row for model in pictures for row in _both("batch", model, (side, side), 1, 1, 4)),
        *(row for model in clips for row in _both("batch", model, (9, side // 2, side // 2), 1, 1, 2)),
        Row("scaling", QWEN, "decode", (256, 256), 1.2),
        Row("scaling", FLUX, "encode", (256, 256), 1.2),
        Row("scaling", WAN21, "encode", (9, 128, 128), 1.2),
        *_both("memory", QWEN, (1024, 1024), 0.1, 0.08),
        *_both("memory", DC, (1024, 1024), 0.25, 0.25),
        *_both("memory", FLUX, (1024, 1024), 0.45, 0.45),
        *_both("memory", COG, (17, 256, 384), 0.35, 0.35),
        *_both("memory", WAN21, (17, 256, 448), 0.5, 0.5),
        Row("memory", QWEN21, "decode", (1024, 1024), 0.15),
        Row("step", WAN21, "decode", (81, 480, 832) if gpu else (33, 48, 48), 0.25),
        *([*PEAKS, *DIFFUSION_DECODER, *CARDS] if gpu else ()),
        Row("precompute", QWEN, "encode", image, 0.9, 16),
    ]
    if not quick:
        return found
    chosen = [row for row in found if row.section in ("speed", "training")]
    small = (row._replace(size=(9, 64, 64) if len(row.size) == 3 else (128, 128), section="quick") for row in chosen)
    return list({row.key: row for row in small}.values())
