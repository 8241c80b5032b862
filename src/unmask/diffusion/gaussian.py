"""The Gaussian process: x_t = √ᾱ · x_0 + √(1 - ᾱ) · ε, on the vectors that a space gives to tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unmask.diffusion.gaussian_schedules import Warp
from unmask.diffusion.method import GaussianMethod
from unmask.diffusion.process import Process
from unmask.diffusion.spaces import Space

# ᾱ at the last of the sqrt schedule's 2,000 steps. No schedule goes nearer to 0 or 1, where ratios have no value.
LEAST_VARIANCE = 2.0204e-7


class Level(NamedTuple):
    """√ᾱ and √(1 - ᾱ), each with a last axis of one to multiply vectors by."""

    signal: Tensor
    noise: Tensor

    @classmethod
    def of(cls, noise_variance: Tensor) -> "Level":
        variance = noise_variance.double().clamp(LEAST_VARIANCE, 1 - LEAST_VARIANCE)[..., None]
        return cls((1 - variance).sqrt().float(), variance.sqrt().float())

    def to(self, device: torch.device) -> "Level":
        return Level(self.signal.to(device), self.noise.to(device))

    def at(self, flags: Tensor) -> "Level":
        return Level(*(part.expand(*flags.shape, 1)[flags] for part in self))

    def mix(self, clean: Tensor, noise: Tensor) -> Tensor:
        return torch.addcmul(self.signal * clean, self.noise, noise)

    def noise_in(self, noisy: Tensor, clean: Tensor) -> Tensor:
        return (noisy - self.signal * clean) / self.noise


def normal(rngs: Sequence[np.random.Generator], counts: Sequence[int], width: int) -> Tensor:
    """So many vectors of noise from each row's own generator."""
    draws = [rng.standard_normal((count, width), np.float32) for rng, count in zip(rngs, counts, strict=True)]
    return torch.from_numpy(np.concatenate(draws))


def posterior(now: Level, then: Level) -> tuple[Tensor, Tensor, Tensor]:
    """q(x_s | x_t, x_0): the weights of x_0 and x_t in its mean, and the forward step's variance β."""
    kept = now.signal / then.signal
    beta = (now.noise.square() - (kept * then.noise).square()).clamp(min=0)
    return then.signal * beta / now.noise.square(), kept * (then.noise / now.noise).square(), beta


@dataclass(frozen=True, kw_only=True)
class GaussianNoise(Process):
    """On vectors of any origin."""

    warp: Warp | None = None
    method: GaussianMethod = field(default_factory=GaussianMethod)

    def own_times(self, time: Tensor, width: int) -> Tensor:
        """The schedule's (rows, width) times for (rows,) times, which differ only under a warp."""
        own: Tensor = self.warp(time, width) if self.warp else time.double()[:, None].expand(-1, width)
        return own

    def level(self, time: Tensor, width: int) -> Level:
        return Level.of(self.schedule.noise(self.own_times(time, width)))

    def corrupt(self, clean: Tensor, level: Level, noise: Tensor) -> Tensor:
        return self.in_training(level).mix(clean, noise)

    def in_training(self, level: Level) -> Level:
        """What the signal and the noise really are when a network in training is told this level."""
        signal, noise = level.signal, self.method.noise_factor * level.noise
        return (
            Level(signal / signal.hypot(noise), noise / signal.hypot(noise))
            if self.method.preserving
            else Level(signal, noise)
        )

    def _weights(self, level: Level) -> tuple[Tensor, Tensor]:
        """Every target but the tokens is p · x_0 + q · x_t."""
        signal, noise = level
        if self.method.prediction == "noise":
            return -signal / noise, 1 / noise
        if self.method.prediction == "velocity":
            return -1 / noise, signal / noise
        if self.method.prediction == "mean":
            earlier = self.schedule.time(1 - signal[..., 0].cpu().double().square()) - 1 / self.levels
            return posterior(level, Level.of(self.schedule.noise(earlier.clamp(min=0))).to(signal.device))[:2]
        return torch.ones_like(signal), torch.zeros_like(signal)

    def target(self, clean: Tensor, noisy: Tensor, level: Level) -> Tensor:
        of_clean, of_noisy = self._weights(level)
        return of_clean * clean + of_noisy * noisy


@dataclass(frozen=True, kw_only=True)
class GaussianProcess(GaussianNoise):
    """On the vectors that a space gives to each token."""

    space: Space

    def clipped_time(self) -> float:
        """Where the noise's variance equals the space's spacing in each entry. With less, a token gives itself away
        and there is nothing to learn (Ye et al. 2023)."""
        spacing = self.space.spacing() / self.space.width
        return float(self.schedule.time(torch.tensor(spacing / (1 + spacing))).clamp(0, 1))

    def error(self, output: Tensor, clean: Tensor, noisy: Tensor, level: Level) -> Tensor:
        """How far a network's output is from the `target`. Under a skip path it counts for no less than the error in
        x_0, since heavy noise is where a text is decided (the truncated SNR of Salimans and Ho 2022)."""
        if self.method.head == "skip":
            return (output.float() - clean) * self._weights(level)[0].abs().clamp(min=1)
        return output.float() - self.target(clean, noisy, level)

    def clean_from(self, output: Tensor, noisy: Tensor, level: Level, table: Tensor) -> Tensor:
        """The estimate of x_0 that a network's output amounts to, within the range of the `table`."""
        of_clean, of_noisy = self._weights(level)
        clean = output.float() if self.method.head == "skip" else (output.float() - of_noisy * noisy) / of_clean
        reach = table.detach().abs().max()
        return clean.clamp(-reach, reach)
