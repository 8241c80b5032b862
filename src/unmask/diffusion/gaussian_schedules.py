"""The schedules of Gaussian noise. Each is written as the share 1 - ᾱ(t) of the variance that is noise."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unmask.diffusion.schedules import Cosine, Schedule

SQRT_START = 0.01  # √s
BUCKETS, MEMORY, REFIT_EVERY = 32, 0.9, 20
# A learned schedule keeps this share of its first pace, so that no stretch of noise is left out.
FIRST_PACE = 0.05
# A position's own losses outweigh those of all positions once it has this many in a bucket.
OWN_AFTER = 20


class LinearBeta(Schedule):
    """β(t) = 0.1 + 19.9t, which is DDPM's 0.0001 to 0.02 in 1,000 steps."""

    @staticmethod
    def beta(time: Tensor) -> Tensor:
        return 0.1 + 19.9 * time

    def noise(self, time: Tensor) -> Tensor:
        return -(-0.1 * time - 9.95 * time**2).expm1()

    def time(self, noise: Tensor) -> Tensor:
        return ((0.01 - 39.8 * (-noise).log1p()).sqrt() - 0.1) / 19.9


class Sqrt(Schedule):
    """ᾱ(t) = g(t)/g(0) for g(t) = 1 - √(t + s) (Li et al. 2022)."""

    def noise(self, time: Tensor) -> Tensor:
        return (((time + SQRT_START**2).sqrt() - SQRT_START) / (1 - SQRT_START)).clamp(0, 1)

    def time(self, noise: Tensor) -> Tensor:
        return (noise * (1 - SQRT_START) + SQRT_START).square() - SQRT_START**2


class Deviation(Schedule):
    """The noise's standard deviation is t (Ye et al. 2023)."""

    def noise(self, time: Tensor) -> Tensor:
        return time**2

    def time(self, noise: Tensor) -> Tensor:
        return noise.sqrt()


@dataclass(frozen=True)
class Exploding(Schedule):
    """x + σε with σ linear in t, which the network sees divided by √(1 + σ²) (Dieleman et al. 2022)."""

    least: float = 0.1
    most: float = 300

    def noise(self, time: Tensor) -> Tensor:
        return 1 - 1 / (1 + (self.least + (self.most - self.least) * time) ** 2)

    def time(self, noise: Tensor) -> Tensor:
        return ((noise / (1 - noise)).sqrt() - self.least) / (self.most - self.least)


GAUSSIAN_SCHEDULES: dict[str, Schedule] = {
    "linear": LinearBeta(),
    "cosine": Cosine(),
    "sqrt": Sqrt(),
    "deviation": Deviation(),
    "exploding": Exploding(),
}


class Warp(nn.Module):
    """A change of a schedule's pace under which the loss rises in a straight line with time.

    With one curve it is CDCD's time warping, and with one for each position SeqDiffuSeq's adaptive schedule. The
    losses are averaged in buckets that are evenly wide in √ᾱ, and the curve is straight between their middles.
    """

    knots: Tensor
    shares: Tensor
    """(curves, knots): the warped time of each knot."""
    sums: Tensor
    counts: Tensor
    updates: Tensor

    def __init__(self, schedule: Schedule, curves: int) -> None:
        super().__init__()
        ends = (1 - schedule.noise(torch.tensor([0.0, 1.0], dtype=torch.float64))).sqrt()
        middles = torch.lerp(ends[0], ends[1], (torch.arange(BUCKETS).double() + 0.5) / BUCKETS)
        knots = torch.cat([torch.zeros(1), schedule.time(1 - middles**2).float(), torch.ones(1)])
        self.register_buffer("knots", knots)
        self.register_buffer("shares", knots.repeat(curves, 1))
        self.register_buffer("sums", torch.zeros(curves, BUCKETS))
        self.register_buffer("counts", torch.zeros(curves, BUCKETS))
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    def _curves(self, width: int) -> Tensor:
        return torch.arange(width).clamp(max=len(self.shares) - 1)

    def forward(self, time: Tensor, width: int) -> Tensor:
        """Map (rows,) warped times to the schedule's own at each of `width` positions. Both are on the host."""
        shares, knots = self.shares.cpu().double(), self.knots.cpu().double()
        times = time.double().repeat(len(shares), 1)
        upper = torch.searchsorted(shares, times).clamp(1, len(knots) - 1)
        low, high = shares.gather(-1, upper - 1), shares.gather(-1, upper)
        return torch.lerp(knots[upper - 1], knots[upper], (times - low) / (high - low)).T[:, self._curves(width)]

    @torch.no_grad()
    def observe(self, own_times: Tensor, scored: Tensor, losses: Tensor) -> None:
        """Take in the `losses` at the `scored` positions, which were at the (rows, width) times of the schedule."""
        edges = (self.knots[1:-2] + self.knots[2:-1]).cpu().double() / 2
        cells = self._curves(scored.shape[1]).expand_as(scored)[scored], torch.bucketize(own_times[scored], edges)
        at = tuple(index.to(self.sums.device) for index in cells)
        self.sums.index_put_(at, losses.float(), accumulate=True)
        self.counts.index_put_(at, torch.ones_like(losses).float(), accumulate=True)
        if self.updates.add_(1) % REFIT_EVERY == 0:
            self._refit()

    def _refit(self) -> None:
        pooled = self.sums.sum(0) / self.counts.sum(0).clamp(min=1e-6)
        means = (self.sums + OWN_AFTER * pooled) / (self.counts + OWN_AFTER)
        seen = self.counts.sum(0) > 0
        # Halfway between the rising curves above and below the means. A bucket without losses falls between the two.
        above = means.masked_fill(~seen, means[:, seen].min()).cummax(-1).values
        below = means.masked_fill(~seen, means.max()).flip(-1).cummin(-1).values.flip(-1)
        rising = (above + below) / 2
        rises = torch.cat([rising[:, :1], rising, rising[:, -1:]], -1) - rising[:, :1]
        fitted = torch.where(rises[:, -1:] > 0, rises / rises[:, -1:], self.knots)
        self.shares.copy_(torch.lerp(fitted, self.knots, FIRST_PACE))
        self.sums.mul_(MEMORY)
        self.counts.mul_(MEMORY)
