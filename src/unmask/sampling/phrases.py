"""Putting wanted phrases where the model prefers them, and writing banned ones out."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from statistics import fmean

import numpy as np
from torch import Tensor

from unmask.data.tokenizer import Tokenizer
from unmask.sampling.constraints import Constraints
from unmask.sampling.options import Sampling
from unmask.sampling.revising import REWRITING_STEPS, asked
from unmask.sampling.runner import Written, write
from unmask.sampling.sampler import Row, Sampler
from unmask.sampling.slots import Slot, allowed_tokens
from unmask.text.words import is_letter

REPAIRS = 12
UNRULED = (Slot.ANY, Slot.SOLID, Slot.ANY_OR_END)
# A phrase is placed straight beside another only where the model likes that this much better.
CROWDING_NATS = 4.0


def with_phrases(sampler: Sampler, rows: Sequence[Row], constraints: Constraints, options: Sampling) -> list[Row]:
    """Each phrase takes one pass, which sees those before it. A row with no room for one goes without."""
    placed = list(rows)
    for number, spellings in enumerate(constraints.spellings):
        later = [len(spaced) for spaced, _ in constraints.spellings[number + 1 :]]
        phrase = _Phrase(sampler.tokenizer, *spellings, later)
        places = [[place for place, slot in enumerate(row.slots) if slot] for row in placed]
        found = asked(sampler, placed, places, options.guidance, phrase.odds)
        placed = [
            phrase.placed_in(row, dict(zip(own, odds.tolist(), strict=True)), options.temperature)
            for row, own, odds in zip(placed, places, found, strict=True)
        ]
    return placed


@dataclass(frozen=True)
class _Phrase:
    tokenizer: Tokenizer
    spaced: list[int]
    bare: list[int]
    later: list[int]
    """The sizes of the phrases that must still fit."""

    def odds(self, log_probs: Tensor, _: Tensor) -> Tensor:
        return log_probs[:, self.spaced + self.bare]

    def placed_in(self, row: Row, odds: dict[int, list[float]], temperature: float) -> Row:
        """The `odds` are those of each open place."""
        if not (layouts := list(self._layouts(row, odds.keys()))):
            return row

        def score(laid: dict[int, int]) -> float:
            mean = fmean(odds[place][(self.spaced + self.bare).index(token)] for place, token in laid.items())
            beside = (min(laid) - 1, max(laid) + 1)
            crowded = sum(
                span.start <= place < span.stop and place not in odds for span, _ in row.blanks for place in beside
            )
            return mean - CROWDING_NATS * crowded + min(temperature, 1e3) * row.rng.gumbel()

        laid = max(layouts, key=score)
        slots = [Slot.GIVEN if place in laid else slot for place, slot in enumerate(row.slots)]
        slots[: min(laid)] = [Slot.ANY if slot is Slot.ANY_OR_END else slot for slot in slots[: min(laid)]]
        if is_letter(self.tokenizer.decode(self.bare)[-1]) and slots[max(laid) + 1] in UNRULED:
            slots[max(laid) + 1] = Slot.APART
        return replace(row, tokens=[laid.get(place, token) for place, token in enumerate(row.tokens)], slots=slots)

    def _layouts(self, row: Row, free: Set[int]) -> Iterator[dict[int, int]]:
        """Each way to put it in a blank, as the token for each of its places."""
        pieces, allowed = self.tokenizer.pieces, allowed_tokens(self.tokenizer).numpy()
        opening = self.tokenizer.decode(self.bare)[0]
        inner = self.bare if opening.isalpha() and not is_letter(opening) else self.spaced
        for span, first in row.blanks:
            for start in range(span.start, span.stop):
                is_bare = start == span.start and first in (Slot.SOLID, Slot.UNSPACED)
                laid = dict(enumerate(self.bare if is_bare else inner, start))
                if max(laid) >= span.stop or not laid.keys() <= free:
                    continue
                # Parts of a character fit no slot, but together they are text.
                suits = all(
                    allowed[row.slots[place], token] or "\ufffd" in pieces[token] for place, token in laid.items()
                )
                if suits and _fit(self.later, {*free} - laid.keys()):
                    yield laid


def _fit(sizes: list[int], free: set[int]) -> bool:
    """Whether phrases of these sizes can still be put in the `free` places, each in the tightest run that holds it."""
    runs = [len(list(run)) for _, run in groupby(place - rank for rank, place in enumerate(sorted(free)))]
    for size in sorted(sizes, reverse=True):
        if not (room := min((run for run in runs if run >= size), default=0)):
            return False
        runs[runs.index(room)] -= size
    return True


def without_banned(sampler: Sampler, row: Row, done: Written, constraints: Constraints, options: Sampling) -> Written:
    """Write the tokens of any banned phrase again, each time without those that have been tried."""
    pieces, tried = sampler.tokenizer.pieces, set[int]()
    for _ in range(REPAIRS):
        guilty = []
        for span, _ in row.blanks:
            own = [pieces[token] for token in done.tokens[span]]
            ends = list(accumulate(map(len, own)))
            for start, stop in constraints.banned.spans("".join(own)):
                touched = range(int(np.searchsorted(ends, start, "right")), int(np.searchsorted(ends, stop)) + 1)
                guilty += [span.start + place for place in touched if row.slots[span.start + place]]
        if not guilty:
            break
        tried |= {done.tokens[place] for place in guilty}
        again = row.with_open(done.tokens, guilty, sampler.process.mask)
        [new] = write(sampler.without(tried), [again], options.model_copy(update={"steps": REWRITING_STEPS}))
        done = done.continued(again, new)
    return done
