"""The reader of CSV and TSV files."""

import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import ModuleType

from unmask.data.context import ReadContext, Rows
from unmask.data.files import get_file_format, read_lines
from unmask.data.headers import (
    HEADER_SEARCH_ROWS,
    Grid,
    Header,
    build_rows,
    find_header,
    get_modal_width,
    infer_columns,
    report_title_rows,
)
from unmask.data.values import MAX_TEXT_CHARACTERS, TEXT_TOO_LONG
from unmask.errors import UnmaskError

# With one column there is nothing to separate, so a comma in a row is part of its text.
NO_DELIMITER = "\0"
MAX_REMEMBERED_VALUES = 1000

# The line number at which a record starts, its fields, and its physical lines.
Record = tuple[int, list[str], list[str]]


def _load_csv_module() -> ModuleType:
    """Return a new instance of the standard CSV parser, whose field size limit is not that of the host program."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_TEXT_CHARACTERS)
    return module


csv = _load_csv_module()


class QuotingError(UnmaskError):
    """The quotation marks of a file do not follow RFC 4180."""


def split_lines(lines: list[str], delimiters: str) -> dict[str, Grid]:
    """Split each line on its own by each of `delimiters`, so that a quote in a title cannot hide the header."""
    return {
        delimiter: [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines]
        for delimiter in delimiters
    }


def read_delimited(path: Path, context: ReadContext) -> Rows:
    delimiters = ",;\t|" if get_file_format(path) == "csv" else "\t,;|"
    lines = list(islice(read_lines(path, context.encoding), HEADER_SEARCH_ROWS))
    grids = split_lines(lines, delimiters)
    header = find_header(grids, context.selector)
    if not header:
        for delimiter in delimiters:
            multiline_grid = _parse_first_records(path, context, delimiter)
            grids[delimiter] = max(multiline_grid, grids[delimiter], key=lambda grid: get_modal_width(grid)[1])
        header = infer_columns(grids, context.selector, path)
    report_title_rows(grids[header.delimiter], header, context)
    if len(header.names) == 1:
        header = replace(header, delimiter=NO_DELIMITER)
    if header.delimiter in ("\t", NO_DELIMITER):
        records = _parse_records(path, context, header, is_quoted=_uses_quoting(path, context, header))
    else:
        records = _reject_stray_quotes(_parse_records(path, context, header, is_quoted=True), path, header)
    yield from build_rows(((f"{path}, line {number}", fields) for number, fields, _ in records), header, context)


def _parse_first_records(path: Path, context: ReadContext, delimiter: str) -> Grid:
    """Return the first records, whose quoted fields may span lines, or none if the quoting is broken."""
    try:
        records = _parse_records(path, context, Header(delimiter, [], skip_count=0), is_quoted=True)
        return [fields for _, fields, _ in islice(records, HEADER_SEARCH_ROWS)]
    except QuotingError:
        return []


def _parse_records(path: Path, context: ReadContext, header: Header, is_quoted: bool) -> Iterator[Record]:
    record_lines: list[str] = []

    def feed_lines() -> Iterator[str]:
        for line in islice(read_lines(path, context.encoding), header.skip_count, None):
            record_lines.append(line)
            yield line + "\n"

    reader = csv.reader(
        feed_lines(),
        delimiter=header.delimiter,
        quotechar='"' if is_quoted else None,
        skipinitialspace=header.delimiter in ",;|",
        strict=True,
    )
    line_number = header.skip_count + 1
    try:
        for fields in reader:
            yield line_number, fields, record_lines
            line_number += len(record_lines)
            record_lines = []
    except csv.Error as error:
        if "field limit" in str(error):
            raise QuotingError(f"{path}, line {line_number}: a quote is not closed, or {TEXT_TOO_LONG}") from None
        raise QuotingError(f"{path}, line {line_number}: broken quoting ({error}).") from None


def _uses_quoting(path: Path, context: ReadContext, header: Header) -> bool:
    """Whether a file with tabs or one column quotes its fields. Spreadsheets do, and most other programs do not."""
    multiline_spans = []
    row_like_count = 0
    quoted_count = 0
    unquoted_count = 0
    has_escaped_quotes = False
    try:
        for line_number, fields, lines in _parse_records(path, context, header, is_quoted=True):
            if not has_escaped_quotes and any('""' in line for line in lines):
                has_escaped_quotes = any('"' in field and '""' not in field for field in fields)
            if len(lines) > 1:
                multiline_spans.append((line_number, len(lines)))
                if _is_row(lines[0], header) and _is_row(lines[-1], header):
                    row_like_count += 1
            elif lines[0].startswith('"'):
                quoted_count += 1
            elif lines[0].strip():
                unquoted_count += 1
    except QuotingError:
        return False
    if has_escaped_quotes or not multiline_spans:
        return True
    if header.delimiter == "\t":
        return row_like_count < len(multiline_spans) / 2
    if not quoted_count and len(multiline_spans) <= unquoted_count:
        raise _build_stray_quote_error(path, *multiline_spans[0])
    return True


def _reject_stray_quotes(records: Iterator[Record], path: Path, header: Header) -> Iterator[Record]:
    """Refuse a quoted field whose lines are all rows themselves, and repeat a value of the last column."""
    last_column_values: set[str] = set()
    for record in records:
        line_number, fields, lines = record
        if fields and len(last_column_values) < MAX_REMEMBERED_VALUES and 0 < len(fields[-1]) < 50:
            last_column_values.add(fields[-1])
        if (
            len(lines) > 1
            and all(_is_row(line, header) for line in lines)
            and any(line.rpartition(header.delimiter)[2] in last_column_values for line in lines[:-1])
        ):
            raise _build_stray_quote_error(path, line_number, len(lines))
        yield record


def _is_row(line: str, header: Header) -> bool:
    return line.count(header.delimiter) == len(header.names) - 1 and not line.startswith(header.delimiter)


def _build_stray_quote_error(path: Path, line_number: int, line_count: int) -> UnmaskError:
    return UnmaskError(
        f"{path}, line {line_number}: a quote opens here and closes on line {line_number + line_count - 1}, so these "
        f"lines may be one row or {line_count}. Put quotes around every field, and double each quote inside one."
    )
