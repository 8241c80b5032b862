"""The variational bound under Gaussian noise (Kingma et al. 2021)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unmask.diffusion.estimating import Estimator
from unmask.diffusion.gaussian import Level, normal
from unmask.networks.cross_entropy import chunk_rows
from unmask.networks.memory import Memory


def bound_terms(
    estimator: Estimator, memory: Memory | None, quantile: Tensor, rngs: Sequence[np.random.Generator]
) -> Tensor:
    """For each free position: the prior's divergence, ½∫‖x_0 - x̂‖² dSNR, and the cost of reading its token out.

    The integral is the same under any schedule, so each row's `quantile` is placed evenly in the true √ᾱ.
    """
    process, space, table, free = estimator.process, estimator.process.space, estimator.table, estimator.canvas.free
    tokens, counts, factor = estimator.canvas.tokens[free], free.sum(-1).cpu(), process.method.noise_factor
    clean, end = space.vectors(tokens, table), process.level(torch.ones(1), 1)
    faintest = float(end.signal / end.noise / factor) ** 2
    clearest = max(faintest, space.readable_ratio())
    low, high = (math.sqrt(ratio / (1 + ratio)) for ratio in (faintest, clearest))
    prior = (low**2 * (clean.square() - 1) - math.log1p(-(low**2))).sum(-1) / 2

    def noise() -> Tensor:
        return normal(rngs, counts.tolist(), space.width).to(clean.device)

    signal = low + (high - low) * quantile.double().repeat_interleave(counts)
    ratio, slope = signal**2 / (1 - signal**2), (high - low) * 2 * signal / (1 - signal**2) ** 2
    level = Level.of(1 / (1 + factor**2 * ratio)).to(clean.device)
    noisy = process.corrupt(clean, level, noise())
    estimate = estimator.clean(estimator.hidden(noisy, level, None, memory), noisy, level)
    diffusion = slope * (estimate - clean).square().sum(-1).cpu().double() / 2

    # Tokens are read by Bayes' rule, at each position alone.
    rows, log_prior = chunk_rows(clean, len(table)), space.frequencies.log().to(clean.device)
    chunks = zip((clean + noise() / math.sqrt(clearest)).split(rows), tokens.split(rows), strict=True)
    with torch.autocast(clean.device.type, enabled=False):
        reading = [
            F.cross_entropy(clearest * space.likeness(x, table) + log_prior, own, reduction="none") for x, own in chunks
        ]
    return diffusion + (prior + torch.cat(reading)).cpu().double()
