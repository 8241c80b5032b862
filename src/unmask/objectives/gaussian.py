"""Recovering the vectors of a text from Gaussian noise."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.data.tokenizer import Specials
from unmask.diffusion.estimating import Estimator
from unmask.diffusion.gaussian import GaussianProcess, Level
from unmask.networks.base import VectorNetwork
from unmask.networks.cross_entropy import Sample, linear_loss
from unmask.networks.guessing import trial
from unmask.objectives.base import by_row
from unmask.objectives.gaussian_bound import bound_terms
from unmask.objectives.noising import Noising
from unmask.text.spans import GIVEN_PARTS, cut_out, with_one_block_free, with_one_run_free

# This share of training's blocks begin where they do in a text without a prompt, and the others anywhere.
ALIGNED = 0.75
# Closer than this, in squared distance, tokens are lost in even the lightest noise of a schedule.
COLLAPSED = 0.1


class GaussianDenoising(Noising):
    network: VectorNetwork

    def __init__(
        self,
        network: VectorNetwork,
        process: GaussianProcess,
        specials: Specials,
        block: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(network, **settings)
        self.process, self.specials, self.block = process, specials, block

    def padded(self, batch: Canvas) -> Canvas:
        """A block that holds the end token is filled up with more of them, as far as the context goes."""
        if self.block and self.room:
            return batch.with_ends_free(
                self.room.end, (batch.inner_lengths + self.block).clamp(max=self.room.context + 1)
            )
        return super().padded(batch)

    def _block_starts(self, batch: Canvas) -> Tensor:
        """How many of each `padded` row's free positions a block can begin at."""
        ends = (batch.free & (batch.tokens == self.specials.end)).sum(-1)
        return batch.free.sum(-1) - (ends - 1).clamp(min=0)

    def statistics(self) -> dict[str, Tensor]:
        return super().statistics() | dict(self.process.warp.named_buffers() if self.process.warp else {})

    def fault(self) -> str | None:
        if self.process.space.spacing() < COLLAPSED:
            return "The embeddings have collapsed, so a low loss means nothing. Raise gaussian.rounding"
        return None

    def draw_times(self, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """As they were drawn, as levels of the process, and what to multiply each one's loss by."""
        drawn, boost = self.times.draw(count, generator)
        earliest = self.process.clipped_time() if self.process.method.clipping else 0
        return drawn, self.process.step_around(earliest + (1 - earliest) * drawn)[1], boost

    def _with_parts_given(self, batch: Canvas, generator: torch.Generator) -> tuple[Canvas, Tensor | None]:
        """And which of the given tokens are hidden, so that guidance can do without them."""
        method = self.process.method
        if self.block:
            place, kind = torch.rand(2, len(batch.tokens), 1, generator=generator)
            starts = self._block_starts(batch)[:, None]
            aligned = (place * (starts / self.block).ceil()).long() * self.block
            before = torch.where(kind < ALIGNED, aligned, (place * starts).long())
            return with_one_block_free(batch, before, self.block), None
        if not method.paragraph and method.given == "none":
            return batch, None
        dropped = torch.rand(len(batch.tokens), 1, generator=generator) < self.condition_dropout
        if batch.source:  # guidance does without both at once
            dropped = batch.source.inner_lengths[:, None] == 0
        if method.paragraph:
            run = with_one_run_free(batch, torch.where(dropped, 1, method.paragraph), generator)
            return cut_out(run, self.specials), None
        given = GIVEN_PARTS[method.given](batch.free, generator)
        return replace(batch, free=batch.free & ~given), (given & dropped).to(self.device)

    def loss(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        process, method, device = self.process, self.process.method, self.device
        batch, hidden_tokens = self._with_parts_given(batch, generator)
        drawn, time, boost = self.draw_times(len(batch.tokens), generator)
        rows, tokens, width = batch.free.nonzero()[:, 0], batch.tokens[batch.free], batch.free.shape[1]
        level, table = process.level(time, width).at(batch.free).to(device), process.space.table()
        weights = boost[rows] / max(1, len(rows))

        exact = process.space.vectors(tokens.to(device), table)
        clean = self._jittered(exact, generator)
        noisy = process.corrupt(clean, level, torch.randn(exact.shape, generator=generator).to(device))
        if method.jitter:  # at the first level the target is the token's own vector
            clean = torch.where((time <= 1 / process.levels)[rows, None].to(device), exact, clean)
        estimator, memory = Estimator(self.network, process, batch.to(device), table, hidden_tokens), self.read(batch)

        sample = self.sample(tokens, generator)
        earlier, loss = None, self._space_loss(table, tokens, generator)
        if method.self_conditioning == "coin" and self.happens(0.5, generator):
            with trial(memory) as own:
                first = replace(estimator)  # what it caches would have no gradients
                earlier = first.clean(first.hidden(noisy, level, None, own), noisy, level, sample)
        for is_last in [False, True] if method.self_conditioning == "two-pass" else [True]:
            hidden = estimator.hidden(noisy, level, earlier, memory)
            error, terms = self._error(estimator, hidden, noisy, level, clean, tokens, weights, sample)
            loss = loss + error
            if not is_last:
                with trial(None):
                    earlier = replace(estimator).clean(hidden, noisy, level, sample)

        self.times.observe(drawn, rows, terms, batch.free.sum(-1))
        if process.warp:
            words = batch.free & (batch.tokens != self.specials.end)
            process.warp.observe(process.own_times(time, width), words, terms[words[batch.free].to(device)])
        return loss

    def _jittered(self, vectors: Tensor, generator: torch.Generator) -> Tensor:
        jitter = self.process.method.jitter
        return vectors + jitter * torch.randn(vectors.shape, generator=generator).to(self.device) if jitter else vectors

    def _error(
        self,
        estimator: Estimator,
        hidden: Tensor,
        noisy: Tensor,
        level: Level,
        clean: Tensor,
        tokens: Tensor,
        weights: Tensor,
        sample: Sample | None,
    ) -> tuple[Tensor, Tensor]:
        """The weighted loss of one pass, and each position's own."""
        method = self.process.method
        if method.prediction == "tokens":
            return linear_loss(*estimator.keys, estimator.queries(hidden, noisy, level), tokens, weights, sample)
        output = estimator.clean(hidden, noisy, level, sample) if method.gives_logits else self.network.head(hidden)
        gap = self.process.error(output, clean, noisy, level)
        terms = (gap.abs() if self.method.loss == "absolute" else gap.square()).mean(-1)
        error = (terms * weights.to(self.device)).sum()
        if method.anchor:
            vectors, read_out = estimator.reading(hidden, noisy, level)
            error = error + method.anchor * linear_loss(*read_out, vectors, tokens, weights, sample)[0]
        return error, terms.detach()

    def _space_loss(self, table: Tensor, tokens: Tensor, generator: torch.Generator) -> Tensor:
        """The rounding and prior terms. The network has no part in them, so each distinct token is taken once."""
        method, (distinct, counts) = self.process.method, tokens.unique(return_counts=True)
        shares, clean = counts / counts.sum(), self._jittered(table[distinct.to(self.device)], generator)
        last = self.process.level(torch.ones(1), 1).signal.item()
        loss: Tensor = method.prior * ((last * clean).square().mean(-1) * shares.to(self.device)).sum()
        if method.rounding and len(tokens):
            read_out, sample = self.process.space.read_out(table), self.sample(distinct, generator)
            loss = loss + method.rounding * linear_loss(*read_out, clean, distinct, shares, sample)[0]
        return loss

    def bound(self, batch: Canvas, quantile: Tensor, noise: Tensor) -> Tensor:
        """In a model of blocks, one block stands for them all."""
        blocks, rngs = (
            torch.ones(len(noise)),
            [np.random.default_rng(int(seed * 2**53)) for seed in noise[:, 0].tolist()],
        )
        if self.block:
            blocks = (self._block_starts(batch) / self.block).ceil()
            batch = with_one_block_free(batch, (noise[:, 1] * blocks).long()[:, None] * self.block, self.block)
        elif self.process.method.paragraph:
            batch = cut_out(batch, self.specials)
        estimator = Estimator(self.network, self.process, batch.to(self.device), self.process.space.table())
        return blocks * by_row(bound_terms(estimator, self.read(batch), quantile, rngs), batch.free)
