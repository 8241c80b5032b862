"""A text that is being edited, and the parts of it that must stay."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from unmask.errors import UnmaskError
from unmask.text.template import Blank, Template
from unmask.text.words import WORD

Span = tuple[int, int]


@dataclass(frozen=True)
class Passage:
    """A text, and the spans of it that must stay."""

    text: str
    kept: tuple[Span, ...] = ()

    @property
    def words(self) -> list[Span]:
        return [word.span() for word in WORD.finditer(self.text)]

    def is_free(self, span: Span) -> bool:
        return not any(start < span[1] and span[0] < stop for start, stop in self.kept)

    def template(self, spans: Sequence[Span], blanks: Sequence[Blank]) -> Template:
        edges = [0, *(edge for span in spans for edge in span), len(self.text)]
        return Template(
            tuple(self.text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)), tuple(blanks)
        )

    def with_spans(self, spans: Sequence[Span], texts: Sequence[str]) -> "Passage":
        """With these spans, which are in order, replaced."""
        ends, shifts = (
            [stop for _, stop in spans],
            [len(text) - (stop - start) for (start, stop), text in zip(spans, texts, strict=True)],
        )
        moved = [0, *accumulate(shifts)]
        kept = tuple((start + (shift := moved[bisect_right(ends, start)]), stop + shift) for start, stop in self.kept)
        return Passage(self.template(spans, [Blank()] * len(spans)).join(list(texts)), kept)

    def with_span(self, span: Span, text: str) -> "Passage":
        """A word that is deleted takes a space with it."""
        start, stop = span
        if not text and self.text[start - 1 : start] == " " and self.is_free((start - 1, start)):
            start -= 1
        elif not text and self.text[stop : stop + 1] == " " and self.is_free((stop, stop + 1)):
            stop += 1
        return self.with_spans([(start, stop)], [text])


def _is_span(value: object, text: str) -> bool:
    is_pair = isinstance(value, tuple | list) and [*map(type, value)] == [int, int]
    return is_pair and 0 <= value[0] < value[1] <= len(text)  # type: ignore[index]


def passages(texts: Sequence[str], keep: Iterable[str | Span]) -> list[Passage]:
    """A phrase is kept wherever it occurs, and a span is of characters."""
    kept: list[list[Span]] = [[] for _ in texts]
    for one in keep:
        if isinstance(one, str):
            found = [[match.span() for match in re.finditer(re.escape(one), text)] if one else [] for text in texts]
            if not any(found):
                raise UnmaskError(f"'{one[:60]}' is to be kept, and is not in the text.")
        elif len(texts) == 1 and _is_span(one, texts[0]):
            found = [[(one[0], one[1])]]
        else:
            raise UnmaskError("What is kept is a phrase, or the (start, stop) of some characters of a single text.")
        for spans, more in zip(kept, found, strict=True):
            spans += more
    return [Passage(text, tuple(spans)) for text, spans in zip(texts, kept, strict=True)]
