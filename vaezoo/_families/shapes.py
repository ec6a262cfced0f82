"""Reads sizes from the shapes of tensors that have our names."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._arch import MAX_LAYERS, MAX_STAGES
from .._errors import CheckpointError
from .names import count

Config = dict[str, Any]
STAGES = {"encoder": "encoder.down_blocks", "decoder": "decoder.up_blocks"}


class Shapes:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = tensors
        self.halves = [half for half in STAGES if self.has(half)]

    def has(self, module: str) -> bool:
        return any(name.startswith(module + ".") for name in self.tensors)

    def weight(self, module: str) -> Tensor:
        tensor = self.tensors.get(f"{module}.weight")
        if tensor is None:
            raise CheckpointError(f"is missing the tensor {module}.weight")
        return tensor

    def size(self, module: str, axis: int = 0) -> int:
        """Of the module's weight."""
        tensor = self.weight(module)
        if tensor.ndim <= axis or not tensor.numel():
            raise CheckpointError(f"{module}.weight is misshapen: {tuple(tensor.shape)}")
        return tensor.shape[axis]

    def count(self, start: str, limit: int = MAX_LAYERS + 2) -> int:
        total = count(self.tensors, start)
        if total > limit:
            raise CheckpointError(
                f"has a surplus tensor: it numbers {start} up to {total - 1}, and the limit is {limit}"
            )
        return total

    def stages(self, half: str) -> list[str]:
        return [f"{STAGES[half]}.{i}" for i in range(max(1, self.count(f"{STAGES[half]}.#", MAX_STAGES)))]

    def widths(self, half: str, suffix: str = "") -> list[int]:
        """Of the stages of residual blocks, finest first."""
        widths = [self.size(f"{stage}.resnets.0.conv2{suffix}") for stage in self.stages(half)]
        return widths if half == "encoder" else widths[::-1]

    def depth(self, half: str) -> int:
        """Residual blocks per encoder stage. The decoder has one more."""
        return self.count(f"{STAGES[half]}.#.resnets.#") - (half == "decoder")

    def channels(self, suffix: str = "", moments: int = 2) -> Config:
        encodes, decodes = (half in self.halves for half in STAGES)
        inputs = self.size(f"encoder.conv_in{suffix}", 1) if encodes else self.size(f"decoder.conv_out{suffix}")
        outputs = self.size(f"decoder.conv_out{suffix}") if decodes else inputs
        latents = (
            self.size(f"decoder.conv_in{suffix}", 1) if decodes else self.size(f"encoder.conv_out{suffix}") // moments
        )
        return {"in_channels": inputs, "out_channels": outputs, "latent_channels": latents}

    def quant_convs(self) -> Config:
        pairs = {"encoder": "quant_conv", "decoder": "post_quant_conv"}
        present = {half: self.has(pairs[half]) for half in self.halves}
        return {f"use_{name}": present.get(half, all(present.values())) for half, name in pairs.items()}
