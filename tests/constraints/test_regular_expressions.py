import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unmask import UnmaskError
from unmask.constraints.automata import build_alphabet
from unmask.constraints.regular_expressions import compile_regex

ALPHABET = build_alphabet("é٣")
TEXTS = ["".join(characters) for length in range(4) for characters in itertools.product("abAé٣", repeat=length)]
PATTERNS = st.recursive(
    st.sampled_from(["a", "b", "[ab]", "[^a]", ".", r"\d", r"\w", r"[^\W\d]", "^", "$", ""]),
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("(?:{}|{})".format, inner, inner),
        st.builds("(?{}:{})".format, st.sampled_from("ia"), inner),
        st.builds("({}){}".format, inner, st.sampled_from(["*", "+", "?", "{2}", "{,2}", "{2,}", "{0}", "+?"])),
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def list_matches(make_language):
    return lambda automaton: set(filter(make_language(automaton, ALPHABET).__contains__, TEXTS))


@settings(max_examples=200)
@given(PATTERNS)
def test_compile_regex_equals_re(list_matches, pattern):
    assert list_matches(compile_regex(pattern, ALPHABET)) == set(filter(re.compile(pattern).fullmatch, TEXTS))
    found = set(filter(re.compile(pattern).search, TEXTS))
    assert list_matches(compile_regex(pattern, ALPHABET, search=True)) == found


@settings(max_examples=100)
@given(PATTERNS, PATTERNS)
def test_intersection_and_difference_equal_set_operations(list_matches, left_pattern, right_pattern):
    left = compile_regex(left_pattern, ALPHABET, search=True)
    right = compile_regex(right_pattern, ALPHABET)
    assert list_matches(left & right) == list_matches(left) & list_matches(right)
    assert list_matches(left - right) == list_matches(left) - list_matches(right)


def test_equal_languages_have_equal_minimal_automata():
    automaton = compile_regex("(a|b)*abb", ALPHABET)
    assert automaton == compile_regex("(b*a)+bb", ALPHABET)
    assert len(automaton.transitions) == 4


@pytest.mark.parametrize("pattern", ["a(?=b)", "(?<!a)b", r"(a)\1", r"\ba", "(?>a)", "a*+", "(?m)^a", "(a)?(?(1)b|c)"])
def test_compile_regex_refuses_unsupported_syntax(pattern):
    with pytest.raises(UnmaskError, match="cannot contain lookaround"):
        compile_regex(pattern, ALPHABET)
