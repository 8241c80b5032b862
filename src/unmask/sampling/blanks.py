"""Laying a template out as canvas rows: which lengths to try for each blank, and what each of its slots may hold."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from unmask.data.plain_text import SENTENCE_END
from unmask.errors import UnmaskError
from unmask.sampling.constraints import Constraints
from unmask.sampling.patterns import TokenAutomaton
from unmask.sampling.sampler import Row
from unmask.sampling.slots import Slot, seam
from unmask.text.template import Blank, Template

# In words: what an open blank may hold inside a sentence, between sentences, and where it could be either.
PHRASE, SENTENCE, EITHER = (1, 5), (7, 14), (1, 12)
LONGEST_MATCH, EMPTY_JSON_SIZES = 1024, 3
ABBREVIATION = re.compile(r"\b(Mrs?|Ms|Dr|Prof|St|Mt|No|vs|[A-Z]|e\.g|i\.e)\.\s*$")

Shape = tuple[Slot, ...]


class Plan:
    """A template, tokenized."""

    def __init__(
        self,
        template: Template,
        constraints: Constraints,
        context: int,
        length: int | None = None,
        source: Sequence[int] | None = None,
    ) -> None:
        self.template, self.constraints, self.source = template, constraints, source
        self.tokenizer = tokenizer = constraints.tokenizer
        seams = [seam(part, tokenizer) for part in template.parts[:-1]]
        self.given = tokenizer.encode_batch([*(given for given, _ in seams), template.parts[-1]])
        # Only at the very start does an empty part mean that nothing comes before the blank.
        self.firsts = [Slot.ANY if i and not template.parts[i] else first for i, (_, first) in enumerate(seams)]
        self._length = length
        self._room = context - sum(map(len, self.given))
        self._tokens_per_word = self._measure_words()
        self._check_room(sum(blank.size[0] if blank.size else 1 for blank in template.blanks), context)
        self._check_room(sum(map(len, self._smallest())), context)  # only now is it safe to lay them out

    def _check_room(self, needed: int, context: int) -> None:
        if needed > self._room:
            raise UnmaskError(
                f"The text and its blanks need {context - self._room + needed} tokens, "
                f"and the model's context holds {context}. Shorten them."
            )

    def judged(self, fills: list[str]) -> str:
        """The text that a reward is given."""
        return self.template.join(fills)

    @property
    def indices(self) -> range:
        return range(len(self.template.blanks))

    @property
    def is_open(self) -> list[bool]:
        """For each blank, whether there is more than one way to lay it out."""
        return [blank.in_words or not blank.size or blank.size[0] < blank.size[1] for blank in self.template.blanks]

    @property
    def has_open_size(self) -> bool:
        return any(
            is_open and not blank.in_words for is_open, blank in zip(self.is_open, self.template.blanks, strict=True)
        )

    @property
    def is_single_token(self) -> bool:
        return self.template.blanks == (Blank((1, 1)),)

    def is_proofread(self, drafts: int) -> bool:
        """A lone token was already judged with all its context in view when it was drawn."""
        return not self.is_single_token

    def shapes(self, count: int, rng: np.random.Generator) -> list[list[Shape]]:
        """`count` ways to lay out all the blanks. Between them they cover each blank's range evenly."""
        quantiles = [(rng.permutation(count) + 0.5) / count for _ in self.indices]
        drafts = []
        for draft in range(count):
            shapes = []
            for blank in self.indices:
                sizes = self.sizes[blank]
                # Even on a log scale: one token more matters more to a short blank.
                size = int((sizes[0] + 1) * ((sizes[-1] + 2) / (sizes[0] + 1)) ** quantiles[blank][draft]) - 1
                shapes.append(self.nearest(blank, size, rng))
            drafts.append(self.fitted(shapes))
        return drafts

    def nearest(self, blank: int, size: float, rng: np.random.Generator | None = None) -> Shape:
        """The blank at the possible size that is nearest to this one."""
        return self._shape(blank, min(self.sizes[blank], key=lambda possible: abs(possible - size)), rng)

    def fitted(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Shrink the longest blanks toward their least until the row fits the context."""
        shapes = list(shapes)
        smallest = self._smallest()
        while sum(map(len, shapes)) > self._room:
            blank = max(self.indices, key=lambda i: len(shapes[i]) - len(smallest[i]))
            in_words = self.template.blanks[blank].in_words
            shorter = max((size for size in self.sizes[blank] if size < len(shapes[blank])), default=0)
            shapes[blank] = smallest[blank] if in_words else self._shape(blank, shorter, None)
        return shapes

    def row(self, shapes: Sequence[Shape], rng: np.random.Generator) -> Row:
        specials, row = self.tokenizer.specials, Row(rng, source=self.source)
        row.add([specials.start, *self.given[0]])
        for shape, first, given in zip(shapes, self.firsts, self.given[1:], strict=True):
            row.blanks.append((row.add([specials.mask] * len(shape), shape), first))
            row.add(given)
        row.add([specials.end])
        return row

    def _measure_words(self) -> float:
        words = " ".join(self.template.parts).split()
        sample = " " + " ".join([word for word in words if word.isascii()] + ["the people were there"])
        return len(self.tokenizer.encode(sample)) / len(sample.split())

    def _smallest(self) -> list[Shape]:
        return [self._shape(blank, self.sizes[blank][0], None) for blank in self.indices]

    @cached_property
    def sizes(self) -> list[Sequence[int]]:
        """For each blank, in rising order and in its own unit."""
        if automaton := self.constraints.automaton:
            return [self._matching_sizes(blank, automaton) for blank in self.indices]
        ranges, needed = [self._sizes(blank) for blank in self.indices], self.constraints.included_tokens
        if needed:  # the roomiest blank makes way for the phrases
            host = max(self.indices, key=lambda blank: (not self.template.blanks[blank].size, ranges[blank][1]))
            (least, most), blank = ranges[host], self.template.blanks[host]
            if not blank.size:
                most = min(most + needed, self._length or self._room)
            if not blank.in_words and sum(most for _, most in ranges) - ranges[host][1] + most < needed:
                raise UnmaskError(f"The phrases to include take {needed} tokens, and there is room for {most}.")
            ranges[host] = least if blank.in_words else max(least, min(needed + least * (not blank.size), most)), most
        return [range(least, most + 1) for least, most in ranges]

    def _matching_sizes(self, blank: int, automaton: TokenAutomaton) -> list[int]:
        own = self.template.blanks[blank]
        if own.in_words:
            raise UnmaskError("Under a pattern, a blank is not counted in words. Let the pattern count them.")
        least, most = own.size or (1, self._length or self._room)
        possible = automaton.lengths(self.firsts[blank], min(most, self._room, LONGEST_MATCH))
        if not (sizes := [size for size in possible if size >= least]):
            shortest = automaton.lengths(self.firsts[blank], LONGEST_MATCH)[:1]
            needs = f"The shortest takes {shortest[0]}." if shortest else "The model's tokens can spell none here."
            raise UnmaskError(f"No match of the pattern has {least} to {min(most, self._room)} tokens. {needs}")
        # Longer ones are mostly the same texts, spelt a letter at a time.
        sizes = sizes if own.size else [size for size in sizes if size <= max(2 * sizes[0], self._sizes(blank)[1])]
        # The shortest JSON has empty strings, and having nothing to get wrong it would always proofread best.
        return sizes[min(EMPTY_JSON_SIZES, len(sizes) // 2) :] if self.constraints.schema and not own.size else sizes

    def _sizes(self, blank: int) -> tuple[int, int]:
        """The least and the most, in the blank's own unit."""
        if size := self.template.blanks[blank].size:
            return size[0], max(size[0], min(size[1], self._room))
        least, most = self._words(blank)
        most = min(round(most * self._tokens_per_word), self._length or self._room)
        least = 1 if least == 1 else max(1, min(round(least * self._tokens_per_word), most))
        least = max(1, min(least, self._room // (2 * len(self.indices))))
        return least, max(least, most)

    def _shape(self, blank: int, size: int, rng: np.random.Generator | None) -> Shape:
        first = self.firsts[blank]
        if not size:
            return ()
        if self.constraints.pattern:
            return (Slot.ANY,) * size  # the automaton minds the seam
        if not self.template.blanks[blank].in_words:
            last = first if size == 1 and first is not Slot.ANY else Slot.SOLID
            is_open, follows_text = not self.template.blanks[blank].size, self.template.parts[blank].strip()
            if size > 1 and is_open and follows_text and self._words(blank) == SENTENCE:
                last = Slot.STOP
            return (first, *[Slot.ANY] * (size - 2), last)[-size:]
        word = [Slot.WORD] if self.tokenizer.spaces_lead_words else [Slot.SPACE, Slot.BARE_WORD]
        extra = max(0.1, self._tokens_per_word - len(word))
        slots = [Slot.WORD if first is Slot.SPACED else Slot.BARE_WORD]
        for index in range(size):
            slots += word * (index > 0) + [Slot.INSIDE] * (rng.poisson(extra * rng.random() * 1.5) if rng else 0)
        if rng and self._words(blank) == SENTENCE:
            slots.append(Slot.INSIDE)  # room for the full stop
        return tuple(slots)

    def _words(self, blank: int) -> tuple[int, int]:
        """What an open blank may hold, judging by the text on either side."""
        before, after = self.template.parts[blank : blank + 2]
        at_start, at_end = blank == 0 and not before.strip(), blank == self.indices[-1] and not after.strip()
        opens = bool(SENTENCE_END.search(before[-20:])) and not ABBREVIATION.search(before[-20:])
        closes = at_end or after.lstrip(' \t\r\n"“(')[:1].isupper()
        if closes and (opens or (at_start and at_end)):
            return SENTENCE
        return EITHER if at_end or (at_start and closes) else PHRASE
