"""Mending the network's own first guess, with glances at the text."""

from typing import Any

import torch
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.diffusion.masked import lowest
from unmask.diffusion.process import Process
from unmask.networks.base import Network
from unmask.networks.memory import Memory
from unmask.objectives.noising import Noising


class Refining(Noising):
    def __init__(self, network: Network, process: Process, **settings: Any) -> None:
        super().__init__(network, **settings)
        self.process = process

    def corrupt(
        self, batch: Canvas, time: Tensor, memory: Memory | None, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The rows at these times, and where a glance has put a wrong guess right. At time 1 the rest are masks."""
        blank = batch.tokens.masked_fill(batch.free, self.process.mask)
        guess = self.guess(batch, blank, batch.free, torch.ones(len(time)), memory)
        coins, turns = torch.rand(2, *blank.shape, generator=generator)
        taken = coins < self.process.schedule.noise(time)[:, None]
        wrong = taken & (guess != batch.tokens)
        shown = lowest(turns, wrong, (self.method.glancing * wrong.sum(-1)).long())
        noisy = torch.where(time[:, None] < 1, guess, blank)
        return torch.where(taken & ~shown, noisy, batch.tokens), shown

    def loss(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        _, time = self.process.step_around(self.times.draw(len(batch.tokens), generator)[0])
        memory = self.read(batch)
        noisy, shown = self.corrupt(batch, time, memory, generator)
        scored = batch.free & ~shown
        return self.mean_loss(self.hidden(batch, noisy, scored, time, memory), batch.tokens[scored], generator)

    def bound(self, batch: Canvas, quantile: Tensor, noise: Tensor) -> Tensor:
        """The method has none. Training follows the cross-entropy of the first guess."""
        blank, time = batch.tokens.masked_fill(batch.free, self.process.mask), torch.ones_like(quantile)
        return self.row_nats(self.hidden(batch, blank, batch.free, time, self.read(batch)), batch, batch.free)
