"""What a position may hold. These rules keep special tokens out, and give blanks clean seams and word counts."""

import unicodedata
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

import torch
from torch import Tensor

from unmask.data.plain_text import SENTENCE_END
from unmask.data.tokenizer import Tokenizer


class Slot(IntEnum):
    GIVEN = 0
    """Not written to. A mask here stays, standing for text that is not wanted."""
    ANY = 1
    SOLID = 2
    """Anything but white space alone."""
    SPACED = 3
    """Begins with a space."""
    UNSPACED = 4
    """Begins without one."""
    WORD = 5
    """A space and the start of a word."""
    BARE_WORD = 6
    """The start of a word, without a space."""
    INSIDE = 7
    """More of the same word."""
    SPACE = 8
    STOP = 9
    """Ends a sentence."""
    ANY_OR_END = 10
    APART = 11
    """Does not go on with the word before it."""
    END = 12


def _fits(piece: str) -> tuple[bool, ...]:
    """For each kind of slot, in order, whether it can hold this piece of text."""
    # Part of a character decodes to U+FFFD, and tokens drawn side by side would rarely complete it.
    if not piece or "\ufffd" in piece or any(unicodedata.category(c) == "Cc" and c not in "\n\t" for c in piece):
        return (False,) * len(Slot)
    spaced, bare = piece[0] == " ", piece.removeprefix(" ")
    unbroken = bare.split() == [bare]
    word = unbroken and any(map(str.isalnum, bare))
    solid = not piece.isspace()
    return (
        *(False, True, solid),
        *(spaced and solid, not piece[0].isspace()),
        *(word and spaced, word and not spaced, unbroken and not spaced, piece == " "),
        bool(SENTENCE_END.search(piece)) and not piece[-1].isspace(),
        True,
        not piece[0].isalnum(),
        False,
    )


@lru_cache(maxsize=4)
def allowed_tokens(tokenizer: Tokenizer) -> Tensor:
    """A (slot kinds, tokens) table."""
    table = torch.tensor([_fits(piece) for piece in tokenizer.pieces]).T.contiguous()
    table[[Slot.ANY_OR_END, Slot.END], tokenizer.specials.end] = True
    return torch.where(table.any(-1, keepdim=True), table, table[Slot.ANY])


def seam(before: str, tokenizer: Tokenizer) -> tuple[str, Slot]:
    """The part of `before` to tokenize, and what the token that follows it may be.

    A space belongs to the next word's token, so one that ends `before` is left for that token to bring. Wherever
    the slot is SPACED or SOLID, the new text goes in without its leading space.
    """
    if before.endswith(" ") and tokenizer.spaces_lead_words:
        return before[:-1], Slot.SPACED
    in_word = before[-1:].isalnum() and unicodedata.east_asian_width(before[-1]) != "W"
    if tokenizer.drops_spaces and not in_word:
        return before, Slot.SPACED
    return before, Slot.UNSPACED if before else Slot.SOLID


def text_from(first: Slot, ids: Sequence[int], tokenizer: Tokenizer) -> str:
    """The text for tokens that were written after a seam."""
    text = tokenizer.decode_after(ids)
    return text.removeprefix(" ") if first in (Slot.SPACED, Slot.SOLID) else text
