"""What a network has already read: a source, and the tokens written so far."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from unmask.data.canvas import Canvas


@dataclass
class KeyValues:
    """One layer's, each (rows, heads, capacity, head_width)."""

    keys: Tensor
    values: Tensor

    def select(self, rows: Tensor) -> "KeyValues":
        return KeyValues(self.keys[rows], self.values[rows])

    def followed_by(self, keys: Tensor, values: Tensor, used: int) -> tuple[Tensor, Tensor]:
        """The first `used` entries and then these. Sampling writes them in place, where `Memory.keep` can keep them."""
        if torch.is_grad_enabled():
            return torch.cat([self.keys, keys], 2), torch.cat([self.values, values], 2)
        end = used + keys.shape[2]
        if end > self.keys.shape[2]:
            self.keys, self.values = (_grown(table, used, end + end // 2 + 8) for table in (self.keys, self.values))
        self.keys[:, :, used:end], self.values[:, :, used:end] = keys, values
        return self.keys[:, :, :end], self.values[:, :, :end]


def _grown(table: Tensor, used: int, capacity: int) -> Tensor:
    grown = table.new_empty(*table.shape[:2], capacity, table.shape[3])
    grown[:, :, :used] = table[:, :, :used]
    return grown


@dataclass
class Memory:
    seen: Tensor
    """(rows, used): which entries of `past` are real."""
    past: list[KeyValues] = field(default_factory=list)
    """For each layer's own attention."""
    source: Canvas | None = None
    """Where it is not in `past`: it is either `encoded`, or read anew beside the target in every pass."""
    encoded: list[KeyValues] = field(default_factory=list)
    """For each layer's cross-attention."""
    offset: Tensor | None = None
    """(rows,): the positions that the source has taken, where the target's go on from them."""
    states: Tensor | None = None
    """For a network that takes what it has read as plain vectors. The first axis is the rows'."""

    @classmethod
    def of(cls, source: Canvas) -> "Memory":
        return cls(source.present[:, :0], source=source)

    def select(self, rows: Tensor) -> "Memory":
        past, encoded = ([layer.select(rows) for layer in layers] for layers in (self.past, self.encoded))
        offset, states = (None if own is None else own[rows] for own in (self.offset, self.states))
        return Memory(self.seen[rows], past, self.source and self.source.select(rows), encoded, offset, states)

    def before(self, sees: Tensor) -> Tensor:
        """A pass's (rows or 1, queries, keys) pattern, with the kept entries in front."""
        return torch.cat([self.seen[:, None].expand(-1, sees.shape[1], -1), sees.expand(len(self.seen), -1, -1)], -1)

    def start_with(self, layers: Iterable[KeyValues]) -> None:
        """In sampling, take a pass's keys and values as the cache if there is none yet."""
        if not self.past and not torch.is_grad_enabled():
            self.past = [KeyValues(own.keys.contiguous(), own.values.contiguous()) for own in layers]

    def keep(self, flags: Tensor) -> None:
        """Keep the first columns of the latest pass. Later passes see those that are flagged."""
        self.seen = torch.cat([self.seen, flags], -1)

    def renew(self, columns: Tensor, flags: Tensor) -> None:
        """Put the flagged entries of the latest pass in place of the kept ones at these (rows, n) columns."""
        row, number = flags.nonzero().unbind(-1)
        old, new = columns[row, number], self.seen.shape[1] + number
        for table in (table for layer in self.past for table in (layer.keys, layer.values)):
            table[row, :, old] = table[row, :, new]


def joined(source: Canvas, tokens: Tensor, present: Tensor, at: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row straight after its source, with no padding between, and the flat positions `at` moved to match."""
    both = torch.cat([source.present, present], -1)
    order = (~both).to(torch.uint8).argsort(dim=-1, stable=True)
    row, place = at // tokens.shape[1], at % tokens.shape[1]
    moved = row * both.shape[1] + source.present.sum(-1)[row] + place
    return torch.cat([source.tokens, tokens], -1).gather(-1, order), both.gather(-1, order), moved


def joined_vectors(
    source: Tensor, source_present: Tensor, x: Tensor, present: Tensor, at: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """As `joined`, for (rows, width, channels) vectors."""
    both = torch.cat([source, x], 1)
    places = torch.arange(both.shape[0] * both.shape[1], device=x.device).view(both.shape[:2])
    before, after = places.split([source.shape[1], x.shape[1]], 1)
    order, present, at = joined(Canvas(before, source_present, source_present), after, present, at)
    return both.flatten(0, 1).index_select(0, order.flatten()).view_as(both), present, at
