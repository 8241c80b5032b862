"""Generating under constraints or a reward. The new text is one blank after the prompt."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from unmask.sampling.blanks import Plan, Shape
from unmask.sampling.constraints import Constraints
from unmask.sampling.drafting import Drafter, trace_of
from unmask.sampling.generation import DEFAULT_LENGTH, Generation, Input
from unmask.sampling.results import FinishReason, Result
from unmask.sampling.runner import GROUP_ROWS, groups
from unmask.sampling.slots import Slot
from unmask.text.template import Blank, Template

# A pattern's matches have many lengths, and only drafts can tell which suits the model.
PATTERN_DRAFTS = 4
# Beside phrases to include, a text has at least this many tokens of its own for each, where there is room.
TOKENS_AROUND_PHRASE = 2


class _Continuation(Plan):
    """Its length is chosen by the `odds` of a whole text's, among those that the constraints leave. A model without
    such odds writes its own end token, or else fills the limit."""

    def __init__(self, one: Input, odds: NDArray[np.float64] | None, job: Generation, constraints: Constraints) -> None:
        self.job, self.odds, self.known = job, odds, len(one.prompt)
        self.ends = odds is None and bool(job.room) and not constraints.pattern
        room = usual = job.sampler.context - self.known
        if odds is None and not constraints.pattern:
            usual = max(
                job.room_for(one) - self.known - 1 if self.ends else DEFAULT_LENGTH, 2 * constraints.included_tokens, 1
            )
        self.limit = min(job.request.length or usual, usual if self.ends else room, room)
        blank = Blank() if constraints.pattern and odds is None else Blank((1, self.limit))
        super().__init__(Template(("", ""), (blank,)), constraints, room, self.limit, one.source)
        # Straight after a word, a match reads to the model as it would after a space.
        may_space = one.first is Slot.ANY and constraints.automaton and not constraints.automaton.can_start_with(" ")
        self.given, self.firsts = [one.prompt, []], [Slot.SOLID if may_space else one.first]
        del self.sizes  # they depend on the seam

    @property
    def has_open_size(self) -> bool:
        return False

    def is_proofread(self, drafts: int) -> bool:
        return drafts > 1

    def shapes(self, count: int, rng: np.random.Generator) -> list[list[Shape]]:
        if self.odds is None:
            return super().shapes(count, rng) if self.constraints.pattern else [[self.nearest(0, self.limit)]] * count
        roomy = self.constraints.included_tokens + TOKENS_AROUND_PHRASE * len(self.constraints.spellings)
        sizes = np.array([size for size in self.sizes[0] if size >= min(roomy, self.limit)])
        odds = np.zeros_like(self.odds)
        odds[self.known + sizes] = self.odds[self.known + sizes] + 1e-30
        totals = [self.job.totals(odds, self.known + self.limit, rng)[0] for _ in range(count)]
        # A greedy length is the same each time, so under a pattern the other drafts spread out.
        others = (
            super().shapes(count, rng)[1:] if self.constraints.pattern and self.job.options.temperature == 0 else []
        )
        return [[self.nearest(0, total - self.known)] for total in totals[: count - len(others)]] + others

    def _shape(self, blank: int, size: int, rng: np.random.Generator | None) -> Shape:
        inner = Slot.ANY_OR_END if self.ends else Slot.ANY
        return Slot.ANY if self.constraints.pattern else self.firsts[0], *[inner] * (size - 1)


@dataclass(frozen=True)
class Composition:
    job: Generation
    drafter: Drafter
    constraints: Constraints

    def results(self, inputs: Iterable[Input]) -> Iterator[Result]:
        """Each text is drafted by itself, so that the `n` of one input are independent."""
        request, least = self.job.request, PATTERN_DRAFTS if self.constraints.pattern else 1
        drafter = replace(self.drafter.asking(n=1), least_drafts=least)
        jobs = ((prompt_input, sample) for prompt_input in inputs for sample in range(request.n))
        for group in groups(jobs, max(1, GROUP_ROWS // drafter.drafts_for(True))):
            plans = self._plans([prompt_input for prompt_input, _ in group])
            best = drafter.best(
                {(prompt_input.index, sample): plans[prompt_input.index] for prompt_input, sample in group}
            )
            for prompt_input, sample in group:
                [draft] = best[prompt_input.index, sample]
                plan = plans[prompt_input.index]
                is_cut = plan.odds is None and not self.constraints.pattern and draft.tokens == plan.limit
                trace = trace_of([prompt_input.text, ""], [draft])
                finish_reason: FinishReason = "length" if is_cut else "stop"
                yield Result(
                    prompt_input.index, draft.fills[0], draft.written.calls, finish_reason=finish_reason
                ).traced(trace)

    def _plans(self, inputs: Sequence[Input]) -> dict[int, _Continuation]:
        odds, distinct = self.job.length_odds(inputs), {one.index: one for one in inputs}
        return {
            index: _Continuation(one, odds.get(index), self.job, self.constraints) for index, one in distinct.items()
        }
