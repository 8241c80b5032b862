"""Writing whole texts: freely, after a prompt, for a label, or from a source."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from unmask.errors import UnmaskError
from unmask.sampling.film import Still, Trace, blank_stills, stills_between
from unmask.sampling.gaussian import GaussianSampler
from unmask.sampling.latents import LatentSampler
from unmask.sampling.lengths import LengthModel, Room, draw_length, likeliest_lengths
from unmask.sampling.options import GREEDY_BELOW, STEPPING_ORDERS, Request, Sampling
from unmask.sampling.results import FinishReason, Result
from unmask.sampling.revising import revise
from unmask.sampling.runner import GROUP_ROWS, Written, groups, write
from unmask.sampling.sampler import Row, Sampler
from unmask.sampling.slots import Slot, seam, text_from
from unmask.sampling.watching import Watcher
from unmask.text.overlap import consensus

# How much a model that cannot end by itself writes, unless told.
DEFAULT_LENGTH = 64


class TokenPrompt(str):
    """A prompt that the model continues from exact token ids. Its string value is their decoded text."""

    first_token_id: int
    """The token at position 0, which is usually the start token."""
    token_ids: list[int]
    """The tokens after position 0."""

    @classmethod
    def from_token_ids(cls, text: str, first_token_id: int, token_ids: Sequence[int]) -> Self:
        prompt = cls(text)
        prompt.first_token_id = first_token_id
        prompt.token_ids = list(token_ids)
        return prompt


@dataclass(frozen=True)
class Input:
    index: int
    prompt: list[int]
    first: Slot
    """What may follow the prompt."""
    source: Sequence[int] | None
    original: Sequence[int] | None = None
    text: str = ""
    """The prompt as it was given."""


@dataclass(frozen=True)
class _Candidate:
    text: str
    score: float
    """The mean log probability of its tokens."""
    calls: int
    trace: Trace
    finish_reason: FinishReason


@dataclass(frozen=True)
class Generation:
    sampler: Sampler
    lengths: LengthModel | None
    room: Room | None
    """None for a model that writes no end token."""
    request: Request
    options: Sampling

    @property
    def in_order(self) -> bool:
        """Whether a text grows from left to right, and so can go on past the context."""
        return self.options.left_to_right or bool(self.sampler.block)

    @property
    def _never_takes_back(self) -> bool:
        options = self.options
        is_alone = (self.request.candidates or 1) * options.length_beam == 1
        is_revised = options.revise or options.order in STEPPING_ORDERS or isinstance(self.sampler, GaussianSampler)
        return is_alone and (options.left_to_right or not is_revised)

    @property
    def _inner(self) -> Slot:
        return Slot.ANY_OR_END if self.room else Slot.ANY

    def input(self, index: int, prompt: str, source: Sequence[int] | None) -> Input:
        context = self.sampler.context
        length = self.request.length
        if prompt and isinstance(self.sampler, LatentSampler):
            raise UnmaskError("This model writes whole texts from a latent, so it takes no prompt.")
        tokens, first = self._tokenize_prompt(prompt)
        if len(tokens) >= context:
            raise UnmaskError(
                f"Prompt {index + 1} has {len(tokens)} tokens, and the model's context holds {context}. Shorten it."
            )
        if length and not (self.lengths or self.room or self.in_order) and len(tokens) + length > context:
            raise UnmaskError(
                f"A length of {length} is beyond the model's context of {context} tokens. "
                f"Use --length {context - len(tokens)} or less."
            )
        return Input(index, tokens, first, source, text=prompt)

    def _tokenize_prompt(self, prompt: str) -> tuple[list[int], Slot]:
        """Return the token ids after position 0, and the class of tokens that may follow them."""
        tokenizer = self.sampler.tokenizer
        if isinstance(prompt, TokenPrompt) and (prompt.token_ids or prompt):
            return prompt.token_ids, Slot.ANY
        if prompt[-1:].strip():  # Any token may follow a prompt that does not end in whitespace.
            return tokenizer.encode(prompt), Slot.ANY
        text, token_class = seam(prompt, tokenizer)
        return tokenizer.encode(text) if text else [], token_class

    def results(self, inputs: Iterable[Input], watch: Watcher | None = None) -> Iterator[Result]:
        """In input order, holding only a group of inputs at a time."""
        drafts = (self.request.candidates or 1) * self.options.length_beam
        jobs = ((prompt_input, sample) for prompt_input in inputs for sample in range(self.request.n))
        for group in groups(jobs, max(1, GROUP_ROWS // drafts)):
            odds = self.length_odds([prompt_input for prompt_input, _ in group])
            laid = [
                (job, candidate, prompt_input, row)
                for job, (prompt_input, sample) in enumerate(group)
                for candidate in range(self.request.candidates or 1)
                for row in self._rows(prompt_input, sample, candidate, odds.get(prompt_input.index))
            ]
            rows = [row for *_, row in laid]
            written = write(self.sampler, rows, self.options, watch)
            if not self.options.left_to_right:
                written = revise(self.sampler, rows, written, self.options, watch)
            written = [self._new_part(row, done) for row, done in zip(rows, written, strict=True)]
            if self.in_order:
                written = self._carried_on([prompt_input for _, _, prompt_input, _ in laid], rows, written, watch)
            for job, outcomes in groupby(zip(laid, written, strict=True), lambda outcome: outcome[0][0]):
                beams = groupby(outcomes, lambda outcome: outcome[0][1])
                prompt_input = group[job][0]
                likeliest = (
                    _likeliest([(row, done) for (*_, row), done in beam], prompt_input, odds.get(prompt_input.index))
                    for _, beam in beams
                )
                chosen = self._choose([self._candidate(prompt_input, row, done) for row, done in likeliest])
                result = Result(prompt_input.index, chosen.text, chosen.calls, finish_reason=chosen.finish_reason)
                yield result.traced(chosen.trace)

    def length_odds(self, inputs: Sequence[Input]) -> dict[int, NDArray[np.float64]]:
        if not self.lengths or self.options.left_to_right:
            return {}
        distinct = {one.index: one for one in inputs}
        prompts, sources = [one.prompt for one in distinct.values()], [one.source for one in distinct.values()]
        return dict(zip(distinct, self.lengths.after(prompts, sources, self.sampler.tokenizer.specials), strict=True))

    def room_for(self, one: Input) -> int:
        """How many tokens a text that is written in parallel can have, with its prompt and any end token."""
        if not self.room:
            return self.sampler.context
        room = int(self.room.after(torch.tensor(len(one.source or ()))))
        return max(room, len(one.prompt) + room // 4 + 1)

    def totals(self, odds: NDArray[np.float64], limit: int, rng: np.random.Generator) -> list[int]:
        """The lengths to write at: one that is drawn, or the likeliest."""
        options = self.options
        if options.length_beam > 1 or (self.lengths and self.lengths.for_pairs and options.temperature < GREEDY_BELOW):
            return likeliest_lengths(odds, limit, options.length_beam)
        return [draw_length(odds, limit, rng)]

    def _rows(self, one: Input, sample: int, candidate: int, odds: NDArray[np.float64] | None) -> list[Row]:
        """One candidate's rows: several under a length beam."""
        context, known = self.sampler.context, len(one.prompt)
        key = (one.index, sample, candidate) if candidate else (one.index, sample)
        row = Row(self.request.rng(*key), source=one.source, owner=(one.index, sample))
        limit = min(
            context, known + (self.request.length or (context if self.lengths or self.room else DEFAULT_LENGTH))
        )
        if odds is None:
            limit = limit if self.in_order else min(limit, self.room_for(one))
            total = self._to_block_end(limit + 1) - 1
            return [self._laid(row, one, total, limit, self._inner, closed=not (self.room or self.in_order))]
        totals = [max(total, known) for total in self.totals(odds, limit, row.rng)]
        rows = [replace(row, rng=self.request.rng(*key, 0, n)) if n else row for n in range(len(totals))]
        return [
            self._laid(row, one, total, limit, Slot.ANY, total <= context)
            for row, total in zip(rows, totals, strict=True)
        ]

    def _laid(self, empty: Row, prompt_input: Input, total: int, limit: int, inner: Slot, closed: bool) -> Row:
        specials, settles = self.sampler.tokenizer.specials, prompt_input.first if self._never_takes_back else None
        row = replace(empty, tokens=[], slots=[], original=prompt_input.original, settles=settles)
        first_token_id = (
            prompt_input.text.first_token_id if isinstance(prompt_input.text, TokenPrompt) else specials.start
        )
        row.add([first_token_id, *prompt_input.prompt])
        # A text cut short by the limit keeps the rest of its masks, so the part written is a true beginning.
        places = range(len(prompt_input.prompt), min(total, self.sampler.context))
        slots = [inner if place < limit else Slot.GIVEN for place in places]
        if slots and (first_slot := self._get_first_slot(prompt_input)):
            slots[0] = first_slot
        row.add([specials.mask] * len(slots), slots)
        row.add([specials.end] * closed)
        return row

    def _get_first_slot(self, prompt_input: Input) -> Slot | None:
        """Return the class of the first generated token, or None if the prompt does not restrict it."""
        return None if prompt_input.first in (Slot.ANY, Slot.UNSPACED) else prompt_input.first

    def _has_stop_token(self, token_ids: Sequence[int]) -> bool:
        return bool(token_ids) and token_ids[-1] in self.sampler.stop_token_ids

    def _to_block_end(self, width: int) -> int:
        return width + -width % (self.sampler.block or 1)

    def _new_part(self, row: Row, done: Written) -> Written:
        """What was written into the row, up to and with its end token."""
        positions = [position for position, slot in enumerate(row.slots) if slot]
        start = min(positions, default=0)
        stop_token_ids = self.sampler.stop_token_ids
        stops = (position + 1 for position in positions if done.tokens[position] in stop_token_ids)
        return done.part(slice(start, next(stops, start + len(positions))))

    def _carried_on(
        self, inputs: list[Input], rows: list[Row], written: list[Written], watch: Watcher | None
    ) -> list[Written]:
        """Where `length` asks for more than the context holds, go on in new rows that begin with the last half."""
        specials, context, length = self.sampler.tokenizer.specials, self.sampler.context, self.request.length or 0
        while unfinished := [
            index
            for index, done in enumerate(written)
            if len(done.tokens) < length and not self._has_stop_token(done.tokens)
        ]:
            further = [replace(rows[index], tokens=[], slots=[], original=None, settles=None) for index in unfinished]
            for index, row in zip(unfinished, further, strict=True):
                # As in training, only running text has a start token before a row from its middle.
                tail = (inputs[index].prompt + written[index].tokens)[-(context // 2) :]
                row.add([specials.start] * (not self.room) + tail)
                count = min(length - len(written[index].tokens), context - len(tail))
                row.add([specials.mask] * count, [self._inner] * count)
                row.add([specials.mask] * (min(self._to_block_end(len(row.tokens)), context) - len(row.tokens)))
            for index, row, done in zip(
                unfinished, further, write(self.sampler, further, self.options, watch), strict=True
            ):
                written[index] = written[index].followed_by(self._new_part(row, done), specials.pad)
        return written

    def _candidate(self, prompt_input: Input, row: Row, done: Written) -> _Candidate:
        tokenizer, specials = self.sampler.tokenizer, self.sampler.tokenizer.specials
        tokens = done.tokens
        has_stop_token = self._has_stop_token(tokens)
        if has_stop_token and not tokenizer.pieces[tokens[-1]]:  # An ordinary token stays, as in transformers.
            tokens = tokens[:-1]
        is_whole = has_stop_token or (
            self.lengths and row.tokens[-1] == specials.end and row.tokens.count(specials.mask) == len(tokens)
        )

        def film() -> list[Still]:
            return stills_between(
                [prompt_input.text, ""], [blank_stills(tokenizer, done.trail, done.log_probs, prompt_input.first)]
            )

        text = text_from(prompt_input.first, tokens, tokenizer)
        trace = Trace(film, len(tokens))
        return _Candidate(text, fmean(done.log_probs or [0]), done.calls, trace, "stop" if is_whole else "length")

    def _choose(self, pool: list[_Candidate]) -> _Candidate:
        if self.options.select == "score" or len(pool) == 1:
            return max(pool, key=lambda candidate: candidate.score)
        agreement = consensus([candidate.text for candidate in pool])
        return max(zip(agreement, pool, strict=True), key=lambda pair: (round(pair[0], 9), pair[1].score))[1]


def _likeliest(beam: list[tuple[Row, Written]], one: Input, odds: NDArray[np.float64] | None) -> tuple[Row, Written]:
    """By mean log probability, with the length's: a denoiser can be just as sure of itself at a wrong length."""
    if odds is None:
        return beam[0]

    def score(done: Written) -> float:
        length = math.log(odds[len(one.prompt) + len(done.tokens)] + 1e-30)
        return (sum(done.log_probs) + length) / max(1, len(done.tokens))

    return max(beam, key=lambda outcome: score(outcome[1]))
