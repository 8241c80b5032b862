import json
import random
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from unmask.constraints.automata import build_alphabet
from unmask.constraints.json_schema import compile_schema

# Beyond ASCII: a letter, an Arabic digit, three spaces, and a character outside the Basic Multilingual Plane.
ALPHABET = build_alphabet("é٣\xa0\u2028\ufeff😨")


class Language:
    """The texts that an automaton accepts."""

    def __init__(self, automaton, alphabet=ALPHABET):
        self.automaton = automaton
        self.alphabet = alphabet

    def __contains__(self, text):
        state = 0
        for character in text:
            bit = 1 << self.alphabet.index(character)
            state = next((target for target, mask in self.automaton.transitions[state].items() if mask & bit), None)
            if state is None:
                return False
        return self.automaton.accepting[state]

    def sample_texts(self, count):
        """Random walks, which after a random number of steps take a shortest path to an accepting state."""
        rng = random.Random(0)
        distances = self._compute_distances()
        for _ in range(count):
            free_length = rng.choice([5, 20, 60, 200])
            state = 0
            text = ""
            while True:
                edges = list(self.automaton.transitions[state].items())
                if len(text) >= free_length:
                    edges = [(target, mask) for target, mask in edges if distances[target] < distances[state]]
                if not edges or (self.automaton.accepting[state] and rng.random() < 0.2):
                    break
                state, mask = rng.choice(edges)
                text += rng.choice([character for index, character in enumerate(self.alphabet) if mask >> index & 1])
            yield text

    def _compute_distances(self):
        sources = [[] for _ in self.automaton.transitions]
        for source, row in enumerate(self.automaton.transitions):
            for target in row:
                sources[target].append(source)
        states = [state for state, accepts in enumerate(self.automaton.accepting) if accepts]
        distances = dict.fromkeys(states, 0)
        for state in states:
            for source in sources[state]:
                if source not in distances:
                    distances[source] = distances[state] + 1
                    states.append(source)
        return distances


@pytest.fixture(scope="session")
def make_language():
    return Language


@pytest.fixture
def compile_language():
    """Compile a schema in this process, and assert that samples of its language are valid, formats included."""

    def compile_and_validate(schema, sample_count=100, validator_class=Draft202012Validator):
        language = Language(compile_schema(schema, ALPHABET))
        validator = validator_class(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        for text in language.sample_texts(sample_count):
            assert validator.is_valid(json.loads(text)), (schema, text)
        return language

    return compile_and_validate


@pytest.fixture
def input_directory():
    return Path(__file__).parents[1] / "inputs"
