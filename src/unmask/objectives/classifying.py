"""Telling a text's label from its noisy vectors, in order to steer a denoiser that has never seen the labels."""

import torch
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.diffusion.classifier import condition_nats
from unmask.diffusion.estimating import Estimator
from unmask.networks.vectors import VectorTransformer
from unmask.objectives.base import Objective
from unmask.objectives.gaussian import GaussianDenoising


class Classifying(Objective):
    def __init__(self, classifier: VectorTransformer, denoising: GaussianDenoising) -> None:
        super().__init__()
        self.classifier, self.process = classifier, denoising.process
        self.padded, self.draw_times = denoising.padded, denoising.draw_times

    def _nats(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        process, batch = self.process, self.padded(batch)
        _, time, _ = self.draw_times(len(batch.tokens), generator)
        level = process.level(time, batch.free.shape[1]).at(batch.free).to(self.device)
        table, canvas = process.space.table().detach(), batch.to(self.device)
        clean = table[canvas.tokens[canvas.free]]
        noisy = level.mix(clean, torch.randn(clean.shape, generator=generator).to(self.device))
        features = Estimator(self.classifier, process, canvas, table).features(noisy, level)
        return condition_nats(self.classifier, features, canvas)

    def forward(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        return self._nats(batch, generator).mean()

    def held_out(self, batch: Canvas, generator: torch.Generator) -> tuple[float, int]:
        return float(self._nats(batch, generator).sum()), len(batch.tokens)
