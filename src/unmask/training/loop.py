"""The training loop."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import torch

from unmask.data.canvas import Canvas
from unmask.data.windows import training_batches
from unmask.errors import UnmaskError
from unmask.model import Model
from unmask.networks.hardware import compiled, mixed_precision, recomputed, seed_step, select_attention_backends
from unmask.networks.pretrained.base import Pretrained
from unmask.networks.pretrained.lora import add_adapters
from unmask.recipes.sections import DENOISER
from unmask.serialization import model_directory
from unmask.training import spreading
from unmask.training.budget import RunState, StageState, rate_factor
from unmask.training.checkpoint import checkpoint_tensors, restore, write_checkpoint
from unmask.training.data import TrainingData
from unmask.training.interrupts import deferred_interrupt
from unmask.training.optimizer import make_optimizers
from unmask.training.report import Observer, Validation, write_metrics, write_plot
from unmask.training.run_directory import RunDirectory
from unmask.training.samples import show_samples
from unmask.training.team import Team
from unmask.training.trackers import Tracker

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 30
VALIDATIONS = 10
LONGEST_GAP_SECONDS, LONGEST_GAP_STEPS = 60, 1000
# Validating and saving each take at most one part in this many of a run.
OVERHEAD_RATIO = 20
PASSES_BETWEEN = 3
TRACKED = ("train", "held_out", "unigram", "tokens", "seconds")


@dataclass(frozen=True)
class Run:
    model: Model
    data: TrainingData
    state: RunState
    directory: RunDirectory
    observer: Observer
    team: Team
    render_card: Callable[[], bytes]
    is_sharded: bool = False
    tracker: Tracker | None = None


def run_stages(run: Run, is_new: bool) -> None:
    """Train what is left of the budget. From the first save on, `run.directory` loads and can be resumed."""
    state, denoiser = run.state, run.model.parts.denoiser
    if (rank := run.model.recipe.training.lora) and isinstance(denoiser, Pretrained):
        add_adapters(denoiser.model, rank)
    origin = time.monotonic() - state.seconds
    with deferred_interrupt() as interrupt:
        stage = _StageRun(run, origin)
        if is_new:
            stage.save(everything=True)
        elif state.stage.is_reopened:
            state.stage.is_reopened = False
            stage.save()
        else:
            restore(run.directory.path, stage.network, stage.objective, stage.optimizers)
        while True:
            stage.run(interrupt)
            if state.finished:
                return
            state.stage = stage.following()
            stage = _StageRun(run, origin)
            stage.save()


class _StageRun:
    """Whatever decides its course comes from the whole team, so that every process takes the same one."""

    def __init__(self, run: Run, origin: float) -> None:
        model, data, state = self.model, self.data, self.state = run.model, run.data, run.state
        self.directory = run.directory
        self.team = run.team
        self.origin = origin
        self.tracker = run.tracker
        self.render_card = run.render_card
        self.observer = run.observer if run.team.leads else Observer()
        stages = model.recipe.stages
        self.stage, self.is_last = stages[state.stage.index], state.stage.index == len(stages) - 1
        self.config = model.recipe.training_for(self.stage)
        shares = [stage.share for stage in stages]
        self.end = state.stage.end or state.budget.total * (sum(shares[: state.stage.index + 1]) / sum(shares))
        if state.budget.steps:
            self.end = int(self.end)
        self.end = min(self.end, state.stage.limit or self.end)
        own = [stage.share * (stage.network == self.stage.network) for stage in stages]
        self.part = sum(own[: state.stage.index]) / sum(own), sum(own[: state.stage.index + 1]) / sum(own)
        self.network, self.is_denoiser = model.parts.networks[self.stage.network], self.stage.network == DENOISER
        self.objective = model.parts.objective(self.stage, torch.from_numpy(data.counts), model.sampler)
        self.lead = self.is_denoiser and model.parts.denoiser.shifted
        if run.is_sharded and self.is_denoiser:
            spreading.shard(model.parts.denoiser, self.team)
        self.optimizers = make_optimizers(self.network, self.config)
        self.batch_tokens = self.config.batch_tokens or 1024
        self.held_out = data.held_out_batches(
            model.parts.context, self.config.held_out_tokens or 4096, self.batch_tokens, self.lead
        )
        self.loss_sum, self.loss_count = torch.zeros((), device=model.device), 0
        self.next_save = self._clock() + CHECKPOINT_SECONDS

    def _clock(self) -> float:
        return self.team.most(time.monotonic() - self.origin)

    def run(self, interrupt: threading.Event) -> None:
        state, parts = self.state, self.model.parts
        seed = state.seed + (self.part[0] > 0)  # a network's second stage does not repeat its first batches
        batches = training_batches(
            self.data.train,
            parts.tokenizer.specials,
            parts.context,
            self.batch_tokens,
            seed,
            state.stage.step * self.config.accumulation * self.team.size + self.team.rank,
            self.lead,
            self.team.size,
        )
        prepared = spreading.replicated(self.objective, self.team)
        layers = parts.denoiser.blocks() if self.is_denoiser else []
        with recomputed(layers * self.config.checkpointing), compiled(layers * bool(self.config.compile)):
            while (factor := self._rate_factor()) > 0:
                try:
                    self._step(prepared, list(islice(batches, self.config.accumulation)), factor)
                except torch.OutOfMemoryError:
                    smaller = f"--overwrite --set training.batch_tokens={self.batch_tokens // 2}"
                    raise UnmaskError(f"{self.model.device} ran out of memory. Try {smaller}.") from None
                if self.team.most(interrupt.is_set()):
                    self.save(weights=self._validate(with_samples=False))
                    raise KeyboardInterrupt
                if self._validation_is_due():
                    self._checkpoint_with_validation()
                elif state.seconds >= self.next_save:
                    self.save()
        state.finished = self.is_last
        self.save(weights=self._validate(with_samples=True))
        self._replace_previous_model_if_trained()
        if state.stage.plateau is not None and state.stage.index == self.model.recipe.final_stage:
            log.info("Stopped early: the held-out figure had stopped improving. More data would help more than time.")

    def following(self) -> StageState:
        """The next stage. Another network's builds on the weights that were saved, and so does one after a plateau,
        which is also shortened in proportion."""
        state, stage = self.state, self.state.stage
        following = StageState(index=stage.index + 1, began=state.spent, validated=state.spent, tokens=state.tokens)
        if stage.plateau is not None or self.model.recipe.stages[following.index].network != self.stage.network:
            self._read_best()
        if stage.plateau is not None:
            share = self.model.recipe.stages[following.index].share / self.stage.share
            following.limit = state.spent + (state.spent - stage.began) * max(share, 0.5)
        return following

    def _read_best(self) -> None:
        if not any(map(spreading.is_sharded, self.network.parameters())):
            model_directory.read_network(self.stage.network, self.network, self.directory.path)
        else:
            # Any remote code of this model is already running.
            best = model_directory.open_parts(self.directory.path, trust_remote_code=True).denoiser.state_dict()
            for name, weight in self.network.named_parameters():
                weight.data.copy_(spreading.sharded_like(best[name], weight))
        self.team.wait()

    def _rate_factor(self) -> float:
        self.state.seconds = self._clock()
        # The last validation and save come out of the budget too.
        reserve = self.state.stage.validation_cost if self.state.budget.minutes else 0
        factor = rate_factor(self.state, self.end - reserve, self.stage.max_steps, self.part)
        return max(factor, 0.01) if self.is_last and not self.state.stage.step else factor

    def _step(self, objective: torch.nn.Module, batches: list[Canvas], factor: float) -> None:
        state, team = self.state, self.team
        if not objective.training or not self.objective.training or not self.network.training:
            objective.train()
        sizes = [int(batch.free.sum()) for batch in batches]
        total = int(team.total(sum(sizes)))
        for turn, (batch, size) in enumerate(zip(batches, sizes, strict=True)):
            # Noise and dropout follow from the numbers of the step and the batch. So a resumed run equals an unbroken
            # one, and several processes equal one that adds up as many batches.
            number = turn * team.size + team.rank
            generator = seed_step(hash((state.seed, state.step, *[number] * bool(number))), self.model.device)
            # Gradient checkpointing repeats the forward pass inside `backward`, and needs the same attention backend.
            with (
                select_attention_backends(self.model.device),
                spreading.gradients_kept_local(objective, turn < len(batches) - 1),
            ):
                with mixed_precision(self.model.device):
                    loss = objective(batch, generator) * (size / max(1, total))
                (loss * team.size).backward()  # the team's gradients are averaged
            self.loss_sum += loss.detach()
        team.average(self.objective.statistics().values())
        if self.config.clip:
            spreading.clip_gradients(self.network.parameters(), self.config.clip)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * factor
            optimizer.step()
            optimizer.zero_grad()
        self.loss_count += 1
        state.step += 1
        state.stage.step += 1
        state.tokens += total * self.is_denoiser
        state.seconds = self._clock()
        self.observer.stepped(state)

    def _validation_is_due(self) -> bool:
        state, stage = self.state, self.state.stage
        gap = min(state.budget.total / VALIDATIONS, LONGEST_GAP_STEPS if state.budget.steps else LONGEST_GAP_SECONDS)
        # Left to right, a network can learn a small set by heart within a few passes.
        if self.model.recipe.reads_in_order and state.tokens - stage.tokens >= PASSES_BETWEEN * self.data.train.total:
            gap = 0
        gap = max(gap, 25 if state.budget.steps else OVERHEAD_RATIO * stage.validation_cost or 1)
        return self.is_denoiser and state.spent - stage.validated >= gap and self.end - state.spent > gap / 2

    def _checkpoint_with_validation(self) -> None:
        started, stage = self._clock(), self.state.stage
        is_best, stage.tokens = self._validate(with_samples=True), self.state.tokens
        stage.note(float(self.state.metrics[-1]["held_out"]), self.state.spent, self.config.patience)
        self.save(weights=is_best)
        stage.validation_cost = self._clock() - started
        self._replace_previous_model_if_trained()

    def _replace_previous_model_if_trained(self) -> None:
        """After a validation's save: publish a pending run if none of its networks is still to be trained."""
        remaining_stages = self.model.recipe.stages[self.state.stage.index :]
        is_last_network = all(stage.network == self.stage.network for stage in remaining_stages)
        if self.directory.is_pending and is_last_network and (self.state.stage.step > 0 or self.state.finished):
            self.team.led(self.directory.replace_previous_model)
            self.directory.is_pending = False

    @torch.no_grad()
    def _validate(self, with_samples: bool) -> bool:
        """Measure on held-out text, always with the same masks, and return whether this is the best so far."""
        state, generator = self.state, torch.Generator().manual_seed(0)
        self.objective.eval()
        with torch.compiler.set_stance("force_eager"):
            with mixed_precision(self.model.device):
                nats, counts = zip(*(self.objective.held_out(batch, generator) for batch in self.held_out), strict=True)
            held_out = self.team.total(sum(nats) / max(1, sum(counts))) / self.team.size
            if not math.isfinite(held_out):
                raise self._diverged()
            samples = (
                show_samples(self.model, self.data, self.stage, state.step) if with_samples and self.is_denoiser else []
            )
        if fault := self.objective.fault():
            log.warning("%s.", fault)
        is_best = state.stage.best is None or held_out < state.stage.best
        if is_best:
            state.stage.best = held_out
        state.seconds = self._clock()
        row: dict[str, str | int | float] = {"stage": self.stage.objective, "step": state.step, "tokens": state.tokens}
        row |= {
            "seconds": round(state.seconds, 2),
            "train": self.team.total(float(self.loss_sum)) / max(1, self.loss_count),
            "held_out": held_out,
        }
        self.loss_sum, self.loss_count = torch.zeros_like(self.loss_sum), 0
        if self.is_denoiser:
            unigram = self.data.unigram_nats(self.held_out) if self.objective.gives_nats else None
            row |= {} if unigram is None else {"unigram": unigram}
            self.observer.validated(state, Validation(held_out, unigram, is_best, samples))
        state.metrics.append(row)
        if self.tracker:
            self.tracker({f"{row['stage']}/{name}": float(row[name]) for name in TRACKED if name in row}, state.step)
        return is_best

    def _diverged(self) -> UnmaskError:
        kept_model = "the previous model" if self.directory.is_pending else "the best model before that"
        return UnmaskError(
            f"Training diverged by step {self.state.step}; {self.directory.output_directory} keeps {kept_model}. "
            f"Try --set training.learning_rate={(self.config.learning_rate or 0) / 4:.2g}."
        )

    def save(self, *, weights: bool = False, everything: bool = False) -> None:
        if not math.isfinite(self.team.total(float(self.loss_sum))):
            raise self._diverged()
        started, tensors = self._clock(), checkpoint_tensors(self.network, self.objective, self.optimizers)
        tensors |= spreading.gathered(tensors, self.team)
        denoiser = self.model.parts.denoiser
        is_due = isinstance(denoiser, Pretrained) and self.is_denoiser and (weights or everything)
        gathered = spreading.gathered(denoiser.get_submodule("model").state_dict(), self.team) if is_due else None

        def write() -> None:
            card = self.render_card() if self.state.finished else None
            with self.directory.write_files(card) as staging_directory:
                if everything:
                    model_directory.write_parts(self.model.parts, staging_directory, gathered)
                elif weights:
                    model_directory.write_network(self.stage.network, self.network, staging_directory, gathered)
                if self.state.finished:
                    write_plot(staging_directory, self.state)
                write_metrics(staging_directory, self.state)
                write_checkpoint(staging_directory, self.state, tensors)

        self.team.led(write)
        now = self._clock()
        self.next_save = now + max(CHECKPOINT_SECONDS, OVERHEAD_RATIO * (now - started))
