"""Steering by resampling (Singhal et al. 2025). It needs no gradients, and the reward sees only text.

A row's masks are written in a few stretches. After each, every particle is finished roughly in one pass and rewarded,
and those of one text are drawn anew by exp(reward - their last reward). Along a lineage these weights multiply to
exp(final reward), so with many particles the texts follow p(text) · exp(reward).
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from unmask.sampling.options import Sampling
from unmask.sampling.rewards import Reward
from unmask.sampling.runner import Written, write
from unmask.sampling.sampler import Row, Sampler
from unmask.sampling.watching import Watcher

STRETCHES = 3


@dataclass(frozen=True)
class Particle:
    origin: int
    """The row that it descends from."""
    written: Written
    reward: float = 0.0


def resampled(log_weights: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.int64]:
    """Systematic resampling, in a random order: each is kept as often as its weight says, to within one."""
    totals = np.exp(log_weights - log_weights.max()).cumsum()
    marks = (np.arange(len(totals)) + 1 - rng.random()) / len(totals) * totals[-1]
    return rng.permutation(np.searchsorted(totals, marks).clip(max=len(totals) - 1))


def steered(
    sampler: Sampler,
    rows: Sequence[Row],
    groups: Sequence[Hashable],
    text_of: Callable[[int, list[int]], str],
    reward: Reward,
    options: Sampling,
    watch: Watcher | None,
) -> list[Particle]:
    """A finished particle in each row's place. Rows of one group compete. `text_of` takes an origin and its tokens."""
    mask, members = sampler.process.mask, dict[Hashable, list[int]]()
    for index, group in enumerate(groups):
        members.setdefault(group, []).append(index)
    particles = [Particle(index, Written.nothing_in(row)) for index, row in enumerate(rows)]
    stretches = min(STRETCHES, options.steps or STRETCHES)
    pace = options.model_copy(update={"steps": options.steps and options.steps // stretches})

    def further(share: float, options: Sampling, watch: Watcher | None) -> list[Written]:
        """With this share of each particle's remaining masks written."""
        opened = []
        for own, particle in zip(rows, particles, strict=True):
            row, tokens = replace(rows[particle.origin], rng=own.rng), particle.written.tokens
            masks = own.rng.permutation(
                [place for place, slot in enumerate(row.slots) if slot and tokens[place] == mask]
            )
            opened.append(row.with_open(tokens, set(masks[: int(np.ceil(share * len(masks)))].tolist()), mask))
        news = write(sampler, opened, options, watch)
        return [one.written.continued(row, new) for one, row, new in zip(particles, opened, news, strict=True)]

    for left in range(stretches, 0, -1):
        particles = [
            replace(one, written=new) for one, new in zip(particles, further(1 / left, pace, watch), strict=True)
        ]
        finished = further(1, options.model_copy(update={"steps": 1}), None)
        rewards = reward([text_of(one.origin, own.tokens) for one, own in zip(particles, finished, strict=True)])
        gains = rewards - [one.reward for one in particles]
        rewarded = [
            Particle(one.origin, replace(one.written, calls=own.calls), value)
            for one, own, value in zip(particles, finished, rewards.tolist(), strict=True)
        ]
        for own in members.values():
            for index, parent in zip(own, resampled(gains[own], rows[own[0]].rng), strict=True):
                particles[index] = rewarded[own[parent]]
    return particles
