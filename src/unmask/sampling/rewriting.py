"""Rewriting: choose some words of a text, make blanks of them, and fill those. The rest comes back byte for byte."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from unmask.data.tokenizer import Tokenizer
from unmask.errors import UnmaskError
from unmask.sampling.doubts import read_words
from unmask.sampling.drafting import Key
from unmask.sampling.filling import Filler
from unmask.sampling.film import Piece, Trace
from unmask.sampling.generation import Generation, Input
from unmask.sampling.results import Result
from unmask.sampling.runner import groups
from unmask.text.passages import Passage, Span
from unmask.text.template import Blank
from unmask.text.words import WORD, Phrases

DEFAULT_STRENGTH, GROUP_TEXTS, LONGEST_RUN = 0.3, 64, 24
# Noise on the words' doubts, in nats, at full strength. Near 0 there is next to none.
CHANCE_NATS = 20
CLEANSINGS = 8

# A span, and how many words it has.
Run = tuple[Span, int]


@dataclass(frozen=True)
class Edited:
    passage: Passage
    calls: int
    trace: Trace

    @classmethod
    def of(cls, passage: Passage) -> "Edited":
        """After the pass that reads it."""
        return cls(passage, 1, Trace(lambda: [[Piece(passage.text)]], 0))

    def changed(self, passage: Passage, calls: int, trace: Trace) -> "Edited":
        return Edited(passage, self.calls + calls, self.trace.then(trace))

    def result(self, index: int) -> Result:
        return Result(index, self.passage.text, self.calls).traced(self.trace)


def _runs(passage: Passage, words: list[Span], chosen: Iterable[int]) -> list[Run]:
    """Chosen words that are side by side on a line make one span, which has so many of them."""
    runs: list[Run] = []
    last = -2
    for index in sorted(chosen):
        start, stop = words[index]
        between = (runs[-1][0][1] if runs else 0, start)
        if (
            index == last + 1
            and runs[-1][1] < LONGEST_RUN
            and passage.is_free(between)
            and passage.text[slice(*between)].isprintable()
        ):
            runs[-1] = (runs[-1][0][0], stop), runs[-1][1] + 1
        else:
            runs.append(((start, stop), 1))
        last = index
    return runs


def blank_for(text: str, words: int, tokenizer: Tokenizer) -> Blank:
    if words == 1 and WORD.fullmatch(text) and text.isascii():
        return Blank((1, 1), in_words=True)
    tokens = len(tokenizer.encode(f" {text}" if tokenizer.spaces_lead_words else text))
    return Blank((max(1, min(words, tokens - 1)), tokens + 1))


def _edited(filler: Filler, edits: Mapping[Key, tuple[Edited, list[Run]]]) -> dict[Key, Edited]:
    """Each passage with its runs written anew."""
    tokenizer, keys = filler.constraints.tokenizer, [key for key, (_, runs) in edits.items() if runs]
    spans = {key: [span for span, _ in edits[key][1]] for key in keys}
    templates = [
        passage.template(spans[key], [blank_for(passage.text[slice(*span)], count, tokenizer) for span, count in runs])
        for key in keys
        for passage, runs in [(edits[key][0].passage, edits[key][1])]
    ]
    edited = {key: one for key, (one, _) in edits.items()}
    for key, filled in zip(
        keys, replace(filler, drafter=filler.drafter.asking(n=1)).results(templates, keys), strict=True
    ):
        passage = edited[key].passage.with_spans(spans[key], filled.blanks)
        edited[key] = edited[key].changed(passage, filled.calls, filled.trace)
    return edited


def refuse_kept_bans(texts: Sequence[Passage], banned: Phrases) -> None:
    for passage in texts:
        for span in banned.spans(passage.text):
            if not passage.is_free(span):
                raise UnmaskError(
                    f"The constraints contradict each other: '{passage.text[slice(*span)]}' is kept, and banned."
                )


def cleansed(filler: Filler, texts: Mapping[Key, Edited]) -> dict[Key, Edited]:
    """Without a banned phrase anywhere, whether it was there before or arose at a seam."""
    clean, banned = dict(texts), filler.constraints.banned
    for turn in range(CLEANSINGS + 1):
        found = {key: spans for key, one in clean.items() if (spans := banned.spans(one.passage.text))}
        if not found:
            return clean
        edits = {
            (*key, 0, 0, 0, 2, turn): (clean[key], _free_runs(clean[key].passage, spans))
            for key, spans in found.items()
        }
        clean |= zip(found, _edited(filler, edits).values(), strict=True)
    raise UnmaskError("A banned phrase kept coming back. Ban or keep less.")


def _free_runs(passage: Passage, spans: list[Span]) -> list[Run]:
    """For each span: all of it, or where some is kept, the words of it that are not."""
    parts = (
        [span] if passage.is_free(span) else [word.span() for word in WORD.finditer(passage.text, *span)]
        for span in spans
    )
    return [(span, len(passage.text[slice(*span)].split())) for own in parts for span in own if passage.is_free(span)]


def rewritten(filler: Filler, texts: Sequence[Passage], strength: float | None) -> Iterator[Result]:
    """The share `strength` of the words goes, the most doubtful first."""
    request, strength = filler.drafter.request, DEFAULT_STRENGTH if strength is None else strength
    for group in groups(enumerate(texts), max(1, GROUP_TEXTS // request.n)):
        words, edits = [passage.words for _, passage in group], dict[Key, tuple[Edited, list[Run]]]()
        readings = read_words(filler.drafter.sampler, [passage.text for _, passage in group], words, filler.source)
        for (index, passage), own, reading in zip(group, words, readings, strict=True):
            free = [word for word, span in enumerate(own) if passage.is_free(span)]
            for sample in range(request.n):
                noise = CHANCE_NATS * strength**2 * request.rng(index, sample, 0, 0, 0, 1).gumbel(size=len(free))
                ranked = [free[rank] for rank in np.argsort(-reading.doubts[free] - noise)]
                chosen = ranked[: math.ceil(strength * len(free) - 1e-9)]
                edits[index, sample] = Edited.of(passage), _runs(passage, own, chosen)
        yield from (one.result(key[0]) for key, one in cleansed(filler, _edited(filler, edits)).items())


def originals(job: Generation, texts: Sequence[Passage], source: Sequence[int] | None) -> list[Input]:
    """For a model of latents, which encodes each text and writes all of it again."""
    if any(passage.kept for passage in texts):
        raise UnmaskError("This model writes whole texts from a latent, so it takes no --keep.")
    rows = job.sampler.tokenizer.encode_batch([passage.text for passage in texts])
    for number, row in enumerate(rows, 1):
        if not 0 < len(row) <= job.sampler.context:
            raise UnmaskError(
                f"Input {number} has {len(row)} tokens, and the model encodes 1 to {job.sampler.context}."
            )
    return [replace(job.input(index, "", source), original=row) for index, row in enumerate(rows)]
