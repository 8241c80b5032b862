"""The inputs of `generate`, `fill` and `rewrite`: an argument, a document, or the rows of an `--input` file."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from unmask.cli.options import pairs
from unmask.errors import UnmaskError

if TYPE_CHECKING:
    from unmask.data.sources import Source
    from unmask.sampling.results import Result

ResultT = TypeVar("ResultT", bound="Result")


@contextmanager
def spool_to_file(name: str) -> Iterator[str]:
    """Yield `name`, or a temporary copy if it is standard input or another pipe, since readers need several passes."""
    if name != "-" and not Path(name).is_fifo():
        yield name
        return
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "standard input")
        with path.open("wb") as copy, sys.stdin.buffer if name == "-" else Path(name).open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
        try:
            yield str(path)
        except UnmaskError as error:
            raise UnmaskError(str(error).replace(str(path), "The input")) from None


class Inputs:
    """The inputs of one command. Iterating yields those that are not empty, and reads the file again each time.

    Attributes:
        row_count: The number of inputs, empty ones included.
        is_line_based: Whether each input is a line of plain text.
    """

    def __init__(self, iterate_rows: Callable[[], Iterable[str]], row_count: int, is_line_based: bool = False) -> None:
        self.iterate_rows = iterate_rows
        self.row_count = row_count
        self.is_line_based = is_line_based

    def __iter__(self) -> Iterator[str]:
        return filter(None, self.iterate_rows())

    def align_results(
        self, results: Iterable[ResultT], empty_result: ResultT, results_per_input: int
    ) -> Iterator[tuple[str, ResultT]]:
        """Yield each input with each of its results, whose `index` becomes that of the row.

        Args:
            results: The results for the inputs that are not empty, in order.
            empty_result: Stands for each result of an empty input.
            results_per_input: The value of `-n`.
        """
        groups = groupby(results, lambda result: result.index)
        for row_index, text in enumerate(self.iterate_rows()):
            for result in next(groups)[1] if text else [empty_result] * results_per_input:
                yield text, replace(result, index=row_index)


def _open_input_file(name: str, columns: list[str] | None, encoding: str | None, are_sources: bool) -> Inputs:
    from unmask.data.column_layouts import SOURCE_LAYOUTS, TEXT_LAYOUTS
    from unmask.data.sources import ReadOptions, open_source

    options = ReadOptions(pairs(columns, "--column"), encoding=encoding)
    layouts = SOURCE_LAYOUTS if are_sources else TEXT_LAYOUTS

    def open_file() -> "Source":
        return open_source(name, options, layouts, split="test", default_layout="lines")

    source = open_file()
    row_count = 0
    empty_count = 0
    for text in source.iterate_inputs():
        row_count += 1
        if not text:
            empty_count += 1
    if empty_count == row_count:
        raise UnmaskError(f"{name} is empty: it holds no text.")
    if empty_count:
        source.report.notes.append(f"{empty_count:,} inputs are empty, and get empty results.")
    source.log_report()
    return Inputs(lambda: open_file().iterate_inputs(), row_count, is_line_based=source.layout == "lines")


@contextmanager
def open_inputs(
    text: str | None,
    input_name: str | None,
    document_name: str | None,
    columns: list[str] | None,
    encoding: str | None,
    are_sources: bool = False,
) -> Iterator[Inputs | None]:
    """Yield the inputs from whichever of TEXT, `--input` and `--document` was given, or None if there are none."""
    from unmask.data.files import read_text
    from unmask.data.values import MAX_TEXT_CHARACTERS

    if sum(value is not None for value in (text, input_name, document_name)) > 1:
        raise UnmaskError("Give the input one way only: as TEXT, or from a file.")
    if input_name is not None:
        with spool_to_file(input_name) as name:
            yield _open_input_file(name, columns, encoding, are_sources)
        return
    if document_name is not None:
        with spool_to_file(document_name) as name:
            text = read_text(Path(name), encoding, newline="", max_length=MAX_TEXT_CHARACTERS)
    yield Inputs(lambda: [text], 1) if text else None
