"""One request's work, and what it is told on the way."""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

from unmask.data.tokenizer import Tokenizer
from unmask.sampling.filling import Filled
from unmask.sampling.film import Still
from unmask.sampling.results import FinishReason, Result
from unmask.sampling.watching import View
from unmask.text.inputs import Gap
from unmask.text.stops import before_stop, clear_of_stops

Verb = Literal["generate", "fill", "rewrite"]

# After this many frames, there are at most ten a second.
FREE_FRAMES, FRAME_SECONDS = 128, 0.1


@dataclass(frozen=True)
class Choice:
    text: str
    tokens: int
    finish_reason: FinishReason
    result: Result | None = None
    """None if a stop ended it early."""


@dataclass(frozen=True)
class Settled:
    choice: int
    text: str
    """All that is final so far."""


@dataclass(frozen=True)
class Drafted:
    index: int
    still: Still


# The last event is every choice, or what went wrong.
Event = Settled | Drafted | list[Choice] | Exception


def _compute_mean_log_prob(result: Result) -> float:
    probabilities = [piece.confidence for piece in result.history[-1] if piece.confidence]
    return fmean(map(math.log, probabilities)) if probabilities else -math.inf


@dataclass(eq=False)
class Job:
    verb: Verb
    inputs: Sequence[Any]
    options: Mapping[str, Any]
    seed: int | None
    tokenizer: Tokenizer
    stops: Sequence[str] = ()
    streams_text: bool = False
    streams_frames: bool = False
    selected_count: int | None = None
    """How many of each input's `n` results to return, by mean log probability. None returns all, in order."""
    ignored_fields: list[str] = field(default_factory=list)
    """The request's fields that had no effect, or only a partial one."""
    post: Callable[[Event], object] = lambda event: None
    is_over: bool = False
    """Answered, or its client has gone."""
    _settled: dict[int, str] = field(default_factory=dict)
    _stopped: dict[int, Choice] = field(default_factory=dict)
    _frames: int = 0
    _next_frame: float = 0

    @cached_property
    def kind(self) -> str:
        """Jobs of one kind can be one call of the model."""
        return json.dumps([self.verb, self.options])

    @property
    def seeds(self) -> list[int | None]:
        return [self.seed] * len(self.inputs)

    @property
    def n(self) -> int:
        return self.options.get("n") or 1

    @property
    def size(self) -> int:
        return len(self.inputs) * self.n

    @property
    def follows_passes(self) -> bool:
        if self.selected_count:  # The ranking needs complete results.
            return False
        return bool(self.stops) or self.streams_text or self.streams_frames

    def see(self, view: View, rows: Sequence[tuple[int, int]]) -> None:
        """`rows` are its own: the number of each in the view, and the index of its input."""
        if self.streams_frames and (self._frames < FREE_FRAMES or time.monotonic() >= self._next_frame):
            self._frames, self._next_frame = self._frames + 1, time.monotonic() + FRAME_SECONDS
            for index, number in {index: number for number, index in reversed(rows)}.items():
                self.post(Drafted(index, view.still(number)))
        for number, index in rows if self.stops or self.streams_text else ():
            if text := view.settled(number):
                self._settle(index * self.n + view.rows[number].owner[1], text)
        if len(self._stopped) == self.size:
            self.end([self._stopped[choice] for choice in range(self.size)])

    def _settle(self, choice: int, text: str) -> None:
        if stopped := self._at_stop(text):
            self._stopped[choice] = stopped
        text = stopped.text if stopped else clear_of_stops(text, self.stops)
        if self.streams_text and len(text) > len(self._settled.get(choice, "")):
            self._settled[choice] = text
            self.post(Settled(choice, text))

    def _at_stop(self, text: str) -> Choice | None:
        kept = before_stop(text, self.stops)
        return None if kept == text else Choice(kept, len(self.tokenizer.encode(kept)), "stop")

    def build_choices(self, results: Sequence[Result]) -> list[Choice]:
        """`results` holds `n` for each input, in input order."""
        if self.selected_count:
            groups = (results[start : start + self.n] for start in range(0, len(results), self.n))
            ranked_groups = (sorted(group, key=_compute_mean_log_prob, reverse=True) for group in groups)
            results = [result for group in ranked_groups for result in group[: self.selected_count]]
        return [self._build_choice(result) for result in results]

    def _build_choice(self, result: Result) -> Choice:
        is_gap = isinstance(result, Filled) and isinstance(self.inputs[result.index], Gap)
        text = result.blanks[0] if is_gap and isinstance(result, Filled) else result.text
        return self._at_stop(text) or Choice(text, result.trace.tokens, result.finish_reason, result)

    def end(self, outcome: list[Choice] | Exception) -> None:
        if not self.is_over:
            self.is_over = True
            self.post(outcome)
