"""Reads a JSON Schema as JSON text of limited size and depth, without interpreting it."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from unmask.data.files import open_text
from unmask.data.values import validate_text
from unmask.errors import UnmaskError, first_line

MAX_SCHEMA_CHARACTERS = 1_000_000
MAX_SCHEMA_DEPTH = 100
TOO_LONG = f"The schema has over {MAX_SCHEMA_CHARACTERS:,} characters."
TOO_DEEP = f"The schema's JSON is nested over {MAX_SCHEMA_DEPTH} levels deep."

Schema = Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class SchemaDocument:
    text: str


def read_schema(schema: Schema) -> SchemaDocument:
    """Read a mapping, or the JSON file at a path."""
    if isinstance(schema, str | os.PathLike):
        schema = _load_schema_file(Path(schema))
    if not isinstance(schema, Mapping):
        raise UnmaskError("A schema is a dict, or the path of a JSON file.")
    _validate_size(schema)
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_convert_mapping)
    except (TypeError, ValueError) as error:
        raise UnmaskError(f"The schema is not JSON: {first_line(error)}.") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise UnmaskError(TOO_LONG)
    return SchemaDocument(validate_text(text, "--schema"))


def _load_schema_file(path: Path) -> dict[str, Any]:
    if str(path).lstrip().startswith("{") and not os.path.exists(path):  # noqa: PTH110 (Path raises on a long name)
        raise UnmaskError("--schema takes the path of a JSON file, or in Python a dict, not JSON text.")
    with open_text(path) as stream:
        text = stream.read(MAX_SCHEMA_CHARACTERS + 1)
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise UnmaskError(TOO_LONG)
    try:
        schema = json.loads(text)
    except RecursionError:
        raise UnmaskError(TOO_DEEP) from None
    except ValueError as error:
        raise UnmaskError(f"{path} is not JSON: {first_line(error)}.") from None
    if not isinstance(schema, dict):
        raise UnmaskError(f"{path} is not a JSON Schema, which is an object.")
    return schema


def _validate_size(schema: Mapping[str, Any]) -> None:
    """Walk level by level, since a mapping can be cyclic, or share its children and serialize to exponential size."""
    level: list[Any] = [schema]
    min_length = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        level = list(islice(chain.from_iterable(map(_get_children, level)), MAX_SCHEMA_CHARACTERS + 1))
        min_length += len(level) + sum(len(value) for value in level if isinstance(value, str))
        if min_length > MAX_SCHEMA_CHARACTERS:
            raise UnmaskError(TOO_LONG)
    if level:
        raise UnmaskError(TOO_DEEP)


def _get_children(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return chain(value, value.values())
    return value if isinstance(value, list | tuple) else ()


def _convert_mapping(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it contains a {type(value).__name__}")
    return dict(value)
