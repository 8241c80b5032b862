"""Hard constraints: what was asked for, and whether a text keeps to it."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from unmask.constraints.schema_document import Schema as Schema
from unmask.constraints.schema_document import SchemaDocument, read_schema
from unmask.data.files import open_text
from unmask.data.tokenizer import Tokenizer
from unmask.data.values import validate_text
from unmask.errors import UnmaskError
from unmask.sampling.options import list_phrases
from unmask.sampling.patterns import TokenAutomaton, compile_token_automaton
from unmask.text.words import Phrases, holds

MAX_INCLUDED, MAX_BANNED, MAX_PHRASE = 32, 20_000, 1000
MAX_PATTERN_CHARACTERS = 100_000
AUTOMATON_BAN_CHARACTERS = 400

File = os.PathLike[str]
PhraseList = str | File | Iterable[str | File]


@dataclass(frozen=True)
class Constraints:
    tokenizer: Tokenizer
    include: tuple[str, ...] = ()
    ban: tuple[str, ...] = ()
    pattern: str | SchemaDocument | None = None
    """The regular expression or schema that each new text must match."""

    def __bool__(self) -> bool:
        return bool(self.include or self.ban or self.pattern)

    @property
    def schema(self) -> SchemaDocument | None:
        return self.pattern if isinstance(self.pattern, SchemaDocument) else None

    @cached_property
    def automaton(self) -> TokenAutomaton | None:
        """It holds the phrases too, but for a long list of bans, which is kept to by writing again."""
        ban = self.ban if sum(map(len, self.ban)) <= AUTOMATON_BAN_CHARACTERS else ()
        return compile_token_automaton(self.pattern, self.include, ban, self.tokenizer) if self.pattern else None

    @cached_property
    def banned(self) -> Phrases:
        return Phrases(self.ban)

    @cached_property
    def banned_tokens(self) -> list[int]:
        """Those that are a banned word and its space. Other spellings are rare, and are caught in the finished text."""
        words = {f" {phrase.casefold()}" for phrase in self.ban} if not self.pattern else ()
        return [
            token for token, piece in enumerate(self.tokenizer.pieces if words else ()) if piece.casefold() in words
        ]

    @cached_property
    def spellings(self) -> list[tuple[list[int], list[int]]]:
        """For each phrase that is to be placed, longest first: its tokens after a space, and without one."""
        placed = [] if self.pattern else sorted(self.include, key=len, reverse=True)
        return [(self.tokenizer.encode(f" {phrase}"), self.tokenizer.encode(phrase)) for phrase in placed]

    @property
    def included_tokens(self) -> int:
        """The fewest that they take. The first may do without a token for its space."""
        spaces = max((len(spaced) - len(bare) for spaced, bare in self.spellings), default=0)
        return sum(len(spaced) for spaced, _ in self.spellings) - max(0, spaces)

    def hold_for(self, fills: Sequence[str]) -> bool:
        """For the new parts of one text."""
        return (
            all(any(holds(fill, phrase) for fill in fills) for phrase in self.include)
            and not any(map(self.banned.are_in, fills if self.ban else ()))
            and all(self.automaton.matches(fill) for fill in fills if self.automaton)
        )


def read_phrases(option_value: PhraseList | None, flag: str, most: int) -> tuple[str, ...]:
    """A path is a file with a phrase on each line."""
    phrases: list[str] = []
    for item in list_phrases(option_value):
        if isinstance(item, os.PathLike):
            with open_text(Path(item)) as lines:
                phrases += filter(str.strip, lines)
        elif isinstance(item, str) and item.strip():
            phrases.append(validate_text(str(item), flag))
        else:
            raise UnmaskError(f"{flag} takes a word or a phrase, not {item!r:.60}.")
    if len(phrases) > most or any(len(phrase) > MAX_PHRASE for phrase in phrases):
        raise UnmaskError(f"{flag} takes at most {most:,} phrases, of {MAX_PHRASE:,} characters each.")
    return tuple(dict.fromkeys(phrase.strip() for phrase in phrases))


def _read_pattern(pattern: str | None, schema: Schema | None) -> str | SchemaDocument | None:
    if pattern is None:
        return None if schema is None else read_schema(schema)
    if schema is not None:
        raise UnmaskError("Give --pattern or --schema, not both.")
    if not (isinstance(pattern, str) and 0 < len(pattern) <= MAX_PATTERN_CHARACTERS):
        raise UnmaskError(f"A pattern is a string of 1 to {MAX_PATTERN_CHARACTERS:,} characters.")
    return validate_text(pattern, "--pattern")


def read_constraints(
    tokenizer: Tokenizer, include: PhraseList | None, ban: PhraseList | None, pattern: str | None, schema: Schema | None
) -> Constraints:
    """Read the constraints, and raise every error that can be detected before generation."""
    source = _read_pattern(pattern, schema)
    phrases = read_phrases(include, "--include", MAX_INCLUDED)
    included = tuple(
        phrase for phrase in phrases if not any(other != phrase and holds(other, phrase) for other in phrases)
    )
    constraints = Constraints(tokenizer, included, read_phrases(ban, "--ban", MAX_BANNED), source)
    for phrase in included:
        for span in constraints.banned.spans(phrase):
            raise UnmaskError(
                f"The constraints contradict each other: '{phrase}' holds the banned '{phrase[slice(*span)]}'."
            )
        if (decoded := tokenizer.decode_after(tokenizer.encode(f" {phrase}")).strip()) != phrase:
            raise UnmaskError(f"The model's tokenizer cannot spell '{phrase}'. It gives '{decoded}'.")
    _ = constraints.automaton  # compile now, so that an invalid pattern or schema fails before a stream starts
    return constraints
