"""The blank syntax: a text with holes in it."""

import re
from dataclasses import dataclass

from unmask.errors import UnmaskError

MARK = re.compile(r"\\(?P<literal>_{3,}|\[MASK\])|(?P<one>\[MASK\])|_{3,}(?P<size>\{\s*[-\d,][^{}]{0,40}\}?)?")
SIZE = re.compile(r"\{\s*(\d{1,9})\s*(?:,\s*(\d{1,9})\s*)?(words?|tokens?)?\s*\}", re.IGNORECASE)


@dataclass(frozen=True)
class Blank:
    size: tuple[int, int] | None = None
    """The least and the most, or None where the model chooses."""
    in_words: bool = False


@dataclass(frozen=True)
class Template:
    """`parts[0]`, `blanks[0]`, `parts[1]`, ...: there is one more part than there are blanks."""

    parts: tuple[str, ...]
    blanks: tuple[Blank, ...]

    def join(self, fills: list[str]) -> str:
        return "".join(part + fill for part, fill in zip(self.parts, [*fills, ""], strict=True))


def parse_template(text: str) -> Template:
    parts, blanks, cursor = [""], [], 0
    for mark in MARK.finditer(text):
        parts[-1] += text[cursor : mark.start()] + (mark["literal"] or "")
        cursor = mark.end()
        if not mark["literal"]:
            blanks.append(Blank((1, 1)) if mark["one"] else _blank(mark["size"]))
            parts.append("")
    parts[-1] += text[cursor:]
    if not blanks:
        raise UnmaskError(f"There is no blank in {text[:60]!r}. Write ___ where the model should fill in.")
    return Template(tuple(parts), tuple(blanks))


def _blank(size: str | None) -> Blank:
    if size is None:
        return Blank()
    match = SIZE.fullmatch(size)
    if not match:
        raise UnmaskError(f"Cannot read the blank size {size!r}. Write ___{{5}}, ___{{3,12}} or ___{{5 words}}.")
    least, most = int(match[1]), int(match[2] or match[1])
    if most < max(least, 1):
        raise UnmaskError(f"The blank size {size} is empty: the upper limit must be at least {max(least, 1)}.")
    return Blank((least, most), in_words=(match[3] or "").lower().startswith("word"))
