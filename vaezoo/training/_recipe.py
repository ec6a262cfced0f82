"""The run of `vaezoo finetune`. `args` has the command's options."""

import collections
import contextlib
import functools
import json
import math
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import tqdm

from .._atomic import replacing, sweep
from .._errors import MediaError, PrecisionError, UsageError
from .._loading import create, load
from .._run.network import HALVES
from .._saving import save
from ..data import _pixels, _sources
from ..data._media import VIDEOS
from . import _state
from ._crops import Crops
from ._loss import Loss
from ._validation import validate

FIXED_SETTINGS = (
    "model", "like", "fresh", "decoder_only", "batch_size", "accumulate", "size", "frames", "augment", "lr", "loss",
    "kl_weight", "bf16", "seed", "perceptual", "perceptual_weight", "adversarial", "adversarial_start", "ema",
)  # fmt: skip
"""A run resumes only with the same values of these."""
DISCRIMINATOR_RATE = 2e-4
"""It starts from random weights, so the small rate of a fine-tune would not do."""
PICTURE = "validation.png"
_ENDINGS_OF_FORMAT_1 = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", *VIDEOS} - {".mpg", ".mpeg"}


class Run:
    def __init__(self, args: Namespace, device: torch.device, rank: int, world: int) -> None:
        self.args, self.device, self.rank, self.world, self._named = args, device, rank, world, set[str]()
        state = _state.load(args.out / "state.pt")
        args.perceptual = args.perceptual or (state["settings"]["perceptual"] if state else "dino")
        self.settings = {key: getattr(args, key) for key in FIXED_SETTINGS} | {"processes": world}
        self._find_files(state)

        torch.manual_seed(args.seed)
        self.vae = create(args.model).to(device) if args.fresh else load(args.model, device=device, like=args.like)
        self.frames, channels = args.frames if self.vae.causal else 1, self.vae.pixel_channels
        shape = (1, channels, *[self.frames] * self.vae.causal, args.size, args.size)
        self.vae.latent_shape(shape)  # Refuses a size that the model cannot take.
        for name, weight in self.vae.named_parameters():
            weight.requires_grad_(not (args.decoder_only and name.partition(".")[0] in HALVES["encode"]))
        weights = {"perceptual_weight": args.perceptual_weight, "pixel": args.loss, "kl_weight": args.kl_weight}
        self.loss = Loss(args.perceptual, args.adversarial, channels=channels, **weights).to(device)
        self.parts = self._parts()
        for name, part in self.parts.items() if state else ():
            part.load_state_dict(state[name])  # type: ignore[index]
        self.step: int = state["step"] if state else 0
        self.metrics: list[dict[str, float]] = state["metrics"] if state else []
        if args.steps < self.step:
            raise UsageError(f"{args.out} has done {self.step} steps already, which is more than --steps {args.steps}.")
        self.vae.set_checkpointing(args.checkpointing)
        if args.compile:
            self.vae.compile()

    def train(self) -> None:
        args, passes = self.args, self.args.accumulate * self.world
        wrap: Any = nn.parallel.DistributedDataParallel if self.world > 1 else lambda module: module
        self._model, self._adversarial_loss = wrap(self.vae), wrap(self.loss) if args.adversarial else self.loss
        crops = Crops(
            self.files, self.vae.pixel_channels, args.size, self.frames, args.batch_size, args.seed, args.augment
        )
        numbers = range(self.step * passes + self.rank, args.steps * passes, self.world)
        batches = zip(numbers, torch.utils.data.DataLoader(crops, None, sampler=numbers, num_workers=args.workers))
        if self.rank == 0:
            sweep(args.out)
            self._validate({}) if not self.step else self._write_metrics()
        totals, since = collections.Counter[str](), 0
        with tqdm(initial=self.step, total=args.steps, unit="step", disable=self.rank > 0, mininterval=1) as bar:
            while self.step < args.steps:
                terms = self._take_step(batches)
                totals.update(terms)  # type: ignore[arg-type]
                since += 1
                bar.set_postfix(loss=f"{terms['loss']:.4f}", refresh=False)
                bar.update()
                if self.rank == 0 and (self.step % args.save_every == 0 or self.step == args.steps):
                    self._save({name: total / since for name, total in totals.items()})
                    totals, since = collections.Counter[str](), 0

    def _find_files(self, state: dict[str, Any] | None) -> None:
        args = self.args

        def listed(folder: Path) -> tuple[list[Path], _sources.Sources]:
            found, own = _sources.find(folder, args.out), (args.out / PICTURE).resolve()
            for path, reason in found.ignored.items():
                if "plug-in" in reason:
                    self._name_once(path, reason)
            return sorted(path for path in found.files if path.name != PICTURE or path.resolve() != own), found

        def split(files: list[Path]) -> tuple[list[Path], list[Path]]:
            held = listed(args.validation)[0] if args.validation else files[::10][:8]
            return sorted(set(files) - set(held)) or files, held

        files, found = listed(args.data)
        if not files:
            raise MediaError(f"{args.data}: holds no picture or clip that can be read.")
        if any(path.suffix.lower() in VIDEOS for path in files):
            _pixels.videos()  # A missing extra should show now.
        self.files, self.held = split(files)
        self.sources = {found.name(path): path.stat().st_size if path.exists() else 0 for path in self.files}
        if state is not None:
            count = len(split([path for path in files if path.suffix.lower() in _ENDINGS_OF_FORMAT_1])[0])
            _state.require_same_run(args.out / "state.pt", state, self.settings | {"files": count}, self.sources)

    def _parts(self) -> dict[str, Any]:
        """All that has a state, by its key in the state file."""
        weights = [weight for weight in self.vae.parameters() if weight.requires_grad]
        optimizer = functools.partial(torch.optim.AdamW, weight_decay=0, fused=True)
        parts = {"model": self.vae, "optimizer": optimizer(weights, self.args.lr, (0.9, 0.99))}
        if (discriminator := self.loss.discriminator) is not None:
            parts["discriminator"] = discriminator
            parts["discriminator_optimizer"] = optimizer(discriminator.parameters(), DISCRIMINATOR_RATE, (0.5, 0.9))
        if self.args.ema is not None:
            parts["average"] = AveragedModel(self.vae, multi_avg_fn=get_ema_multi_avg_fn(self.args.ema))
        return parts

    def _take_step(self, batches: Any) -> dict[str, float]:
        """Returns the mean terms of the loss."""
        args, terms = self.args, collections.Counter[str]()
        adversarial = bool(args.adversarial) and self.step >= args.adversarial_start
        self.vae.train()
        self.parts["optimizer"].param_groups[0]["lr"] = _learning_rate(self.step, args)
        for part in range(args.accumulate):
            number, (x, failures) = next(batches)
            for path, cause in failures.items():
                self._name_once(path, cause)
            if x is None:
                raise MediaError(f"{args.data}: holds no picture or clip that can be read.")
            torch.manual_seed(hash((args.seed, number)) % 2**63)  # So nothing random has to be saved.
            loss = self._backward(
                (x if self.vae.causal else x[:, :, 0]).to(self.device), adversarial, part == args.accumulate - 1
            )
            terms.update(
                {name: float(term) / args.accumulate for name, term in {"loss": loss, **self.loss.terms}.items()}
            )
        for optimizer in (self.parts[name] for name in ("optimizer", "discriminator_optimizer")[: 1 + adversarial]):
            if not nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0).isfinite():
                raise PrecisionError(
                    f"the gradient is not finite at step {self.step + 1}. The last saved state is kept."
                )
            optimizer.step()
            optimizer.zero_grad()
        if "average" in self.parts:
            self.parts["average"].update_parameters(self.vae)
        self.step += 1
        return dict(terms)

    def _backward(self, x: Tensor, adversarial: bool, synchronises: bool) -> Tensor:
        loss_of = self._adversarial_loss if adversarial else self.loss
        with contextlib.ExitStack() as stack:
            for module in (self._model, loss_of):
                if not synchronises and isinstance(module, nn.parallel.DistributedDataParallel):
                    stack.enter_context(module.no_sync())
            if self.args.compile and self.args.adversarial:  # The balance goes backward through the graph twice more.
                stack.enter_context(torch._functorch.config.patch(donated_buffer=False))
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.args.bf16):
                # The clamp would stop the gradient of every pixel that overshoots.
                y, posterior = self._model(x, sample_posterior=True, clamp=False)
                loss = loss_of(y, x, posterior, model=self.vae, adversarial=adversarial)
            (loss / self.args.accumulate).backward()
        return loss.detach()

    def _result(self) -> Any:
        return self.parts["average"].module if "average" in self.parts else self.vae

    def _save(self, terms: dict[str, float]) -> None:
        """The state comes last, so that a finished state implies all the rest."""
        save(self._result(), self.args.out / "model.safetensors")
        self._validate(terms)
        state = {"step": self.step, "settings": self.settings, "sources": self.sources, "metrics": self.metrics}
        _state.save(self.args.out / "state.pt", state | {name: part.state_dict() for name, part in self.parts.items()})

    def _validate(self, terms: dict[str, float]) -> None:
        picture = self.args.out / PICTURE
        scores = validate(self._result().eval(), self.held, self.frames, self.loss.perceptual, picture, self._name_once)
        training = {name if name == "loss" else f"{name}_term": value for name, value in terms.items()}
        self.metrics.append({"step": self.step, **scores, **training})
        self._write_metrics()
        if scores:
            tqdm.write(f"step {self.step}: validation PSNR {scores['psnr']:.2f} dB")

    def _write_metrics(self) -> None:
        with replacing(self.args.out / "metrics.jsonl") as temporary:
            temporary.write_text("".join(json.dumps(line) + "\n" for line in self.metrics))

    def _name_once(self, path: object, cause: str) -> None:
        if str(path) not in self._named:
            self._named.add(str(path))
            tqdm.write(f"left out: {path}: {cause}", sys.stderr)


def _learning_rate(step: int, args: Namespace) -> float:
    warmup = min(1.0, (step + 1) / min(100, args.steps / 10))
    return args.lr * warmup * (1 + math.cos(math.pi * step / args.steps)) / 2
