"""Parts from outside the package. A recipe names them as it does the built-in ones."""

from collections.abc import Callable, Collection
from importlib.metadata import entry_points
from typing import Any, Literal, TypeVar, get_args

from unmask.errors import UnmaskError

Kind = Literal["space", "schedule", "solver"]
Part = TypeVar("Part")

_registered: dict[tuple[str, str], Any] = {}


UNKNOWN = "or register yours"


def part(kind: Kind, name: str) -> Callable[[Part], Part]:
    """A decorator that gives a part its name. A built-in part keeps its own."""
    if kind not in get_args(Kind):
        raise UnmaskError(f"A part is a {' or a '.join(get_args(Kind))}, not a {kind}.")

    def register(own: Part) -> Part:
        _registered[kind, name] = own
        return own

    return register


def find(kind: Kind, name: str) -> Any:
    """Among those that were registered, or that an installed package offers. A model folder can only name one."""
    return _registered.get((kind, name)) or next(
        (p.load() for p in entry_points(group=f"unmask.{kind}", name=name)), None
    )


def known(kind: Kind, name: str, built_in: Collection[str]) -> str:
    """For a schema: the name, if it is that of a part."""
    if name not in built_in and not find(kind, name):
        raise ValueError(f"'{name}' is not a {kind} here. Choose from {', '.join(map(repr, built_in))}, {UNKNOWN}")
    return name
