"""Decoding under a regular expression, exactly (Suresh et al. 2025).

A pass gives odds for each position alone. Among the rows of tokens that the automaton accepts, one is drawn in
proportion to the product of those odds, by sums from the end and then draws from the start. Greedily it is Viterbi's.
"""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from unmask.constraints.automata import Automaton
from unmask.constraints.compiler import compile_constraints
from unmask.constraints.schema_document import SchemaDocument
from unmask.data.tokenizer import Tokenizer
from unmask.errors import UnmaskError
from unmask.sampling.draw import draw, filtered
from unmask.sampling.options import GREEDY_BELOW, Sampling
from unmask.sampling.slots import Slot, allowed_tokens
from unmask.text.words import build_containment_pattern

MAX_TRANSITIONS, LIFTED_TOKENS = 4_000_000, 2048
# A token that top-k or top-p leaves out is kept at these nats, in case the pattern allows no other.
FILTERED_NATS = 50
PLAIN = Sampling()

Scores = NDArray[np.float32]


class TokenAutomaton:
    """Tokens that move every state alike are one class, and most of the work is on classes."""

    def __init__(self, automaton: Automaton, alphabet: str, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.letters = tokenizer, {character: index for index, character in enumerate(alphabet)}
        # Two more starts, for blanks that must or may begin with a space which is not part of their text.
        table = _build_transition_table(automaton, len(alphabet))
        rejecting_row = np.full_like(table[0], -1)
        starts = np.vstack([rejecting_row, table[0]])
        starts[:, self.letters[" "]] = 0
        self.by_letter = np.vstack([table, starts, rejecting_row])
        self.accepts = np.array([*automaton.accepting, automaton.accepting[0], automaton.accepting[0], False])
        self.moves, classes = self._lifted()
        self.classes = torch.from_numpy(classes)
        self.origins, self.kinds = (self.moves >= 0).nonzero()
        self.ends = self.moves[self.origins, self.kinds].astype(np.int64)
        self.live, self.firsts = np.unique(self.origins, return_index=True)
        self._reach: dict[Slot, list[NDArray[np.bool_]]] = {}

    def _lifted(self) -> tuple[NDArray[np.int16], NDArray[np.int64]]:
        """The (states, classes) moves, and each token's class."""
        by_kind, kinds = np.unique(self.by_letter.T, axis=0, return_inverse=True)
        kind_of = dict(zip(self.letters, kinds.tolist(), strict=True))
        writable = allowed_tokens(self.tokenizer)[Slot.ANY].tolist()
        spellings = [
            tuple(map(kind_of.__getitem__, piece)) if is_text else ()
            for piece, is_text in zip(self.tokenizer.pieces, writable, strict=True)
        ]
        states, by_length = len(self.by_letter), dict[int, list[tuple[int, ...]]]()
        for spelling in dict.fromkeys(filter(None, spellings)):
            by_length.setdefault(len(spelling), []).append(spelling)
        columns, class_of = {np.full(states, -1, np.int16).tobytes(): 0}, dict[tuple[int, ...], int]()
        for alike in by_length.values():
            for first in range(0, len(alike), LIFTED_TOKENS):
                some = alike[first : first + LIFTED_TOKENS]
                letters = np.array(some).T
                reached = by_kind[letters[0]]
                for letter in letters[1:]:
                    reached = by_kind[letter[:, None], reached]
                for spelling, column in zip(some, reached, strict=True):
                    class_of[spelling] = columns.setdefault(column.tobytes(), len(columns))
                if len(columns) * states > 8 * MAX_TRANSITIONS:
                    raise _build_transition_limit_error()
        moves = np.frombuffer(b"".join(columns), np.int16).reshape(len(columns), states).T
        if (moves >= 0).sum() > MAX_TRANSITIONS:
            raise _build_transition_limit_error()
        return moves, np.array([class_of.get(spelling, 0) for spelling in spellings])

    def start(self, first: Slot) -> int:
        return {Slot.SPACED: len(self.moves) - 3, Slot.SOLID: len(self.moves) - 2}.get(first, 0)

    def can_start_with(self, character: str) -> bool:
        return bool(self.by_letter[0, self.letters[character]] >= 0)

    def matches(self, text: str) -> bool:
        state = 0
        for character in text:
            state = self.by_letter[state, self.letters[character]] if character in self.letters else -1
        return bool(self.accepts[state])

    def lengths(self, first: Slot, most: int) -> list[int]:
        """The numbers of tokens, up to `most`, in which a match can be written after a seam."""
        reach = self._reach.setdefault(first, [np.arange(len(self.moves)) == self.start(first)])
        while len(reach) <= most and reach[-1].any():
            reach.append(np.bincount(self.ends[reach[-1][self.origins]], minlength=len(self.moves)) > 0)
        return [size for size, states in enumerate(reach[: most + 1]) if (states & self.accepts).any()]

    def completed(
        self,
        tokens: Tensor,
        first: Slot,
        places: Tensor,
        log_probs: Tensor,
        rng: np.random.Generator,
        options: Sampling,
    ) -> Tensor:
        """Tokens for these `places` of a blank, given their (places, vocabulary) odds. Other masks may be anything."""
        is_greedy, classes = options.temperature < GREEDY_BELOW, self.classes.expand_as(log_probs)
        weights = log_probs if is_greedy else _tempered(log_probs, options)
        masses = weights.new_full((len(places), self.moves.shape[1]), -torch.inf).scatter_reduce_(
            1, classes, weights, "amax"
        )
        if not is_greedy:
            relative = (weights - masses.gather(1, classes)).nan_to_num_(-torch.inf).exp_()
            masses += torch.zeros_like(masses).scatter_add_(1, classes, relative).log()
        known = self.classes[tokens, None] == torch.arange(masses.shape[1])
        known[tokens == self.tokenizer.specials.mask] = True
        path = self.path(
            known.float().log().index_copy_(0, places, masses).numpy(), self.start(first), None if is_greedy else rng
        )
        within = weights.masked_fill(classes != torch.tensor(path)[places, None], -torch.inf)
        return draw(within, torch.from_numpy(rng.random(len(places))), options if is_greedy else PLAIN)

    def path(self, masses: Scores, state: int, rng: np.random.Generator | None) -> list[int]:
        """A class for each row of (positions, classes) log odds: drawn, or without `rng` the likeliest."""
        futures = [np.where(self.accepts, 0, -np.inf).astype(np.float32)]
        for own in masses[:0:-1]:
            futures.append(self._earlier(own, futures[-1], rng is None))
        path = []
        for own, future in zip(masses, reversed(futures), strict=True):
            scores = own + future[self.moves[state]]
            path.append(int((scores + rng.gumbel(size=len(scores)) if rng else scores).argmax()))
            state = self.moves[state, path[-1]]
        return path

    def _earlier(self, masses: Scores, future: Scores, is_greedy: bool) -> Scores:
        """For each state, the log odds of ending well from one position before."""
        if len(kinds := np.isfinite(masses).nonzero()[0]) == 1:
            return np.asarray(future[self.moves[:, kinds[0]]] + masses[kinds[0]])
        scores, best = masses[self.kinds] + future[self.ends], np.full_like(future, -np.inf)
        best[self.live] = np.maximum.reduceat(scores, self.firsts)
        if not is_greedy:
            relative = np.exp(scores - np.maximum(best, -1e30)[self.origins])
            best[self.live] += np.log(np.add.reduceat(relative, self.firsts).clip(1))
        return best


def _build_transition_table(automaton: Automaton, alphabet_size: int) -> NDArray[np.int16]:
    """Return the [state_count, alphabet_size] target states, with -1 where the character is rejected."""
    table = np.full((len(automaton.transitions), alphabet_size), -1, np.int16)
    for state, row in enumerate(automaton.transitions):
        for target, mask in row.items():
            mask_bytes = np.frombuffer(mask.to_bytes(alphabet_size // 8 + 1, "little"), np.uint8)
            table[state, np.unpackbits(mask_bytes, bitorder="little").nonzero()[0]] = target
    return table


def _build_transition_limit_error() -> UnmaskError:
    return UnmaskError(
        f"Over the model's tokens, the automaton would have over {MAX_TRANSITIONS:,} transitions. Simplify it."
    )


def _tempered(log_probs: Tensor, options: Sampling) -> Tensor:
    weights = log_probs / min(options.temperature, 1e30)
    if not (options.top_k or options.top_p < 1):
        return weights
    odds, order = filtered(log_probs, options)
    return weights - torch.full_like(weights, FILTERED_NATS).scatter_(-1, order, FILTERED_NATS * (odds == 0).float())


@lru_cache(maxsize=8)
def compile_token_automaton(
    source: str | SchemaDocument, include: tuple[str, ...], ban: tuple[str, ...], tokenizer: Tokenizer
) -> TokenAutomaton:
    """Compile the matches of a pattern or schema that contain every phrase of `include`, and none of `ban`."""
    required = [build_containment_pattern([phrase], is_exact=True) for phrase in include]
    forbidden = [build_containment_pattern(ban, is_exact=False)] if ban else []
    automaton, alphabet = compile_constraints(source, "".join(tokenizer.pieces), required, forbidden)
    return TokenAutomaton(automaton, alphabet, tokenizer)
