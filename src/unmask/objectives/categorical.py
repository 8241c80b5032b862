"""Recovering a text in which tokens have turned into other tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from unmask.data.canvas import Canvas
from unmask.diffusion.categorical import CategoricalProcess
from unmask.diffusion.transitions import Uniform
from unmask.networks.base import Network
from unmask.networks.cross_entropy import Sample, chunk_rows
from unmask.objectives.base import by_row
from unmask.objectives.noising import Noising

# Beyond this many logits in a batch, each chunk of them is made again for the backward pass.
KEPT_LOGITS = 1 << 24


class CategoricalDenoising(Noising):
    def __init__(self, network: Network, process: CategoricalProcess, **settings: Any) -> None:
        super().__init__(network, **settings)
        self.process = process

    def loss(self, batch: Canvas, generator: torch.Generator) -> Tensor:
        drawn, boost = self.times.draw(len(batch.tokens), generator)
        before, time = self.process.step_around(drawn)
        noise = torch.rand(batch.free.shape, generator=generator, dtype=torch.float64)
        noisy = self.process.corrupt(batch.tokens, batch.free, time, noise)
        if self.method.loss == "surrogate":
            changed = noisy != batch.tokens
            hidden = self.hidden(batch, noisy, changed, time, self.read(batch))
            return self.weighted(batch, hidden, changed, (1 - before)[:, None], generator)[0]
        sample = self.sample(batch.tokens[batch.free], generator)
        divergences, nats = self._terms(batch, noisy, before, time, sample)
        terms, rows = self.process.levels * (divergences + self.method.cross_entropy * nats), batch.free.nonzero()[:, 0]
        self.times.observe(drawn, rows, terms, batch.free.sum(-1))
        return ((terms * boost[rows]).sum() / max(1, len(rows))).float().to(self.device)

    def bound(self, batch: Canvas, quantile: Tensor, noise: Tensor) -> Tensor:
        process, (before, time) = self.process, self.process.step_around(quantile)
        divergences, _ = self._terms(batch, process.corrupt(batch.tokens, batch.free, time, noise), before, time, None)
        last = process.exponents(torch.ones_like(time), batch.free)
        prior = process.transition.prior_nats(batch.tokens[batch.free], last)
        return by_row(process.levels * divergences + prior, batch.free)

    def _terms(
        self, batch: Canvas, noisy: Tensor, before: Tensor, time: Tensor, sample: Sample | None
    ) -> tuple[Tensor, Tensor]:
        """For each free position, on the host and in float64: its step's divergence, and its cross-entropy."""
        transition, free = self.process.transition, batch.free
        hidden = self.hidden(batch, noisy, free, time, self.read(batch))
        clean, noisy = batch.tokens[free], noisy[free]
        earlier, now = self.process.exponents(before, free), self.process.exponents(time, free)
        if not isinstance(transition, Uniform):
            logits = self.network.head(hidden)[:, : len(transition.stationary)]
            with torch.autocast(self.device.type, enabled=False):
                log_probs = logits.cpu().log_softmax(-1, dtype=torch.float32 if self.training else torch.float64)
                divergences = transition.divergence(log_probs.exp(), clean, noisy, earlier, now)
            return divergences.double(), -log_probs.gather(-1, clean[:, None])[:, 0].double()
        at_clean, at_noisy, breadth = self._summaries(hidden, clean, noisy, transition.odds(earlier).float(), sample)
        divergences = transition.short_divergence(at_clean.exp(), at_noisy.exp(), breadth, clean == noisy, earlier, now)
        return divergences, -at_clean

    def _summaries(self, hidden: Tensor, clean: Tensor, noisy: Tensor, odds: Tensor, sample: Sample | None) -> Tensor:
        """The (3, n) numbers that uniform noise asks of a prediction: log p(x_0), log p(x_t), Σ log(1 + odds · p).

        Under a `sample`, the sum and the normaliser are estimates. A noise token outside it has its logit made alone.
        """
        head, size, device = self.network.head, len(self.process.transition.stationary), self.device
        columns, chances = torch.stack([clean, noisy], -1), torch.ones(size)
        if sample and isinstance(head, nn.Linear):
            matrix, bias = sample.of(head.weight, head.bias)
            chances, columns = sample.chances, sample.columns(columns).clamp(min=0)
        chances = chances.to(device)

        def summarised(states: Tensor, wanted: Tensor, scale: Tensor) -> Tensor:
            logits = F.linear(states, matrix, bias) if sample else head(states)[:, :size]
            return _summary(logits, wanted, scale, chances)

        is_large = torch.is_grad_enabled() and len(hidden) * len(chances) > KEPT_LOGITS
        chunks = (table.to(device).split(chunk_rows(hidden, len(chances))) for table in (hidden, columns, odds))
        parts = [
            checkpoint(summarised, *chunk, use_reentrant=False) if is_large else summarised(*chunk)
            for chunk in zip(*chunks, strict=True)
        ]
        at_clean, at_noisy, normaliser, breadth = torch.cat(parts).unbind(-1)
        if sample and isinstance(head, nn.Linear):
            outside = (~sample.kept[noisy]).nonzero()[:, 0]
            tokens, outside = noisy[outside].to(device), outside.to(device)
            alone = (hidden[outside] * head.weight.index_select(0, tokens)).sum(-1)
            alone = alone if head.bias is None else alone + head.bias.index_select(0, tokens)
            at_noisy = (at_noisy + chances[columns[:, 1].to(device)].log()).index_put((outside,), alone.float())
        return torch.stack([at_clean - normaliser, at_noisy - normaliser, breadth]).cpu().double()


class _Summary(torch.autograd.Function):
    """Two logits, the log normaliser, and Σ log(1 + odds · p)/chance, where each logit has had its log chance taken
    off. Written out, the gradient takes a third of the passes over the logits that autograd would."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, columns: Tensor, odds: Tensor, chances: Tensor) -> Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            wide = logits.float()
            probs = wide.softmax(-1)
            normaliser = wide.amax(-1) - probs.amax(-1).log()
            lifted = (probs * chances).mul_(odds[:, None]).add_(1)
            ctx.save_for_backward(probs, lifted, columns, odds)
            breadth = lifted.log() @ chances.reciprocal()
        return torch.cat([wide.gather(-1, columns), normaliser[:, None], breadth[:, None]], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        probs, lifted, columns, odds = ctx.saved_tensors
        pulls = (probs / lifted).mul_(odds[:, None] * grad[:, 3:])
        pulls.addcmul_(probs, grad[:, 2:3] - pulls.sum(-1, keepdim=True))
        return pulls.scatter_add_(-1, columns, grad[:, :2]), None, None, None


_summary: Callable[..., Tensor] = _Summary.apply
