"""The loop that takes a canvas from Gaussian noise to tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.diffusion.estimating import Estimator
from unmask.diffusion.gaussian import GaussianProcess, Level
from unmask.diffusion.spaces import ReadOut, closeness
from unmask.networks.base import VectorNetwork
from unmask.networks.cross_entropy import token_losses
from unmask.networks.guessing import likeliest
from unmask.networks.vectors import VectorTransformer
from unmask.sampling.options import Sampling
from unmask.sampling.sampler import LOGIT_ROWS, Condition, Frame, Row, Sampler, laid_out
from unmask.sampling.slots import Slot
from unmask.sampling.solvers import fresh_noise, levels, solve, time_grid
from unmask.sampling.steering import Steering
from unmask.text.spans import cut_out, with_one_block_free


@dataclass(frozen=True)
class Run:
    """The free positions of some rows, on their way from noise to tokens."""

    estimator: Estimator
    slots: Tensor
    rngs: Sequence[np.random.Generator]
    counts: Sequence[int]
    """Of each row's free positions."""
    options: Sampling
    kept: dict[str, Tensor] = field(default_factory=dict)
    """What the latest estimate leaves for the read-out."""


@dataclass
class GaussianSampler(Sampler):
    network: VectorNetwork
    process: GaussianProcess
    classifier: VectorTransformer | None = None

    def asking(self, canvas: Canvas, condition: Condition) -> Callable[[Tensor, Level, Tensor | None], Tensor]:
        """A function from the free positions' noisy vectors, and any earlier estimate, to their hidden states."""
        process, specials = self.process, self.tokenizer.specials
        if process.method.paragraph:
            canvas = cut_out(canvas.to(torch.device("cpu")), specials)
            condition = self.read(canvas.source)
        asked = unaided = Estimator(self.network, process, canvas.to(self.device), process.space.table())
        has_given = process.method.given != "none"
        if has_given:
            tokens = asked.canvas.tokens
            unaided = replace(asked, hidden_tokens=(tokens != specials.start) & (tokens != specials.end))

        def hidden(noisy: Tensor, level: Level, earlier: Tensor | None) -> Tensor:
            with self.precision():
                return condition.guided(
                    partial(asked.hidden, noisy, level, earlier),
                    partial(unaided.hidden, noisy, level, None if has_given else earlier),
                )

        return hidden

    def hidden(
        self,
        tokens: Tensor,
        present: Tensor,
        at: Tensor,
        condition: Condition | None = None,
        time: Tensor | None = None,
    ) -> Tensor:
        """For proofreading: the positions `at`, which are the masks, are shown as the mean of pure noise."""
        free = torch.zeros_like(present).flatten().index_fill(0, at, True).view_as(present)
        level = Level.of(torch.ones(len(at))).to(self.device)
        noisy = torch.zeros(len(at), self.process.space.width, device=self.device)
        return self.asking(Canvas(tokens, present, free), condition or Condition())(noisy, level, None)

    def log_probs(self, hidden: Tensor, slots: Tensor | None = None) -> Tensor:
        if self.process.method.gives_logits:
            return super().log_probs(hidden, slots)
        table, level = self.process.space.table(), Level.of(torch.ones(len(hidden))).to(self.device)
        clean = self.process.clean_from(self.network.head(hidden.float()), hidden.new_zeros(()), level, table)
        return self._normalize_logits(F.linear(clean, *self.process.space.read_out(table)), slots)

    def _rounded(self, vectors: Tensor, read_out: ReadOut, slots: Tensor) -> Tensor:
        """The best token for each vector, among those that its slot allows."""
        kinds, biases = slots.split(LOGIT_ROWS), self._bans + read_out.bias
        chunks = zip(vectors.split(LOGIT_ROWS), kinds, strict=True)
        return torch.cat([likeliest(biases.index_select(0, own).addmm_(x, read_out.weight.T)) for x, own in chunks])

    def estimate(self, run: Run, hidden: Tensor, noisy: Tensor, level: Level) -> Tensor:
        """The clean vectors that a solver steps toward."""
        with self.precision():
            clean = run.estimator.clean(hidden, noisy, level)
        return run.estimator.table[self._nearest(run, clean)] if run.options.clamp == "always" else clean

    def reading_of(
        self, run: Run, hidden: Tensor, noisy: Tensor, level: Level, clean: Tensor, is_last: bool
    ) -> tuple[Tensor, ReadOut]:
        """Vectors, and the map from them to the logits of tokens."""
        return run.estimator.reading(hidden, noisy, level)

    def read_out(
        self, run: Run, hidden: Tensor, noisy: Tensor, level: Level, clean: Tensor, is_last: bool
    ) -> tuple[Tensor, Tensor]:
        """The tokens that a pass points to, and for the last their log probabilities."""
        vectors, (matrix, bias) = self.reading_of(run, hidden, noisy, level, clean, is_last)
        is_clamped = run.options.clamp != "never"
        tokens = self._nearest(run, clean) if is_clamped else self._rounded(vectors, ReadOut(matrix, bias), run.slots)
        if not is_last:
            return tokens, clean.new_zeros(len(tokens))
        return tokens, -token_losses(partial(F.linear, weight=matrix, bias=bias), vectors, tokens)

    def noise_scale(self, options: Sampling) -> float:
        return options.temperature

    def _nearest(self, run: Run, vectors: Tensor) -> Tensor:
        return self._rounded(vectors, closeness(run.estimator.table), run.slots)

    @torch.no_grad()
    def frames(self, rows: Sequence[Row], options: Sampling, watched: bool) -> Iterator[Frame]:
        """Yield the starting batch, and the batch after each pass. Unless `watched`, only a block's last changes it.

        Without blocks, all of a row is one block.
        """
        specials, table = self.tokenizer.specials, self.process.space.table()
        canvas, slots, _ = laid_out(rows, specials)
        # Masks that are not to be written stand for more text, so they are denoised all the same.
        waiting = canvas.present & (canvas.tokens == specials.mask)
        slots = slots.masked_fill(slots == Slot.GIVEN, Slot.ANY)
        frame = Frame.of(self.send(canvas.tokens.masked_fill(waiting & bool(self.block), specials.pad)))
        yield frame
        guidance = 1.0 if self.classifier else options.guidance
        condition = replace(self.read(None if self.classifier else canvas.source, guidance), guidance=guidance)
        while len(live := waiting.any(-1).nonzero()[:, 0]):
            part = replace(canvas, tokens=frame.tokens.cpu(), free=waiting).select(live)
            part = with_one_block_free(part, torch.zeros(()), self.block) if self.block else part
            row, place = part.free.nonzero().unbind(-1)
            row, rngs = live[row], [rows[index].rng for index in live]
            estimator = Estimator(self.network, self.process, part.to(self.device), table)
            run = Run(estimator, self.send(slots[row, place]), rngs, part.free.sum(-1).tolist(), options)
            at = self.send(row * waiting.shape[1] + place)
            own = condition if len(live) == len(rows) else condition.select(self.send(live))
            for written in self._passes(run, part, own, watched):
                frame.calls[live] += 1
                if written:
                    frame.tokens.view(-1)[at], frame.log_probs.view(-1)[at] = written
                yield frame
            waiting[row, place] = False
            waiting[row[frame.tokens.view(-1)[at].cpu() == specials.end]] = False

    def _passes(
        self, run: Run, canvas: Canvas, condition: Condition, watched: bool
    ) -> Iterator[tuple[Tensor, Tensor] | None]:
        """Yield after each pass: what is read out, if it is the last or is `watched`."""
        ask, options = self.asking(canvas, condition), run.options
        latest: list[tuple[Tensor, Tensor, Level]] = []

        def estimate(noisy: Tensor, level: Level, earlier: Tensor | None) -> Tensor:
            latest[:] = [(ask(noisy, level, earlier), noisy, level)]
            return self.estimate(run, *latest[0])

        noise = fresh_noise(run.rngs, run.counts, self.process.space.width, self.noise_scale(options), self.send)
        level_at = levels(self.process, canvas.free, self.device)
        steer = []
        if self.classifier and canvas.source and canvas.source.inner_lengths.any() and options.guidance:
            steer = [Steering(replace(run.estimator, network=self.classifier), options.guidance, options.steps or 1)]
        passes = len(time_grid(options))
        for number, clean in enumerate(solve(estimate, level_at, noise, options, *steer), 1):
            yield self.read_out(run, *latest[0], clean, number == passes) if watched or number == passes else None
