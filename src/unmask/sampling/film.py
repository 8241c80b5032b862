"""How a text came about, step by step, in a form that can be shown."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.data.tokenizer import Tokenizer
from unmask.sampling.slots import Slot

MOST_STILLS = 64


class Piece(NamedTuple):
    text: str | None
    """None for a mask."""
    confidence: float | None = None
    """The probability of a token that the model wrote. None for text that it was given."""


Still = list[Piece]
Trail = NDArray[np.int32]
"""A row's tokens after each of some passes."""


class Recorder:
    """Keeps evenly spaced states of a batch, and its last."""

    def __init__(self) -> None:
        self._kept: list[Tensor] = []
        self._seen, self._stride = 0, 1

    def add(self, tokens: Tensor) -> None:
        if self._seen % self._stride == 0:
            self._kept.append(tokens.int())
        self._seen += 1
        if len(self._kept) > MOST_STILLS:
            self._kept, self._stride = self._kept[::2], 2 * self._stride

    def trails(self, last: Tensor) -> Trail:
        """(rows, states, width)"""
        return np.asarray(torch.stack([*self._kept, last.int()], 1).cpu().numpy())


def written_pieces(tokenizer: Tokenizer, tokens: Sequence[int], log_probs: Sequence[float], first: Slot) -> Still:
    """The tokens of a blank, up to any end token. They follow a seam of the kind `first`."""
    still, specials = [], tokenizer.specials
    for token, log_prob in zip(takewhile(specials.end.__ne__, tokens), log_probs, strict=False):
        if token == specials.mask:
            still.append(Piece(None))
        elif text := tokenizer.pieces[token]:
            is_trimmed = not still and first in (Slot.SPACED, Slot.SOLID)
            still.append(Piece(text.removeprefix(" ") if is_trimmed else text, math.exp(min(0, log_prob))))
    return still


def blank_stills(tokenizer: Tokenizer, trail: Trail, log_probs: Sequence[float], first: Slot) -> list[Still]:
    """A token that was later replaced has no confidence."""
    odds = np.where(trail == trail[-1], log_probs, -np.inf).tolist()
    return [written_pieces(tokenizer, tokens, own, first) for tokens, own in zip(trail.tolist(), odds, strict=True)]


def stills_between(parts: Sequence[str], blanks: Sequence[Sequence[Still]]) -> list[Still]:
    """The `parts` of a template, with its blanks as they were at each step."""
    stills = []
    for step in range(max(map(len, blanks))):
        still = [Piece(parts[0])]
        for own, part in zip(blanks, parts[1:], strict=True):
            still += [*own[min(step, len(own) - 1)], Piece(part)]
        stills.append([piece for piece in still if piece.text != ""])
    return stills


def text_of(still: Still) -> str:
    return "".join("░" if piece.text is None else piece.text for piece in still)


@dataclass(frozen=True)
class Trace:
    """What is known of the making of a result."""

    film: Callable[[], list[Still]]
    tokens: int
    """How many the model wrote."""

    def stills(self, text: str) -> list[Still]:
        """Without repeats, and ending in the `text`."""
        stills = [still for still, _ in groupby(self.film())]
        return stills if stills and text_of(stills[-1]).endswith(text) else [*stills, [Piece(text)]]

    def then(self, other: "Trace | None") -> "Trace":
        return Trace(lambda: self.film() + other.film(), self.tokens + other.tokens) if other else self


UNCHANGED = Trace(list, 0)
