"""`vaezoo pack`."""

from argparse import Namespace

from ..data._shards import pack
from .report import printable


def run(args: Namespace) -> int:
    shards = pack(
        args.latents, args.output, shard_size=args.shard_size, shuffle=args.shuffle, force=args.force, progress=True
    )
    numbers = f"{{000000..{len(shards) - 1:06}}}" if len(shards) > 1 else "000000"
    print(printable(f"wrote {args.output / f'latents-{numbers}.tar'}"))
    return 0
