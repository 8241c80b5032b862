"""The readers of JSON and JSON Lines files."""

import json
from collections.abc import Iterable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from unmask.data.context import ReadContext, Rows, number_rows
from unmask.data.files import open_text, read_lines, read_text
from unmask.data.splits import infer_split, select_split
from unmask.data.values import MAX_TEXT_CHARACTERS, NumberLiteral
from unmask.errors import UnmaskError

MAX_JSON_CHARACTERS = 2_000_000_000
DECODER = json.JSONDecoder(parse_int=NumberLiteral, parse_float=NumberLiteral)


def _parse_json(text: str, path: Path, first_line_number: int) -> Any:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise UnmaskError(f"{path}, line {first_line_number + error.lineno - 1}: broken JSON ({error.msg}).") from None
    except RecursionError:
        raise UnmaskError(
            f"{path}, line {first_line_number}: the JSON is nested too deeply. The limit is about 1,000 levels."
        ) from None


def _read_rows_by_line(path: Path, context: ReadContext) -> Rows:
    for line_number, line in enumerate(read_lines(path, context.encoding), 1):
        if line and not line.isspace():
            yield f"{path}, line {line_number}", _parse_json(line, path, line_number)


def read_json_lines(path: Path, context: ReadContext) -> Rows:
    """Read a row from each line, or an array of rows under a `.jsonl` name."""
    first_line, has_more_lines = _peek_first_line(path, context)
    if first_line.startswith("[") and not (has_more_lines and first_line.endswith("]")):
        return _read_document(path, context)
    return _read_rows_by_line(path, context)


def read_json(path: Path, context: ReadContext) -> Rows:
    """Read an array of rows, an object in one of the orientations of pandas, or JSON Lines under a `.json` name."""
    first_line, has_more_lines = _peek_first_line(path, context)
    if not first_line or (has_more_lines and first_line.startswith("{") and first_line.endswith("}")):
        return _read_rows_by_line(path, context)
    return _read_document(path, context)


def _peek_first_line(path: Path, context: ReadContext) -> tuple[str, bool]:
    """Return the first line that is not empty, up to the limit of a line, and whether another follows."""
    with open_text(path, context.encoding) as stream:
        lines = filter(str.strip, iter(partial(stream.readline, MAX_TEXT_CHARACTERS), ""))
        first_line = next(lines, "")
        return first_line.strip(), first_line.endswith("\n") and any(lines)


def _read_document(path: Path, context: ReadContext) -> Rows:
    document = _parse_json(read_text(path, context.encoding, max_length=MAX_JSON_CHARACTERS), path, 1)
    if isinstance(document, dict):
        return number_rows(_extract_rows(document, path, context), path)
    return number_rows(document if isinstance(document, list) else [document], path)


def _extract_rows(document: dict[str, Any], path: Path, context: ReadContext) -> Iterable[Any]:
    lists = {name: value for name, value in document.items() if isinstance(value, list)}
    objects = {name: value for name, value in document.items() if isinstance(value, dict)}
    if {"columns", "data"} <= lists.keys():
        return (_zip_row(lists["columns"], values, path) for values in lists["data"])
    mapping = context.selector.match_columns(document)
    if mapping:
        keys = [key for role in mapping.layout.required for key in mapping.keys[role]]
        is_conversation = any(_holds_messages(document[key]) for key in keys)
        if is_conversation or not all(key in lists or key in objects for key in keys):
            return [document]
        if all(key in lists for key in keys):
            row_count = len(lists[keys[0]])
            if any(len(lists[key]) != row_count for key in keys):
                raise UnmaskError(f"{path}: the lists {' and '.join(keys)} differ in length.")
            columns = {name: values for name, values in lists.items() if len(values) == row_count}
            context.report.add_unused_columns(name for name in document if name not in columns)
            return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
    if objects and len(objects) == len(document):
        if not mapping and all(name.isdecimal() for name in objects):
            return objects.values()
        if not mapping and context.selector.match_columns(next(iter(objects.values()))):
            return objects.values()
        row_indices = dict.fromkeys(chain.from_iterable(objects.values()))
        return ({name: column.get(row_index) for name, column in objects.items()} for row_index in row_indices)
    if len(lists) == 1 or any(infer_split([name]) for name in lists):
        return chain.from_iterable(lists[name] for name in select_split(list(lists), context, path))
    return [document]


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _zip_row(names: list[Any], values: Any, path: Path) -> Any:
    if not isinstance(values, list):
        return values
    if len(values) != len(names):
        raise UnmaskError(f"{path}: a row of 'data' has {len(values)} values for {len(names)} 'columns'.")
    return dict(zip(map(str, names), values, strict=True))
