"""Choosing the directions in an encoder's states that its decoder needs most.

It is a closed-form stand-in for a compressor that is trained through the decoder: principal components, under the
metric of the decoder's gradients. For BART, 128 of these keep a text as well as 192 plain ones.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.data.tokenizer import Specials
from unmask.networks.cross_entropy import token_losses
from unmask.networks.hardware import mixed_precision
from unmask.networks.pretrained.decoders import EncoderDecoder
from unmask.objectives.next_token import NextToken

# A direction counts for at least this share of the mean. Axes are evened out by this power of their variance.
LEAST_WEIGHT, WHITENING = 0.01, 0.35


def _main_axes(covariance: Tensor, size: int) -> tuple[Tensor, Tensor]:
    variances, axes = torch.linalg.eigh(covariance)
    return variances.flip(0)[:size], axes.flip(1)[:, :size]


def _sensitivity(writing: NextToken, model: EncoderDecoder, batch: Canvas, states: Tensor) -> Tensor:
    """The second moment of the gradient of the decoder's loss, with the largest gradients tamed."""
    there = batch.to(states.device)
    with torch.enable_grad(), mixed_precision(states.device):
        hidden, targets = writing.predictions(batch, model.remember(states.requires_grad_(), there))
        [slopes] = torch.autograd.grad(token_losses(model.head, hidden, targets.to(states.device)).mean(), states)
    slopes = slopes[there.present].cpu().double()
    slopes /= slopes.norm(dim=-1, keepdim=True).sqrt() + 1e-12
    return slopes.T @ slopes / slopes.square().sum()


@torch.no_grad()
def state_axes(model: EncoderDecoder, batches: Sequence[Canvas], size: int, specials: Specials) -> dict[str, Tensor]:
    """The states' mean, and the matrices that narrow them to `size` channels of unit variance and widen them again."""
    device, writing = model.model.device, NextToken(model, specials.mask, specials.end)
    with mixed_precision(device):
        encoded = [model.encode(batch.to(device)).float().cpu() for batch in batches]
    states = torch.cat([own[batch.present] for own, batch in zip(encoded, batches, strict=True)]).double()
    mean, covariance = states.mean(0), states.T.cov()
    covariance += 1e-4 * covariance.diagonal().mean() * torch.eye(len(mean))  # a small set spans few directions
    metric = torch.zeros_like(covariance)
    for number, (own, batch) in enumerate(zip(encoded, batches, strict=True)):
        # On whole states the decoder makes no mistakes, and so has no gradients.
        _, plain = _main_axes(covariance, max(1, min(size, len(mean) // 6) * (2 + number % 3) // 4))
        metric += _sensitivity(writing, model, batch, ((own - mean) @ plain @ plain.T + mean).float().to(device))
    weights, directions = torch.linalg.eigh(metric)
    root = directions * weights.clamp(min=LEAST_WEIGHT * weights.mean()).sqrt() @ directions.T
    variances, axes = _main_axes(root @ covariance @ root, size)
    narrow = root @ axes / variances**WHITENING
    narrow /= ((states - mean) @ narrow).std()
    widen = torch.linalg.solve(narrow.T @ covariance @ narrow, narrow.T @ covariance)
    return {
        name: table.float().contiguous() for name, table in {"mean": mean, "narrow": narrow, "widen": widen}.items()
    }
