"""LoRA through PEFT."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import vaezoo
from tests.zoo import FAMILIES, cases, close, latents, loss_of, pixels, small, smallest


def with_lora(vae):
    kinds = (torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.Linear)
    targets = [name for name, m in vae.named_modules() if isinstance(m, kinds) and getattr(m, "groups", 1) == 1]
    return get_peft_model(vae, LoraConfig(r=2, target_modules=targets))


@pytest.mark.parametrize(("kind", "frames"), cases([*((kind, 9) for kind in FAMILIES), ("wan", None), ("ltx", None)]))
@pytest.mark.quick_cases("kl")
def test_lora_trains_and_merges(kind, frames, tmp_path):
    vae = small(kind).set_checkpointing(True)
    x, z = pixels(vae, frames), latents(vae, frames and 3)
    before, model = vae(x)[0].detach(), with_lora(vae)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.Adam(trained, 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(*model(x)).backward()
        assert all(p.grad is not None for p in trained)
        optimizer.step()
    with torch.no_grad():
        after = model(x)[0]
        assert (after - before).abs().max() > 0.01
        close(vae.decode(z, max_memory=smallest(vae, "decode", z.shape)), vae.decode(z))
        with pytest.raises(vaezoo.CheckpointError, match="adapters"):
            vaezoo.save(model, tmp_path / "vae")
        vaezoo.save(model.merge_and_unload(), tmp_path / "vae")
        close(vaezoo.load(tmp_path / "vae")(x)[0], after, 1e-4)
