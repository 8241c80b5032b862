"""Ways from Gaussian noise to clean vectors. A solver makes one step, of any size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from numpy.random import Generator
from torch import Tensor

from unmask.diffusion.gaussian import GaussianNoise, Level, normal, posterior
from unmask.plugins import find
from unmask.sampling.options import Sampling

# CeDi tells the network a time that falls only this far.
CEDI_SPAN = 0.01
LARGEST_SCALE = 1e3


@dataclass(frozen=True)
class Step:
    noisy: Tensor
    estimate: Tensor
    """Of the clean vectors."""
    now: Level
    then: Level
    fresh_noise: Callable[[], Tensor]
    before: tuple[Tensor, Level] | None = None
    """The last step's `estimate` and `now`."""
    score_temperature: float = 1.0

    @property
    def mean(self) -> Tensor:
        """Of q(x_s | x_t, x_0), for the estimate of x_0."""
        of_clean, of_noisy, _ = posterior(self.now, self.then)
        return of_clean * self.estimate + of_noisy * self.noisy

    @property
    def deviation(self) -> Tensor:
        return posterior(self.now, self.then)[2].sqrt() * self.then.noise / self.now.noise


def ancestral(step: Step) -> Tensor:
    """A draw from the posterior (Ho et al. 2020), which is DDIM with η = 1."""
    return step.mean + step.deviation * step.fresh_noise()


def ancestral_large(step: Step) -> Tensor:
    """The same with the forward step's variance β, which is the larger of the two usual choices."""
    return step.mean + posterior(step.now, step.then)[2].sqrt() * step.fresh_noise()


def renoise(step: Step) -> Tensor:
    """The estimate with new noise. The old vectors count only through the estimate."""
    return step.then.mix(step.estimate, step.fresh_noise())


def ddim(step: Step) -> Tensor:
    """Song et al. (2021), with η = 0."""
    return step.then.mix(step.estimate, step.now.noise_in(step.noisy, step.estimate))


def euler(step: Step) -> Tensor:
    """dx/dσ = (x - x̂)/(σ · T) for x = x_0 + σε. At a score temperature T of 1, Euler's step is DDIM's.

    At others the factor is integrated over the step, since a long first step would overshoot.
    """
    shrunk = (step.then.noise / step.then.signal) / (step.now.noise / step.now.signal)
    offset = step.noisy / step.now.signal - step.estimate
    return step.then.signal * (step.estimate + shrunk ** (1 / step.score_temperature) * offset)


def dpm_solver(step: Step) -> Tensor:
    """DPM-Solver++(2M) (Lu et al. 2022): DDIM with the estimate carried on along its last change."""
    if step.before is None:
        return ddim(step)
    earlier, level = step.before
    first, second, third = ((one.signal / one.noise).log() for one in (level, step.now, step.then))
    ahead = ((third - second) / (2 * (second - first))).nan_to_num(0).clamp(max=1)
    estimate = torch.lerp(step.estimate, earlier, -ahead)
    return step.then.mix(estimate, step.now.noise_in(step.noisy, estimate))


SOLVERS: dict[str, Callable[[Step], Tensor]] = {
    "ancestral": ancestral,
    "ancestral-large": ancestral_large,
    "renoise": renoise,
    "ddim": ddim,
    "cedi": ddim,
    "euler": euler,
    "dpm++": dpm_solver,
}


def fresh_noise(
    rngs: Sequence[Generator], counts: Sequence[int], width: int, scale: float, send: Callable[[Tensor], Tensor]
) -> Callable[[], Tensor]:
    """A source of `normal` noise for a batch, on the device that `send` leads to."""
    return lambda: send(normal(rngs, counts, width).mul_(min(scale, LARGEST_SCALE)))


def levels(process: GaussianNoise, flags: Tensor, device: torch.device, span: float = 1) -> Callable[[float], Level]:
    """The level of the flagged positions at any time, which is first multiplied by the `span`."""
    return lambda time: process.level(torch.tensor([time * span]), flags.shape[1]).at(flags.cpu()).to(device)


def time_grid(options: Sampling) -> list[tuple[float, float]]:
    """For each pass, the time that the network is told and the time that the vectors then move to."""
    steps = options.steps or 1
    edges = [(now, then) for now, then in pairwise(1 - step / steps for step in range(steps + 1))]
    return [
        (1 - CEDI_SPAN * (1 - now) if options.solver == "cedi" else now, max(0, then - options.time_offset / steps))
        for now, then in edges
        if now > options.stop_at + 1e-9
    ]


def solve(
    estimate: Callable[[Tensor, Level, Tensor | None], Tensor],
    level_at: Callable[[float], Level],
    fresh_noise: Callable[[], Tensor],
    options: Sampling,
    steer: Callable[[Tensor, Step, float], Tensor] = lambda moved, step, time: moved,
    *,
    start: Tensor | None = None,
) -> Iterator[Tensor]:
    """Yield the estimate of the clean vectors after each pass. `estimate` is also given the one before."""
    assert options.solver, "a Gaussian recipe names its solver"
    solver = SOLVERS.get(options.solver) or find("solver", options.solver)
    noisy, grid = fresh_noise() if start is None else start, time_grid(options)
    before: tuple[Tensor, Level] | None = None
    for number, (told, time) in enumerate(grid, 1):
        now = level_at(told)
        clean = estimate(noisy, now, before[0] if before else None)
        yield clean
        if number < len(grid):
            step = Step(noisy, clean, now, level_at(time), fresh_noise, before, options.score_temperature)
            noisy, before = steer(solver(step), step, time), (clean, now)
