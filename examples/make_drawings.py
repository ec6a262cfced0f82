"""Generate small text and line drawings, which most autoencoders reconstruct badly: data to try fine-tuning on.

python examples/make_drawings.py drawings/train --count 1000
python examples/make_drawings.py drawings/unseen --count 32 --seed 1
"""

import argparse
import random
import string
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont


def drawing(side: int, rng: random.Random) -> Image.Image:
    """Dark strokes and lines of random letters on light paper."""

    def colour(low: int, high: int) -> tuple[int, ...]:
        return tuple(rng.randint(low, high) for _ in range(3))

    picture = Image.new("RGB", (side, side), colour(225, 255))
    pen = ImageDraw.Draw(picture)
    for _ in range(rng.randint(2, 5)):
        xs, ys = (sorted(rng.sample(range(side), 2)) for _ in range(2))
        box, ink, width = (xs[0], ys[0], xs[1], ys[1]), colour(0, 120), rng.randint(1, 2)
        if rng.random() < 0.5:
            pen.line([(rng.randrange(side), rng.randrange(side)) for _ in range(3)], ink, width)
        else:
            rng.choice([pen.rectangle, pen.ellipse])(box, outline=ink, width=width)
    top = rng.randrange(10)
    while top < side:
        height = rng.randint(10, 18)
        words = ("".join(rng.choices(string.ascii_letters + string.digits, k=rng.randint(2, 7))) for _ in range(side))
        pen.text((rng.randrange(16), top), " ".join(words)[: side // 4], colour(0, 70), ImageFont.load_default(height))
        top += height + rng.randint(2, 20)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="a folder for the pictures")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other drawings")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    rng = random.Random(args.seed)
    for number in range(args.count):
        drawing(args.size, rng).save(args.output / f"{number:05}.png")
    print(f"wrote {args.count} drawings to {args.output}")


if __name__ == "__main__":
    main()
