"""The run of `vaezoo finetune`. `args` has the command's options."""

import collections
import contextlib
import functools
import hashlib
import math
import os
import sys
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel
from tqdm import tqdm

from .._autoencoder import Autoencoder
from .._errors import CheckpointError, MediaError, PrecisionError, UsageError
from .._kernels.torch_private import keeping_compiled_buffers
from .._loading import BOTH_HALVES, architecture_of, create, load, require_halves
from .._registry import RECORDS
from .._run.model import HALVES
from .._saving import save
from ..data import _fingerprints
from . import _settings, _state
from ._crops import Crops
from ._files import Files
from ._loss import Loss
from ._outputs import Outputs
from ._statistics import with_measured_statistics
from ._validation import Diverged, validate

DISCRIMINATOR_RATE = 2e-4
"""It starts from random weights, so the small rate of a fine-tune would not do."""
MEASURED_BATCHES = 16
"""The latent statistics of a fresh model are those of this many batches."""


class Run:
    """Building one checks all that can be checked, and writes nothing."""

    def __init__(self, args: Namespace, device: torch.device, rank: int, world: int) -> None:
        _settings.check(args)
        self.args, self.device, self.rank, self.world, self._named = args, device, rank, world, set[str]()
        self.outputs = Outputs(args.out)
        state, why_not_resumed = self._stored_state()
        self._find_files(state)
        self.outputs.refuse_inputs(self.files.training + self.files.held, [args.model])
        if state is None:
            self.outputs.refuse_others(None, why_not_resumed, args.force)

        torch.manual_seed(args.seed)
        self.vae, self.start = _first_model(args, device)
        args.frames = args.frames or self.vae.arch.timing.next_safe(9)
        self.frames, channels = args.frames if self.vae.causal else 1, self.vae.pixel_channels
        shape = (1, channels, *[self.frames] * self.vae.causal, args.size, args.size)
        self.vae.latent_shape(shape)  # Refuses a size that the model cannot take.
        self._describe(state)
        if state is not None:
            why_not_resumed = self._difference_from(state)
            self.outputs.refuse_others(None if why_not_resumed else state, why_not_resumed, args.force)
            if why_not_resumed:
                self._find_files(state := None)
                self._describe(state)

        for name, weight in self.vae.named_parameters():
            weight.requires_grad_(not (args.decoder_only and name.partition(".")[0] in HALVES["encode"]))
        weights = {"perceptual_weight": args.perceptual_weight, "pixel": args.loss, "kl_weight": args.kl_weight}
        self.loss = Loss(self.settings["perceptual"], args.adversarial, channels=channels, **weights).to(device)
        self.parts = self._parts()
        for name, part in self.parts.items() if state else ():
            part.load_state_dict(state[name])  # type: ignore[index]
        self.step: int = state["step"] if state else 0
        self.metrics: list[dict[str, float]] = state["metrics"] if state else []
        if args.steps < self.step:
            raise UsageError(f"{args.out} has done {self.step} steps already, which is more than --steps {args.steps}.")
        self._saved_model = self.outputs.saved_model()
        self._lacks_last_model = bool(
            state and state["saved_models"] and state["saved_models"][-1] != self._saved_model
        )
        self.crops = Crops(
            self.files.training, channels, args.size, self.frames, args.batch_size, args.seed, args.augment
        )
        self.vae.set_checkpointing(args.checkpointing)
        if args.max_memory is not None:  # Refuses a budget that a step would exceed.
            batch = (math.ceil(args.batch_size / self.frames), *shape[1:])
            self.vae.estimate_memory("encode", batch, args.max_memory, backward=not args.decoder_only)
            self.vae.estimate_memory("decode", self.vae.latent_shape(batch), args.max_memory, backward=True)
        if args.compile:
            self.vae.compile()

    def train(self) -> None:
        args, passes = self.args, self.args.accumulate * self.world
        wrap: Any = nn.parallel.DistributedDataParallel if self.world > 1 else lambda module: module
        self._model, self._adversarial_loss = wrap(self.vae), wrap(self.loss) if args.adversarial else self.loss
        numbers = range(self.step * passes + self.rank, args.steps * passes, self.world)
        batches = zip(numbers, torch.utils.data.DataLoader(self.crops, None, sampler=numbers, num_workers=args.workers))
        if self.rank == 0:
            if self._lacks_last_model:  # The run was killed between writing its state and its model.
                save(self._finished_model(), self.outputs.model)
                self._saved_model = self.outputs.saved_model()
            self.outputs.write_report(self.metrics, None if self.step else self._validate({}))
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

    def _stored_state(self) -> tuple[dict[str, Any] | None, str | None]:
        """The state in OUT, or what is wrong with it."""
        try:
            return _state.load(self.outputs.state), None
        except CheckpointError as error:
            return None, str(error).removeprefix(f"{self.outputs.state}: ").rstrip(".")

    def _find_files(self, state: dict[str, Any] | None) -> None:
        self.files = Files(self.args, self.outputs.picture, state, self._name_once)

    def _describe(self, state: dict[str, Any] | None) -> None:
        """All by which a later call knows this run."""
        args = self.args
        self.settings: dict[str, Any] = {key: getattr(args, key) for key in _settings.FIXED} | {
            "model": os.path.basename(os.path.abspath(args.model)),
            "perceptual": args.perceptual or (state["settings"]["perceptual"] if state else "dino"),
            "processes": self.world,
        }
        self.records = self.files.records(state or {})

    def _difference_from(self, state: dict[str, Any]) -> str | None:
        settings = self.settings | {"files": self.files.count_in_format_1()}
        if difference := _state.difference(state, settings, self.start, self.records):
            return difference
        shapes = [{name: t.shape for name, t in weights.items()} for weights in (state["model"], self.vae.state_dict())]
        return None if shapes[0] == shapes[1] else f"is of a run on a model of other shapes than {self.args.model}"

    def _parts(self) -> dict[str, Any]:
        """All that has a state, by its key in the state file."""
        weights = [weight for weight in self.vae.parameters() if weight.requires_grad]
        optimizer = functools.partial(torch.optim.AdamW, weight_decay=0, fused=True)
        parts = {"model": self.vae, "optimizer": optimizer(weights, self.args.lr, (0.9, 0.99))}
        if (discriminator := self.loss.discriminator) is not None:
            parts["discriminator"] = discriminator
            parts["discriminator_optimizer"] = optimizer(discriminator.parameters(), DISCRIMINATOR_RATE, (0.5, 0.9))
        if self.args.ema is not None:
            parts["average"] = AveragedModel(self.vae, multi_avg_fn=functools.partial(_update_average, self.args.ema))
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
                stack.enter_context(keeping_compiled_buffers())
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.args.bf16):
                # The clamp would stop the gradient of every pixel that overshoots.
                y, posterior = self._model(x, sample_posterior=True, clamp=False, max_memory=self.args.max_memory)
                loss = loss_of(y, x, posterior, model=self.vae, adversarial=adversarial)
            (loss / self.args.accumulate).backward()
        return loss.detach()

    def _result(self) -> Autoencoder:
        return (self.parts["average"].module if "average" in self.parts else self.vae).eval()

    def _finished_model(self) -> Autoencoder:
        if not self.args.fresh:
            return self._result()
        batches = (self.crops[number][0] for number in range(MEASURED_BATCHES))
        pixels = ((x if self.vae.causal else x[:, :, 0]).to(self.device) for x in batches if x is not None)
        return with_measured_statistics(self._result(), pixels)

    def _save(self, terms: dict[str, float]) -> None:
        """Nothing is written before the weights have proved sound. The state comes first, and vouches for the rest."""
        picture, model = self._validate(terms), self._finished_model()
        saved_models = [self._saved_model, _fingerprints.of_weights(model.state_dict())]
        state = {"step": self.step, "settings": self.settings, "start": self.start, "metrics": self.metrics}
        state |= {"saved_models": saved_models, "keeps_masks": self.files.keeps_masks, **self.records}
        _state.save(self.outputs.state, state | {name: part.state_dict() for name, part in self.parts.items()})
        save(model, self.outputs.model)
        self._saved_model = saved_models[-1]
        self.outputs.write_report(self.metrics, picture)

    def _validate(self, terms: dict[str, float]) -> Tensor | None:
        """Adds a line to the metrics, and returns the picture of the results."""
        try:
            if not all(tensor.isfinite().all() for tensor in self.vae.state_dict().values()):
                raise Diverged
            scores, picture = validate(
                self._result(), self.files.held, self.frames, self.loss.perceptual, self._name_once
            )
        except Diverged:
            raise PrecisionError(
                f"the weights or their results are not finite at step {self.step}. The last saved state and model "
                "are kept."
            ) from None
        training = {name if name == "loss" else f"{name}_term": value for name, value in terms.items()}
        self.metrics.append({"step": self.step, **scores, **training})
        if scores:
            tqdm.write(f"step {self.step}: validation PSNR {scores['psnr']:.2f} dB")
        return picture

    def _name_once(self, path: object, cause: str) -> None:
        if str(path) not in self._named:
            self._named.add(str(path))
            tqdm.write(f"left out: {path}: {cause}", sys.stderr)


def _first_model(args: Namespace, device: torch.device) -> tuple[Autoencoder, str]:
    """The model that the run starts from, and what a later call knows it by."""
    if not args.fresh:
        vae = load(args.model, device=device, like=args.like)
        require_halves(args.model, BOTH_HALVES, present=[h for h in BOTH_HALVES if getattr(vae, h) is not None])
        return vae, _fingerprints.of_weights(vae.state_dict())
    # Random weights may differ between machines, so a fresh model is known by its name or its config.
    if args.model in RECORDS:
        return create(args.model).to(device), args.model
    arch = architecture_of(args.model, args.like)
    return arch.build().to(device), hashlib.sha256(repr(arch).encode()).hexdigest()


@torch.no_grad()
def _update_average(decay: float, averages: list[Tensor], weights: list[Tensor], updates: Tensor | int) -> None:
    """The decay warms up, or a short run's average would stay near the weights that it began with."""
    share = 1 - min(decay, (1 + int(updates)) / (10 + int(updates)))
    for average, weight in zip(averages, weights):
        average.lerp_(weight, share)


def _learning_rate(step: int, args: Namespace) -> float:
    warmup = min(1.0, (step + 1) / min(100, args.steps / 10))
    return args.lr * warmup * (1 + math.cos(math.pi * step / args.steps)) / 2
