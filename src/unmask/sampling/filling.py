"""Filling the blanks of a text, through windows around them if it is long."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from unmask.errors import UnmaskError
from unmask.sampling.blanks import Plan
from unmask.sampling.constraints import Constraints
from unmask.sampling.drafting import Draft, Drafter, Key, trace_of
from unmask.sampling.results import Result
from unmask.sampling.runner import GROUP_ROWS, groups
from unmask.text.excerpts import excerpts
from unmask.text.template import Template

# Text further than about half of this from a blank costs much and changes little.
WINDOW_TOKENS = 512


@dataclass(frozen=True)
class Filled(Result):
    blanks: list[str]
    confidence: list[float]
    """For each blank, the geometric mean probability of its tokens."""


@dataclass(frozen=True)
class Filler:
    drafter: Drafter
    constraints: Constraints
    source: Sequence[int] | None

    def plans(self, template: Template) -> list[Plan]:
        sampler, constraints = self.drafter.sampler, self.constraints
        if constraints.pattern and constraints.include and len(template.blanks) > 1:
            raise UnmaskError("With a pattern, --include needs a text with one blank.")
        width = min(sampler.context, WINDOW_TOKENS)
        width = max(width // 2, width - constraints.included_tokens)
        windows = excerpts(template, width, lambda text: len(sampler.tokenizer.encode(text)))
        rooms = [sum(blank.size[1] if blank.size else width for blank in window.blanks) for window in windows]
        host = rooms.index(max(rooms))  # of the phrases
        others = replace(constraints, include=()) if constraints.include else constraints
        return [
            Plan(
                window,
                constraints if index == host else others,
                sampler.context,
                self.drafter.request.length,
                self.source,
            )
            for index, window in enumerate(windows)
        ]

    def results(self, templates: Sequence[Template], keys: Iterable[Key] | None = None) -> Iterator[Filled]:
        """`keys` seed the templates, in place of their indices."""
        plans = [self.plans(template) for template in templates]  # so that a mistake in any is refused at once
        seeds = [(index,) for index in range(len(templates))] if keys is None else list(keys)
        jobs = (
            (index, (*seeds[index], 0, 0, window) if window else seeds[index], plan)
            for index, own in enumerate(plans)
            for window, plan in enumerate(own)
        )
        return self._joined(templates, plans, jobs)

    def _joined(
        self, templates: Sequence[Template], plans: list[list[Plan]], jobs: Iterable[tuple[int, Key, Plan]]
    ) -> Iterator[Filled]:
        windows: list[list[Draft]] = []
        for group in groups(jobs, max(1, GROUP_ROWS // self.drafter.drafts_for(True))):
            best = self.drafter.best({key: plan for _, key, plan in group})
            for index, key, _ in group:
                windows.append(best[key])
                if len(windows) < len(plans[index]):
                    continue
                for drafts in zip(*windows, strict=True):
                    fills = [fill for draft in drafts for fill in draft.fills]
                    confidence = [draft.confidence(blank) for draft in drafts for blank in draft.plan.indices]
                    calls = max(draft.written.calls for draft in drafts)
                    filled = Filled(index, templates[index].join(fills), calls, fills, confidence)
                    yield filled.traced(trace_of(templates[index].parts, drafts))
                windows = []
