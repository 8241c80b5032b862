"""The canvas: a batch of token rows. Every task, in training and in sampling, is one of these."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from unmask.data.tokenizer import Specials


@dataclass(frozen=True)
class Canvas:
    """The three tensors are (rows, width)."""

    tokens: Tensor
    present: Tensor
    """False at the padding that ends a short row."""
    free: Tensor
    """True where the model is to write, or is trained to. The other tokens are given."""
    source: "Canvas | None" = None
    """What each row is conditioned on, between start and end tokens: a source, a label as text, or nothing."""

    def to(self, device: torch.device) -> "Canvas":
        source = self.source.to(device) if self.source else None
        return Canvas(sent(self.tokens, device), sent(self.present, device), sent(self.free, device), source)

    def select(self, rows: Tensor) -> "Canvas":
        source = self.source.select(rows) if self.source else None
        return Canvas(self.tokens[rows], self.present[rows], self.free[rows], source)

    @property
    def inner_lengths(self) -> Tensor:
        """Of rows that have both their start and end tokens, without those."""
        return self.present.sum(-1) - 2

    def emptied(self, rows: Tensor) -> "Canvas":
        """With only their start and end tokens left in the flagged rows."""
        tokens = self.tokens.clone()
        tokens[rows, 1] = self.tokens[rows, self.inner_lengths[rows] + 1]
        present = self.present & ~(rows[:, None] & (torch.arange(tokens.shape[1], device=rows.device) > 1))
        return Canvas(tokens, present, self.free)

    def closes(self, end: int) -> Tensor:
        """Which rows reach the end of their text."""
        return self.tokens.gather(-1, self.present.sum(-1, keepdim=True) - 1)[:, 0] == end

    def with_ends_free(self, end: int, room: Tensor | None = None) -> "Canvas":
        """The end token as one more to write. With `room`, it is repeated until each row has that many to write."""
        sizes = self.present.sum(-1)
        closes = self.closes(end)
        grown = sizes if room is None else torch.maximum(sizes, closes * (room + 1))
        place = torch.arange(int(grown.max()))
        tokens, free = (F.pad(table, (0, len(place) - table.shape[1])) for table in (self.tokens, self.free))
        present = place < grown[:, None]
        ends = present & closes[:, None] & (place >= sizes[:, None] - 1)
        return Canvas(tokens.masked_fill(ends, end), present, free | ends, self.source)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU waits for all the work that is queued there."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def flat_positions(flags: Tensor) -> Tensor:
    return flags.flatten().nonzero()[:, 0]


def padded(rows: Sequence[Sequence[int]], filler: int) -> Tensor:
    table = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return torch.from_numpy(table)


def canvas_of(rows: Sequence[Sequence[int]], free: Sequence[Sequence[int]], pad: int) -> Canvas:
    tokens = padded(rows, pad)
    present = torch.arange(tokens.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return Canvas(tokens, present, padded(free, 0).bool())


def source_canvas(sources: Sequence[Sequence[int] | None], specials: Specials) -> Canvas | None:
    """None for the rows of a model that takes no source."""
    rows = [[specials.start, *source, specials.end] for source in sources if source is not None]
    return canvas_of(rows, [[0] * len(row) for row in rows], specials.pad) if rows else None


def by_size(widths: ArrayLike, tokens: int) -> list[slice]:
    """Cut rows into runs of about `tokens` tokens, padding included.

    `widths` has an entry for each row, or a line of them where a row has parts that are padded separately.
    """
    table = np.asarray(widths)
    table = table[:, None] if table.ndim == 1 else table
    batches, first = [], 0
    while first < len(table):
        ahead = np.maximum.accumulate(table[first : first + tokens // int(table[first].sum()) + 1]).sum(-1)
        count = max(1, int((ahead * np.arange(1, len(ahead) + 1) <= tokens).sum()))
        batches.append(slice(first, first + count))
        first += count
    return batches


def longest_first(lengths: ArrayLike, sources: ArrayLike | None = None) -> NDArray[np.int64]:
    """An order in which neighbours need little padding: by the source's length to within an eighth, then their own."""
    lengths = np.asarray(lengths)
    bands = np.zeros(len(lengths)) if sources is None else np.floor(8 * np.log(np.asarray(sources) + 2))
    # Every other band runs backwards, so that a batch which spans two is alike too.
    backwards = np.unique(-bands, return_inverse=True)[1] % 2
    return np.lexsort((np.where(backwards, lengths, -lengths), -bands))
