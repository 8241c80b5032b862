"""Recovering masked tokens."""

from typing import Any

import torch
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.diffusion.masked import MaskedProcess, lowest
from unmask.networks.base import Network
from unmask.networks.guessing import prompted
from unmask.networks.memory import Memory
from unmask.objectives.noising import Noising


class Denoising(Noising):
    def __init__(self, network: Network, process: MaskedProcess, **settings: Any) -> None:
        super().__init__(network, **settings)
        self.process = process

    def draw_times(self, batch: Canvas, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Times and their weights, with a column for all the positions of a row, or one for each."""
        times, weights = self.times.draw(len(batch.tokens), generator)
        return times[:, None], weights[:, None]

    def loss(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        drawn, boost = self.draw_times(batch, generator)
        before, time = self.process.step_around(drawn)
        masked = self._masked(batch, time, generator)
        memory = self._memory(batch, masked, time, generator)
        masked = self._after_glance(batch, masked, time, memory, generator)
        scored, weights = self._weights(batch, masked, before, time)
        hidden = self.hidden(batch, batch.tokens.masked_fill(masked, self.process.mask), scored, time[:, 0], memory)
        loss, nats = self.weighted(batch, hidden, scored, weights * boost, generator)
        terms = nats * self.send(weights.expand_as(scored)[scored].float())
        self.times.observe(drawn[:, 0], scored.nonzero()[:, 0], terms, batch.free.sum(-1))
        return loss

    def predictions(self, batch: Canvas, memory: Memory | None, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """For a loss that is shared with other predictions: hidden states, and the tokens that they should predict."""
        batch = self.padded(batch)
        time, _ = self.draw_times(batch, generator)
        masked = self._after_glance(batch, self._masked(batch, time, generator), time, memory, generator)
        noisy = batch.tokens.masked_fill(masked, self.process.mask)
        return self.hidden(batch, noisy, masked, time[:, 0], memory), batch.tokens[masked]

    def _masked(self, batch: Canvas, time: Tensor, generator: torch.Generator) -> Tensor:
        return torch.rand(batch.free.shape, generator=generator) < self.process.chances(batch.tokens, batch.free, time)

    def _weights(self, batch: Canvas, masked: Tensor, before: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """The positions that are scored, and the weight on each one's cross-entropy."""
        process, method = self.process, self.method
        if method.loss == "everywhere":
            return batch.free, torch.ones(())
        if method.loss == "mean":
            return masked, batch.free.sum() / masked.sum().clamp(min=1)
        if method.loss == "surrogate":
            return masked, 1 - before
        # One level stands for them all, so both of its terms count that many times.
        reveal = process.reveal_chances(batch.tokens, batch.free, before, time)
        return batch.free if method.cross_entropy else masked, process.levels * (reveal * masked + method.cross_entropy)

    def _guess(self, batch: Canvas, masked: Tensor, time: Tensor, memory: Memory | None) -> Tensor:
        return self.guess(batch, batch.tokens.masked_fill(masked, self.process.mask), masked, time[:, 0], memory)

    def _memory(self, batch: Canvas, masked: Tensor, time: Tensor, generator: torch.Generator) -> Memory | None:
        share = self.method.self_prompting
        if not (batch.source and share and self.happens(share, generator)):
            return self.read(batch)
        with torch.no_grad():
            draft = self._guess(batch, masked, time, self.read(batch))
        return self.network.read(prompted(batch.source, draft, batch.present).to(self.device))

    def _after_glance(
        self, batch: Canvas, masked: Tensor, time: Tensor, memory: Memory | None, generator: torch.Generator
    ) -> Tensor:
        """Lift masks in proportion to a first attempt's mistakes, so that a hard row is made easier."""
        if not self.method.glancing:
            return masked
        mistakes = (self._guess(batch, masked, time, memory) != batch.tokens).sum(-1)
        noise = torch.rand(masked.shape, generator=generator)
        return masked & ~lowest(noise, masked, (self.method.glancing * mistakes).long())

    def bound_terms(self, free: Tensor, quantile: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        masked, weights = self.process.bound_terms(free, quantile, noise)
        return masked, weights[:, None].expand_as(masked)

    def bound(self, batch: Canvas, quantile: Tensor, noise: Tensor) -> Tensor:
        masked, weights = self.bound_terms(batch.free, quantile, noise)
        noisy, time = batch.tokens.masked_fill(masked, self.process.mask), self.process.time_of(masked, batch.present)
        return self.row_nats(self.hidden(batch, noisy, masked, time, self.read(batch)), batch, masked, weights)


class Embedding(Denoising):
    """A masked model that is wanted for its embeddings alone, and so reads no source."""

    def read(self, batch: Canvas) -> Memory | None:
        return None
