"""Recovering masked tokens in every block at once, each given the clean blocks before it."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.diffusion.masked import MaskedProcess
from unmask.networks.base import Network
from unmask.networks.memory import Memory
from unmask.networks.stream import Blocks
from unmask.objectives.denoising import Denoising

# Steps of this size spread the blocks of a row evenly over the amounts of masking.
GOLDEN = (5**0.5 - 1) / 2


class BlockDenoising(Denoising):
    def __init__(self, network: Network, process: MaskedProcess, size: int, **settings: Any) -> None:
        super().__init__(network, process, **settings)
        self.size = size

    def _count(self, width: int) -> int:
        return -(-width // self.size)

    def padded(self, batch: Canvas) -> Canvas:
        """End tokens fill a text's last block. Where texts have no ends, a row must not show where it stops."""
        if not self.room:
            return replace(batch, present=batch.free | (torch.arange(batch.free.shape[1]) == 0))
        whole_blocks = -(-batch.present.sum(-1) // self.size) * self.size
        return batch.with_ends_free(self.room.end, (whole_blocks - 1).clamp(max=self.room.context + 1))

    def draw_times(self, batch: Canvas, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        rows, width = batch.tokens.shape
        times, weights = (
            table.view(rows, -1).repeat_interleave(self.size, -1)[:, :width]
            for table in self.times.draw(rows * self._count(width), generator)
        )
        return times, weights

    def hidden(self, batch: Canvas, noisy: Tensor, wanted: Tensor, time: Tensor, memory: Memory | None) -> Tensor:
        width, blocks = noisy.shape[1], Blocks(self.size, self.network.shifted, self.process.mask)
        read, written = range((width - 1) // self.size * self.size), range(width)
        clean, noisy, present = (table.to(self.device) for table in (batch.tokens, noisy, batch.present))
        row, place = wanted.nonzero().unbind(-1)
        at = blocks.predictors(row, place, read, written).to(self.device)
        return self.network.advance(blocks.stream(clean, noisy, present, read, written), at, memory)

    def bound_terms(self, free: Tensor, quantile: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        (rows, width), count = free.shape, self._count(free.shape[1])
        free, noise = (F.pad(table, (0, count * self.size - width)).view(-1, self.size) for table in (free, noise))
        quantiles = (quantile[:, None] + GOLDEN * torch.arange(count)) % 1
        masked, weights = super().bound_terms(free, quantiles.flatten(), noise)
        return masked.reshape(rows, -1)[:, :width], weights.reshape(rows, -1)[:, :width]
