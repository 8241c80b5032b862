"""What the evaluation of every task has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from unmask.data.sources import Data, ReadOptions
from unmask.model import Model
from unmask.sampling.arguments import Options
from unmask.sampling.results import Result

Figures = dict[str, Any]
# Takes the share that is done.
Progress = Callable[[float], None]


@dataclass(frozen=True)
class Output:
    text: str
    given: str = ""
    """The source, or the label that was asked for."""
    calls: int = 0


class Suite(ABC):
    """A file of real examples: what to ask a model for, and how to score the answers."""

    headline: str
    """The figure that plots show."""

    @abstractmethod
    def check(self, model: Model, options: Options) -> None:
        """Refuse a model that does not fit the file."""

    @abstractmethod
    def write(self, model: Model, options: Options, progress: Progress = lambda share: None) -> list[Output]:
        """A model sees sources and labels only: never a real text, nor its length."""

    @abstractmethod
    def read(self, data: Data, options: ReadOptions) -> list[Output]:
        """Another system's outputs."""

    @abstractmethod
    def score(self, outputs: list[Output]) -> Figures: ...

    @abstractmethod
    def brief(self, outputs: list[Output]) -> dict[str, float]:
        """The headline, and whatever must stand beside it."""

    @abstractmethod
    def part(self, index: int | None = None) -> "Suite":
        """A quick sample of this suite, or with an `index` a single request."""

    @abstractmethod
    def rows(self, outputs: list[Output]) -> list[dict[str, str]]:
        """The outputs as a table that `read` takes."""

    def samples(self, outputs: list[Output]) -> list[dict[str, str]]:
        return self.rows(outputs)


def tracked(results: Iterable[Result], done: int, total: int, progress: Progress) -> Iterator[Result]:
    for count, result in enumerate(results, done + 1):
        progress(count / total)
        yield result
