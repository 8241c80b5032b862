"""What every file reader receives and returns."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from unmask.data.columns import ColumnSelector
from unmask.data.report import ReadReport

Split = Literal["train", "validation", "test"]
# Each row's location ("a.csv, line 3") and content: a mapping from column names, or a bare text.
Rows = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class ReadContext:
    """The settings and the report that the readers of one source share.

    Attributes:
        selector: Recognizes header rows.
        encoding: The value of `--encoding`.
        split: The split to read from data that has several.
        report: Receives whatever is not used.
    """

    selector: ColumnSelector
    encoding: str | None
    split: Split
    report: ReadReport


def number_rows(rows: Iterable[Any], name: object, unit: str = "row") -> Rows:
    return ((f"{name}, {unit} {row_number}", row) for row_number, row in enumerate(rows, 1))


def number_columns(fields: Iterable[Any]) -> dict[str, Any]:
    """Return a row of a table without a header, whose columns are named by their numbers from 1."""
    return {str(column_number): field for column_number, field in enumerate(fields, 1)}
