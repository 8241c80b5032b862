"""Which words of a text a model would not have written there."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unmask.sampling.revising import proofread
from unmask.sampling.sampler import Row, Sampler
from unmask.text.passages import Span

# One pass masks every word of this many in turn. A long text is read in pieces of this many tokens.
STRIDE, PIECE_TOKENS = 6, 128


@dataclass(frozen=True)
class Reading:
    """For each word, given the rest of its text: the log probability of its tokens, and of the likeliest ones."""

    own: NDArray[np.float64]
    best: NDArray[np.float64]
    tokens: NDArray[np.int64]

    @property
    def doubts(self) -> NDArray[np.float64]:
        """A rare word has many tokens, and is no more wrong for that."""
        return np.asarray((self.best - self.own) / np.sqrt(self.tokens.clip(1)))


def read_words(
    sampler: Sampler, texts: Sequence[str], words: Sequence[Sequence[Span]], source: Sequence[int] | None
) -> list[Reading]:
    """It takes one pass."""
    specials, width = sampler.tokenizer.specials, min(sampler.context, PIECE_TOKENS)
    rows, phases, owners = [], [], []
    for number, (text, spans) in enumerate(zip(texts, words, strict=True)):
        ids, offsets = sampler.tokenizer.encode_with_offsets(text)
        ends = offsets[:, 1]
        starts, stops = np.array([(-1, -1), *spans]).T
        # A token belongs to the word that its last character is in.
        word = np.searchsorted(starts, ends) - 1
        word = np.where(ends <= stops[word], word - 1, -1)
        for piece in np.array_split(np.arange(len(ids)), max(1, -(-len(ids) // width))):
            tokens = [specials.start, *(ids[index] for index in piece), specials.end]
            rows.append(Row(np.random.default_rng(0), tokens, source=source))
            own = word[piece]
            phases.append(
                [(1 + ((own >= 0) & (own % STRIDE == phase)).nonzero()[0]).tolist() for phase in range(STRIDE)]
            )
            owners.append((number, own))
    readings = [Reading(np.zeros(size), np.zeros(size), np.zeros(size, np.int64)) for size in map(len, words)]
    for (number, own), marks in zip(owners, proofread(sampler, rows, phases, 1.0), strict=True):
        for place, (log_prob, best) in marks.items():
            readings[number].own[own[place - 1]] += log_prob
            readings[number].best[own[place - 1]] += best
            readings[number].tokens[own[place - 1]] += 1
    return readings
