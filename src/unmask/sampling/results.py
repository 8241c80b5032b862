"""What a call returns."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from unmask.sampling import animation
from unmask.sampling.film import UNCHANGED, Still, Trace

# A trace can be a hundred times the size of its text, so only the first results of a call keep theirs.
TRACED_RESULTS, SHOWN_RESULTS = 256, 16

FinishReason = Literal["stop", "length"]


class _Traced:
    """A trace is kept apart from a result's fields, so that it is neither compared, printed nor pickled."""

    __slots__ = ("_trace",)

    @property
    def trace(self) -> Trace:
        return getattr(self, "_trace", UNCHANGED)

    def traced(self, trace: Trace) -> Self:
        object.__setattr__(self, "_trace", trace)
        return self


@dataclass(frozen=True)
class Result(_Traced):
    index: int
    """Of the input."""
    text: str
    calls: int
    """The passes of the denoiser that this row went through."""
    finish_reason: FinishReason = field(default="stop", kw_only=True)
    """It is "length" if the token limit ended the text, and "stop" if the text is complete."""

    @property
    def history(self) -> list[Still]:
        """The text after each step, as (text, confidence) pieces. A mask has no text, and given text no confidence."""
        return self.trace.stills(self.text)

    def save_animation(self, path: str | os.PathLike[str]) -> None:
        """Write the history to a .gif or .html file."""
        animation.save(self.history, Path(path))

    def _repr_html_(self) -> str:
        return animation.as_html(self.history)

    def __getstate__(self) -> dict[str, Any]:
        return asdict(self)


Kind = TypeVar("Kind", bound=Result)


class Results(list[Kind]):
    """A list that a notebook can show."""

    def _repr_html_(self) -> str:
        more = f"<p>… and {len(self) - SHOWN_RESULTS:,} more</p>" * (len(self) > SHOWN_RESULTS)
        return "".join(result._repr_html_() for result in self[:SHOWN_RESULTS]) + more


def with_first_traces(results: Iterable[Kind]) -> Iterator[Kind]:
    return (result if number < TRACED_RESULTS else result.traced(UNCHANGED) for number, result in enumerate(results))
