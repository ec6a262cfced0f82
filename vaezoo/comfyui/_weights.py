"""Weights under ComfyUI's names, so that ComfyUI moves, patches and saves them as it does its own."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn


class Weights(nn.Module):
    """A tree of modules that only hold tensors. When those come back from a GPU, they are shared again."""

    def __init__(self) -> None:
        super().__init__()
        self._shared: list[tuple[nn.Parameter, Tensor]] = []

    def hold(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            owner, leaf = self.owner_of(name)
            owner._parameters[leaf] = weight = nn.Parameter(tensor.detach(), requires_grad=False)
            owner._shared.append((weight, tensor.detach()))

    def owner_of(self, name: str) -> tuple["Weights", str]:
        """The module that a dotted name ends in, which is made if need be, and the name's last part."""
        first, _, rest = name.partition(".")
        return self._modules.setdefault(first, Weights()).owner_of(rest) if rest else (self, first)  # type: ignore[union-attr,operator]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Weights":
        super()._apply(fn, recurse)
        for weight, first in self._shared:
            if (weight.device, weight.dtype) == (first.device, first.dtype):
                weight.data = first
        return self
