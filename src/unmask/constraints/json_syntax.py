"""Automata of JSON literals, arrays and objects, with at most one space between tokens."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from unmask.constraints.automata import Automaton, get_mask
from unmask.constraints.nfa import NFA


@dataclass(frozen=True)
class Member:
    """An item of an array, or with a `key` a property of an object."""

    value: Automaton
    key: Automaton | None = None
    is_optional: bool = False
    """Whether the next member can follow without this one."""


def build_literals(values: Iterable[Any], alphabet: str) -> Automaton:
    nfa = NFA()
    final_states = []
    for value in values:
        state = 0
        # JSON escapes control characters, so a newline can mark where a space is allowed.
        for character in json.dumps(value, ensure_ascii=False, indent=0, separators=("\n,", "\n:\n")):
            if character == "\n":
                state = _append_optional_space(nfa, state)
            else:
                state = nfa.append_mask(state, get_mask(character, alphabet))
        final_states.append(state)
    return nfa.determinize(*final_states)


def build_container(
    brackets: str,
    members: Sequence[Member],
    repeated: Member,
    *,
    required_length: int,
    min_count: int,
    max_count: int | None,
) -> Automaton:
    """Build the arrays or objects that have `members` in order, followed by any number of `repeated`.

    Args:
        brackets: "[]" or "{}".
        required_length: The container cannot end before this index of `members`.
        min_count: Minimum number of members present.
        max_count: Maximum number of members present, or None for no limit.
    """
    nfa = NFA()
    # Without a maximum, counts from here on are equivalent, and share their states.
    last_count = max(min_count, 1) if max_count is None else max_count

    def append_member(states_by_count: dict[int, int], member: Member) -> dict[int, int]:
        entries: dict[int, list[int]] = {}
        for count, state in states_by_count.items():
            if count != max_count and not member.value.is_empty:
                entry = _append_token(nfa, state, ",") if count else state
                entries.setdefault(min(count + 1, last_count), []).append(entry)
        return {count: _append_member(nfa, nfa.add_state(*states), member) for count, states in entries.items()}

    states_by_count = {0: _append_token(nfa, 0, brackets[0])}
    exits: list[tuple[int, int]] = []
    for index, member in enumerate(members):
        if index >= required_length:
            exits += states_by_count.items()
        next_states = append_member(states_by_count, member)
        if member.is_optional:
            for count, state in states_by_count.items():
                next_states[count] = nfa.add_state(state, next_states.get(count, state))
        states_by_count = next_states
    while states_by_count:
        exits += states_by_count.items()
        if max_count is None and list(states_by_count) == [last_count]:
            loop_start = nfa.add_state(states_by_count[last_count])
            for state in append_member({last_count: loop_start}, repeated).values():
                nfa.add_epsilon_edge(state, loop_start)
            exits.append((last_count, loop_start))
            break
        states_by_count = append_member(states_by_count, repeated)
    before_bracket = nfa.add_state(*(state for count, state in exits if count >= min_count))
    return nfa.determinize(nfa.append_mask(before_bracket, get_mask(brackets[1])))


def _append_member(nfa: NFA, state: int, member: Member) -> int:
    if member.key is not None:
        state = _append_optional_space(nfa, nfa.append_automaton(state, member.key))
        state = _append_token(nfa, state, ":")
    return _append_optional_space(nfa, nfa.append_automaton(state, member.value))


def _append_token(nfa: NFA, source: int, character: str) -> int:
    return _append_optional_space(nfa, nfa.append_mask(source, get_mask(character)))


def _append_optional_space(nfa: NFA, source: int) -> int:
    return nfa.add_state(source, nfa.append_mask(source, get_mask(" ")))
