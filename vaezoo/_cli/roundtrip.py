"""`vaezoo roundtrip`."""

import contextlib
import json
import statistics
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .._errors import NotFoundError, UsageError
from .._registry import DATA
from . import images, media
from .codec import Codec
from .metrics import Quality
from .report import failure, printable, table
from .sizing import Sizing

Result = dict[str, Any]


def run(args: Namespace) -> int:
    source = args.input or DATA / "sample.jpg"
    jobs = _jobs(source, args.output)
    codec, results, failed = Codec(args, fingerprint=False), [], []
    for name, path, output in tqdm(jobs, unit="file", disable=len(jobs) == 1 or None):
        try:
            measured = (_video if media.is_video(path) else _image)(codec, path, output, args)
            results.append({"file": name, "output": output and str(output), **measured})
        except media.ITEM_ERRORS as error:
            failed.append(name)
            tqdm.write(failure(path, error), sys.stderr)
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


def _jobs(source: Path, output: Path | None) -> list[tuple[str, Path, Path | None]]:
    """Each file's name, path and output. Mistakes show here, before a model is downloaded."""
    if not source.exists():
        raise NotFoundError(f"{source}: there is no such file or folder.")
    if output is not None and output.resolve() == source.resolve():
        raise UsageError(f"{output}: is the input, which would be lost. Choose another output.")
    if source.is_dir():
        files = [(path.relative_to(source).as_posix(), path) for path in media.find(source, skip=output)]
        jobs = [(name, path, output and output / (name + _ending(path))) for name, path in files]
    else:
        default = Path(f"{source.stem}-roundtrip{_ending(source)}")
        jobs = [(source.name, source, default if output is None else output / default if output.is_dir() else output)]
    for _, path, target in jobs:
        if media.is_video(path):
            from . import videos
        if target is not None:
            (videos if media.is_video(path) else images).check_name(target)
    return jobs


def _ending(path: Path) -> str:
    return ".mp4" if media.is_video(path) else ".png"


def _image(codec: Codec, path: Path, output: Path | None, args: Namespace) -> Result:
    x, quality = images.read(path, codec.vae.pixel_channels, args.max_pixels), Quality()
    start = time.perf_counter()
    z = codec.encode(Sizing(codec.vae.spatial_factor).pad(x)[None]).mode()
    y = _cropped(codec.decode(z)[0], x)
    seconds = time.perf_counter() - start
    quality.add(x, y)
    if output:
        images.write(output, torch.cat([x, y], -1) if args.side_by_side else y)
    return _result(list(x.shape[1:]), list(z.shape), quality, seconds)


def _video(codec: Codec, path: Path, output: Path | None, args: Namespace) -> Result:
    from . import videos

    video = videos.Video(path, codec.vae.pixel_channels, args.max_pixels, args.frames, args.fps)
    sizing, quality, seconds, frames, latent_frames = Sizing(codec.vae.spatial_factor), Quality(), 0.0, 0, 0
    encoding, decoding = dict[str, Tensor](), dict[str, Tensor]()
    with videos.writing(output, video.fps) if output else contextlib.nullcontext(lambda clip: None) as append:
        for x in codec.chunks(video):
            start = time.perf_counter()
            posterior, encoding = codec.encode_chunk(sizing.pad(x), encoding)
            z = posterior.mode()
            y, decoding = codec.decode_chunk(z, decoding)
            seconds += time.perf_counter() - start
            y = _cropped(y, x)
            quality.add(x, y)
            append(torch.cat([x, y], -1) if args.side_by_side else y)
            frames, latent_frames = frames + x.shape[1], latent_frames + z.shape[1]
    return _result([frames, *x.shape[2:]], [1, len(z), latent_frames, *z.shape[2:]], quality, seconds)


def _cropped(y: Tensor, x: Tensor) -> Tensor:
    if len(y) != len(x):
        raise media.MediaError(f"the model turns {len(x)} channels into {len(y)}, so there is nothing to compare")
    return y[tuple(slice(size) for size in x.shape)].float()


def _result(size: list[int], latent_shape: list[int], quality: Quality, seconds: float) -> Result:
    return {"size": size, "latent_shape": latent_shape, "psnr": quality.psnr, "ssim": quality.ssim, "seconds": seconds}


def _print(results: list[Result], overall: Result, folder: Path | None) -> None:
    def figures(result: Result) -> list[str]:
        return [f"{result['psnr']:.2f} dB", f"{result['ssim']:.4f}", f"{result['seconds']:.2f} s"]

    rows = [["file", "size", "latent shape", "PSNR", "SSIM", "time"]]
    rows += [[r["file"], "x".join(map(str, r["size"])), str(tuple(r["latent_shape"])), *figures(r)] for r in results]
    print(printable(table(rows + [["overall", "", "", *figures(overall)]] * (len(results) > 1))))
    if written := folder or results[0]["output"]:
        print(printable(f"wrote {written}"))
