"""Finite automata whose transitions are labelled with sets of characters.

A set of characters is a bit mask over an alphabet: a string of distinct characters that starts with all of ASCII. So
the cost of an operation depends little on the size of the alphabet, and bit `ord(c)` is the ASCII character `c`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from unmask.errors import UnmaskError

MAX_STATES = 4096
MAX_INTERMEDIATE_STATES = 50_000

State = TypeVar("State", bound=Hashable)


class SizeLimitError(UnmaskError):
    """An automaton exceeds a size limit. A smaller language may still fit."""

    def __init__(self, message: str = f"The automaton would have over {MAX_STATES:,} states.") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class Automaton:
    """A minimal DFA that starts in state 0. Equal languages have equal automata."""

    transitions: list[dict[int, int]]
    """For each state, a character mask for each target state. Any other character is rejected."""
    accepting: list[bool]

    @property
    def is_empty(self) -> bool:
        return not any(self.accepting)

    def __and__(self, other: "Automaton") -> "Automaton":
        return self._build_product(other, is_difference=False)

    def __sub__(self, other: "Automaton") -> "Automaton":
        return self._build_product(other, is_difference=True)

    def _build_product(self, other: "Automaton", *, is_difference: bool) -> "Automaton":
        # Index -1 is the state in which `other` has rejected the text.
        other_transitions = [*other.transitions, {}]
        other_accepting = [*other.accepting, False]

        def get_edges(pair: tuple[int, int]) -> Iterator[tuple[tuple[int, int], int]]:
            for target, mask in self.transitions[pair[0]].items():
                for other_target, other_mask in other_transitions[pair[1]].items():
                    yield (target, other_target), mask & other_mask
                    mask &= ~other_mask
                if is_difference:
                    yield (target, -1), mask

        return build_automaton(
            (0, 0), get_edges, lambda pair: self.accepting[pair[0]] and other_accepting[pair[1]] != is_difference
        )


EMPTY = Automaton([{}], [False])


def build_alphabet(characters: Iterable[str]) -> str:
    """Return ASCII and `characters` in code point order, without surrogates."""
    distinct = {*map(chr, range(128)), *characters}
    return "".join(sorted(character for character in distinct if not "\ud800" <= character <= "\udfff"))


def get_mask(characters: str, alphabet: str = build_alphabet("")) -> int:
    """Return the mask of those `characters` that are in `alphabet`."""
    return sum(1 << alphabet.index(character) for character in set(characters) if character in alphabet)


def build_automaton(
    start: State, get_edges: Callable[[State], Iterable[tuple[State, int]]], is_accepting: Callable[[State], bool]
) -> Automaton:
    """Build the minimal DFA of a state machine. `get_edges` returns (target, mask) pairs with disjoint masks."""
    states, transitions = _explore_states(start, get_edges)
    accepting = [is_accepting(state) for state in states]
    block_of = _partition_states(transitions, accepting)
    if 0 not in block_of:
        return EMPTY
    representatives = {block: state for state, block in block_of.items()}

    def get_block_edges(block: int) -> list[tuple[int, int]]:
        masks: dict[int, int] = defaultdict(int)
        for target, mask in transitions[representatives[block]].items():
            if target in block_of:
                masks[block_of[target]] |= mask
        return sorted(masks.items(), key=lambda edge: edge[1])

    blocks, minimal_transitions = _explore_states(block_of[0], get_block_edges)
    if len(blocks) > MAX_STATES:
        raise SizeLimitError
    return Automaton(minimal_transitions, [accepting[representatives[block]] for block in blocks])


def _explore_states(
    start: State, get_edges: Callable[[State], Iterable[tuple[State, int]]]
) -> tuple[list[State], list[dict[int, int]]]:
    """Number the reachable states in breadth-first order."""
    states = [start]
    indices = {start: 0}
    transitions = []
    for state in states:  # grows during the iteration
        row: dict[int, int] = {}
        for target, mask in get_edges(state):
            if mask:
                index = indices.setdefault(target, len(states))
                if index == len(states):
                    states.append(target)
                row[index] = row.get(index, 0) | mask
        transitions.append(row)
        if len(states) > MAX_INTERMEDIATE_STATES:
            raise SizeLimitError
    return states, transitions


def _partition_states(transitions: list[dict[int, int]], accepting: list[bool]) -> dict[int, int]:
    """Map each state that can reach acceptance to its block of equivalent states, by Hopcroft's algorithm."""
    incoming: list[list[tuple[int, int]]] = [[] for _ in transitions]
    for source, row in enumerate(transitions):
        for target, mask in row.items():
            incoming[target].append((source, mask))
    live_states = [state for state, is_accepting in enumerate(accepting) if is_accepting]
    block_of = dict.fromkeys(live_states, 0)
    blocks = [set(live_states), set()]
    for state in live_states:  # grows during the iteration
        for source, _ in incoming[state]:
            if source not in block_of:
                block_of[source] = 1
                blocks[1].add(source)
                live_states.append(source)
    pending = [0, 1]
    while pending:
        masks: dict[int, int] = defaultdict(int)
        for state in blocks[pending.pop()]:
            for source, mask in incoming[state]:
                masks[source] |= mask
        groups: dict[tuple[int, int], set[int]] = defaultdict(set)
        for source, mask in masks.items():
            groups[block_of[source], mask].add(source)
        for group in groups.values():
            block = block_of[next(iter(group))]
            if len(group) < len(blocks[block]):
                blocks[block] -= group
                smaller, blocks[block] = sorted([group, blocks[block]], key=len)
                block_of.update(dict.fromkeys(smaller, len(blocks)))
                pending.append(len(blocks))
                blocks.append(smaller)
    return block_of
