"""What each process of test_distributed.py runs: `torchrun -m tests.ranks "SCENARIO..." "KIND..."`."""

import copy
import datetime
import functools
import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map

from tests import zoo
from tests.zoo import CAUSAL, close, gradients, latents, least, loss_of, pixels, same_gradients, small, smallest

CUDA = torch.cuda.device_count() >= int(os.environ.get("WORLD_SIZE", 1))
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if CUDA else "cpu")


CASES = ("same", "images", "lengths", "frozen encoder", "latents")


def cases(kinds, names):
    """Each case's model, and the call of each of two ranks."""
    for kind in kinds:
        for case in names[: 5 if kind in ("kl", "wan") else 3]:
            vae = least(kind).to(DEVICE).train()
            if kind == "hunyuan":  # In float32, its norms over whole clips leave some biases little but rounding.
                vae.double()
            if kind == "ltx":  # FSDP cannot shard a scalar, so the manual says to freeze it and leave it out.
                vae.decoder.timestep_scale_multiplier.requires_grad_(False)
            if (case in ("images", "lengths") and not vae.causal) or (case == "same" and vae.causal and kind != "wan"):
                continue
            if case == "frozen encoder":
                vae.encoder.requires_grad_(False)
            frames = {"images": (None, None), "lengths": (1, 17)}.get(case, (9, 9))
            if case == "latents":
                yield vae, [{"latents": latents(vae, 3, latent=(2, 2), seed=n).to(DEVICE)} for n in range(2)]
            else:
                yield vae, [{"x": pixels(vae, frames[n], latent=(2, 2), seed=n).to(DEVICE)} for n in range(2)]


def of_one_process(compute):
    """The tensors that `compute` gives. The first rank alone runs it, and hands them to the others."""
    found = [tree_map(torch.Tensor.cpu, compute()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(found)
    return tree_map(lambda tensor: tensor.to(DEVICE), found[0])


def mean_gradients(vae, calls):
    for call in calls:
        (loss_of(*vae(**call)) / len(calls)).backward()
    return gradients(vae)


def compare(wrap, kinds, backward=torch.Tensor.backward, names=CASES):
    """Two steps, since DDP notices an unused weight only in the second."""
    for vae, calls in cases(kinds, names):
        alone = copy.deepcopy(vae)
        expected = of_one_process(functools.partial(mean_gradients, alone, calls))
        model = wrap(vae)
        for _ in range(2):
            model.zero_grad()
            backward(loss_of(*model(**calls[dist.get_rank()])))
        found = {
            key: grad.full_tensor() if hasattr(grad, "full_tensor") else grad for key, grad in gradients(vae).items()
        }
        zeros = {key: torch.zeros_like(weight) for key, weight in alone.named_parameters()}  # For an idle encoder.
        same_gradients(zeros | found, zeros | expected)


def ddp(kinds):
    compare(DistributedDataParallel, kinds)


def fsdp(kinds):
    from torch.distributed.fsdp import fully_shard

    def by_block(vae):
        scalars = {weight for weight in vae.parameters() if weight.ndim == 0}
        for module in reversed(list(vae.modules())):
            if type(module).__name__ in ("Residual", "Upsample", "Encoder", "Decoder"):
                fully_shard(module, ignored_params=scalars)
        return fully_shard(vae, ignored_params=scalars)

    compare(fully_shard, [kind for kind in kinds if kind in ("kl", "wan")])
    compare(lambda vae: by_block(vae.set_checkpointing(True)), kinds)


def budgets(kinds):
    """The backward pass runs the chunks again, and the ranks have clips of different lengths."""
    from torch.distributed.fsdp import fully_shard

    def bounded(wrap):
        def wrapped(vae):
            x = pixels(vae, 17, latent=(2, 2))
            shapes = {"encode": x.shape, "decode": vae.latent_shape(x.shape)}
            budget = max(smallest(vae, *pair, backward=True) for pair in shapes.items())
            assert vae.explain("decode", shapes["decode"], budget, backward=True).extra_work
            vae._max_memory = budget
            return wrap(vae)

        return wrapped

    for wrap in (DistributedDataParallel, fully_shard):
        for kind in kinds:
            compare(bounded(wrap), [kind], names=["lengths" if kind in CAUSAL else "same"])


def accelerate(kinds):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=not CUDA)
    compare(accelerator.prepare, kinds, accelerator.backward)


def together(kinds):
    """Checkpointing, compiling, DDP and bfloat16 autocast, against the same without DDP in one process.

    Two ways of rounding to bfloat16 put these gradients a twentieth apart, so only the output is compared with that of
    the uncompiled model. test_compiling.py compares the gradients in float32.
    """
    for kind in kinds:
        plain = least(kind).to(DEVICE).train()
        vae = copy.deepcopy(plain).set_checkpointing(True).compile(fullgraph=True, backend="aot_eager")
        # For clips the decoder alone, which is half the compiling, and still a first and a later chunk in Wan.
        name, make = ("latents", latents) if vae.causal else ("x", pixels)
        calls = [{name: make(vae, 2, batch=1, seed=n).to(DEVICE)} for n in range(2)]
        for call in calls:
            with torch.autocast(DEVICE.type, torch.bfloat16):
                result = vae(**call)
                close(result[0].float(), plain(**call)[0].float(), 0.05)
            (loss_of(*result) / 2).backward()
        expected, model = gradients(vae), DistributedDataParallel(vae)
        for _ in range(2):
            model.zero_grad()
            with torch.autocast(DEVICE.type, torch.bfloat16):
                recon, posterior = model(**calls[dist.get_rank()])
            assert recon.dtype == torch.bfloat16
            loss_of(recon, posterior).backward()
        same_gradients(gradients(vae), expected)


@torch.no_grad()
def rows(kinds):
    """One picture over all ranks: uneven shares, shares thinner than a halo, and fewer rows than ranks."""
    group = dist.group.WORLD
    for kind in kinds:
        vae = small(kind).to(DEVICE)
        for height, options in [(5, {"wrap": "both"}), (7, {"max_memory": "2MiB"}), (2, {})]:
            for direction, make in (("encode", pixels), ("decode", latents)):
                x = make(vae, batch=1, latent=(height, 3)).to(DEVICE)
                run = functools.partial(zoo.call, vae, direction, x, **options)
                close(run(group=group), of_one_process(run))
        z = latents(vae, 3, batch=1, latent=(5, 24)).to(DEVICE)
        region = (*[slice(-2, None)] * (z.ndim - 4), slice(7, 12), slice(20, 31))
        whole = of_one_process(functools.partial(vae.decode, z))
        close(vae.decode(z, group=group, region=region), whole[(..., *region)])
        if kind in CAUSAL:
            z = latents(vae, latent=(5, 3)).to(DEVICE)
            whole = of_one_process(functools.partial(vae.decode, z))
            head, cache = vae.decode_step(z[:, :, :3], {}, group=group)
            assert max(entry.shape[-2] for entry in cache.values()) < 5 * vae.spatial_factor
            close(torch.cat([head, vae.decode_step(z[:, :, 3:], cache, last=True, group=group)[0]], 2), whole)
            close(torch.cat(list(vae.decode_stream(z, group=group)), 2), whole)


if __name__ == "__main__":
    if CUDA:
        torch.cuda.set_device(DEVICE)
        torch.backends.cudnn.allow_tf32 = False
    dist.init_process_group("nccl" if CUDA else "gloo", timeout=datetime.timedelta(minutes=4))
    for scenario in sys.argv[1].split():
        globals()[scenario](sys.argv[2].split())
        dist.barrier()
        print(f"{scenario} passed", flush=True)
    dist.destroy_process_group()
