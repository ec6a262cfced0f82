"""Small models of every family, and inputs for them."""

import dataclasses
from unittest import mock

import pytest
import torch

import vaezoo
from tests.entries import ENTRIES
from vaezoo._kernels.torch_private import COMPILER_FOLLOWS_US
from vaezoo._measure import peak_memory
from vaezoo._registry import RECORDS

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
"""Where the Triton kernels run."""
FAMILIES = [kind for kind, entry in ENTRIES.items() if entry.wide]
WIDE = {kind: ENTRIES[kind].wide for kind in FAMILIES}
CAUSAL = [kind for kind, entry in ENTRIES.items() if entry.steps]
"""Those that stream with a cache."""
IN_DIFFUSERS = [kind for kind, entry in ENTRIES.items() if entry.in_diffusers]


def case(kind, *values):
    """One case of a law, whose first parameter is the model. The quick tests take each law on `kl` and `wan`."""
    return pytest.param(kind, *values, marks=() if kind in ("kl", "wan") else pytest.mark.slow)


def cases(rows):
    """`case` for each of `rows`, which are models or tuples that begin with one."""
    return [case(row) if isinstance(row, str) else case(*row) for row in rows]


def on(*kinds):
    """Runs a law on those models."""
    return pytest.mark.parametrize("kind", [case(kind) for kind in kinds])


every_model = on(*ENTRIES)
every_family = on(*FAMILIES)
every_one_in_diffusers = on(*(kind for kind in FAMILIES if kind in IN_DIFFUSERS))
every_causal = on(*CAUSAL)


def small(kind, **overrides):
    """In eval mode, with no weight left at the 0 or 1 that would hide a misplaced one."""
    torch.manual_seed(0)
    vae = vaezoo.create(ENTRIES[kind].name, **(ENTRIES[kind].config | overrides)).eval()
    with torch.no_grad():
        for name, tensor in vae.state_dict().items():
            if tensor.is_floating_point() and (tensor.ndim == 1 or name.endswith(("gamma", "scale1", "scale2"))):
                tensor.add_(torch.rand_like(tensor) * 0.2 - 0.1)
    return vae


def published_as(name, vae):
    """A context in which `vae` has the sizes of the published model `name`, the only ones that ComfyUI builds."""
    return mock.patch.dict(RECORDS, {name: dataclasses.replace(RECORDS[name], config=vae.arch.to_config())})


def least(kind):
    return small(kind, **ENTRIES[kind].fewest)


def noise(*shape, seed=1):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1


def pixels(vae, frames=17, batch=2, latent=(4, 6), seed=1):
    """A clip for a causal model (unless `frames` is None), and else an image, whose latents have those sides.

    A model whose lengths are not 4n + 1 gets its next length in place of one of those.
    """
    if frames and frames % 4 == 1 and not vae.arch.timing.is_safe(17):
        frames = vae.arch.timing.next_safe(frames)
    time = [frames if vae.causal else 1] if vae.arch.has_frame_axis and frames else []
    return noise(batch, vae.pixel_channels, *time, *(n * vae.spatial_factor for n in latent), seed=seed)


def latents(vae, frames=5, batch=2, latent=(4, 6), seed=2):
    time = [frames if vae.causal else 1] if vae.arch.has_frame_axis and frames else []
    return noise(batch, vae.latent_channels, *time, *latent, seed=seed)


def close(actual, expected, tolerance=1e-5):
    """The largest difference is within `tolerance` × max(1, the largest expected value)."""
    assert actual.shape == expected.shape
    scale = max(1.0, expected.detach().abs().max().item())
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


def oracle(vae):
    """diffusers' model with the same config and weights."""
    import diffusers

    from vaezoo.diffusers._deriving import current_name, their_class

    config = vae.arch.to_config()
    config = {key: list(value) if isinstance(value, tuple) else value for key, value in config.items()}
    kind = their_class(current_name(config["_class_name"]))
    if kind is None and diffusers.__version__.startswith("0.3"):
        pytest.skip(f"This diffusers has no {config['_class_name']}.")
    model = kind.from_config(config)
    model.load_state_dict(vae.state_dict())
    model.use_slicing = not ENTRIES[vae.arch.family].diffusers_takes_batches
    return model.eval()


def _pixel_map(vae, x):
    """The scale and the shift that take our pixels to those of diffusers' class."""
    if (statistics := ENTRIES[vae.arch.family].pixel_statistics) is None:
        return 1, 0
    mean, std = (x.new_tensor(values).view(-1, *[1] * (x.ndim - 2)) for values in statistics)
    return 0.5 / std, (0.5 - mean) / std


def to_diffusers(vae, x):
    scale, shift = _pixel_map(vae, x)
    return x * scale + shift


def from_diffusers(vae, y):
    scale, shift = _pixel_map(vae, y)
    return (y - shift) / scale


def decoded_by_diffusers(vae, z):
    theirs = oracle(vae).to(z.dtype)
    theirs.use_framewise_decoding = False
    timesteps = [z.new_zeros(len(z))] * getattr(vae.arch, "timestep_conditioning", False)
    return from_diffusers(vae, theirs.decode(z, *timesteps).sample)


def settled(vae, frames=3):
    """A count of latent frames after which a stream gives output, and every layer has its entry in the cache."""
    return frames + vae.arch.timing.settling("decode")


def lengthened(vae, frames, first=True):
    """That many latent frames. A decoder that works on windows of several gets that many windows instead."""
    stride = vae.arch.timing.later("decode")
    return frames if stride <= 2 else frames * stride + first * (vae.arch.timing.settling("decode") + 1 - stride)


def loss_of(recon, posterior=None):
    weights = noise(*recon.shape[1:], seed=7).to(recon.device)
    return (recon * weights).square().mean() + (0 if posterior is None else 1e-3 * posterior.kl().mean())


def gradients(vae):
    return {name: p.grad.clone() for name, p in vae.named_parameters() if p.grad is not None}


def same_gradients(actual, expected, tolerance=1e-4):
    """Each gradient is within `tolerance` of its own largest value, however small that is beside the others.

    Some gradients are zero in exact arithmetic, such as that of a bias in front of a group norm, and hold nothing but
    the rounding of larger ones. So eight units of rounding of the model's largest gradient are allowed on top.
    """
    assert actual.keys() == expected.keys()
    largest = {name: grad.abs().max().item() for name, grad in expected.items()}
    overall = max(largest.values())
    assert overall > 0
    for name, grad in expected.items():
        allowed = tolerance * largest[name] + 8 * torch.finfo(grad.dtype).eps * overall
        allowed = min(allowed, tolerance * overall)
        torch.testing.assert_close(actual[name], grad, rtol=0, atol=allowed, msg=lambda why, n=name: f"{n}: {why}")


needs_the_compiler = pytest.mark.skipif(not COMPILER_FOLLOWS_US, reason="This torch compiles nothing of vaezoo.")
both_ways = pytest.mark.parametrize("direction", ["encode", "decode"])


def call(vae, direction, x, **options):
    return vae.encode(x, **options).mean if direction == "encode" else vae.decode(x, **options)


def input_for(vae, direction, frames=5, **sizes):
    return pixels(vae, 4 * frames - 3, **sizes) if direction == "encode" else latents(vae, frames, **sizes)


def smallest(vae, direction, shape, **options):
    with pytest.raises(vaezoo.BudgetError, match="smallest budget") as error:
        vae.estimate_memory(direction, shape, 0, **options)
    assert str(error.value.minimum) in str(error.value)
    return error.value.minimum


def working_memory(vae, direction, x, **options):
    peak, y = peak_memory(lambda: call(vae, direction, x, **options))
    return peak - y.untyped_storage().nbytes()
