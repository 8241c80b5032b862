"""Automata of JSON strings. The keywords constrain the decoded content, which is then quoted and escaped."""

import re
from collections.abc import Iterator, Sequence

from unmask.constraints.automata import EMPTY, MAX_STATES, Automaton, SizeLimitError, build_automaton, get_mask
from unmask.constraints.regular_expressions import compile_regex
from unmask.constraints.schema_alternatives import Alternative, ExclusionError
from unmask.constraints.string_formats import FORMAT_PATTERNS
from unmask.errors import UnmaskError

# Each character has one spelling, so two JSON strings are equal only if their texts are.
ESCAPE_MASKS = {
    get_mask(character): get_mask(letter) for character, letter in zip('"\\\b\f\n\r\t', '"\\bfnrt', strict=True)
}
# U+FEFF is left out because it is white space to ECMA-262 and not to Python.
UNESCAPED_CHARACTER = r'[^"\\\x00-\x1f\x7f-\x9f\ufeff]'


def build_string(
    alternative: Alternative, excluded: Sequence[Alternative], alphabet: str, max_optional_length: int | None
) -> Automaton:
    """Build the strings of `alternative` that match none of `excluded`.

    Where there is a `maxLength`, strings have at most `max_optional_length` characters more than the shortest.
    """
    content = _build_any_text(alphabet)
    for name in alternative.get_values("format"):
        if name not in FORMAT_PATTERNS:
            raise UnmaskError(f"The schema's 'format' {name!r:.60} is not supported. Remove it, or use 'pattern'.")
        content &= compile_regex(FORMAT_PATTERNS[name], alphabet)
    for pattern in alternative.get_values("pattern"):
        content &= compile_regex(pattern, alphabet, "both", search=True)
    for other in excluded:
        content -= _build_excluded_content(other, content, alphabet)
    min_length, max_length = alternative.get_count_range("Length")
    content = _limit_length(content, min_length, None)
    if max_length is not None and max_optional_length is not None:
        max_length = min(max_length, _compute_min_length(content) + max_optional_length)
    return _quote_content(_limit_length(content, 0, max_length), alphabet)


def _build_any_text(alphabet: str) -> Automaton:
    return compile_regex("(?s).*", alphabet)


def _build_excluded_content(other: Alternative, content: Automaton, alphabet: str) -> Automaton:
    """Build a superset of the part of `content` that `other` allows."""
    if (literals := other.get_literals()) is not None:
        escaped = [re.escape(value) for value in literals if isinstance(value, str)]
        content &= compile_regex("|".join(escaped), alphabet) if escaped else EMPTY
    for pattern in other.get_values("pattern"):
        # In Python, $ also matches before a final newline.
        content -= (
            content - compile_regex(pattern, alphabet, "either", search=True) - compile_regex("(?s).*\n", alphabet)
        )
    content = _limit_length(content, *other.get_count_range("Length"))
    if other.get_values("format") and not content.is_empty:
        raise ExclusionError  # the format patterns are subsets, so they cannot show that a string is invalid
    return content


def _limit_length(content: Automaton, min_length: int, max_length: int | None) -> Automaton:
    if min_length > MAX_STATES:
        raise SizeLimitError

    def get_edges(state: tuple[int, int]) -> list[tuple[tuple[int, int], int]]:
        content_state, length = state
        if length == max_length:
            return []
        if length > MAX_STATES:
            raise SizeLimitError
        next_length = min(length + 1, min_length) if max_length is None else length + 1
        return [((target, next_length), mask) for target, mask in content.transitions[content_state].items()]

    return build_automaton((0, 0), get_edges, lambda state: content.accepting[state[0]] and state[1] >= min_length)


def _compute_min_length(content: Automaton) -> int:
    states = {0}
    length = 0
    while states and not any(content.accepting[state] for state in states):
        states = {target for state in states for target in content.transitions[state]}
        length += 1
    return length


def _quote_content(content: Automaton, alphabet: str) -> Automaton:
    [unescaped_mask] = compile_regex(UNESCAPED_CHARACTER, alphabet).transitions[0].values()
    quote_mask = get_mask('"')
    backslash_mask = get_mask("\\")

    def get_edges(state: tuple[str, int]) -> Iterator[tuple[tuple[str, int], int]]:
        phase, content_state = state
        if phase == "start":
            yield ("content", 0), quote_mask
        elif phase == "content":
            yield ("escape", content_state), backslash_mask
            if content.accepting[content_state]:
                yield ("end", 0), quote_mask
            for target, mask in content.transitions[content_state].items():
                yield ("content", target), mask & unescaped_mask
        elif phase == "escape":
            for target, mask in content.transitions[content_state].items():
                yield ("content", target), sum(letter for character, letter in ESCAPE_MASKS.items() if character & mask)

    start: tuple[str, int] = ("start", 0)
    return build_automaton(start, get_edges, lambda state: state[0] == "end")
