"""diffusers' own model for one of ours, to compare with."""

from typing import Any

import diffusers
import torch

from .._autoencoder import Autoencoder
from .._registry import Record


def stock_twin(vae: Autoencoder, record: Record | None = None) -> Any:
    """None if this version of diffusers cannot express the model.

    For a published `record`, diffusers loads the files by itself. Otherwise it shares the weights of `vae`.
    """
    kind, config = getattr(diffusers, vae.arch.config_class, None), vae.arch.to_config()
    if kind is None or config.keys() & set(vae.arch.extensions):
        return None
    if record is not None and record.repo is not None:
        model = kind.from_pretrained(record.repo, subfolder=record.subfolder or "")
    else:
        with torch.device("meta"):
            model = kind.from_config({key: list(v) if isinstance(v, tuple) else v for key, v in config.items()})
        model.load_state_dict(vae.state_dict(), assign=True)
    for switch in ("use_framewise_encoding", "use_framewise_decoding"):  # Windows in time change the result.
        if getattr(model, switch, False):
            setattr(model, switch, False)
    return model.train(vae.training)
