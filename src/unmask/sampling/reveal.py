"""Which masks to reveal next. Ranks come from the untempered, unfiltered distribution, never from the token drawn."""

from collections.abc import Callable

import torch
from torch import Tensor

from unmask.diffusion.masked import MaskedProcess
from unmask.sampling.options import MAX_STEPS, Sampling

GOLDEN_RATIO = (5**0.5 - 1) / 2


def queue_of(free: Tensor, uniform: Tensor, options: Sampling) -> Tensor:
    """Each row's `free` positions in the order that they go, unless they are ranked; and then the others.

    Sorted `uniform` numbers give the order in which the reverse process first hits them. But tokens that are drawn
    together clash most where they are near. So under "spread" a step takes every k-th, for k steps, and the golden
    ratio puts each step's far from the last one's.
    """
    turns = uniform
    if options.order == "spread":
        period = free.sum(-1, keepdim=True).clamp(1, options.steps)
        group = (free.cumsum(-1) + (uniform[:, :1] * period).long()) % period
        turns = (group.double() * GOLDEN_RATIO) % 1 + 1e-6 * uniform
    return turns.masked_fill(~free, 2).argsort(-1)


def counts_at(process: MaskedProcess, masks: Tensor, step: int, options: Sampling) -> Tensor:
    """How many of each row's `masks` go at this step. Even spacing needs equal steps, whatever the schedule."""
    steps = options.steps or MAX_STEPS
    if options.order == "spread":
        return masks.minimum((masks // (steps - step)).clamp(min=1))
    return process.reveal_counts(masks, step, steps)


def entropy(probs: Tensor) -> Tensor:
    nats: Tensor = torch.special.entr(probs).sum(-1)
    return nats


def _top_probability(probs: Tensor) -> Tensor:
    return -probs.amax(-1)


def _margin(probs: Tensor) -> Tensor:
    best, second = probs.topk(2).values.unbind(-1)
    return second - best


# Each maps (n, vocabulary) probabilities to (n,) doubts. The least doubtful position goes first.
DOUBTS: dict[str, Callable[[Tensor], Tensor]] = {"confidence": _top_probability, "margin": _margin, "entropy": entropy}


def within_entropy_bound(entropies: Tensor, nats: float) -> Tensor:
    """How many of each row's (rows, width) entropies, taken in order, can go together (Ben-Hamu et al. 2025).

    sum(H) - max(H) bounds the KL divergence between the joint distribution and the product of its marginals.
    It is 0 for one position, so every step makes progress.
    """
    return (entropies.cumsum(-1) - entropies.cummax(-1).values <= nats).cumprod(-1).sum(-1)
