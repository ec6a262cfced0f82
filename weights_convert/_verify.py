"""`vaezoo-convert verify`."""

from argparse import Namespace
from collections.abc import Iterable

import torch
from torch import Tensor

import vaezoo


@torch.no_grad()
def run(args: Namespace) -> int:
    a, b = (vaezoo.load(source, like=args.like, config=args.config) for source in (args.a, args.b))
    first, second = a.state_dict(), b.state_dict()
    shapes = [{(name, tensor.shape) for name, tensor in state.items()} for state in (first, second)]
    if unmatched := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        print(f"different: the architectures differ, in {unmatched[0]} and {len(unmatched) - 1} more tensors")
        return 1
    weights = {name: _difference([first[name]], [second[name]]) for name in first}
    worst = max(weights, key=lambda name: weights[name])
    outputs = _difference(_outputs(a), _outputs(b))
    print(f"largest difference in weights: {weights[worst]:.3g}" + f" ({worst})" * (weights[worst] > 0))
    print(f"largest difference in outputs: {outputs:.3g}")
    statistics = _difference(_normalized(a), _normalized(b))
    if statistics:
        print(f"largest difference in normalised latents: {statistics:.3g}")
    same = max(weights[worst], outputs, statistics) <= args.tolerance
    print("same" if same else "different")
    return 0 if same else 1


def _input(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1


def _outputs(vae: vaezoo.Autoencoder) -> list[Tensor]:
    """Of a clip where the model takes one, so that the temporal layers run too."""
    results, side = list[Tensor](), vae.spatial_factor
    if vae.encoder is not None:
        x = _input(1, vae.pixel_channels, *[9] * vae.causal, 2 * side, 3 * side)
        results += vae.encode(x, pad=True)
    if vae.decoder is not None:
        results.append(
            vae.decode(
                _input(1, vae.latent_channels, *[3] * vae.causal, 2, 3),
                clamp=False,
                generator=torch.Generator().manual_seed(0),
            )
        )
    return results


def _normalized(vae: vaezoo.Autoencoder) -> list[Tensor]:
    """Nothing if the statistics are unknown, as they are in most single files."""
    try:
        return [vae.normalize(_input(1, vae.latent_channels, 4, 4))]
    except vaezoo.VaezooError:
        return []


def _difference(first: Iterable[Tensor], second: Iterable[Tensor]) -> float:
    """NaN, and a difference in shape, count as infinite."""
    inf = float("inf")
    gaps = (
        (a - b).abs().float().nan_to_num(inf, inf).max().item() if a.shape == b.shape else inf
        for a, b in zip(first, second)
    )
    return max(gaps, default=0.0)
