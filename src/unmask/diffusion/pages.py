"""Asking the networks that follow a denoiser of glyphs: one that enlarges its page, and one that reads it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.diffusion.estimating import Estimator
from unmask.diffusion.gaussian import GaussianProcess, Level
from unmask.diffusion.spaces import Pictures
from unmask.networks.base import VectorNetwork


def reader_states(reader: Estimator, lines: Tensor) -> Tensor:
    """The hidden state for each free line of a finished page."""
    return reader.hidden(lines, Level.of(torch.zeros(len(lines))).to(lines.device), None, None)


@dataclass(frozen=True)
class Enlarging:
    """A second diffusion, at full resolution. The coarse page takes the place of an earlier estimate."""

    network: VectorNetwork
    process: GaussianProcess
    coarse: Pictures

    def estimate(self, canvas: Canvas, coarse: Tensor, noisy: Tensor, level: Level) -> Tensor:
        estimator = Estimator(self.network, self.process, canvas, self.process.space.table())
        return estimator.clean(estimator.hidden(noisy, level, self.coarse.enlarged(coarse), None), noisy, level)
