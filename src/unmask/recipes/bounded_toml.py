"""Parsing recipe files and settings within limits on size and nesting. This module must not import PyTorch."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unmask.data.files import open_text
from unmask.errors import UnmaskError, first_line

MAX_NESTING_DEPTH = 32
MAX_TOML_SIZE = 1_000_000
MAX_VALUE_COUNT = 1_000_000
MAX_QUOTED_CHARACTERS = 200
# tomllib takes quadratic time and memory in the number of parts of a dotted key, so they are counted before parsing.
KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
LONG_DOTTED_KEY = re.compile(rf"(?:\.{KEY_PART}){{{MAX_NESTING_DEPTH}}}")


def read_toml_file(path: Path) -> dict[str, Any]:
    """Parse a TOML file of at most MAX_TOML_SIZE bytes and MAX_NESTING_DEPTH levels."""
    _validate_size(path.stat().st_size, str(path))
    with open_text(path) as stream:
        document = stream.read(MAX_TOML_SIZE + 1)  # a compressed file is longer than its size on disk
    try:
        return _parse_toml(document, str(path))
    except tomllib.TOMLDecodeError as error:
        raise UnmaskError(f"{path} is not valid TOML: {first_line(error)}.") from None


def parse_setting_value(key: str, text: str) -> Any:
    """Parse the value of `--set key=text`. It is a TOML value, or else the string `text` itself."""
    _validate_key(key)
    try:
        return _parse_toml(f"value = {text}", f"The setting '{truncate_text(key)}'")["value"]
    except tomllib.TOMLDecodeError:
        return text


def validate_settings(settings: Mapping[str, Any]) -> None:
    """Apply the limits on nesting to dotted keys and their Python values."""
    for key, value in settings.items():
        _validate_key(key)
        _validate_nesting([value], f"The setting '{truncate_text(key)}'")


def truncate_text(text: str) -> str:
    """Shorten user input for an error message."""
    return text if len(text) <= MAX_QUOTED_CHARACTERS else f"{text[:MAX_QUOTED_CHARACTERS]}…"


def _parse_toml(document: str, subject: str) -> dict[str, Any]:
    _validate_size(len(document), subject)
    if LONG_DOTTED_KEY.search(document):
        raise _create_nesting_error(subject)
    try:
        values = tomllib.loads(document)
    except RecursionError:
        raise _create_nesting_error(subject) from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:  # from int(), which limits the number of digits
        raise UnmaskError(f"{subject} contains an integer with too many digits.") from None
    _validate_nesting(values, subject)
    return values


def _validate_size(size: int, subject: str) -> None:
    if size > MAX_TOML_SIZE:
        raise UnmaskError(f"{subject} is larger than the limit of {MAX_TOML_SIZE / 1e6:g} MB.")


def _validate_key(key: object) -> None:
    if not isinstance(key, str):
        raise UnmaskError(f"A setting's key must be a string such as 'text.context', not {type(key).__name__}.")
    if key.count(".") >= MAX_NESTING_DEPTH:
        raise _create_nesting_error(f"The setting '{truncate_text(key)}'")


def _validate_nesting(root: object, subject: str) -> None:
    """Traverse breadth-first, so that cyclic and repeatedly shared containers reach a limit too."""
    level = [root]
    value_count = 0
    for _ in range(MAX_NESTING_DEPTH + 1):
        next_level: list[object] = []
        for value in level:
            if isinstance(value, Mapping):
                next_level.extend(value.values())
            elif isinstance(value, list | tuple | set | frozenset):
                next_level.extend(value)
            if value_count + len(next_level) > MAX_VALUE_COUNT:
                raise UnmaskError(f"{subject} contains more than the limit of {MAX_VALUE_COUNT:,} values.")
        if not next_level:
            return
        value_count += len(next_level)
        level = next_level
    raise _create_nesting_error(subject)


def _create_nesting_error(subject: str) -> UnmaskError:
    return UnmaskError(f"{subject} is nested deeper than the limit of {MAX_NESTING_DEPTH} levels.")
