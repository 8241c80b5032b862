"""Cross-entropy through an output head, without ever holding the logits of a whole batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unmask.data.canvas import sent

# On a CPU a chunk of logits should stay in the cache; on a GPU it need only fit in memory.
CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS, MIN_CHUNK_ROWS = 1 << 20, 1 << 27, 256
# A GPU's fast products need aligned rows, so classes that cannot occur fill out the head.
ALIGNED_CLASSES = 64


def chunk_rows(hidden: Tensor, classes: int) -> int:
    return max(MIN_CHUNK_ROWS, (CPU_CHUNK_LOGITS if hidden.is_cpu else GPU_CHUNK_LOGITS) // classes)


def token_losses(head: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
    """The (n,) cross-entropies of (n, width) hidden states."""
    rows = chunk_rows(hidden, head(hidden[:0]).shape[-1])
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.cat([F.cross_entropy(head(part).float(), wanted, reduction="none") for part, wanted in chunks])


def inclusion_chances(counts: Tensor, size: int) -> Tensor:
    """For each token, a chance of being sampled that grows with its count. They add up to about `size`."""
    weights = (counts + 0.5) ** 0.75
    scale = size / weights.sum()
    for _ in range(10):  # common tokens are capped at 1, which leaves more for the rest
        scale *= size / (weights * scale).clamp(max=1).sum()
    return (weights * scale).clamp(max=1).float()


class Sample(NamedTuple):
    """Some tokens of the vocabulary, on the host. Dividing each one's exp(logit) by its chance of being among them
    makes the softmax's normaliser unbiased."""

    kept: Tensor
    chances: Tensor

    @classmethod
    def around(cls, targets: Tensor, chances: Tensor, noise: Tensor) -> "Sample":
        """The targets, and each other token by its chance."""
        chances = chances.index_fill(0, targets, 1)
        return cls(noise < chances, chances[noise < chances])

    def columns(self, tokens: Tensor) -> Tensor:
        return self.kept.cumsum(0)[tokens] - 1

    def of(self, matrix: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """A head's matrix and bias for these tokens."""
        tokens, shift = sent(self.kept.nonzero()[:, 0], matrix.device), sent(-self.chances.log(), matrix.device)
        return matrix.index_select(0, tokens), shift if bias is None else bias.index_select(0, tokens) + shift


def weighted_loss(
    head: nn.Module, hidden: Tensor, targets: Tensor, weights: Tensor, sample: Sample | None = None
) -> tuple[Tensor, Tensor]:
    """For training: Σ weight · cross-entropy, and without gradients each cross-entropy. Only `hidden` need be on the
    device."""
    if isinstance(head, nn.Linear):
        return linear_loss(head.weight, head.bias, hidden, targets, weights, sample)
    nats = token_losses(head, hidden, sent(targets, hidden.device))
    return (nats * sent(weights, hidden.device)).sum(), nats.detach()


def linear_loss(
    matrix: Tensor, bias: Tensor | None, hidden: Tensor, targets: Tensor, weights: Tensor, sample: Sample | None
) -> tuple[Tensor, Tensor]:
    """As `weighted_loss`, for a head that is only a matrix and a bias."""
    if sample:
        (matrix, bias), targets = sample.of(matrix, bias), sample.columns(targets)
    if hidden.is_cuda and (spare := -len(matrix) % ALIGNED_CLASSES):
        bias = F.pad(matrix.new_zeros(len(matrix)) if bias is None else bias, (0, spare), value=-torch.inf)
        matrix = F.pad(matrix, (0, 0, 0, spare))
    return _linear_loss(hidden, matrix, bias, sent(targets, hidden.device), sent(weights, hidden.device))


class _LinearCrossEntropy(torch.autograd.Function):
    """The gradient of the logits is softmax minus one-hot, so each chunk is used up as soon as it is made."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, matrix: Tensor, bias: Tensor | None, targets: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        _, trains_matrix, trains_bias, *_ = ctx.needs_input_grad
        losses, hidden_grads = [], []
        matrix_grad = torch.zeros_like(matrix) if trains_matrix else None
        bias_grad = matrix.new_zeros(len(matrix)) if trains_bias else None
        rows = chunk_rows(hidden, len(matrix))
        chunks = (table.split(rows) for table in (hidden, targets[:, None], weights[:, None]))
        for part, wanted, weight in zip(*chunks, strict=True):
            error = F.linear(part, matrix, bias).softmax(-1, dtype=torch.float32)
            right = error.gather(-1, wanted)
            losses.append(-right.clamp(min=1e-37).log()[:, 0])
            error.scatter_(-1, wanted, right - 1)
            hidden_grads.append(error @ matrix * weight)
            if matrix_grad is not None:
                matrix_grad += error.T @ (part * weight)
            if bias_grad is not None:
                bias_grad.addmv_(error.T, weight[:, 0])
        ctx.grads, nats = (torch.cat(hidden_grads).type_as(hidden), matrix_grad, bias_grad), torch.cat(losses)
        ctx.mark_non_differentiable(nats)
        return (nats * weights).sum(), nats

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad.mul_(scale) for grad in ctx.grads), None, None


_linear_loss: Callable[..., tuple[Tensor, Tensor]] = _LinearCrossEntropy.apply
