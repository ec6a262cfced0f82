"""`vaezoo roundtrip`."""

import contextlib
import functools
import itertools
import json
import statistics
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .._errors import NotFoundError, UsageError
from .._overwriting import check_stamped_outputs, is_stamped, is_untouched, location_id, model_id, stamp_of
from .._registry import DATA
from ..data import _images, _sources
from ..data._media import VIDEOS, failing_alone
from ..data._options import Options
from ..data._pixels import is_clip
from ..data._roundtrip import RoundTrip
from ..data._writing import video_writer
from ..training._scores import Quality
from .report import printable, table
from .running import READING_OPTIONS, open_model, picked, print_failure

Result = dict[str, Any]


def run(args: Namespace) -> int:
    source, options = args.input or DATA / "sample.jpg", Options(**picked(args, *READING_OPTIONS))
    jobs = _jobs(source, args.output, args.exclude)
    settings = model_id(args.model), options.frames, options.fps, args.side_by_side
    stamp_by_input = {path: stamp_of("roundtrip", location_id(path), settings) for _, path, output in jobs if output}
    if args.output is None and not args.force:
        jobs = [(name, path, out and _beside_other_results(out, stamp_by_input[path])) for name, path, out in jobs]
    stamps = {output: stamp_by_input[path] for _, path, output in jobs if output}
    check_stamped_outputs(stamps, [path for _, path, _ in jobs], [args.model], args.force)
    codec, results = open_model(args, args.model), []
    for name, path, output in tqdm(jobs, unit="file", disable=len(jobs) == 1 or None):
        with failing_alone(functools.partial(print_failure, path)):
            measured = _measure(
                RoundTrip(codec, path, name, options), output, args.side_by_side, stamps[output] if output else ""
            )
            results.append({"file": name, "output": output and str(output), **measured})
    done = {result["file"] for result in results}
    failed = [name for name, _, _ in jobs if name not in done]
    overall = {key: statistics.fmean(result[key] for result in results) for key in ("psnr", "ssim") if results}
    overall["seconds"] = sum(result["seconds"] for result in results)
    if args.json:
        summary = {
            "model": args.model,
            "device": str(codec.device),
            "files": results,
            "failed": failed,
            "overall": overall,
        }
        print(json.dumps(summary, indent=2))
    elif results:
        _print(results, overall, args.output if source.is_dir() else None)
    return 1 if failed else 0


def _jobs(source: Path, output: Path | None, exclude: list[str] | None) -> list[tuple[str, Path, Path | None]]:
    """Each file's name, path and output. Mistakes show here, before a model is downloaded."""
    if not source.exists():
        raise NotFoundError(f"{source}: there is no such file or folder.")
    if output is not None and source.is_dir() and output.resolve() == source.resolve():
        raise UsageError(f"{output}: is the input, where the results would count as sources. Choose another output.")
    if source.is_dir():
        found = _sources.find(source, output, exclude)
        files = [(found.name(path), path) for path in found.files]
        for path in (path for path, reason in found.ignored.items() if "plug-in" in reason):
            print_failure(path, found.ignored[path])
        jobs = [(name, path, output and output / (name + _ending(path))) for name, path in files]
    else:
        default = Path(f"{source.stem}-roundtrip{_ending(source)}")
        jobs = [(source.name, source, default if output is None else output / default if output.is_dir() else output)]
    for _, path, target in jobs:
        if path.suffix.lower() in VIDEOS:
            video_writer()
        if target is not None:
            is_video = path.suffix.lower() in VIDEOS or (target.suffix.lower() in VIDEOS and _ending(path) == ".mp4")
            (video_writer() if is_video else _images).check_name(target)
    return jobs


def _beside_other_results(default: Path, stamp: str) -> Path:
    """`default`, or a numbered name if that holds an edited result, or that of another model, input or option."""
    numbered = (default.with_stem(f"{default.stem}-{number}") for number in itertools.count(2))
    return next(
        path for path in itertools.chain([default], numbered) if is_untouched(path, stamp) or not is_stamped(path)
    )


def _ending(path: Path) -> str:
    with failing_alone(lambda cause: None):  # It is named when its turn comes.
        return ".mp4" if is_clip(path) else ".png"
    return ".png"


def _measure(trip: RoundTrip, output: Path | None, side_by_side: bool, stamp: str) -> Result:
    quality, held = Quality(), list[torch.Tensor]()
    rate = trip.clip.rate() if trip.clip and output else 25
    streams = output is not None and output.suffix.lower() in VIDEOS
    with video_writer().writing(output, rate, stamp) if streams else contextlib.nullcontext(held.append) as append:
        for x, y in trip:
            quality.add(x, y)
            if output:
                append(torch.cat([x, y], -1) if side_by_side else y)
    if output and not streams:
        _images.write(output, torch.cat(held, 1).squeeze(1), rate, stamp)
    scores = {"psnr": quality.psnr, "ssim": quality.ssim}
    return {"size": trip.size, "latent_shape": trip.latent_shape, **scores, "seconds": trip.seconds}


def _print(results: list[Result], overall: Result, folder: Path | None) -> None:
    def figures(result: Result) -> list[str]:
        return [f"{result['psnr']:.2f} dB", f"{result['ssim']:.4f}", f"{result['seconds']:.2f} s"]

    rows = [["file", "size", "latent shape", "PSNR", "SSIM", "time"]]
    rows += [[r["file"], "x".join(map(str, r["size"])), str(tuple(r["latent_shape"])), *figures(r)] for r in results]
    print(printable(table(rows + [["overall", "", "", *figures(overall)]] * (len(results) > 1))))
    if written := folder or results[0]["output"]:
        print(printable(f"wrote {written}"))
