"""`vaezoo compare`."""

import functools
import json
import math
from argparse import Namespace
from typing import Any

import torch

from .._loading import BOTH_HALVES, computing_device, inspect, require_halves
from .._overwriting import check_stamped_outputs, is_stamped, location_id, model_id, stamp_of
from ..data import _images, _sources
from ..data._options import Options
from ..data._sizing import Sizing
from ..training._comparing import Comparison
from ..training._perceptual import distance_named
from .report import mebibytes, printable, table
from .running import READING_OPTIONS, SIZING_OPTIONS, open_model, picked, print_failure


def run(args: Namespace) -> int:
    options = Options(**picked(args, *SIZING_OPTIONS, *READING_OPTIONS))
    sources = _sources.find(args.data, exclude=args.exclude)
    stamp = stamp_of("compare", [model_id(model) for model in args.models], location_id(args.data), options)
    if args.output:
        _images.check_name(args.output)
        if is_stamped(args.output):  # An earlier sheet among the pictures is no source.
            sources = sources._replace(
                files=[path for path in sources.files if path.resolve() != args.output.resolve()]
            )
        check_stamped_outputs({args.output: stamp}, sources.files, args.models, args.force)
    descriptions = [inspect(model, like=args.like) for model in args.models]
    for model, description in zip(args.models, descriptions):
        require_halves(model, BOTH_HALVES, present=description.parts)
    # One size for all models, so that they are scored on the same pixels.
    sizing = Sizing.of(options, math.lcm(*(description.spatial_factor for description in descriptions)))
    distance = distance_named(args.perceptual)
    if isinstance(distance, torch.nn.Module):
        distance.to(computing_device(args.device))
    comparison = Comparison(args.models, functools.partial(open_model, args), sources, options, sizing, distance)
    rows = comparison.rows()
    for path, cause in comparison.failed.items():
        print_failure(path, cause)
    if rows and args.output:
        comparison.write_sheet(args.output, stamp)
    print(json.dumps(rows, indent=2) if args.json else printable(_table(rows, distance is not None)))
    return int(bool(comparison.failed) or not rows)


def _table(rows: list[dict[str, Any]], perceptual: bool) -> str:
    lines = [["model", "PSNR", "SSIM", *["perceptual"] * perceptual, "latent values per pixel", "time", "peak"]]
    for row in rows:
        scores = [f"{row['psnr']:.2f} dB", *(f"{row[key]:.4f}" for key in ("ssim", "perceptual") if key in row)]
        costs = [f"{row['latent_values_per_pixel']:.4f}", f"{row['seconds']:.2f} s", mebibytes(row["peak_bytes"])]
        lines.append([row["model"], *scores, *costs])
    return table(lines)
