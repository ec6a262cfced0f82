"""`vaezoo decode`."""

import functools
from argparse import Namespace

from tqdm import tqdm

from .._overwriting import check_stamped_outputs, location_id, model_id, stamp_of
from ..data import _decoding
from ..data._media import failing_alone
from .running import open_model, print_failure


def run(args: Namespace) -> int:
    files, written, model = _decoding.outputs_of(args.input, args.output), 0, model_id(args.model)
    stamps = {output: stamp_of("decode", model, location_id(path)) for path, output in files.items()}
    check_stamped_outputs(stamps, files, [args.model], args.force)
    codec = open_model(args, args.model, ["decoder"], fingerprints=not args.any_model)
    for path, output in tqdm(files.items(), unit="file", disable=len(files) == 1 or None):
        with failing_alone(functools.partial(print_failure, path)):
            _decoding.decode_file(codec, path, output, args.any_model, stamps[output])
            written += 1
    print(f"{written} written, {len(files) - written} failed")
    return int(written < len(files))
