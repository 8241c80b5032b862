"""Words and phrases in a text."""

import re
from collections.abc import Callable, Sequence

import regex

# These scripts put no spaces between words, so each of their characters counts as one.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]"
WORD = regex.compile(rf"{LETTER}+(?:['’]{LETTER}+)*|[{UNSPACED}]", regex.V1)
RUN = regex.compile(f"{LETTER}+", regex.V1)
EDGE = rf"(?:(?<!{LETTER})|(?!{LETTER}))"


def is_letter(character: str) -> bool:
    """Whether a word would go on through it."""
    return bool(regex.fullmatch(LETTER, character, regex.V1))


def _build_phrase_pattern(phrase: str, escape: Callable[[str], str]) -> str:
    return r"\s+".join(map(escape, phrase.split()))


def holds(text: str, phrase: str) -> bool:
    """Whether the phrase is there as whole words, spelt just so."""
    return bool(regex.search(f"{EDGE}{regex.escape(phrase)}{EDGE}", text, regex.V1))


def build_containment_pattern(phrases: Sequence[str], *, is_exact: bool) -> str:
    """Return a pattern of the texts with one of `phrases`: as `holds` finds it if `is_exact`, else as `Phrases`.

    An automaton has no lookaround, so the phrases are grouped by which of their ends need a word boundary.
    """
    groups: dict[tuple[bool, bool], list[str]] = {}
    for phrase in phrases:
        pattern = re.escape(phrase) if is_exact else _build_phrase_pattern(phrase, re.escape)
        groups.setdefault((is_letter(phrase[0]), is_letter(phrase[-1])), []).append(pattern)
    separator = "[^a-zA-Z0-9]"
    branches = []
    for (starts_with_letter, ends_with_letter), patterns in groups.items():
        prefix = f"(?:.*{separator})?" if starts_with_letter else ".*"
        suffix = f"(?:{separator}.*)?" if ends_with_letter else ".*"
        branches.append(f"{prefix}(?:{'|'.join(patterns)}){suffix}")
    return ("(?s)" if is_exact else "(?is)") + "|".join(branches)


class Phrases:
    """Finds them as whole words, in any case and with any white space between their words."""

    def __init__(self, phrases: Sequence[str]) -> None:
        self._by_first_word: dict[str, list[str]] = {}
        for phrase in phrases:
            self._by_first_word.setdefault(next(iter(RUN.findall(phrase.casefold())), ""), []).append(phrase)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Only the phrases whose first word is in the text are looked for, so a long list costs little."""
        words = {"", *RUN.findall(text.casefold())} if self._by_first_word else ()
        phrases = sorted(
            (one for word in words for one in self._by_first_word.get(word, ())), key=lambda one: (-len(one), one)
        )
        if not phrases:
            return []
        choices = "|".join(_build_phrase_pattern(phrase, regex.escape) for phrase in phrases)
        return [
            match.span() for match in regex.finditer(f"{EDGE}(?:{choices}){EDGE}", text, regex.V1 | regex.IGNORECASE)
        ]

    def are_in(self, text: str) -> bool:
        return bool(self.spans(text))
