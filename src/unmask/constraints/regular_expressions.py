"""Compiles Python's regular expressions to automata.

The syntax tree and the character classes come from `re` itself, so an automaton accepts exactly what `re` matches.
"""

import re
from functools import cache
from re import _compiler, _constants, _parser  # type: ignore[attr-defined]
from typing import Any, Literal

from unmask.constraints.automata import Automaton, get_mask
from unmask.constraints.nfa import NFA
from unmask.errors import UnmaskError, first_line

# JSON Schema specifies ECMA-262, in which \d, \s and \w are mostly ASCII, but Python's validators use `re`.
# A character class holds what it holds in Python, in "both" dialects, or in "either" dialect.
Dialect = Literal["python", "both", "either"]

CHARACTER_OPCODES = (_constants.LITERAL, _constants.NOT_LITERAL, _constants.IN, _constants.ANY)
START_ANCHORS = (_constants.AT_BEGINNING, _constants.AT_BEGINNING_STRING)
END_ANCHORS = (_constants.AT_END, _constants.AT_END_STRING)


def validate_regex(pattern: str) -> None:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, ValueError) as error:
        raise UnmaskError(f"The pattern {pattern!r:.60} is not a regular expression: {first_line(error)}.") from None


@cache
def compile_regex(pattern: str, alphabet: str, dialect: Dialect = "python", *, search: bool = False) -> Automaton:
    """Compile the texts over `alphabet` that `re.fullmatch` accepts, or with `search` those that `re.search` does."""
    validate_regex(pattern)
    tree = _parser.parse(pattern)
    builder = _RegexBuilder(alphabet, dialect)
    state = builder.append_any_text(0) if search else 0
    state = builder.append_sequence(state, tree, tree.state.flags)
    return builder.nfa.determinize(builder.append_any_text(state) if search else state)


class _RegexBuilder:
    """Thompson's construction. Each `append_*` method returns the state at the end of the path that it adds."""

    def __init__(self, alphabet: str, dialect: Dialect) -> None:
        self.nfa = NFA()
        self._alphabet = alphabet
        self._dialect = dialect
        self._masks: dict[str, int] = {}

    def append_any_text(self, source: int) -> int:
        return self.append_sequence(source, _parser.parse(".*"), re.DOTALL)

    def append_sequence(self, state: int, nodes: Any, flags: int) -> int:
        for opcode, argument in nodes:
            state = self._append_node(state, opcode, argument, flags)
        return state

    def _append_node(self, source: int, opcode: Any, argument: Any, flags: int) -> int:
        if opcode in CHARACTER_OPCODES:
            key = repr((opcode, argument, flags))
            if key not in self._masks:
                self._masks[key] = self._compute_mask(opcode, argument, flags)
            return self.nfa.append_mask(source, self._masks[key])
        if opcode is _constants.BRANCH:
            return self.nfa.add_state(*[self.append_sequence(source, branch, flags) for branch in argument[1]])
        if opcode is _constants.SUBPATTERN:
            _, added_flags, removed_flags, nodes = argument
            return self.append_sequence(source, nodes, _compiler._combine_flags(flags, added_flags, removed_flags))
        if opcode in (_constants.MAX_REPEAT, _constants.MIN_REPEAT):
            min_count, max_count, nodes = argument
            return self._append_repeat(source, min_count, max_count, nodes, flags)
        if opcode is _constants.AT and argument in START_ANCHORS + END_ANCHORS and not flags & re.MULTILINE:
            return self.nfa.append_anchor(source, is_start=argument in START_ANCHORS)
        raise UnmaskError(
            "A pattern cannot contain lookaround, a back-reference, \\b, an atomic group, a possessive quantifier "
            "or a multiline anchor."
        )

    def _append_repeat(self, state: int, min_count: int, max_count: int, nodes: Any, flags: int) -> int:
        is_unbounded = max_count == _constants.MAXREPEAT
        exits = []
        for count in range(max(min_count, 1) if is_unbounded else max_count):
            if count >= min_count:
                exits.append(state)
            body_start = self.nfa.add_state(state)
            state = self.append_sequence(body_start, nodes, flags)
        if is_unbounded:
            self.nfa.add_epsilon_edge(state, body_start)
        return self.nfa.add_state(state, *exits)

    def _compute_mask(self, opcode: Any, argument: Any, flags: int) -> int:
        mask = self._match_alphabet(opcode, argument, flags)
        if self._dialect == "python":
            return mask
        ecma_mask = self._match_alphabet(opcode, argument, flags & ~re.UNICODE | re.ASCII)
        if opcode is _constants.ANY and not flags & re.DOTALL:
            ecma_mask &= ~get_mask("\r\u2028\u2029", self._alphabet)
        return mask & ecma_mask if self._dialect == "both" else mask | ecma_mask

    def _match_alphabet(self, opcode: Any, argument: Any, flags: int) -> int:
        character_class = _compiler.compile(_parser.SubPattern(_parser.State(), [(opcode, argument)]), flags)
        return sum(1 << match.start() for match in character_class.finditer(self._alphabet))
