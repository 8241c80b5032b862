"""Choosing parts of a text for training to keep, or to cut out."""

from dataclasses import replace

import torch
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.data.tokenizer import Specials

MOST_SPANS = 5


def _shares(flags: Tensor) -> Tensor:
    """How far each flagged position is through those of its row, in (0, 1)."""
    return (flags.cumsum(-1) - 0.5) / flags.sum(-1, keepdim=True).clamp(min=1)


def alternate_spans(free: Tensor, generator: torch.Generator) -> Tensor:
    """Every other one of up to five spans, and none of a row that has only one (Strudel et al. 2022)."""
    cuts = torch.randint(MOST_SPANS, (len(free), 1), generator=generator)
    places = torch.rand(len(free), MOST_SPANS - 1, generator=generator)
    places = places.masked_fill(torch.arange(MOST_SPANS - 1) >= cuts, 1)
    span = (_shares(free)[..., None] > places[:, None]).sum(-1)
    return free & (cuts > 0) & (span % 2 == torch.randint(2, cuts.shape, generator=generator))


def prefix_or_scattered(free: Tensor, generator: torch.Generator) -> Tensor:
    """A beginning in half the rows and scattered tokens in the others, of any size (Dieleman et al. 2022)."""
    kind, size = torch.rand(2, len(free), 1, generator=generator)
    turns = torch.where(kind < 0.5, _shares(free), torch.rand(free.shape, generator=generator))
    return free & turns.lt(size)


GIVEN_PARTS = {"spans": alternate_spans, "prefix-or-scattered": prefix_or_scattered}


def with_one_run_free(batch: Canvas, share: Tensor, generator: torch.Generator) -> Canvas:
    """With only a run of this (rows, 1) share of each text left to write, at a uniform place."""
    count = batch.free.sum(-1, keepdim=True)
    size = (share * count).long().clamp(min=1)
    rank = batch.free.cumsum(-1) - 1 - (torch.rand(size.shape, generator=generator) * (count - size + 1)).long()
    return replace(batch, free=batch.free & (rank >= 0) & (rank < size))


def cut_out(batch: Canvas, specials: Specials) -> Canvas:
    """Each row's stretch from its first free token to its last, as the target of the rest with one mask in its place
    (Lin et al. 2022). The free tokens keep their order."""
    started, ended = batch.free.cumsum(-1) > 0, batch.free.flip(-1).cumsum(-1).flip(-1) == 0
    first, size = (~started).sum(-1, keepdim=True), (started & ~ended).sum(-1, keepdim=True)
    rest = batch.present.sum(-1, keepdim=True) - size + (size > 0)

    def taken(table: Tensor, places: Tensor) -> Tensor:
        return table.gather(-1, places.clamp(0, table.shape[1] - 1))

    place = torch.arange(int(rest.max()))
    around = taken(batch.tokens, place + (place > first) * (size - 1)).masked_fill(place == first, specials.mask)
    source = Canvas(around, place < rest, torch.zeros_like(place < rest))
    place = torch.arange(int(size.max()) + 2)
    tokens = taken(batch.tokens, first + place - 1).masked_fill(place > size, specials.end)
    free = taken(batch.free, first + place - 1) & (place > 0) & (place <= size)
    return Canvas(tokens.masked_fill(place == 0, specials.start), place <= size + 1, free, source)


def with_one_block_free(batch: Canvas, before: Tensor, size: int) -> Canvas:
    """With only `size` tokens to write, after this (rows, 1) number of the free ones, and no text beyond them."""
    rank = batch.free.cumsum(-1) - before
    free = batch.free & (rank > 0) & (rank <= size)
    present = free.flip(-1).cumsum(-1).flip(-1) > 0
    present[:, 0] = True
    width = int(present.sum(-1).max())
    return Canvas(batch.tokens[:, :width], present[:, :width], free[:, :width], batch.source)
