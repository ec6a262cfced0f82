"""The little of ComfyUI that the node relies on, written from its observed behaviour. Its models are our plain ones."""

import json
import sys
import types

import torch
from torch import nn

import vaezoo

STATE = {"interrupted": False, "hook": None}
RESERVED = 400 * 2**20


class InterruptProcessingException(BaseException):
    pass


def throw_exception_if_processing_interrupted():
    if STATE["interrupted"]:
        STATE["interrupted"] = False
        raise InterruptProcessingException


class ProgressBar:
    def __init__(self, total):
        self.total = total

    def update_absolute(self, value, total=None):
        if STATE["hook"]:
            STATE["hook"](value, total or self.total, None)


class ModelPatcher:
    def __init__(self, model, load_device, offload_device):
        self.model, self.load_device, self.offload_device = model, load_device, offload_device
        self.patches, self.object_patches, model.device = {}, {}, offload_device

    def add_patches(self, patches):
        self.patches |= {name: patch for name, patch in patches.items() if name in self.model.state_dict()}

    def get_free_memory(self, device):
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated()

    def load(self):
        while self.patches:
            name, (_, (difference,)) = self.patches.popitem()
            owner, _, leaf = name.rpartition(".")
            patched = nn.Parameter(self.model.get_parameter(name) + difference, requires_grad=False)
            setattr(self.model.get_submodule(owner), leaf, patched)
        self.model.to(self.load_device)


class Part(nn.Module):
    comfy_cast_weights, weight_function, bias_function = False, (), ()


def cast_bias_weight(layer, dtype, device, bias_dtype, offloadable):
    """What it lends is valid until it is given back."""
    weight, bias = layer.weight.to(device, dtype, copy=True), getattr(layer, "bias", None)
    for function in layer.weight_function:
        weight = function(weight)
    return weight, None if bias is None else bias.to(device, bias_dtype, copy=True), None


def uncast_bias_weight(layer, weight, bias, stream):
    weight.fill_(torch.nan)


class Model(Part):
    """Holds the weights under ComfyUI's names, and takes latents by ComfyUI's conventions."""

    def __init__(self, weights, metadata, plain):
        super().__init__()
        for name, tensor in weights.items():
            owner, (*path, leaf) = self, name.split(".")
            for part in path:
                owner = owner._modules.setdefault(part, Part())
            owner._parameters[leaf] = nn.Parameter(tensor, requires_grad=False)
        vars(self)["plain"] = plain
        self.is_normalised = hasattr(self, "bn") or hasattr(self, "per_channel_statistics") or plain.arch.tiled
        self.is_scaled_outside = any("upscale_conv" in name for name in weights)
        if hasattr(self, "per_channel_statistics"):
            self.config = json.loads(metadata["config"])["vae"]
        if plain.arch.family == "ltx":
            self.timestep_conditioning, self.decode_noise_scale = plain.arch.timestep_conditioning, 0.025
            self.decode_timestep = 0.05
            self.encoder.padding_mode, self.decoder.padding_mode = map(plain.arch.border, ("encode", "decode"))
            vars(self.per_channel_statistics).update(normalize=plain.normalize, un_normalize=plain.denormalize)

    def encode(self, x):
        x = x[:, :, : self.plain.arch.timing.previous_safe(x.shape[2])] if x.ndim == 5 else x
        z = self.plain.encode(x).mean
        return self.plain.normalize(z) if self.is_normalised else z

    def decode(self, z):
        if getattr(self, "timestep_conditioning", False):
            z = torch.randn_like(z) * self.decode_noise_scale + (1 - self.decode_noise_scale) * z
            return self.plain.decode(self.plain.denormalize(z), timestep=self.decode_timestep)
        raw = self.plain.denormalize(z) if self.is_normalised or self.is_scaled_outside else z
        y = self.plain.decode(raw, generator=torch.Generator(z.device).manual_seed(0))
        return to_levels(y) if self.plain.arch.tiled else y


def to_levels(y):
    return y.add_(1).div_(2).clamp_(0, 1)


class VAE:
    def __init__(self, sd, metadata):
        plain = vaezoo.load(sd, config=json.loads(metadata["vaezoo.config"]))
        self.first_stage_model = Model(sd, metadata, plain)
        packing = 1 + hasattr(self.first_stage_model, "bn")
        self.latent_channels, self.ratio = plain.latent_channels * packing**2, plain.spatial_factor * packing
        self.latent_dim, self.vae_dtype, self.device = 2 + plain.causal, torch.float32, torch.device("cpu")
        self.patcher = ModelPatcher(self.first_stage_model, self.device, self.device)
        self.process_input = lambda pixels: pixels * 2 - 1
        self.process_output = (lambda y: y) if plain.arch.tiled else to_levels
        self.format_encoded = plain.normalize if self.first_stage_model.is_scaled_outside else lambda z: z
        self.memory_used_decode = self.memory_used_encode = lambda shape, dtype: 2**40

    def spacial_compression_decode(self):
        return self.ratio

    def get_sd(self):
        return self.first_stage_model.state_dict()

    def encode(self, pixels):
        x, model = pixels.movedim(-1, 1), self.first_stage_model
        x = self.process_input(x.movedim(1, 0)[None] if self.latent_dim == 3 else x)
        assert self.memory_used_encode(x.shape, self.vae_dtype) > 0
        self.patcher.load()
        z = model.encode(x, device=self.device) if getattr(model, "comfy_has_chunked_io", False) else model.encode(x)
        return self.format_encoded(z)

    def decode(self, z):
        model = self.first_stage_model
        assert self.memory_used_decode(z.shape, self.vae_dtype) > 0
        self.patcher.load()
        if getattr(model, "comfy_has_chunked_io", False):
            model.decode(z, output_buffer=(y := torch.empty(model.decode_output_shape(z.shape))))
        else:
            y = model.decode(z)
        return self.process_output(y).movedim(1, -1)

    def decode_tiled(self, z, **_):
        return VAE.decode(self, z) + 0.01  # Tiles change the values.

    def encode_tiled(self, pixels, **_):
        return VAE.encode(self, pixels) + 0.01


def install(monkeypatch):
    contents = {
        "sd": {"VAE": VAE},
        "model_patcher": {"ModelPatcher": ModelPatcher},
        "ops": {"cast_bias_weight": cast_bias_weight, "uncast_bias_weight": uncast_bias_weight},
        "utils": {"ProgressBar": ProgressBar, "set_progress_bar_global_hook": lambda hook: STATE.update(hook=hook)},
        "model_management": {
            "extra_reserved_memory": lambda: RESERVED,
            "InterruptProcessingException": InterruptProcessingException,
            "interrupt_current_processing": lambda: STATE.update(interrupted=True),
            "throw_exception_if_processing_interrupted": throw_exception_if_processing_interrupted,
        },
    }
    monkeypatch.setitem(sys.modules, "comfy", comfy := types.ModuleType("comfy"))
    for name, members in contents.items():
        setattr(comfy, name, types.SimpleNamespace(**members))
        monkeypatch.setitem(sys.modules, f"comfy.{name}", getattr(comfy, name))
    for kind in (VAE, Model, Part):
        kind.__module__ = "comfy.sd"
    return comfy
