"""The real programs' classes, from the checkouts in the folder that `HOSTS` names. They are imported as libraries."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers  # noqa: F401  It must not see the stubs.

from tests.hosts.laws import Host
from tests.hosts.small_hosts import randomised

FOLDER = Path(os.environ.get("HOSTS", "no hosts"))
UNUSED_REQUIREMENTS = ("torchvision", "torchvision.transforms", "cv2", "imagesize", "toml", "voluptuous")


def imported(checkout, name):
    """A module whose package can be imported. What only its training code needs is stubbed."""
    for requirement in UNUSED_REQUIREMENTS:
        root = requirement.partition(".")[0]
        if isinstance(sys.modules.get(root), mock.MagicMock) or importlib.util.find_spec(root) is None:
            sys.modules.setdefault(requirement, mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(root, None)))
    sys.path.append(str(FOLDER / checkout))
    return importlib.import_module(name)


def by_itself(file):
    """One file, without the rest of its package."""
    name = "".join(filter(str.isalnum, file))
    if name not in sys.modules:
        sys.path.append(str(FOLDER / "musubi-tuner" / "src"))
        spec = importlib.util.spec_from_file_location(name, FOLDER / file)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def musubi(name):
    return imported("musubi-tuner/src", f"musubi_tuner.{name}")


def sd_scripts(name):
    return imported("sd-scripts", f"library.{name}")


def wan(file, **sizes):
    return Host(
        lambda: randomised(by_itself(file).WanVAE_(dim=8, z_dim=4, temperal_downsample=[False, True, True], **sizes)),
        (1, 3, 9, 32, 48),
        encode=lambda model, x: model.encode(x, [0, 1]),
        decode=lambda model, z: model.decode(z, [0, 1]),
    )


def self_forcing_in_two_calls(model, z):
    model.clear_cache()
    return torch.cat([model.cached_decode(part, [0, 1]) for part in z.split([2, 1], 2)], 2)


def flux(module):
    sizes = {"resolution": 32, "in_channels": 3, "ch": 32, "out_ch": 3, "ch_mult": [1, 2], "num_res_blocks": 1}
    return module.AutoEncoder(module.AutoEncoderParams(**sizes, z_channels=4, scale_factor=0.4, shift_factor=0.1))


def flux2():
    module = musubi("flux_2.flux2_models")
    return module.AutoEncoder(module.AutoEncoderParams(ch=32, ch_mult=[1, 2], num_res_blocks=1))


def sd3():
    module = sd_scripts("sd3_models")
    vae = module.SDVAE(device="meta")
    vae.encoder, vae.decoder = module.VAEEncoder(32, (1, 2), 1), module.VAEDecoder(32, 3, (1, 2), 1)
    return vae


def qwen(module, frames):
    return Host(
        lambda: randomised(module().AutoencoderKLQwenImage(base_dim=8)),
        (1, 3, frames, 32, 48),
        encode=lambda vae, x: vae.encode(x, return_dict=False)[0].mode(),
        decode=lambda vae, z: vae.decode(z, return_dict=False)[0],
    )


def hunyuan15():
    module = musubi("hunyuan_video_1_5.hunyuan_video_1_5_vae")
    return module.AutoencoderKLConv3D(3, 3, 4, (8, 16, 32, 64, 64), 1, 16, 4, 256, 64)


PICTURE = 1, 3, 16, 24
HOSTS = {
    "Wan2.1": wan("Wan2.1/wan/modules/vae.py"),
    "Wan2.2 2.1": wan("Wan2.2/wan/modules/vae2_1.py"),
    "Wan2.2 2.2": wan("Wan2.2/wan/modules/vae2_2.py", dec_dim=16),
    "Self-Forcing": wan("Self-Forcing/wan/modules/vae.py")._replace(decode=self_forcing_in_two_calls),
    "musubi-tuner Wan": wan("musubi-tuner/src/musubi_tuner/wan/modules/vae.py"),
    "musubi-tuner FLUX.1": Host(lambda: randomised(flux(musubi("flux.flux_models"))), PICTURE),
    "musubi-tuner FLUX.2": Host(lambda: randomised(flux2()), PICTURE),
    "musubi-tuner Qwen-Image": qwen(lambda: musubi("qwen_image.qwen_image_autoencoder_kl"), 9),
    "musubi-tuner HunyuanVideo 1.5": Host(
        lambda: randomised(hunyuan15()),
        (1, 3, 9, 32, 48),
        encode=lambda vae, x: vae.encode(x)[0].mode(),
        decode=lambda vae, z: vae.decode(z)[0],
    ),
    "sd-scripts FLUX.1": Host(lambda: randomised(flux(sd_scripts("flux_models"))), PICTURE),
    "sd-scripts SD3": Host(lambda: randomised(sd3()), PICTURE),
    "sd-scripts Qwen-Image": qwen(lambda: sd_scripts("qwen_image_autoencoder_kl"), 9),
    "sd-scripts Qwen-Image picture": qwen(lambda: sd_scripts("qwen_image_autoencoder_kl"), 1),
}
"""Each name begins with that of its checkout."""
