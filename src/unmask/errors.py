"""The one exception that a user's mistake raises."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from pydantic import BaseModel

Checked = TypeVar("Checked", bound="BaseModel")


class UnmaskError(ValueError):
    """Bad input. The message names the cause and, where there is one, the cure."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting in one of ours."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def checked(schema: type[Checked], values: Mapping[str, Any], what: str) -> Checked:
    """Validate `values`, reporting the first fault in one line."""
    from pydantic import ValidationError  # Not at module level, since every compile of a pattern imports this module.

    try:
        return schema.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = "no such setting" if fault["type"] == "extra_forbidden" else fault["msg"].removeprefix("Value error, ")
        place = ".".join(map(str, fault["loc"]))
        raise UnmaskError(": ".join(filter(None, [what, place, reason]))) from None


def from_extra(module: str, extra: str, purpose: str) -> Any:
    """A library that only an extra installs."""
    try:
        return import_module(module)
    except ImportError:
        raise UnmaskError(f"{purpose} needs {module}. Install it with: pip install 'unmask[{extra}]'") from None
