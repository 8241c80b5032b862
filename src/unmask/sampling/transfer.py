"""Moving a text toward a label with as few edits as will do.

In each round a judge names the words that speak most against the label. The model proposes others in their place, and
the edit that gains most for the label and loses least in fluency is kept. It stops once the judge is sure.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from unmask.errors import UnmaskError
from unmask.sampling.doubts import read_words
from unmask.sampling.drafting import Key
from unmask.sampling.filling import Filler
from unmask.sampling.film import UNCHANGED
from unmask.sampling.results import Result
from unmask.sampling.rewards import Reward, Verdict
from unmask.sampling.rewriting import GROUP_TEXTS, Edited, cleansed
from unmask.sampling.runner import groups
from unmask.sampling.sampler import Sampler
from unmask.text.passages import Passage, Span
from unmask.text.template import Blank

DEFAULT_STRENGTH = 0.5
# In nats: the odds at which a judge is sure, what a word's doubt counts against them, and the price of an edit.
SURE, FLUENCY, EDIT = 3.0, 0.1, 1.5
SUSPECTS, PROPOSALS, STEPS, RIVALS, JUDGING_PASSES = 3, 4, 3, 3, 3
MOST_EDITS, MOST_WORDS = 16, 200

Values = NDArray[np.float64]


class Judge(Protocol):
    @property
    def sure(self) -> float:
        """The odds that are enough."""

    def odds(self, texts: Sequence[Passage]) -> Values:
        """The log odds that each has the label."""

    def objections(self, texts: Sequence[Passage]) -> list[Values]:
        """How much each word of each speaks against it."""


@dataclass(frozen=True)
class OwnJudge:
    """A model of labels, by how much likelier it finds each word under the label than under its nearest rival."""

    sampler: Sampler
    label: Sequence[int]
    rivals: Sequence[Sequence[int]]

    @property
    def sure(self) -> float:
        return SURE

    def odds(self, texts: Sequence[Passage]) -> Values:
        return np.array([-own.sum() for own in self.objections(texts)])

    def objections(self, texts: Sequence[Passage]) -> list[Values]:
        read = [one.text for one in texts], [one.words for one in texts]
        # Among many labels, text with no label stands for the rest.
        rivals = self.rivals if 0 < len(self.rivals) <= RIVALS else [[]]
        own, *others = (read_words(self.sampler, *read, source) for source in [self.label, *rivals])
        return [
            max((one.own - mine.own for one in theirs), key=np.sum) for mine, *theirs in zip(own, *others, strict=True)
        ]


@dataclass(frozen=True)
class OutsideJudge:
    """A classifier or a reward, by what it makes of a text without each word."""

    reward: Reward

    @property
    def sure(self) -> float:
        return SURE * self.reward.weight if isinstance(self.reward.function, Verdict) else math.inf

    def odds(self, texts: Sequence[Passage]) -> Values:
        function = self.reward.function
        judge = Reward(function, 1) if isinstance(function, Verdict) else self.reward
        return judge([one.text for one in texts])

    def objections(self, texts: Sequence[Passage]) -> list[Values]:
        odds = [self.odds([one, *(one.with_span(word, "") for word in one.words)]) for one in texts]
        return [own[1:] - own[0] for own in odds]


def _suspects(passage: Passage, objections: Values) -> list[Span]:
    """The words that speak most against the label, and the worst together with the worse of its neighbours."""
    words = passage.words
    ranked = [int(word) for word in np.argsort(-objections) if passage.is_free(words[word])]
    pairs = [
        (words[min(ranked[0], other)][0], words[max(ranked[0], other)][1])
        for other in ranked
        if abs(other - ranked[0]) == 1
    ]
    return [words[word] for word in ranked[:SUSPECTS]] + [span for span in pairs[:1] if passage.is_free(span)]


def _can_go(text: str, span: Span) -> bool:
    """A clause seldom does without its last word."""
    return text[span[1] :].lstrip(" ")[:1].isalnum()


@dataclass(frozen=True)
class Transfer:
    filler: Filler
    judge: Judge
    strength: float
    """At most this share of a text's words is edited."""

    def results(self, texts: Sequence[Passage]) -> Iterator[Result]:
        jobs: Iterator[tuple[Key, Passage]] = (
            ((index, sample), one) for index, one in enumerate(texts) for sample in range(self.filler.drafter.request.n)
        )
        for group in groups(jobs, GROUP_TEXTS):
            current = cleansed(self.filler, {key: Edited.of(one) for key, one in group})
            edits = {key: min(MOST_EDITS, math.ceil(self.strength * len(one.words))) for key, one in group}
            odds = dict(zip(current, self.judge.odds([one.passage for one in current.values()]), strict=True))
            for turn in range(MOST_EDITS):
                live = {key: one for key, one in current.items() if turn < edits[key] and odds[key] < self.judge.sure}
                for key, (edited, new_odds) in self._round(live, odds, turn).items() if live else ():
                    edits[key] *= edited.passage != current[key].passage
                    current[key], odds[key] = edited, new_odds
            yield from (one.result(key[0]) for key, one in current.items())

    def _round(self, current: dict[Key, Edited], odds: dict[Key, float], turn: int) -> dict[Key, tuple[Edited, float]]:
        """Each text after its best edit, if that is a gain, and its odds then."""
        live = {key: one.passage for key, one in current.items()}
        drafter, tokenizer, banned = (
            self.filler.drafter,
            self.filler.constraints.tokenizer,
            self.filler.constraints.banned,
        )
        objections = self.judge.objections(list(live.values()))
        spans = [(key, span) for key, own in zip(live, objections, strict=True) for span in _suspects(live[key], own)]
        sizes = [len(tokenizer.encode(f" {live[key].text[slice(*span)]}")) for key, span in spans]
        templates = [
            live[key].template([span], [Blank((1, size + 1))]) for (key, span), size in zip(spans, sizes, strict=True)
        ]
        filler = replace(
            self.filler, drafter=drafter.asking(n=PROPOSALS, candidates=drafter.request.candidates or 2 * PROPOSALS)
        )
        proposals = {
            (key, live[key].with_span(span, "")): UNCHANGED for key, span in spans if _can_go(live[key].text, span)
        }
        calls = dict.fromkeys(live, 0)
        for filled in filler.results(templates, [(*key, turn, *span) for key, span in spans]):
            key, span = spans[filled.index]
            proposals[key, live[key].with_span(span, filled.blanks[0])] = filled.trace
            calls[key] = max(calls[key], filled.calls)
        tried = [(key, one) for key, one in proposals if one.words and one != live[key] and not banned.are_in(one.text)]
        texts = [*live.values(), *(one for _, one in tried)]
        readings = read_words(
            drafter.sampler, [one.text for one in texts], [one.words for one in texts], self.filler.source
        )
        doubts = dict(zip(texts, (float(reading.doubts.sum()) for reading in readings), strict=True))
        best = {key: (-math.inf, live[key], odds[key]) for key in live}
        for (key, one), new in zip(tried, self.judge.odds([one for _, one in tried]) if tried else (), strict=True):
            worth = (
                min(new, self.judge.sure) - FLUENCY * doubts[one] - EDIT * abs(len(one.words) - len(live[key].words))
            )
            if new > odds[key] and worth > best[key][0]:
                best[key] = worth, one, new
        return {
            key: (current[key].changed(one, calls[key] + JUDGING_PASSES, proposals.get((key, one), UNCHANGED)), new)
            for key, (_, one, new) in best.items()
        }


def transferred(
    filler: Filler, texts: Sequence[Passage], strength: float | None, labels: Sequence[Sequence[int]], steps: int | None
) -> Iterator[Result]:
    """Toward the drafter's reward, or else the filler's label, which is one of the model's `labels`."""
    if long := [number for number, one in enumerate(texts, 1) if len(one.words) > MOST_WORDS]:
        raise UnmaskError(f"A label is of a whole text, of {MOST_WORDS} words at most. Divide input {long[0]}.")
    reward, label = filler.drafter.reward, filler.source or []
    judge = (
        OutsideJudge(reward)
        if reward
        else OwnJudge(filler.drafter.sampler, label, [one for one in labels if one != label])
    )
    options = filler.drafter.options.model_copy(update={"steps": steps or STEPS})
    filler = replace(filler, drafter=replace(filler.drafter, options=options, reward=None))
    return Transfer(filler, judge, DEFAULT_STRENGTH if strength is None else strength).results(texts)
