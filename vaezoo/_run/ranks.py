"""What a pass has to agree on with the other processes of a distributed run."""

import torch
import torch.distributed as dist

from .._bands.borders import Borders
from .._chunking import Chunk
from .call import Call
from .request import Request


def borders_of(request: Request) -> Borders:
    group = request.options.group
    latent_rows = request.latent_sides[0]
    # With fewer latent rows than devices there is nothing to share out, and each computes the whole.
    if group is None or dist.get_world_size(group) > latent_rows:
        return Borders(latent_rows)
    return Borders(latent_rows, group, dist.get_rank(group), dist.get_world_size(group))


def in_lockstep(call: Call, chunks: list[Chunk]) -> list[Chunk]:
    """Blocks sharded by FSDP communicate in every chunk, so a rank with a short clip runs spare ones and crops them."""
    if not (dist.is_available() and dist.is_initialized()):
        return chunks
    request = call.request
    meshes = [tensor.device_mesh for tensor in call.layers.tensors if hasattr(tensor, "device_mesh")]
    if not meshes:
        return chunks
    if request.timing.delay(request.direction):  # Later frames would change the earlier ones, so all run one chunk.
        return request.chunks(request.shape[2])
    count = torch.tensor(len(chunks), device=meshes[0].device_type)
    for group in meshes[0].get_all_groups():
        dist.all_reduce(count, dist.ReduceOp.MAX, group)
    while len(chunks) < int(count):
        end = chunks[-1]
        spare = Chunk(end.start + end.frames, request.timing.later(request.direction), first=False, last=True)
        chunks = [*chunks[:-1], end._replace(last=False), spare]
    return chunks
