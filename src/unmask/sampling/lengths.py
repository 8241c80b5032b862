"""How long a text is. Either the length is predicted and the text ends there, or the text holds its own end token.

With the length first, no pass is spent on padding, and p(text) = p(length) · p(tokens | length).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from unmask.data.canvas import Canvas, by_size, canvas_of, source_canvas
from unmask.data.corpus import Tokens
from unmask.data.tokenizer import Specials
from unmask.networks.base import Network

# The share of probability that scoring keeps for lengths that training never saw.
UNSEEN = 0.02
BATCH_TOKENS, SCORED_ROWS = 16_384, 4096


def any_length_log_prob(lengths: NDArray[np.int64]) -> NDArray[np.float64]:
    """log 1/((n+1)(n+2)), which sums to one over all n ≥ 0."""
    return np.asarray(-np.log(lengths + 1.0) - np.log(lengths + 2.0))


class LengthModel(nn.Module):
    """p(length | prompt): the training lengths, reweighted by a causal network that has read the prompt.

    The classes are the lengths 0 to `context`, and one more for "longer than that".
    """

    counts: Tensor

    def __init__(self, network: Network, context: int, for_pairs: bool = False) -> None:
        """For pairs, the head has twice the classes: the second half is for the difference from the source's length."""
        super().__init__()
        self.network, self.context, self.for_pairs = network, context, for_pairs
        self.register_buffer("counts", torch.zeros(context + 2))

    @torch.no_grad()
    def start_from_lengths(self, tokens: Tokens) -> None:
        """Begin at the training lengths, and for pairs at their differences from the sources'."""
        classes = self.context + 2
        self.counts.copy_(torch.from_numpy(np.bincount(tokens.lengths.clip(max=classes - 1), minlength=classes)))
        if tokens.sources and self.for_pairs:
            gaps = (tokens.lengths - tokens.sources.lengths + classes // 2).clip(0, classes - 1)
            self.network.head.get_parameter("bias")[classes:] = torch.from_numpy(
                np.log(np.bincount(gaps, minlength=classes) + 0.1)
            )

    def forward(self, canvas: Canvas, at: Tensor) -> Tensor:
        """Log probabilities of the whole length, given the source and the tokens up to each flat position `at`."""
        totals, source = torch.arange(self.context + 2, device=at.device), canvas.source
        read = (at % canvas.tokens.shape[1])[:, None]
        hidden = self.network(canvas.tokens, canvas.present, at, None, self.network.read(source) if source else None)
        logits = self.network.head(hidden).float()
        # The network speaks of the tokens still to come, which means the same wherever in a text it stands.
        evidence = logits.gather(-1, (totals - read).clamp(0)) * ((read > 0) | bool(source))
        if source and self.for_pairs:
            gaps = totals - source.inner_lengths[at // canvas.tokens.shape[1], None] + len(totals) // 2
            evidence = evidence + logits.gather(-1, len(totals) + gaps.clamp(0, len(totals) - 1))
        prior = torch.logaddexp(self.counts.log(), -8 - 0.2 * totals)
        log_probs: Tensor = (prior + evidence).masked_fill(totals < read, -torch.inf).log_softmax(-1)
        return log_probs

    @torch.no_grad()
    def after(
        self, prompts: Sequence[Sequence[int]], sources: Sequence[Sequence[int] | None], specials: Specials
    ) -> NDArray[np.float64]:
        """The (prompts, classes) probabilities."""
        parts = []
        for span in by_size([(len(p) + 1, len(s or ())) for p, s in zip(prompts, sources, strict=True)], BATCH_TOKENS):
            rows = [[specials.start, *prompt] for prompt in prompts[span]]
            canvas = replace(canvas_of(rows, rows, specials.pad), source=source_canvas(sources[span], specials))
            ends = torch.tensor([index * canvas.tokens.shape[1] + len(row) - 1 for index, row in enumerate(rows)])
            parts.append(self(canvas.to(self.counts.device), ends.to(self.counts.device)).cpu())
        return np.asarray(torch.cat(parts).double().exp().numpy())

    def log_prob(self, tokens: Tokens, specials: Specials) -> NDArray[np.float64]:
        """The log probability of the texts' whole lengths, of any size, given their sources and no prompt."""
        lengths = tokens.lengths
        beyond = (lengths - self.context - 1).clip(0)
        seen = self.counts.cpu().double().numpy()[lengths - beyond] / float(self.counts.sum())
        for first in range(0, len(lengths) if tokens.sources else 0, SCORED_ROWS):
            span = slice(first, first + SCORED_ROWS)
            sources = tokens.select(np.arange(len(lengths))[span]).source_rows()
            seen[span] = self.after([[]] * len(sources), sources, specials)[
                range(len(sources)), (lengths - beyond)[span]
            ]
        seen *= np.where(lengths > self.context, np.exp(any_length_log_prob(beyond)), 1)
        return np.asarray(np.log((1 - UNSEEN) * seen + UNSEEN * np.exp(any_length_log_prob(lengths))))


@dataclass(frozen=True)
class Room:
    """How many positions a model that writes its own end token has for a text: a line in the source's length."""

    per_source_token: float
    extra: float
    context: int
    end: int

    @staticmethod
    def line_for(tokens: Tokens) -> tuple[float, float]:
        """The first two fields, to hold 99% of these texts."""
        sources = tokens.sources.lengths if tokens.sources else 0 * tokens.lengths
        slope = max(0.0, float(np.polyfit(sources, tokens.lengths, 1)[0])) if sources.var() else 0.0
        return round(slope, 3), round(float(np.quantile(tokens.lengths - slope * sources, 0.99)), 3)

    def after(self, source_lengths: Tensor) -> Tensor:
        """The end token is among them."""
        return (self.per_source_token * source_lengths + self.extra).ceil().long().clamp(1, self.context) + 1


def likeliest_lengths(probs: NDArray[np.float64], limit: int, count: int) -> list[int]:
    """Lengths from 1 to `limit`. Neighbours vouch for each other, since a small model's odds are ragged."""
    smoothed = np.convolve(probs, [0.25, 1, 0.25], "same")
    if smoothed[: limit + 1].sum() < 0.25 * smoothed.sum():
        return [int(smoothed.argmax())]
    return [1 + int(length) for length in np.argsort(-smoothed[1 : limit + 1], kind="stable")[:count]]


def draw_length(probs: NDArray[np.float64], limit: int, rng: np.random.Generator) -> int:
    """A length from `probs`: one that fits `limit` if a fair share do, so that the text is whole and not cut."""
    fitting = probs[: limit + 1]
    weights = fitting if fitting.sum() >= 0.25 else probs
    return int(rng.choice(len(weights), p=weights / weights.sum()))
