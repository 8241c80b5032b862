"""Recovering a frozen encoder's states from Gaussian noise."""

import torch
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.diffusion.gaussian import GaussianNoise
from unmask.diffusion.states import EncoderStates
from unmask.diffusion.times import Times
from unmask.networks.guessing import trial
from unmask.networks.states import StateDenoiser
from unmask.objectives.base import Loss


class StateDenoising(Loss):
    def __init__(
        self, network: StateDenoiser, space: EncoderStates, process: GaussianNoise, times: Times, is_absolute: bool
    ) -> None:
        super().__init__()
        self.network, self.space, self.process, self.times, self.is_absolute = (
            network,
            space,
            process,
            times,
            is_absolute,
        )

    def forward(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        batch, process = self.with_conditions_dropped(batch, generator), self.process
        clean, present = self.space.stored(batch), batch.present.to(self.device)
        time = process.step_around(self.times.draw(len(present), generator)[0])[1]
        level = process.level(time, present.shape[1]).at(batch.present).to(self.device)
        noisy = process.corrupt(clean, level, torch.randn(clean.shape, generator=generator).to(self.device))
        memory, earlier = self.network.read(batch.source.to(self.device)) if batch.source else None, None
        if process.method.self_conditioning == "coin" and self.happens(0.5, generator):
            with trial(None):
                earlier = self.network.predict(noisy, level.signal, present, None, memory)
        gap = self.network.predict(noisy, level.signal, present, earlier, memory) - clean
        return (gap.abs() if self.is_absolute else gap.square()).mean()
