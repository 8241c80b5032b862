"""Cell values as text, and case-insensitive matching of names."""

import ast
import datetime
import io
import json
import tokenize
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from unmask.errors import UnmaskError

MAX_TEXT_CHARACTERS = 16_000_000
TEXT_TOO_LONG = f"the text exceeds the limit of {MAX_TEXT_CHARACTERS:,} characters. Split it into several rows."
SEQUENCE_TYPES = (list, tuple, np.ndarray)


class NumberLiteral(str):
    """A JSON number as it was typed, so that `1.50` does not become `1.5`."""


def normalize_name(name: object) -> str:
    """Return the form in which column names and labels are compared."""
    return str(name).strip().casefold()


def resolve_label(label: object, labels: Sequence[str]) -> str:
    """Return the element of `labels` that equals `label`, ignoring case and surrounding whitespace."""
    for known_label in labels:
        if normalize_name(known_label) == normalize_name(label):
            return known_label
    raise UnmaskError(f"Unknown label '{str(label)[:80]}'. Choose from: {', '.join(labels)}.")


def validate_text(text: str, location: str) -> str:
    """Return `text`, unless it is over the size limit or holds a lone surrogate, which no tokenizer accepts."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise UnmaskError(f"{location}: {TEXT_TOO_LONG}")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UnmaskError(f"{location}: the text is not valid Unicode.") from None
    return text


def convert_to_text(value: Any, location: str) -> str:
    """Return a cell as it would have been typed. None and NaN, which mark missing values, become empty."""
    if isinstance(value, str):
        return validate_text(value, location)
    if value is None or (isinstance(value, Real) and value != value):
        return ""
    if isinstance(value, Real | Decimal | np.bool_ | datetime.date | datetime.time | datetime.timedelta):
        return str(value).removesuffix(" 00:00:00")
    raise UnmaskError(f"{location}: expected text, found {type(value).__name__}.")


def is_false(value: Any) -> bool:
    """Whether a cell holds false or zero, as a boolean, a number or text."""
    return normalize_name(value) in ("false", "0", "0.0")


def parse_list(value: Any) -> list[Any] | None:
    """Return the items of a cell that holds a list, or None. Text may spell the list as JSON or as Python prints it."""
    if isinstance(value, SEQUENCE_TYPES):
        return list(value)
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return None
    for parse in (json.loads, _parse_python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, tokenize.TokenError):
            items = parse(value.strip())
            if isinstance(items, list):
                return items
    return None


def _parse_python_literal(text: str) -> Any:
    value = ast.literal_eval(text)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        # NumPy prints an array of strings without commas, which Python would read as one concatenated string.
        tokens = tokenize.generate_tokens(io.StringIO(text).readline)
        return [ast.literal_eval(token.string) for token in tokens if token.type == tokenize.STRING]
    return value
