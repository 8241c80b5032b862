"""Everything that `DATA` may be, as one stream of records."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias, get_args

from unmask.data.column_layouts import COLUMN_LAYOUTS, ColumnLayout, Task
from unmask.data.columns import ColumnMapping, ColumnSelector, flatten_row, map_columns
from unmask.data.context import ReadContext, Rows, Split, number_columns, number_rows
from unmask.data.directories import DATA_FORMATS, select_data_files
from unmask.data.examples import Example, Record, build_inputs, build_pair_examples, build_text_examples
from unmask.data.files import get_file_format
from unmask.data.messages import is_message_list
from unmask.data.parallel import ParallelFiles, find_parallel_files, parse_parallel_files, read_parallel_files
from unmask.data.plain_text import Layout, detect_layout, read_plain_text
from unmask.data.report import ReadReport
from unmask.data.sniffing import reject_headerless_table, sniff_reader
from unmask.data.splits import SPLIT_PREFERENCES
from unmask.data.tables import READERS, iterate_objects
from unmask.data.tokenizer import Tokenizer
from unmask.data.values import SEQUENCE_TYPES
from unmask.errors import UnmaskError, first_line

Data: TypeAlias = str | os.PathLike[str] | ParallelFiles | Iterable[Any]

HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[\w.-]+))?")
# The layout is chosen from this many rows, or from up to `MAX_LAYOUT_ROWS` while none matches.
LAYOUT_ROWS = 100
MAX_LAYOUT_ROWS = 10_000
BARE_TEXT_LAYOUT = ColumnLayout({"text": "text"})


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading data.

    Attributes:
        columns: The values of `--column`, by role.
        layout: The value of `--layout`, which overrides detection.
        encoding: The value of `--encoding`.
    """

    columns: Mapping[str, str] | None = None
    layout: Layout | None = None
    encoding: str | None = None


DEFAULT_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class Source:
    """Opened data. Its records can be consumed once, through one of the `iterate_` methods.

    Attributes:
        name: For messages.
        records: A record for every row, empty ones included.
        column_layout: The layout of the first rows.
        task: The task that the first rows show. Labels in later rows turn "text" into "label".
        layout: How plain text is divided, or None for a table.
        report: What was not used. It is complete once the records are consumed.
    """

    name: str
    records: Iterator[Record]
    column_layout: ColumnLayout
    task: Task
    layout: Layout | None
    report: ReadReport

    @property
    def is_tokenized(self) -> bool:
        return "input_ids" in self.column_layout.required

    def iterate_examples(self, tokenizer: Tokenizer | None = None) -> Iterator[Example]:
        """Yield the complete examples. `tokenizer` decodes an `input_ids` column."""
        if self.task == "pairs":
            return build_pair_examples(self.records, self.report)
        return build_text_examples(self.records, self.report, tokenizer)

    def iterate_texts(self) -> Iterator[str]:
        return (text for example in self.iterate_examples() for text in example.texts)

    def iterate_inputs(self) -> Iterator[str]:
        """Yield one model input for each row, which is "" for an empty row."""
        return build_inputs(self.records, self.report)

    def build_empty_error(self) -> UnmaskError:
        """Describe a source whose consumed records gave no example."""
        content = "complete pair" if self.task == "pairs" else "text"
        return UnmaskError(" ".join([f"{self.name} is empty: it holds no {content}.", *self.report.format_lines()]))

    def log_report(self) -> None:
        self.report.log_warnings(self.name)


def open_source(
    data: Data,
    options: ReadOptions = DEFAULT_OPTIONS,
    layouts: Sequence[ColumnLayout] = COLUMN_LAYOUTS,
    *,
    split: Split = "train",
    default_layout: Layout | None = None,
    is_secondary: bool = False,
) -> Source:
    """Open a file, parallel files, a directory, a hub data set, or rows in memory.

    Args:
        data: The data, or its name.
        options: The user's options.
        layouts: The accepted column layouts, in order of precedence.
        split: The split to read from data that has several.
        default_layout: The layout of plain text where the user gave none. The default is to detect it.
        is_secondary: Whether `options.columns` may describe another file, so that plain text ignores it.
    """
    if options.layout not in (None, *get_args(Layout)):
        raise UnmaskError(f"Unknown layout '{options.layout}'. Choose from {', '.join(get_args(Layout))}.")
    data = parse_parallel_files(data)
    selector = ColumnSelector(layouts, None if isinstance(data, ParallelFiles) else options.columns)
    context = ReadContext(selector, options.encoding, split, ReadReport())
    layout: Layout | None = None
    if isinstance(data, ParallelFiles):
        name = str(data)
        if not any(column_layout.is_pairs for column_layout in layouts):
            raise UnmaskError(f"{name} and its target file make pairs, and this command or model takes texts.")
        rows = read_parallel_files(data, options.encoding)
    elif not isinstance(data, str | os.PathLike):
        name = "the data"
        rows = number_rows(iterate_objects(data), name)
        layout = "running" if "running" in (options.layout, default_layout) else None
    elif os.path.exists(name := os.fspath(data)):  # noqa: PTH110 - Path raises on long names
        rows, layout = _open_path(Path(name), context, options.layout, default_layout)
        if layout and selector.custom_names and not is_secondary and Path(name).is_file():
            raise _build_plain_text_error(name, selector)
    else:
        rows = number_rows(iterate_objects(_load_hub_split(name, context)), name)
    rows = _normalize_rows(rows, selector)
    first_rows, mapping = _choose_layout(rows, selector)
    if mapping:
        column_layout = mapping.layout
    elif not first_rows or any(not column_layout.is_pairs for column_layout in layouts):
        column_layout = BARE_TEXT_LAYOUT
    else:
        raise _build_plain_text_error(name, selector)
    records = _extract_records(chain(first_rows, rows), column_layout, context)
    first_records = list(islice(records, len(first_rows)))
    task = _infer_task(column_layout, first_records)
    return Source(name, chain(first_records, records), column_layout, task, layout, context.report)


def _build_plain_text_error(name: str, selector: ColumnSelector) -> UnmaskError:
    if selector.custom_names:
        return UnmaskError(
            f"{name} is plain text and has no column '{selector.custom_names[0]}'. Name a table .csv, .tsv or .jsonl."
        )
    return UnmaskError(
        f"{name} is plain text and has no column 'source'. Give pairs as a table, or as parallel files: "
        "SOURCE --target-file TARGET, or SOURCE,TARGET for --valid and --test."
    )


def _open_path(
    path: Path, context: ReadContext, user_layout: Layout | None, default_layout: Layout | None
) -> tuple[Rows, Layout | None]:
    """Return the rows of a file or directory, and the layout of its plain text if it has any."""
    paths = select_data_files(path, context) if path.is_dir() else [path]
    readers = {file: READERS.get(get_file_format(file)) for file in paths}
    plain_paths = [file for file in paths if not readers[file]]
    layout = user_layout or default_layout or detect_layout(plain_paths, context.encoding)
    if not user_layout and layout != "documents":
        readers |= {file: sniff_reader(file, context) for file in plain_paths}
        plain_paths = [file for file in paths if not readers[file]]
    if not user_layout and (parallel_paths := find_parallel_files(plain_paths, context.encoding)):
        source, target = (shlex.quote(str(file)) for file in parallel_paths[:2])
        raise UnmaskError(
            f"{path} holds parallel files. Name the source and each target, as in: {source} --target-file "
            f"{target}. To read all their lines as texts, use --layout lines."
        )
    if not user_layout and not default_layout and layout != "documents":
        for file in plain_paths:
            reject_headerless_table(file, context)

    def read_file(file: Path) -> Rows:
        reader = readers[file]
        return reader(file, context) if reader else read_plain_text(file, layout, context.encoding)

    return chain.from_iterable(map(read_file, paths)), layout if plain_paths else None


def _load_hub_split(name: str, context: ReadContext) -> Any:
    hub_id = HUB_ID.fullmatch(name)
    if not hub_id or get_file_format(Path(name)) in DATA_FORMATS or Path(name).parent.is_dir():
        raise UnmaskError(f"No such file or directory: {name[:200]}")
    import datasets

    try:
        split = "train"
        if context.split != "train":
            split_names = datasets.get_dataset_split_names(hub_id["name"], hub_id["config"])
            split = next((name for name in SPLIT_PREFERENCES[context.split] if name in split_names), split)
            context.report.notes.append(f"Read the {split} split.")
        return datasets.load_dataset(hub_id["name"], hub_id["config"], split=split)
    except Exception as error:  # `datasets` raises many unrelated types.
        raise UnmaskError(f"{name} is not a file, and did not load as a hub data set: {first_line(error)}") from None


def _normalize_rows(rows: Rows, selector: ColumnSelector) -> Rows:
    """Give column names to rows that are lists, and flatten nested columns if the user selected one."""
    uses_nested_columns = selector.uses_nested_columns
    for location, row in rows:
        if isinstance(row, SEQUENCE_TYPES):
            row = {"messages": row} if is_message_list(row) else number_columns(row)
        yield location, flatten_row(row) if uses_nested_columns else row


def _choose_layout(rows: Rows, selector: ColumnSelector) -> tuple[list[tuple[str, Any]], ColumnMapping | None]:
    """Consume the first rows, and return them with the mapping of their columns, which is None for bare texts."""
    first_rows: list[tuple[str, Any]] = []
    name_counts: Counter[tuple[Any, ...]] = Counter()
    while len(first_rows) < MAX_LAYOUT_ROWS and (batch := list(islice(rows, LAYOUT_ROWS))):
        first_rows += batch
        name_counts.update(tuple(row) for _, row in batch if isinstance(row, Mapping))
        if not name_counts:
            break
        for names, _ in name_counts.most_common():
            if mapping := selector.match_columns(names):
                return first_rows, mapping
    for location, row in first_rows:
        if isinstance(row, Mapping):
            raise selector.build_missing_error(location, dict.fromkeys([*row, *flatten_row(row)]))
    return first_rows, None


def _extract_records(rows: Rows, column_layout: ColumnLayout, context: ReadContext) -> Iterator[Record]:
    """Map each row by its own columns, so that a column or layout counts wherever it first appears."""
    selector = context.selector
    location = ""

    @lru_cache(maxsize=256)
    def get_mapping(names: tuple[Any, ...]) -> ColumnMapping:
        mapping = selector.match_columns(names, column_layout.is_pairs) or map_columns(column_layout, names)
        mapping.validate_unique_names(names, location)
        context.report.add_unused_columns(mapping.list_unused_columns(names))
        return mapping

    for location, row in rows:
        if isinstance(row, str) and not column_layout.is_pairs:
            yield location, {"text": row}, BARE_TEXT_LAYOUT
        elif isinstance(row, dict | Mapping):
            mapping = get_mapping(tuple(row))
            yield location, mapping.extract_record(row, location), mapping.layout
        elif row is None:
            yield location, {}, column_layout
        elif column_layout.is_pairs:
            raise UnmaskError(f"{location}: expected a row with a source and a target, found {type(row).__name__}.")
        else:
            yield location, {"text": row}, BARE_TEXT_LAYOUT


def _infer_task(column_layout: ColumnLayout, first_records: Sequence[Record]) -> Task:
    if column_layout.is_pairs:
        return "pairs"
    labels = (record.get("label") for _, record, _ in first_records)
    has_labels = any(not isinstance(label, (*SEQUENCE_TYPES, dict)) and label not in (None, "") for label in labels)
    return "label" if has_labels else "text"
