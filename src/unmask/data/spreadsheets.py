"""The reader of Excel workbooks."""

import warnings
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from unmask.data.context import ReadContext, Rows
from unmask.data.files import open_bytes
from unmask.data.headers import HEADER_SEARCH_ROWS, build_rows, find_header, infer_columns, report_title_rows
from unmask.data.splits import select_split
from unmask.data.values import convert_to_text
from unmask.errors import UnmaskError, first_line


def read_workbook(path: Path, context: ReadContext) -> Rows:
    """Read every visible sheet of the requested split that has the columns. Formulas give their cached values."""
    import openpyxl

    with open_bytes(path) as stream:
        try:
            with warnings.catch_warnings(action="ignore"):  # They concern styles and extensions, not values.
                workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            yield from _read_sheets({sheet.title: sheet for sheet in workbook.worksheets}, path, context)
        except UnmaskError:
            raise
        except Exception as error:  # openpyxl passes on the errors of zipfile, its XML parser and its validators.
            raise UnmaskError(f"{path} is not a valid .xlsx workbook: {first_line(error)}") from None


def _read_sheets(sheets: dict[str, Any], path: Path, context: ReadContext) -> Rows:
    errors = []
    visible_titles = []
    for title, sheet in sheets.items():
        if sheet.sheet_state == "visible":
            visible_titles.append(title)
        else:
            context.report.unused_files["as a hidden sheet"].append(title)
    titles = select_split(visible_titles, context, path)
    for title in titles:
        records = _read_records(sheets[title], f"{path}, sheet '{title}'")
        first_records = list(islice(records, HEADER_SEARCH_ROWS))
        width = max((len(fields) for _, fields in first_records), default=0)
        grids = {"": [fields + [""] * (width - len(fields)) for _, fields in first_records]}
        try:
            header = find_header(grids, context.selector) or infer_columns(grids, context.selector, path)
        except UnmaskError as error:
            errors.append((width, error))
            if width:
                context.report.unused_files["as a sheet without the columns"].append(title)
            continue
        report_title_rows(grids[""], header, context)
        column_count = len(header.names)
        # A cell to the right of the table is a comment, not a sign of a misplaced delimiter.
        rows = chain(first_records[header.skip_count :], records)
        yield from build_rows(((location, fields[:column_count]) for location, fields in rows), header, context)
    if errors and len(errors) == len(titles):
        raise max(errors, key=lambda entry: entry[0])[1]


def _read_records(sheet: Any, name: str) -> Iterator[tuple[str, list[str]]]:
    sheet.reset_dimensions()  # Some programs store wrong dimensions, which would truncate the sheet.
    for row_number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        location = f"{name}, row {row_number}"
        yield location, [convert_to_text(value, location) for value in values]
