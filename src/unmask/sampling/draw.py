"""Drawing a token from logits."""

import torch
from torch import Tensor

from unmask.networks.guessing import likeliest
from unmask.sampling.options import GREEDY_BELOW, Sampling


def _odds(log_probs: Tensor, options: Sampling) -> Tensor:
    return ((log_probs - log_probs.amax(-1, keepdim=True)) / min(max(options.temperature, GREEDY_BELOW), 1e30)).exp()


def filtered(log_probs: Tensor, options: Sampling) -> tuple[Tensor, Tensor]:
    """The odds of the likeliest tokens, which are zero beyond top-p, and those tokens."""
    order = log_probs.topk(min(options.top_k or log_probs.shape[-1], log_probs.shape[-1])).indices
    weights = _odds(log_probs, options).gather(-1, order)
    before = weights.cumsum(-1) - weights
    weights[:, 1:] *= before[:, 1:] < options.top_p * weights.sum(-1, keepdim=True)
    return weights, order


def draw(log_probs: Tensor, uniform: Tensor, options: Sampling, evidence: Tensor | None = None) -> Tensor:
    """Map (n, vocabulary) log probabilities and (n,) uniform numbers to (n,) tokens, by inverse CDF.

    The sums are in float64, since float32 loses the tail of a large vocabulary (Zheng et al. 2024). It takes one
    random number a token, where Gumbel noise takes one for every entry of the vocabulary.

    The odds are multiplied by any likelihoods in `evidence` after temperature and filters, which would otherwise
    favour whatever noise is in place.
    """
    if options.temperature < GREEDY_BELOW:
        return likeliest(log_probs)
    weights, order = (
        filtered(log_probs, options) if options.top_k or options.top_p < 1 else (_odds(log_probs, options), None)
    )
    if evidence is not None:
        weights *= (evidence[:, : weights.shape[1]] if order is None else evidence.gather(-1, order)).clamp(min=1e-30)
    totals = weights.to(uniform.device).cumsum(-1, dtype=torch.float64)
    # Searching for a share in (0, 1] from the left can never land on a token of zero weight.
    chosen = torch.searchsorted(totals, (1 - uniform[:, None]) * totals[:, -1:]).to(log_probs.device)
    return (chosen if order is None else order.gather(-1, chosen))[:, 0]
