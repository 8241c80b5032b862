"""How plain text divides into texts: by line, by file, or not at all."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Literal

from unmask.data.context import Rows, number_rows
from unmask.data.files import open_text, read_lines, read_text
from unmask.data.splits import MIN_DOCUMENT_COUNT
from unmask.data.values import MAX_TEXT_CHARACTERS

Layout = Literal["lines", "documents", "running"]

SAMPLE_CHARACTERS = 200_000
CHUNK_CHARACTERS = 2048
MAX_DOCUMENT_BYTES = 100_000
# Fewer lines give no reliable statistics.
MIN_LINE_COUNT = 20
SENTENCE_END = re.compile(r"""[.!?…。！？]["'”’)\]]*\s*$""")
SENTENCE_BREAK = re.compile(r"\w[.!?] +[A-Z]")


def read_sample_lines(path: Path, encoding: str | None) -> list[str]:
    """Return the lines in the first `SAMPLE_CHARACTERS` of `path`."""
    with open_text(path, encoding) as stream:
        return stream.read(SAMPLE_CHARACTERS).strip("\n").split("\n")


def detect_layout(paths: Sequence[Path], encoding: str | None) -> Layout:
    if len(paths) >= MIN_DOCUMENT_COUNT and median(path.stat().st_size for path in paths) < MAX_DOCUMENT_BYTES:
        return "documents"
    lines = [line for path in paths[:MIN_DOCUMENT_COUNT] for line in read_sample_lines(path, encoding)]
    return "running" if _is_running_text(lines) else "lines"


def _is_running_text(lines: list[str]) -> bool:
    """Whether line breaks fall inside texts. Empty lines alone are no evidence, since lists have them too."""
    non_empty_lines = [line for line in lines if line.strip()]
    if not non_empty_lines:
        return False
    if _is_hard_wrapped(lines):
        return True
    lengths = sorted(map(len, non_empty_lines))
    if len(non_empty_lines) < MIN_LINE_COUNT:
        return median(lengths) > (CHUNK_CHARACTERS if len(non_empty_lines) > 1 else 500)

    inner_lines = [line for line, next_line in pairwise(lines) if line.strip() and next_line.strip()]
    closing_lines = [line for line, next_line in pairwise(lines) if line.strip() and not next_line.strip()]
    has_paragraphs = (
        min(len(inner_lines), len(closing_lines)) >= max(8, len(non_empty_lines) / 50)
        and _get_match_fraction(SENTENCE_END, closing_lines) - _get_match_fraction(SENTENCE_END, inner_lines) > 0.35
    )
    sentence_end_fraction = _get_match_fraction(SENTENCE_END, non_empty_lines)
    breaks_sentences = sentence_end_fraction < 0.3 and _get_match_fraction(SENTENCE_BREAK, non_empty_lines) > 0.25
    has_even_margin = median(lengths) > 0.8 * lengths[len(lengths) * 19 // 20]
    is_indented = 0.25 < fmean(line.startswith(("  ", "\t")) for line in non_empty_lines) < 0.98
    return has_paragraphs or (breaks_sentences and has_even_margin) or (is_indented and sentence_end_fraction < 0.5)


def _get_match_fraction(pattern: re.Pattern[str], lines: Sequence[str]) -> float:
    return fmean(bool(pattern.search(line)) for line in lines)


def _is_hard_wrapped(lines: list[str]) -> bool:
    """Whether most line breaks in paragraphs fall inside a sentence, where the next word would pass the margin."""
    adjacent_lines = [(line, next_line) for line, next_line in pairwise(lines) if line.strip() and next_line.strip()]
    if not adjacent_lines or not any(map(SENTENCE_END.search, lines)) or not any(line[:1].isupper() for line in lines):
        return False
    lengths = sorted(len(line.rstrip()) for line, _ in adjacent_lines)
    margin = lengths[len(lengths) * 19 // 20]
    wrap_count = 0
    for line, next_line in adjacent_lines:
        next_word = next_line.split(maxsplit=1)[0]
        is_full = len(line.rstrip()) + 1 + len(next_word) > 0.9 * margin
        if is_full and next_word[0].islower() and not SENTENCE_END.search(line):
            wrap_count += 1
    return 40 <= margin <= 200 and wrap_count >= max(3, len(adjacent_lines) / 2)


def read_plain_text(path: Path, layout: Layout, encoding: str | None) -> Rows:
    if layout == "lines":
        yield from number_rows(read_lines(path, encoding), path, "line")
    elif layout == "documents":
        yield str(path), read_text(path, encoding, max_length=MAX_TEXT_CHARACTERS).strip()
    else:
        with open_text(path, encoding) as stream:
            yield from number_rows(_align_chunks(iter(partial(stream.read, CHUNK_CHARACTERS), "")), path, "chunk")


def _align_chunks(blocks: Iterator[str]) -> Iterator[str]:
    """Move the boundaries of `blocks` to paragraph, line or word breaks. The chunks concatenate to the same text."""
    remainder = next(blocks, "")
    for block in blocks:
        breaks = (remainder.rfind("\n\n") + 2, remainder.rfind("\n") + 1, remainder.rfind(" "))
        boundary = next((index for index in breaks if index > len(remainder) // 2), len(remainder))
        yield remainder[:boundary]
        remainder = remainder[boundary:] + block
    if remainder:
        yield remainder
