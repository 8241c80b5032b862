"""Writing several drafts of a text with blanks in one batch, having the model proofread them, and keeping the best."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from statistics import fmean

import numpy as np

from unmask.errors import UnmaskError
from unmask.sampling.alternatives import Alternative, find_alternatives
from unmask.sampling.blanks import Plan, Shape
from unmask.sampling.control import Sketch, fills_of, write_sketches
from unmask.sampling.film import Still, Trace, blank_stills, stills_between
from unmask.sampling.options import Request, Sampling
from unmask.sampling.resizing import size_verdicts
from unmask.sampling.revising import in_phases, proofread
from unmask.sampling.rewards import Reward
from unmask.sampling.runner import Written
from unmask.sampling.sampler import Row, Sampler
from unmask.sampling.watching import Watcher

OPEN_DRAFTS, FIXED_DRAFTS, QUICK_STEPS, PARTICLES = 8, 3, 5, 8
# Proofreading covers each blank, and this many given tokens on either side.
SEAM = 2
# A phrase that repeats its context is easy to predict and no good; it earns at most this log probability.
REPEAT_LOG_PROB = -4.0
RESIZINGS, RESIZING_FACTOR = 3, 1.35
# Where no draft keeps to the constraints, there are this many further attempts.
RETRIES = 4
# Where fewer than `n` candidates are distinct, the tokens of up to this many are replaced.
MAX_SUBSTITUTION_ROUNDS = 4
# Matches of a pattern may differ in several tokens, so they are then sampled at each of these temperatures.
RESAMPLING_TEMPERATURES = (1.0, 4.0, 16.0, 1000.0)

Key = tuple[int, ...]


@dataclass(frozen=True)
class Draft:
    plan: Plan
    shapes: list[Shape]
    row: Row
    written: Written
    reward: float = 0.0

    @property
    def fills(self) -> list[str]:
        return fills_of(self.row, self.written.tokens, self.plan.tokenizer)

    @property
    def tokens(self) -> int:
        """How many the blanks hold."""
        end = self.plan.tokenizer.specials.end
        return sum(len(list(takewhile(end.__ne__, self.written.tokens[span]))) for span, _ in self.row.blanks)

    def films(self) -> list[list[Still]]:
        """For each blank."""
        parts = ((self.written.part(span), first) for span, first in self.row.blanks)
        return [blank_stills(self.plan.tokenizer, own.trail, own.log_probs, first) for own, first in parts]

    def after(self, calls: int) -> "Draft":
        return replace(self, written=replace(self.written, calls=self.written.calls + calls))

    def near(self, blank: int) -> range:
        span = self.row.blanks[blank][0]
        return range(max(1, span.start - SEAM), min(len(self.written.tokens) - 1, span.stop + SEAM))

    def replace_token(self, alternative: Alternative) -> "Draft":
        tokens = list(self.written.tokens)
        log_probs = list(self.written.log_probs)
        tokens[alternative.position] = alternative.token_id
        log_probs[alternative.position] = alternative.log_prob
        trail = np.concatenate([self.written.trail, np.array([tokens], np.int32)])
        return replace(self, written=Written(tokens, log_probs, self.written.calls + 1, trail))

    def merit(self, blank: int) -> float:
        """The log probability of the blank and its seams, over the root of their length.

        A sum would always take the shortest draft, and a mean lets a long one hide a fault among easy words.
        """
        tokens, span = self.written.tokens, self.row.blanks[blank][0]
        pairs = list(pairwise(tokens))
        merits = []
        for place in self.near(blank):
            repeats = span.start <= place <= span.stop and (
                pairs.count(pairs[place - 1]) > 1 or tokens[place] == tokens[place - 1]
            )
            merits.append(min(self.written.log_probs[place], REPEAT_LOG_PROB if repeats else 0))
        return sum(merits) / math.sqrt(len(merits) or 1)

    @property
    def worth(self) -> float:
        return sum(map(self.merit, self.plan.indices)) + self.reward

    def confidence(self, blank: int) -> float:
        span = self.row.blanks[blank][0]
        return math.exp(fmean(self.written.log_probs[span]) if span.stop > span.start else self.merit(blank))


def trace_of(parts: Sequence[str], drafts: Sequence[Draft]) -> Trace:
    """The blanks of the `drafts` lie between the `parts`."""
    tokens = sum(draft.tokens for draft in drafts)
    return Trace(lambda: stills_between(parts, [film for draft in drafts for film in draft.films()]), tokens)


@dataclass(frozen=True)
class Drafter:
    sampler: Sampler
    request: Request
    options: Sampling
    reward: Reward | None = None
    watch: Watcher | None = None
    least_drafts: int | None = None
    """In place of a number that suits the blanks."""
    requires_distinct: bool = False
    """Whether to search for `n` distinct results where sampling repeats itself."""

    def asking(self, **changes: int) -> "Drafter":
        return replace(self, request=self.request.model_copy(update=changes))

    def drafts_for(self, is_open: bool) -> int:
        usual = self.least_drafts or (OPEN_DRAFTS if is_open else FIXED_DRAFTS)
        usual = max(usual, PARTICLES) if self.reward else usual
        return max(self.request.n, self.request.candidates or usual + 2 * (self.request.n - 1))

    def best(self, plans: Mapping[Key, Plan]) -> dict[Key, list[Draft]]:
        """The request's `n` best drafts of each plan. Its key seeds them."""
        steps, count = self.options.steps or self.sampler.context, self.request.n
        shapes = {
            key: plan.shapes(self.drafts_for(any(plan.is_open)), self.request.rng(*key)) for key, plan in plans.items()
        }
        spent = dict.fromkeys(plans, 0)
        if self.sampler.resizes and (sized := {key: plan for key, plan in plans.items() if plan.has_open_size}):
            shapes |= self._resized(sized, shapes)
            spent |= dict.fromkeys(sized, RESIZINGS)
        # No one draft has a good length for each of several open blanks, so a quick round picks the lengths first.
        quick = min(steps // 2, QUICK_STEPS)
        several = {
            key: plan
            for key, plan in plans.items()
            if sum(plan.is_open) > 1 and len(shapes[key]) > count and quick > 1 and not plan.constraints.include
        }
        for key, drafts in replace(self, reward=None)._attempt(several, shapes, quick, turn=1).items():
            ranked = [sorted(drafts, key=lambda draft: -draft.merit(blank)) for blank in plans[key].indices]
            copies = range(self.drafts_for(False) if drafts else 0)
            shapes[key] = [
                plans[key].fitted(
                    [pool[copy // FIXED_DRAFTS % len(pool)].shapes[blank] for blank, pool in enumerate(ranked)]
                )
                for copy in copies
            ]
            spent[key] += max((draft.written.calls for draft in drafts), default=0)
        pools = self._attempt({key: plan for key, plan in plans.items() if key not in several}, shapes, steps, turn=2)
        pools |= self._attempt(several, shapes, steps - quick, turn=2)
        for turn in range(3, 3 + RETRIES):
            short = {key: plans[key] for key, pool in pools.items() if len(pool) < count}
            self._retry(short, pools, steps, turn)
        if any(len(pool) < count for pool in pools.values()):
            raise UnmaskError("No draft kept to all the constraints. Allow a greater length, or ask for less.")
        if self.requires_distinct and count > 1:
            self._add_substitutions(plans, pools, steps)
            self._add_resampled_matches(plans, pools, steps)
        return {key: [draft.after(spent[key]) for draft in _choose(pool, count)] for key, pool in pools.items()}

    def _lacks_distinct_results(self, pool: Sequence[Draft]) -> bool:
        return len(_rank_distinct(pool)) < self.request.n

    def _add_substitutions(self, plans: Mapping[Key, Plan], pools: Mapping[Key, list[Draft]], steps: int) -> None:
        """Extend `pools` with candidates that differ from their best ones in one token.

        For a single token this is exact, so its pool always receives the `n` most probable tokens.
        """
        expanded: set[tuple[Key, tuple[str, ...]]] = set()
        for round_index in range(MAX_SUBSTITUTION_ROUNDS):
            parents = {}
            for key, pool in pools.items():
                needs_search = round_index == 0 if plans[key].is_single_token else self._lacks_distinct_results(pool)
                for draft in _rank_distinct(pool) if needs_search else ():
                    if (key, tuple(draft.fills)) not in expanded:
                        expanded.add((key, tuple(draft.fills)))
                        parents[key] = draft
                        break
            if not parents:
                return
            banned_tokens = next(iter(plans.values())).constraints.banned_tokens
            sampler = self.sampler.without(banned_tokens) if banned_tokens else self.sampler
            rows = [replace(parent.row, tokens=parent.written.tokens) for parent in parents.values()]
            # A text has at most two single-token spellings: with and without a leading space.
            alternatives = find_alternatives(sampler, rows, 2 * self.request.n, self.options)
            keys = []
            drafts = []
            for (key, parent), row_alternatives in zip(parents.items(), alternatives, strict=True):
                substitutions = self._build_substitutions(parent, row_alternatives, pools[key])
                keys += [key] * len(substitutions)
                drafts += substitutions
            if self.reward and drafts:
                rewards = self.reward([draft.plan.judged(draft.fills) for draft in drafts]).tolist()
                drafts = [replace(draft, reward=reward) for draft, reward in zip(drafts, rewards, strict=True)]
            selected = [steps > 1 and draft.plan.is_proofread(self.request.n) for draft in drafts]
            for key, draft in zip(keys, self._proofread_drafts(drafts, selected), strict=True):
                pools[key].append(draft)

    def _build_substitutions(
        self, parent: Draft, alternatives: Sequence[Alternative], pool: Sequence[Draft]
    ) -> list[Draft]:
        """Apply `alternatives` in order, for new texts that satisfy the constraints, until `pool` would have `n`.

        A single token gets `n` new texts, since they may be more probable than the sampled ones.
        """
        seen_fills = {tuple(draft.fills) for draft in pool}
        max_count = self.request.n if parent.plan.is_single_token else self.request.n - len(seen_fills)
        drafts: list[Draft] = []
        for alternative in alternatives:
            draft = parent.replace_token(alternative)
            fills = draft.fills
            if tuple(fills) not in seen_fills and parent.plan.constraints.hold_for(fills):
                seen_fills.add(tuple(fills))
                drafts.append(draft)
                if len(drafts) == max_count:
                    break
        return drafts

    def _add_resampled_matches(self, plans: Mapping[Key, Plan], pools: Mapping[Key, list[Draft]], steps: int) -> None:
        """Extend the `pools` that lack distinct matches of a pattern, by sampling at increasing temperatures."""
        for turn, temperature in enumerate(RESAMPLING_TEMPERATURES, 3 + RETRIES):
            incomplete_plans = {
                key: plan
                for key, plan in plans.items()
                if plan.constraints.pattern and self._lacks_distinct_results(pools[key])
            }
            options = self.options.model_copy(update={"temperature": temperature, "revise": 0})
            replace(self, options=options)._retry(incomplete_plans, pools, steps, turn)

    def _retry(self, plans: Mapping[Key, Plan], pools: Mapping[Key, list[Draft]], steps: int, turn: int) -> None:
        """Extend the pool of each of `plans` with another batch of candidates."""
        shapes = {
            key: plan.shapes(self.drafts_for(True) + 2, self.request.rng(*key, turn)) for key, plan in plans.items()
        }
        for key, drafts in self._attempt(plans, shapes, steps, turn).items():
            pools[key].extend(drafts)

    def _resized(
        self, plans: Mapping[Key, Plan], shapes: Mapping[Key, list[list[Shape]]]
    ) -> dict[Key, list[list[Shape]]]:
        resized = {key: [list(draft) for draft in shapes[key]] for key in plans}
        jobs = [(key, number, draft) for key in plans for number, draft in enumerate(resized[key])]
        for turn in range(RESIZINGS):
            rows = [plans[key].row(draft, self.request.rng(*key, 0, number, turn)) for key, number, draft in jobs]
            for (key, _, draft), verdicts in zip(jobs, size_verdicts(self.sampler, rows), strict=True):
                for blank, verdict in enumerate(verdicts):
                    if verdict and not plans[key].template.blanks[blank].in_words:
                        size = len(draft[blank])
                        draft[blank] = plans[key].nearest(blank, size + verdict * max(1, size * (RESIZING_FACTOR - 1)))
                draft[:] = plans[key].fitted(draft)
        return resized

    def _attempt(
        self, plans: Mapping[Key, Plan], shapes: Mapping[Key, list[list[Shape]]], steps: int, turn: int
    ) -> dict[Key, list[Draft]]:
        """Write and proofread a draft for each of the `shapes`, in at most `steps` passes."""
        is_read = {key: steps > 1 and plans[key].is_proofread(len(shapes[key])) for key in plans}
        if len(set(is_read.values())) > 1:  # Proofreading takes one of the steps, which must not affect other plans.
            proofread_plans = {key: plan for key, plan in plans.items() if is_read[key]}
            other_plans = {key: plan for key, plan in plans.items() if not is_read[key]}
            return self._attempt(proofread_plans, shapes, steps, turn) | self._attempt(other_plans, shapes, steps, turn)
        jobs = [(key, number, shape) for key in plans for number, shape in enumerate(shapes[key])]
        sketches = [
            Sketch(
                replace(plans[key].row(shape, self.request.rng(*key, turn, number)), owner=key[:1]),
                key,
                plans[key].judged,
                plans[key].constraints,
            )
            for key, number, shape in jobs
        ]
        options = self.options.model_copy(update={"steps": steps - any(is_read.values())})
        keys, drafts = [], []
        for particle in write_sketches(self.sampler, sketches, self.reward, options, self.watch):
            key, _, shape = jobs[particle.origin]
            keys.append(key)
            drafts.append(Draft(plans[key], shape, sketches[particle.origin].row, particle.written, particle.reward))
        drafts = self._proofread_drafts(drafts, [is_read[key] for key in keys])
        pools: dict[Key, list[Draft]] = {key: [] for key in plans}
        for key, draft in zip(keys, drafts, strict=True):
            pools[key].append(draft)
        return pools

    def _proofread_drafts(self, drafts: Sequence[Draft], selected: Sequence[bool]) -> list[Draft]:
        """Return `drafts`, the `selected` ones with each token's log probability given the rest of the row."""
        outputs = list(drafts)
        indices = [index for index, is_selected in enumerate(selected) if is_selected]
        rows = [replace(drafts[index].row, tokens=drafts[index].written.tokens) for index in indices]
        phases = [in_phases([drafts[index].near(blank) for blank in drafts[index].plan.indices]) for index in indices]
        for index, marks in zip(indices, proofread(self.sampler, rows, phases, self.options.guidance), strict=True):
            outputs[index] = replace(drafts[index], written=drafts[index].written.marked(marks))
        return outputs


def _rank_distinct(pool: Sequence[Draft]) -> list[Draft]:
    """Return the best candidate for each text, best first."""
    best_by_fills: dict[tuple[str, ...], Draft] = {}
    for draft in sorted(pool, key=lambda draft: -draft.worth):
        best_by_fills.setdefault(tuple(draft.fills), draft)
    return list(best_by_fills.values())


def _choose(pool: Sequence[Draft], count: int) -> list[Draft]:
    """The best drafts, with a repeat only once the distinct ones run out."""
    distinct = _rank_distinct(pool)
    distinct_ids = set(map(id, distinct))
    repeats = sorted((draft for draft in pool if id(draft) not in distinct_ids), key=lambda draft: -draft.worth)
    return (distinct + repeats)[:count]
