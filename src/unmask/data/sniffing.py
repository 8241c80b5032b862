"""Recognizing a table in a file whose extension says plain text, or that has none."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

from unmask.data.context import ReadContext, Rows, number_columns, number_rows
from unmask.data.delimited import read_delimited, split_lines
from unmask.data.files import read_lines
from unmask.data.headers import HEADER_SEARCH_ROWS
from unmask.data.json_files import DECODER, read_json_lines
from unmask.data.plain_text import read_sample_lines
from unmask.data.tables import Reader, read_fasta
from unmask.errors import UnmaskError

# A class number or a fastText label.
LEADING_LABEL = re.compile(r"([+-]?\d{1,2}|__label__\S+) ")
MAX_NUMERIC_LABELS = 20
# Lines with fewer letters are formulas or puzzles.
MIN_LETTER_COUNT = 12
FASTA_SEQUENCE_LINE = re.compile(r"[A-Za-z*-]{10,}")
MIN_TABLE_LINES = 3
MIN_MATCHING_FRACTION = 0.9


def sniff_reader(path: Path, context: ReadContext) -> Reader | None:
    """Return the reader for a file that shows a known structure, or whose columns the user selected by number."""
    lines = _read_non_empty_lines(path, context)
    if not lines:
        return None
    if context.selector.uses_numbers:
        return _read_labelled_lines if _has_leading_labels(lines) and not _has_tab_columns(lines) else read_delimited
    with suppress(ValueError, RecursionError):
        row = DECODER.decode(lines[0])
        if isinstance(row, dict) and context.selector.match_columns(row):
            return read_json_lines
    for delimiter, grid in split_lines(lines[:2], "\t,;|").items():
        is_prose = delimiter != "\t" and " " in lines[0].strip()
        if not is_prose and 1 < len(grid[0]) == len(grid[-1]) and context.selector.is_header(grid[0]):
            return read_delimited
    is_fasta = all(
        line.startswith(">") or line.strip().replace("*", "").isalpha() for line in lines[:HEADER_SEARCH_ROWS]
    )
    if is_fasta and lines[0].startswith(">") and any(map(FASTA_SEQUENCE_LINE.fullmatch, lines[1:2])):
        return read_fasta
    return None


def reject_headerless_table(path: Path, context: ReadContext) -> None:
    """Raise if the lines of `path` have columns, whose roles only the user can give."""
    lines = _read_non_empty_lines(path, context)
    if _has_tab_columns(lines):
        structure = "tabs between its columns"
        options = "--column source=1 --column target=2, or --column label=1 --column text=2"
    elif _has_leading_labels(lines):
        structure = "a label at the start of each line"
        options = "--column label=1 --column text=2"
    else:
        return
    raise UnmaskError(
        f"{path} looks like a table, with {structure}. Select its columns, as in {options}. "
        "To read whole lines as texts, use --layout lines."
    )


def _read_non_empty_lines(path: Path, context: ReadContext) -> list[str]:
    return [line for line in read_sample_lines(path, context.encoding) if line.strip()]


def _has_tab_columns(lines: list[str]) -> bool:
    tabbed_count = sum("\t" in line.strip() for line in lines)
    return len(lines) >= MIN_TABLE_LINES and tabbed_count >= MIN_MATCHING_FRACTION * len(lines)


def _has_leading_labels(lines: list[str]) -> bool:
    labels = Counter(match[1] for line in lines if (match := LEADING_LABEL.match(line)))
    if not labels or labels.total() < MIN_MATCHING_FRACTION * len(lines):
        return False
    if all(label.startswith("__label__") for label in labels):
        return True
    has_words = median(sum(map(str.isalpha, line)) for line in lines) >= MIN_LETTER_COUNT
    return has_words and 2 <= len(labels) <= min(MAX_NUMERIC_LABELS, labels.total() / 2)


def _read_labelled_lines(path: Path, context: ReadContext) -> Rows:
    for location, line in number_rows(read_lines(path, context.encoding), path, "line"):
        if line.strip():
            yield location, number_columns(line.removeprefix("__label__").split(maxsplit=1))
