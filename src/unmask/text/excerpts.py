"""Cutting a long template into windows around its blanks."""

from collections.abc import Callable
from itertools import pairwise

from unmask.text.template import Blank, Template
from unmask.text.words import is_letter

# An open blank is given the first where there is a choice, and needs the second.
OPEN_BLANK_TOKENS, LEAST_OPEN_TOKENS, WORD_TOKENS = 24, 8, 3
# No token is longer than about this, so only so much of a long text is ever tokenized.
LONG_TOKEN = 16

Counter = Callable[[str], int]


def _reserved(blank: Blank) -> int:
    return blank.size[1] * (WORD_TOKENS if blank.in_words else 1) if blank.size else OPEN_BLANK_TOKENS


def _needed(blank: Blank) -> int:
    return blank.size[0] * (WORD_TOKENS if blank.in_words else 1) if blank.size else LEAST_OPEN_TOKENS


def _within(text: str, tokens: int, count: Counter, from_end: bool) -> str:
    """As much of one end of the text as has at most so many tokens, in whole words where it has any."""
    size = min(len(text), LONG_TOKEN * tokens)
    while (found := count(piece := text[len(text) - size :] if from_end else text[:size])) > tokens:
        size = min(size - 1, size * tokens // found)
    if size < len(text):
        piece = (piece.partition(" ")[2] if from_end else piece.rpartition(" ")[0]) or piece
    return piece


def excerpts(template: Template, width: int, count: Counter) -> list[Template]:
    """Templates of about `width` tokens at most, which have all the blanks in order. A short one is its own."""
    parts, blanks = template.parts, template.blanks
    sizes = [count(part) if len(part) <= LONG_TOKEN * width else width + 1 for part in parts]
    if sum(sizes) + sum(map(_needed, blanks)) <= width:
        return [template]
    edges, used = [0], 0
    for index, blank in enumerate(blanks):
        # Blanks in one word stay together while they can.
        limit = width if all(map(is_letter, parts[index][:LONG_TOKEN])) else width // 2
        if index and used + sizes[index] + _reserved(blank) > min(limit, width - width // 4):
            edges.append(index)
        used = _reserved(blank) + (used + sizes[index]) * (index > edges[-1])
    windows = []
    for first, stop in pairwise([*edges, len(blanks)]):
        spare = max(width - sum(sizes[first + 1 : stop]) - sum(map(_reserved, blanks[first:stop])), width // 4)
        # Other windows' blanks are gaps in this one's context.
        before, after = "".join(parts[max(0, first - width) : first + 1]), "".join(parts[stop : stop + width])
        after = _within(after, max(spare // 2, spare - sum(sizes[max(0, first - width) : first + 1])), count, False)
        before = _within(before, max(1, spare - count(after)), count, True)
        windows.append(Template((before, *parts[first + 1 : stop], after), blanks[first:stop]))
    return windows
