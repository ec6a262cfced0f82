"""The docs' pictures, from demo-vae: `python -m benchmarks.pictures`."""

import math

import skimage.data
import torch
from matplotlib.figure import Figure
from torch import Tensor

import vaezoo

from .contenders import theirs
from .report import PAGE


def sheet(name: str, panels: dict[str, Tensor], columns: int) -> None:
    """Each panel is (1, 3, H, W) in [-1, 1]."""
    rows = math.ceil(len(panels) / columns)
    figure = Figure((3.6 * columns, 2.7 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False).flatten()
    for place in axes:
        place.axis("off")
    for place, (title, x) in zip(axes, panels.items()):
        place.imshow((x[0].permute(1, 2, 0).clamp(-1, 1) + 1) / 2)
        place.set_title(title, fontsize=10)
    figure.savefig(PAGE.with_name("images") / name, dpi=80)


@torch.no_grad()
def main() -> None:
    vae = vaezoo.load("demo-vae")
    x = torch.from_numpy(skimage.data.chelsea()[:296, :448]).permute(2, 0, 1)[None] / 127.5 - 1
    z = vae.encode(x).mode()
    with torch.enable_grad():  # With gradients, the pass is the plain one.
        plain = vae.decode(z).detach()
    sheet("roundtrip.png", {"A photograph": x, "Through demo-vae, at 1/12 of the values": plain}, 2)

    tiler = theirs(vae)
    tiler.spatial_compression_ratio = vae.spatial_factor
    tiler.enable_tiling(64, 64, 48, 48)
    results = {"diffusers, 64-pixel tiles": tiler.decode(z[:, :, None]).sample[:, :, 0]}
    results['vaezoo, max_memory="6MiB"'] = vae.decode(z, max_memory="6MiB")
    panels = {"Plain": plain} | results | {"The photograph": x}
    for y in results.values():
        gap = (y - plain).abs()
        panels[f"Difference × 20; largest {gap.max():.1g}"] = gap * 20 - 1
    sheet("tiling.png", panels, 3)


if __name__ == "__main__":
    main()
