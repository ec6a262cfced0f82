"""`vaezoo decode`."""

import functools
from argparse import Namespace

from tqdm import tqdm

from ..data import _decoding
from ..data._media import failing_alone
from .running import open_model, print_failure


def run(args: Namespace) -> int:
    files, written = _decoding.find(args.input), 0
    codec = open_model(args, args.model, fingerprints=not args.any_model)
    for path in tqdm(files, unit="file", disable=len(files) == 1 or None):
        with failing_alone(functools.partial(print_failure, path)):
            within = path.relative_to(args.input) if args.input.is_dir() else None
            _decoding.decode_file(codec, path, args.output, within, args.any_model)
            written += 1
    print(f"{written} written, {len(files) - written} failed")
    return int(written < len(files))
