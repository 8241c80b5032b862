"""Growing and shrinking blanks, as a network that was trained with `process.resizing` asks."""

from collections.abc import Sequence

import torch

from unmask.data.tokenizer import Specials
from unmask.sampling.revising import asked
from unmask.sampling.sampler import Row, Sampler


def verdict_tokens(specials: Specials) -> tuple[int, int]:
    """Those that stand for "grow" and "shrink". Neither is ever text, so the vocabulary needs no new ones."""
    return specials.mask, specials.pad


def size_verdicts(sampler: Sampler, rows: Sequence[Row]) -> list[list[int]]:
    """For each blank of each row, a draw of 1 to grow, -1 to shrink, or 0."""
    places = [[place for span, _ in row.blanks for place in range(span.start, span.stop)] for row in rows]
    tokens, verdicts = list(verdict_tokens(sampler.tokenizer.specials)), []
    found = asked(sampler, rows, places, 1.0, lambda log_probs, _: log_probs[:, tokens].exp())
    for row, chances in zip(rows, found, strict=True):
        blanks = chances.split([span.stop - span.start for span, _ in row.blanks])
        grow, shrink = torch.stack([own.mean(0).nan_to_num(0) for own in blanks]).T
        uniform = torch.from_numpy(row.rng.random(len(blanks)))
        verdicts.append(((uniform < grow).long() - (uniform > 1 - shrink).long()).tolist())
    return verdicts
