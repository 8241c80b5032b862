"""Reading a page of glyphs, and drawing it at twice the resolution."""

import torch
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.diffusion.estimating import Estimator
from unmask.diffusion.gaussian import GaussianProcess
from unmask.diffusion.pages import Enlarging, reader_states
from unmask.networks.base import VectorNetwork
from unmask.objectives.base import Loss, TokenPrediction
from unmask.objectives.gaussian import GaussianDenoising

# At worst a line is this much another line, and has noise of this deviation.
SMUDGE, GRAIN = 0.5, 0.5


def smudged(lines: Tensor, generator: torch.Generator) -> Tensor:
    """As a denoiser leaves them where it is unsure: mixed with other lines, faded toward the mean, and grainy."""
    mixed, faded, grain = torch.rand(3, len(lines), 1, generator=generator).square().to(lines.device)
    others = lines[torch.randperm(len(lines), generator=generator)]
    noise = torch.randn(lines.shape, generator=generator).to(lines.device)
    return lines.lerp(others, SMUDGE * mixed).lerp(lines.mean(0), SMUDGE * faded).addcmul(GRAIN * grain, noise)


class Reading(Loss, TokenPrediction):
    """The cross-entropy of each token, given a smudged page. The reader sees no source to write from."""

    network: VectorNetwork

    def __init__(self, reader: VectorNetwork, process: GaussianProcess, denoising: GaussianDenoising) -> None:
        super().__init__(reader, denoising.chances)
        self.process, self.padded = process, denoising.padded

    def forward(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        batch, table = self.padded(batch), self.process.space.table()
        tokens = batch.tokens[batch.free]
        estimator = Estimator(self.network, self.process, batch.to(self.device), table)
        return self.mean_loss(reader_states(estimator, smudged(table[tokens], generator)), tokens, generator)


class SuperResolution(Loss):
    """Denoising a page, given a smudged copy at half its resolution."""

    def __init__(self, enlarging: Enlarging, denoising: GaussianDenoising) -> None:
        super().__init__()
        self.network, self.enlarging = enlarging.network, enlarging
        self.padded, self.draw_times = denoising.padded, denoising.draw_times

    def forward(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        batch, process = self.padded(batch), self.enlarging.process
        tokens, time = batch.tokens[batch.free], self.draw_times(len(batch.tokens), generator)[1]
        clean, coarse = process.space.table()[tokens], smudged(self.enlarging.coarse.table()[tokens], generator)
        level = process.level(time, batch.free.shape[1]).at(batch.free).to(self.device)
        noisy = level.mix(clean, torch.randn(clean.shape, generator=generator).to(self.device))
        estimate = self.enlarging.estimate(batch.to(self.device), coarse, noisy, level)
        return process.error(estimate, clean, noisy, level).square().mean()
