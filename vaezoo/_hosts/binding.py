"""Our network, on the weights of a host's model."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from .._checkpoints import files, mapping
from .._checkpoints.checkpoint import Checkpoint
from .._checkpoints.settings import Claims
from .._errors import CheckpointError


class Binding:
    """`network` has no weights of its own: it either shares a host's for good, or borrows them for one call.

    Args:
        tensors: By the host's names. Of their values, only latent statistics are read.

    Raises:
        CheckpointError: They are of no autoencoder that we have. The message is a predicate.
    """

    def __init__(self, tensors: Mapping[str, Tensor], claims: Claims) -> None:
        shapes = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors.items()}
        readable = [] if claims.is_half else [name for name, tensor in tensors.items() if not tensor.is_meta]
        readers: dict[str, files.Reader] = dict.fromkeys(readable, lambda names: {n: tensors[n] for n in names})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about latent statistics, which a host keeps elsewhere.
            checkpoint = Checkpoint(files.Container(shapes, readers), claims)
        self.network = checkpoint.model.eval().requires_grad_(False)
        self._layout = checkpoint.renaming
        their_name_by_id = {id(shapes[name]): name for name in checkpoint.names}
        self.their_names = {
            name: their_name_by_id[id(tensor)]
            for name, tensor in checkpoint.tensors.items()
            if id(tensor) in their_name_by_id
        }
        """By our name, the host's name of each tensor that it stores as we do."""
        stored_as_ours = set(self.their_names.values())
        self.rearranged = {theirs: own for theirs, own in checkpoint.names.items() if theirs not in stored_as_ours}
        """The host's other tensors, which it stacks or orders in another way, and their names without any prefix."""

    def share(self, their_layers: Mapping[str, nn.Module]) -> None:
        """Give each of our layers the very dict in which the host's layer keeps its parameters.

        So we see every update, cast, move and replacement of a weight, we hold none that the host has dropped, and a
        deep copy computes on the copy's weights.
        """
        if self.rearranged:
            raise CheckpointError(f"stores {next(iter(self.rearranged))} in another order than we do")
        for name, their_name in self.their_names.items():
            path, their_path = name.rpartition(".")[0], their_name.rpartition(".")[0]
            theirs = their_layers[their_path]
            ours = self._layer_like(path, theirs)
            if _shapes_of(ours) != _shapes_of(theirs):
                raise CheckpointError(f"has weights of other shapes in {their_path} than we have")
            if isinstance(ours, nn.GroupNorm) and getattr(theirs, "eps", ours.eps) != ours.eps:
                raise CheckpointError(f"has the epsilon {theirs.eps} in {their_path}, where we have {ours.eps}")
            vars(ours).update(_parameters=theirs._parameters, is_a_hosts=True)

    def _layer_like(self, path: str, theirs: nn.Module) -> nn.Module:
        """Our layer at `path`. A linear one becomes a 1×1 convolution if the host's is one."""
        ours = self.network.get_submodule(path)
        if isinstance(ours, nn.Linear) and isinstance(theirs, nn.Conv2d):
            ours = nn.Conv2d(ours.in_features, ours.out_features, 1, device="meta").eval()
            self.network.set_submodule(path, ours)
        return ours

    def in_our_terms(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Any of the host's tensors, by our names. They are not copied where a view does."""
        ours = {name: tensors[theirs] for name, theirs in self.their_names.items() if theirs in tensors}
        rearranged = {own: tensors[theirs] for theirs, own in self.rearranged.items() if theirs in tensors}
        return ours | mapping.to_ours(rearranged, self._layout)

    @contextlib.contextmanager
    def borrowing(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Inside, the network has these of the host's tensors. A backward pass would come too late for them."""
        replaced: list[tuple[dict[str, Tensor], str, Tensor]] = []
        try:
            for name, tensor in self.in_our_terms(tensors).items():
                path, _, leaf = name.rpartition(".")
                layer = vars(self.network.get_submodule(path))
                slots = layer["_parameters"] if leaf in layer["_parameters"] else layer["_buffers"]
                replaced.append((slots, leaf, slots[leaf]))
                slots[leaf] = tensor.reshape(slots[leaf].shape)
            yield
        finally:
            for slots, leaf, blank in replaced:
                slots[leaf] = blank


def _shapes_of(layer: nn.Module) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in layer.named_parameters(recurse=False)}
