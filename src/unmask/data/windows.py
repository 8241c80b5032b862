"""Cutting tokenized texts into rows that fit a model's context, and those into batches of like length."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray

from unmask.data.canvas import Canvas, by_size, longest_first
from unmask.data.corpus import Tokens
from unmask.data.tokenizer import Specials

# Training shuffles this many texts at a time, which keeps its index small on any corpus.
SHUFFLE_TEXTS = 100_000


@dataclass(frozen=True)
class Windows:
    """Row `i` holds `lengths[i]` tokens of text `texts[i]`, from `offsets[i]` on. Rows of like size are together."""

    tokens: Tokens
    texts: NDArray[np.int64]
    offsets: NDArray[np.int64]
    lengths: NDArray[np.int64]

    def select(self, rows: NDArray[np.int64]) -> "Windows":
        return Windows(self.tokens, self.texts[rows], self.offsets[rows], self.lengths[rows])

    def as_texts(self) -> Tokens:
        whole = self.tokens.select(self.texts)
        return replace(whole, starts=whole.starts + self.offsets, lengths=self.lengths)

    @property
    def widths(self) -> NDArray[np.int64]:
        """Of each row, and of its source where it has one."""
        sources = [self.tokens.sources.lengths[self.texts]] if self.tokens.sources else []
        return np.stack([lengths + 2 for lengths in [self.lengths, *sources]], -1)

    def batches(self, tokens: int) -> list[slice]:
        return by_size(self.widths, tokens)

    def canvas(self, rows: slice | NDArray[np.int64], specials: Specials, lead: bool = False) -> Canvas:
        """Start and end tokens mark where a text really starts and ends. Running text has them around every row.

        With `lead`, a row from within a text begins with the token before it, from which its first is predicted.
        """
        texts, offsets, lengths = self.texts[rows, None], self.offsets[rows, None], self.lengths[rows, None]
        opens = (offsets == 0) | self.tokens.running
        closes = (offsets + lengths == self.tokens.lengths[texts]) | self.tokens.running
        place = np.arange(((opens | lead) + lengths + closes).max()) - (opens | lead)
        inside = (place < lengths) & ((place >= 0) | ~opens)
        ids = self.tokens.ids[np.where(inside, self.tokens.indices(texts, offsets + place), 0)].astype(np.int64)
        tokens = np.select(
            [inside, place < 0, closes & (place == lengths)], [ids, specials.start, specials.end], specials.pad
        )
        source = None
        if sources := self.tokens.sources:
            whole = Windows(sources, texts[:, 0], 0 * texts[:, 0], sources.lengths[texts[:, 0]])
            source = whole.canvas(slice(None), specials)
        tensor, first = torch.from_numpy, 0 if self.tokens.given is None else self.tokens.given[texts] - offsets
        return Canvas(
            tensor(tokens), tensor(place < lengths + closes), tensor(inside & (place >= np.maximum(0, first))), source
        )


def windows(source: Tokens, context: int, rng: np.random.Generator | None = None) -> Windows:
    """Cover every token once. With `rng`, long texts are cut at new places and equal lengths are shuffled."""
    shift = np.zeros_like(source.lengths)
    if rng:
        shift = rng.integers(context, size=len(shift)) * (source.lengths > context)
    counts = -(-(source.lengths + shift) // context)
    texts = np.repeat(np.arange(len(counts)), counts)
    edges = (np.arange(len(texts)) - (counts.cumsum() - counts)[texts]) * context - shift[texts]
    offsets = edges.clip(0)
    lengths = np.minimum(edges + context, source.lengths[texts]) - offsets
    jittered = lengths - (rng.random(len(lengths)) if rng else 0)
    order = longest_first(jittered, source.sources.lengths[texts] if source.sources else None)
    return Windows(source, texts, offsets, lengths).select(order)


def training_batches(
    source: Tokens,
    specials: Specials,
    context: int,
    tokens: int,
    seed: int,
    skip: int = 0,
    lead: bool = False,
    stride: int = 1,
) -> Iterator[Canvas]:
    """Shuffled batches without end. They depend on the seed alone, so a resumed run just skips those it has seen,
    and each of several processes takes every `stride`th."""
    shards = len(source.lengths) // SHUFFLE_TEXTS + 1
    for turn in count():
        rng = np.random.default_rng([seed, turn])
        shard = windows(source.select(np.arange(turn % shards, len(source.lengths), shards)), context, rng)
        batches = shard.batches(tokens)
        for index in rng.permutation(len(batches))[skip::stride]:
            yield shard.canvas(batches[index], specials, lead)
        skip = skip - len(batches) if skip >= len(batches) else (skip - len(batches)) % stride
