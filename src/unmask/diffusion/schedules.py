"""Noise schedules. Time runs from 0 (clean) to 1 (all noise)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unmask.plugins import find

COSINE_OFFSET = 0.008
# The information schedule is solved at these exponents, and kept for this many even steps of time.
TRIAL_EXPONENTS, TABLE_STEPS = np.geomspace(1e-4, 1e5, 128), 1000


class Schedule(ABC):
    @abstractmethod
    def noise(self, time: Tensor) -> Tensor:
        """The chance 1 - α(t) that a token has been corrupted by this time."""

    @abstractmethod
    def time(self, noise: Tensor) -> Tensor:
        """The inverse of `noise`."""

    def exponent(self, time: Tensor) -> Tensor:
        """The a(t) = -log α(t) for which a transition with the rates R has gone through exp(aR)."""
        return -(-self.noise(time.double()).clamp(0, 1 - 1e-12)).log1p()


class Linear(Schedule):
    """α(t) = 1 - t."""

    def noise(self, time: Tensor) -> Tensor:
        return time

    def time(self, noise: Tensor) -> Tensor:
        return noise


class Cosine(Schedule):
    """α(t) = cos²(πt/2)."""

    def noise(self, time: Tensor) -> Tensor:
        return (time * math.pi / 2).sin().square()

    def time(self, noise: Tensor) -> Tensor:
        return noise.sqrt().asin() * 2 / math.pi


class RootCosine(Schedule):
    """α(t) ∝ cos((t + s)/(1 + s) · π/2): the root of Nichol and Dhariwal's, as multinomial diffusion and D3PM use."""

    PACE = math.pi / 2 / (1 + COSINE_OFFSET)
    START = math.cos(COSINE_OFFSET * PACE)

    def noise(self, time: Tensor) -> Tensor:
        return (1 - ((time + COSINE_OFFSET) * self.PACE).cos() / self.START).clamp(0, 1) * (time > 0)

    def time(self, noise: Tensor) -> Tensor:
        return ((1 - noise) * self.START).acos() / self.PACE - COSINE_OFFSET


SCHEDULES: dict[str, Schedule] = {"linear": Linear(), "cosine": Cosine(), "root-cosine": RootCosine()}


@dataclass(frozen=True)
class Tabulated(Schedule):
    exponents: Tensor
    """At even steps of time, with straight lines between."""

    def exponent(self, time: Tensor) -> Tensor:
        return _interpolated(time.double(), np.linspace(0, 1, len(self.exponents)), self.exponents.numpy())

    def noise(self, time: Tensor) -> Tensor:
        return -(-self.exponent(time)).expm1().to(time.dtype)

    def time(self, noise: Tensor) -> Tensor:
        return _interpolated(-(-noise).log1p(), self.exponents.numpy(), np.linspace(0, 1, len(self.exponents)))


def _interpolated(at: Tensor, knots: np.ndarray, values: np.ndarray) -> Tensor:
    return torch.as_tensor(np.interp(at.cpu().numpy(), knots, values)).to(at)


def information_exponents(information: Callable[[float], float]) -> Tensor:
    """The table under which I(x_t; x_0) falls in a straight line (Austin et al. 2021), given it for any exponent."""
    from scipy.interpolate import PchipInterpolator

    whole, lost, exponents = information(0), [0.0], [0.0]
    for exponent in TRIAL_EXPONENTS:
        if (share := 1 - information(exponent) / max(whole, 1e-12)) > lost[-1]:
            lost.append(share)
            exponents.append(exponent)
        if share > 1 - 1e-8:
            break
    table = PchipInterpolator(lost, exponents)(np.linspace(0, lost[-1], TABLE_STEPS + 1))
    table[-1] = TRIAL_EXPONENTS[-1]  # noise can lose all information well before it has reached the prior
    return torch.from_numpy(table)


@dataclass(frozen=True)
class Spindle:
    """Tokens that say more are masked sooner, and so written later (He et al. 2022).

    α_i(t) = α(t) - λ sin(πt) (1 - mean(H)/H_i), which leaves a row's information at α(t) of the whole.
    """

    strength: float
    information: Tensor
    """H, for each token of the vocabulary."""

    def offsets(self, tokens: Tensor, among: Tensor, time: Tensor) -> Tensor:
        """What each of the (rows, width) tokens adds to the schedule's noise."""
        own = self.information[tokens].to(time.dtype)
        mean = (own * among).sum(-1, keepdim=True) / among.sum(-1, keepdim=True).clamp(min=1)
        return self.strength * (math.pi * time.minimum(1 - time)).sin() * (1 - mean / own)


def named_schedule(name: str, built_in: Mapping[str, Schedule]) -> Schedule:
    return built_in.get(name) or find("schedule", name)()
