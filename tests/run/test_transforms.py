"""`torch.func` and forward-mode autograd give what plain autograd gives."""

import pytest
import torch
from torch.autograd import forward_ad

import vaezoo
from tests.zoo import close, every_family, latents, noise, pixels, small


def round_trip(vae):
    return lambda x: vae(x, clamp=False)[0]


@every_family
@pytest.mark.parametrize("grad_mode", [False, True])
def test_forward_derivatives_match_backward_ones(kind, grad_mode):
    vae = small(kind).double().requires_grad_(False)
    x = pixels(vae, 9, batch=1).double()
    direction = noise(*x.shape, seed=5).double()
    y = round_trip(vae)(leaf := x.clone().requires_grad_())
    probe = noise(*y.shape, seed=6).double()
    expected = (torch.autograd.grad(y, leaf, probe)[0] * direction).sum()
    with torch.set_grad_enabled(grad_mode), forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(round_trip(vae)(forward_ad.make_dual(x, direction))).tangent
    close((tangent * probe).sum(), expected, 1e-8)


@pytest.mark.parametrize(
    ("kind", "wide"), [("kl", {"block_out_channels": (64, 64)}), ("wan", {"base_dim": 64, "dim_mult": (1, 1, 1)})]
)
@pytest.mark.quick_cases("kl")
def test_grad_and_vmap_work_at_widths_that_take_winograd(kind, wide):
    vae = small(kind, **wide).set_checkpointing(True)
    z = latents(vae, 2, latent=(16, 16))

    def loss(z):
        return vae.decode(z, clamp=False).square().sum()

    (expected,) = torch.autograd.grad(loss(z.requires_grad_()), z)
    tolerance = 1e-4 * expected.abs().max().item()
    close(torch.func.grad(loss)(z), expected, tolerance)
    close(torch.func.vmap(torch.func.grad(loss))(z[:, None])[:, 0], expected, tolerance)
    with torch.no_grad():
        close(torch.func.vmap(vae.decode)(z[:, None])[:, 0], vae.decode(z), 1e-4)
    with pytest.raises(vaezoo.UsageError, match=r"torch\.func.*max_memory"):
        torch.func.grad(lambda z: vae.decode(z, max_memory="1GiB").sum())(z)
