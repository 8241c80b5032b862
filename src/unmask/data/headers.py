"""Finding the header of a table in a delimited file or a sheet, and turning its records into rows."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from unmask.data.columns import ColumnSelector
from unmask.data.context import ReadContext, Rows, number_columns
from unmask.data.values import normalize_name
from unmask.errors import UnmaskError

HEADER_SEARCH_ROWS = 30

Grid = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Header:
    """The structure of a table.

    Attributes:
        delimiter: The key of the grid in which the table was found.
        names: The column names, or their numbers from 1 if there is no header row.
        skip_count: The number of lines before the first row of data.
        is_present: Whether the table has a header row.
    """

    delimiter: str
    names: Sequence[str]
    skip_count: int
    is_present: bool = True


def _count_non_empty_fields(grid: Grid, row_index: int) -> int:
    if not 0 <= row_index < len(grid):
        return 0
    return sum(bool(field.strip()) for field in grid[row_index])


def find_header(grids: Mapping[str, Grid], selector: ColumnSelector) -> Header | None:
    """Return the first row that names a layout's columns and does not continue a table above it.

    Args:
        grids: The first rows of the file, as split by each candidate delimiter.
        selector: Recognizes column names.
    """
    candidates = []
    for delimiter, grid in grids.items():
        for row_index, fields in enumerate(grid):
            field_count = _count_non_empty_fields(grid, row_index)
            continues_table = _count_non_empty_fields(grid, row_index - 1) >= max(2, field_count)
            if not continues_table and selector.is_header(fields):
                candidates.append(Header(delimiter, fields, row_index + 1))
            if selector.uses_numbers and field_count > 1:
                break  # Any later row is data, whatever it says.
    if not candidates:
        return None
    first_skip_count = min(header.skip_count for header in candidates)

    def is_eligible(header: Header) -> bool:
        """A title may equal a column's name. A wider header then follows closely, above a row of its width."""
        grid = grids[header.delimiter]
        matches_next_row = _count_non_empty_fields(grid, header.skip_count) == _count_non_empty_fields(
            grid, header.skip_count - 1
        )
        return header.skip_count == first_skip_count or (header.skip_count <= first_skip_count + 2 and matches_next_row)

    return max(filter(is_eligible, candidates), key=lambda header: (len(header.names), -header.skip_count))


def get_modal_width(grid: Grid) -> tuple[int, float]:
    """Return the most frequent field count, and the fraction of the rows that have it, which is 0 for one field."""
    widths = Counter(len(fields) for fields in grid if any(map(str.strip, fields)))
    width, row_count = widths.most_common(1)[0] if widths else (0, 0)
    return width, (row_count / widths.total() if width > 1 else 0)


def infer_columns(grids: Mapping[str, Grid], selector: ColumnSelector, location: object) -> Header:
    """Return the structure of a table without a known header, from the grid whose rows agree most in width.

    Ties go to the earlier grid. Unless `selector` selects columns by number, this raises an error that lists them.
    """
    delimiter = max(grids, key=lambda delimiter: get_modal_width(grids[delimiter])[1])
    grid = grids[delimiter]
    width, _ = get_modal_width(grid)
    if not width:
        raise UnmaskError(f"{location} is empty.")
    # Leading rows with a single field are titles.
    skip_count = next((index for index in range(len(grid)) if _count_non_empty_fields(grid, index) >= min(2, width)), 0)
    names = list(number_columns(range(width)))
    if not (selector.uses_numbers and selector.match_columns(names)):
        first_row = next(fields for fields in grid[skip_count:] or grid if len(fields) >= width)
        raise selector.build_missing_error(location, first_row, may_lack_header=not selector.uses_numbers)
    return Header(delimiter, names, skip_count, is_present=False)


def report_title_rows(grid: Grid, header: Header, context: ReadContext) -> None:
    title_rows = grid[: header.skip_count - 1 if header.is_present else header.skip_count]
    if title_count := sum(any(map(str.strip, fields)) for fields in title_rows):
        context.report.skipped_rows["rows above the table"] += title_count


def build_rows(records: Iterable[tuple[str, list[str]]], header: Header, context: ReadContext) -> Rows:
    """Yield each record under the column names, without empty rows and repetitions of the header.

    Args:
        records: The location and the fields of each record below the header.
        header: The structure of the table.
        context: Receives the count of repeated headers.
    """
    # Trailing spaces, which matching ignores, keep columns of equal name apart.
    name_counts: Counter[str] = Counter()
    keys = []
    for name in header.names:
        keys.append(name + " " * name_counts[name])
        name_counts[name] += 1
    normalized_names = list(map(normalize_name, header.names))
    width = len(keys)
    for location, fields in records:
        # A CSV writer marks an empty cell of a one-column table with two quotes, unlike an empty line.
        is_empty_cell = width == 1 and fields == [""] and bool(header.delimiter)
        if not is_empty_cell and not any(map(str.strip, fields)):
            continue
        if len(fields) != width:
            if any(map(str.strip, fields[width:])):
                raise UnmaskError(
                    f"{location}: {len(fields)} fields in a table of {width} columns. "
                    f"Put quotes around a text that holds {header.delimiter!r}."
                )
            fields = (fields + [""] * width)[:width]
        may_be_header = header.is_present and len(fields[0]) <= len(keys[0]) + 2
        if may_be_header and all(map(str.__eq__, map(normalize_name, fields), normalized_names)):
            context.report.skipped_rows["rows that repeat the header"] += 1
        else:
            yield location, dict(zip(keys, fields, strict=True))
