"""`vaezoo.training`."""

import os
import sys
import types

import pytest
import skimage
import torch

import vaezoo
from tests.spies import Operations
from tests.zoo import close, gradients, noise, pixels, same_gradients, small
from vaezoo.training import Loss, psnr, ssim
from vaezoo.training._discriminator import Discriminator


@pytest.mark.parametrize("shape", [(3, 3, 24, 20), (3, 2, 2, 16, 13)])
def test_scores_are_per_sample_and_those_of_scikit_image(shape):
    a = noise(*shape)
    b = a + noise(*shape, seed=5) * torch.tensor([0.02, 0.1, 0.3]).view(-1, *[1] * (len(shape) - 1))
    how = {"data_range": 2, "channel_axis": 0, "gaussian_weights": True, "use_sample_covariance": False}
    pairs = [(x.flatten(0, -3).numpy() + 1, y.flatten(0, -3).numpy() + 1) for x, y in zip(a, b)]
    close(psnr(a, b), torch.tensor([skimage.metrics.peak_signal_noise_ratio(*p, data_range=2) for p in pairs]).float())
    close(ssim(a, b), torch.tensor([skimage.metrics.structural_similarity(*p, **how) for p in pairs]).float(), 1e-4)
    assert psnr(a, a).tolist() == [100] * 3
    with pytest.raises(vaezoo.ShapeError, match="one shape"):
        psnr(a, b[:1])


def test_any_function_is_a_perceptual_distance_on_rgb_frames():
    seen, x = [], noise(2, 4, 3, 8, 8)
    loss = Loss(lambda a, b: seen.append(a.shape) or (a - b).abs().flatten(1).amax(1), perceptual_weight=2)
    close(loss(x / 2, x), x.abs().mean() / 2 + 2 * loss.terms["perceptual"])
    assert seen == [(6, 3, 8, 8)] and loss.terms["perceptual"] > 0
    with pytest.raises(vaezoo.UsageError, match="perceptual must be"):
        Loss("vgg")


@pytest.mark.parametrize("kind", ["kl", "wan"])
def test_the_adversarial_gradient_is_its_share_at_the_last_layer_and_the_hinge_trains_the_discriminator_alone(kind):
    vae, loss, found = small(kind).set_checkpointing(True), Loss("none", adversarial=0.25), []
    x = pixels(vae, 9)
    for adversarial in (False, True):
        vae.zero_grad()
        y = vae(x, clamp=False)[0]
        loss(y, x, model=vae, adversarial=adversarial).backward()
        found.append(vae.decoder.conv_out.weight.grad)
    assert float((found[1] - found[0]).norm() / found[0].norm()) == pytest.approx(0.25, rel=1e-3)
    ours, discriminator = gradients(loss.discriminator), loss.discriminator
    discriminator.zero_grad()
    (((1 - discriminator(x)).relu().mean() + (1 + discriminator(y.detach())).relu().mean()) / 2).backward()
    same_gradients(ours, gradients(discriminator))


def test_the_discriminator_sees_the_order_of_frames(no_grad):
    discriminator, x = Loss(None, 0.1).discriminator, noise(1, 3, 3, 16, 16)
    assert (discriminator(x).mean() - discriminator(x[:, :, [1, 0, 2]]).mean()).abs() > 1e-4


def test_lpips_is_called_as_its_package_documents(monkeypatch):
    class Network(torch.nn.Module):
        def forward(self, a, b):
            return (a - b).square().mean((1, 2, 3), keepdim=True)

    x = noise(2, 3, 16, 16)
    monkeypatch.setitem(sys.modules, "lpips", types.SimpleNamespace(LPIPS=lambda net, verbose: Network()))
    close(Loss("lpips", perceptual_weight=1)(0 * x, x), x.abs().mean() + x.square().mean())
    monkeypatch.setitem(sys.modules, "lpips", None)
    with pytest.raises(ImportError, match="pip install lpips"):
        Loss("lpips")


@pytest.mark.skipif(not os.environ.get("VAEZOO_PUBLISHED"), reason="Set VAEZOO_PUBLISHED=1 to download.")
def test_dino_minds_blur_more_than_a_shift_of_brightness_with_the_same_error():
    x = torch.from_numpy(skimage.data.chelsea()[60:172, 120:232]).permute(2, 0, 1)[None] / 127.5 - 1
    blurred, loss = torch.nn.functional.avg_pool2d(x, 7, 1, 3, count_include_pad=False).requires_grad_(), Loss()
    distances = [loss(y, x) and loss.terms["perceptual"] for y in (blurred, x + (blurred - x).abs().mean())]
    assert distances[0] > 3 * distances[1] > 0
    loss(blurred, x).backward()
    assert blurred.grad.isfinite().all() and not any(weight.requires_grad for weight in loss.parameters())


@pytest.mark.parametrize("frames", [2, 5, 9])
def test_the_discriminator_never_lets_conv3d_pad_in_time(frames):
    torch.manual_seed(0)
    discriminator, clip = Discriminator(3), noise(2, 3, frames, 32, 32)
    with Operations() as seen, torch.autocast("cpu", torch.bfloat16):
        scores = discriminator(clip)
    scores.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in discriminator.parameters())
    assert {args[4][0] for name, args in seen.calls if name == "convolution"} == {0}
    expected = clip
    for layer, norm in zip(discriminator.convs, discriminator.norms):
        expected = torch.nn.functional.leaky_relu(norm(layer(expected)), 0.2)
    close(discriminator(clip), discriminator.conv_out(expected))
