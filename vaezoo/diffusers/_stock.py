"""diffusers' own model for one of ours, to compare with."""

from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from .._autoencoder import Autoencoder
from .._registry import Record
from ._deriving import current_name, their_class


def stock_twin(vae: Autoencoder, record: Record | None = None) -> Any:
    """None if this version of diffusers cannot express the model.

    For a published `record`, diffusers loads the files by itself. Otherwise it shares the weights of `vae`.
    """
    kind, config = their_class(current_name(vae.arch.config_class)), vae.arch.config_for_diffusers()
    if kind is None or config.keys() & set(vae.arch.extensions):
        return None
    if record is not None and record.repo is not None and record.file is None:
        model = kind.from_pretrained(record.repo, subfolder=record.subfolder or "")
    else:
        # Buffers that are in no file, such as H3's rotary frequencies, need their values.
        with register_module_parameter_registration_hook(lambda module, name, p: type(p)(p.to("meta"))):
            model = kind.from_config({key: list(v) if isinstance(v, tuple) else v for key, v in config.items()})
        absent = tuple(f"{half}." for half in vae.arch.absent_in_diffusers)
        weights = {name: tensor for name, tensor in vae.state_dict().items() if not name.startswith(absent)}
        model.load_state_dict(weights, assign=True)
        torch.nn.Module.to(model, vae.device)
    for switch in ("use_framewise_encoding", "use_framewise_decoding"):  # Windows in time change the result.
        if getattr(model, switch, False):
            setattr(model, switch, False)
    return model.train(vae.training)
