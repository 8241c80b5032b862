"""Concatenation, union and repetition of automata, through a nondeterministic automaton."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from unmask.constraints.automata import Automaton, SizeLimitError, build_automaton

MAX_NFA_STATES = 200_000


class NFA:
    """An NFA under construction. It starts in state 0, which must have no incoming edge.

    Each `append_*` method adds a path from `source` and returns the state at its end.
    """

    def __init__(self) -> None:
        self._edges: list[list[tuple[int, int]]] = [[]]
        self._epsilon_edges: dict[int, list[int]] = defaultdict(list)
        self._start_anchors: dict[int, list[int]] = defaultdict(list)
        self._end_anchors: dict[int, list[int]] = defaultdict(list)

    def add_state(self, *sources: int) -> int:
        """Add a state with an epsilon edge from each of `sources`."""
        state = len(self._edges)
        if state > MAX_NFA_STATES:
            raise SizeLimitError
        self._edges.append([])
        for source in sources:
            self.add_epsilon_edge(source, state)
        return state

    def add_epsilon_edge(self, source: int, target: int) -> None:
        self._epsilon_edges[source].append(target)

    def append_mask(self, source: int, mask: int) -> int:
        target = self.add_state()
        self._edges[source].append((target, mask))
        return target

    def append_anchor(self, source: int, *, is_start: bool) -> int:
        """Add an epsilon edge that can be taken only at the start of the text, or only at its end."""
        target = self.add_state()
        anchors = self._start_anchors if is_start else self._end_anchors
        anchors[source].append(target)
        return target

    def append_automaton(self, source: int, automaton: Automaton) -> int:
        offset = self.add_state(source)
        self._edges[offset:] = [
            [(offset + target, mask) for target, mask in row.items()] for row in automaton.transitions
        ]
        return self.add_state(*(offset + state for state, accepts in enumerate(automaton.accepting) if accepts))

    def determinize(self, *final_states: int) -> Automaton:
        """Return the minimal DFA of the paths from state 0 to any of `final_states`, by subset construction."""
        finals = set(final_states)

        @cache
        def get_epsilon_closure(states: tuple[int, ...]) -> frozenset[int]:
            return _compute_closure(states, self._epsilon_edges)

        def get_edges(states: frozenset[int]) -> list[tuple[frozenset[int], int]]:
            targets_by_mask: dict[int, list[int]] = defaultdict(list)
            for state in states:
                for target, mask in self._edges[state]:
                    targets_by_mask[mask].append(target)
            return [(get_epsilon_closure(targets), mask) for mask, targets in _split_masks(targets_by_mask)]

        def is_accepting(states: frozenset[int]) -> bool:
            if self._end_anchors:
                start_anchors = self._start_anchors if 0 in states else {}
                states = _compute_closure(states, self._epsilon_edges, self._end_anchors, start_anchors)
            return not finals.isdisjoint(states)

        start = _compute_closure([0], self._epsilon_edges, self._start_anchors)
        return build_automaton(start, get_edges, is_accepting)


def _compute_closure(states: Iterable[int], *graphs: dict[int, list[int]]) -> frozenset[int]:
    reached = set(states)
    pending = list(reached)
    while pending:
        state = pending.pop()
        for graph in graphs:
            for target in graph.get(state, ()):
                if target not in reached:
                    reached.add(target)
                    pending.append(target)
    return frozenset(reached)


def _split_masks(targets_by_mask: dict[int, list[int]]) -> list[tuple[int, tuple[int, ...]]]:
    """Split overlapping masks into disjoint ones, each with the targets of all the masks that contain it."""
    disjoint: list[tuple[int, tuple[int, ...]]] = []
    for mask, targets in targets_by_mask.items():
        for index, (other_mask, other_targets) in enumerate(disjoint):
            if overlap := mask & other_mask:
                disjoint[index] = (overlap, (*other_targets, *targets))
                mask &= ~overlap
                if overlap != other_mask:
                    disjoint.append((other_mask & ~overlap, other_targets))
        if mask:
            disjoint.append((mask, tuple(targets)))
    return disjoint


def build_union(automata: Iterable[Automaton]) -> Automaton:
    nonempty = [automaton for automaton in automata if not automaton.is_empty]
    if len(nonempty) == 1:
        return nonempty[0]
    nfa = NFA()
    return nfa.determinize(*[nfa.append_automaton(0, automaton) for automaton in nonempty])
