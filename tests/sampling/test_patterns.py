import itertools
import json
import re
from collections import Counter

import jsonschema
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import unmask
from unmask.data.tokenizer import train_bpe
from unmask.sampling.options import Sampling
from unmask.sampling.patterns import compile_token_automaton
from unmask.sampling.slots import Slot

TOKENIZER = train_bpe(["ab ab aa ba ab aa ba aa ba"] * 3, 400)
TOKENS = [token for token, piece in enumerate(TOKENIZER.pieces) if piece and set(piece) <= set("ab ")]
PATTERNS = st.recursive(
    st.sampled_from(["a", "b", " ", "[ab]", "."]),
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("(?:{}|{})".format, inner, inner),
        st.builds("(?:{}){}".format, inner, st.sampled_from(["*", "+", "?", "{2}", "+?"])),
    ),
    max_leaves=5,
)


def odds_over(tokens, size, seed):
    log_probs = torch.full((size, TOKENIZER.size), -torch.inf)
    log_probs[:, tokens] = torch.randn(size, len(tokens), generator=torch.Generator().manual_seed(seed))
    return log_probs.log_softmax(-1)


def matching(pattern, log_probs):
    """By brute force: each row of tokens that matches, and its probability."""
    return {
        row: float(log_probs[range(len(row)), row].sum().exp())
        for row in itertools.product(TOKENS, repeat=len(log_probs))
        if re.fullmatch(pattern, "".join(TOKENIZER.pieces[token] for token in row))
    }


def decoded(pattern, log_probs, temperature, rng=None):
    masks, options = torch.full([len(log_probs)], TOKENIZER.specials.mask), Sampling(temperature=temperature)
    automaton, rng = compile_token_automaton(pattern, (), (), TOKENIZER), rng or np.random.default_rng(0)
    return tuple(automaton.completed(masks, Slot.ANY, torch.arange(len(masks)), log_probs, rng, options).tolist())


@given(PATTERNS, st.integers(1, 3), st.integers(0, 99))
def test_greedy_decoding_equals_brute_force(pattern, size, seed):
    log_probs = odds_over(TOKENS, size, seed)
    if rows := matching(pattern, log_probs):
        assert decoded(pattern, log_probs, 0) == max(rows, key=rows.get)
    if "." not in pattern:
        assert (size in compile_token_automaton(pattern, (), (), TOKENIZER).lengths(Slot.ANY, 3)) == bool(rows)


def test_draws_follow_the_product_of_the_odds_among_the_matches():
    log_probs, rng, pattern = odds_over(TOKENS, 2, 0), np.random.default_rng(0), "a+( ?b)*|b "
    rows, counts = matching(pattern, log_probs), Counter(decoded(pattern, log_probs, 1, rng) for _ in range(1500))
    assert counts.keys() <= rows.keys()
    assert max(abs(counts[row] / 1500 - odds / sum(rows.values())) for row, odds in rows.items()) < 0.04


def test_the_whole_row_decides_where_filtering_from_the_left_would_go_wrong():
    a, b = TOKENIZER.encode("a") + TOKENIZER.encode("b")
    log_probs = torch.full((2, TOKENIZER.size), -torch.inf)
    log_probs[:, [a, b]] = torch.tensor([[0.6, 0.4], [0.1, 0.9]]).log()
    assert decoded("aa|bb", log_probs, 0) == (b, b)


@settings(max_examples=12)
@given(
    st.sampled_from(
        [
            r"\d{3}-\d{4}",
            r"^yes$|^yesterday$|x[\u4e00-\u4e05]",
            r"[A-Z][a-z]+ (the|a) [a-z ]{,20}\.",
            r"(?i)mia \w+",
            r"\W+",
        ]
    ),
    st.sampled_from([{}, {"temperature": 0}, {"top_k": 1}, {"steps": 1}, {"order": "confidence"}, {"revise": 1}]),
    st.integers(0, 99),
)
def test_every_output_matches(model, pattern, options, seed):
    for result in model.generate(["", "Mia said "], pattern=pattern, seed=seed, **options):
        assert re.fullmatch(pattern, result.text)
    [filled] = model.fill("Mia ___ and then ___ again.", pattern=pattern, seed=seed, candidates=2, **options)
    assert all(re.fullmatch(pattern, blank) for blank in filled.blanks)


def test_under_a_pattern_phrases_are_whole_words_and_bans_may_be_many(model):
    assert model.generate(pattern="education|a cat", include="cat")[0].text == "a cat"
    assert model.generate(pattern="yes|no", ban=["NO", *(f"word{n}" for n in range(2000))], seed=0)[0].text == "yes"


def test_a_pattern_with_phrases_to_include_and_to_ban(model):
    for result in model.generate(pattern="(cat|dog|Cat) (owl|cat|hen)s?", ban="cat", include="hen", n=6, seed=0):
        assert re.fullmatch("dog hens?", result.text)


@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_a_pretrained_tokenizer(hub_folders, architecture):
    results = unmask.load(hub_folders[architecture], "cpu").generate(
        pattern="the [a-m]{3,9}, (he|she) s.t\\.", n=4, seed=0
    )
    assert all(re.fullmatch("the [a-m]{3,9}, (he|she) s.t\\.", result.text) for result in results)


FIELDS = st.sampled_from(
    [
        {"type": "boolean"}, {"type": "string", "maxLength": 6}, {"type": "string", "pattern": "^(a|b)$"},
        {"type": "integer", "minimum": 3, "exclusiveMaximum": 40}, {"enum": ["red", 2, None]}, {"type": "number"},
        {"type": "array", "items": {"type": "integer"}, "minItems": 1, "maxItems": 2},
    ]
)  # fmt: skip


@settings(max_examples=10)
@given(st.dictionaries(st.sampled_from(["name", "age"]), FIELDS, min_size=1), st.integers(0, 99))
def test_every_output_follows_its_schema(model, properties, seed):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    jsonschema.validate(json.loads(model.generate(schema=schema, seed=seed, steps=4)[0].text), schema)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pattern": "(a"}, "not a regular expression"),
        ({"pattern": r"a(?=b)"}, "lookaround"),
        ({"pattern": r"\d{40}", "length": 5}, "The shortest takes 40"),
        ({"pattern": "a{5000}"}, "4,096 states"),
        ({"pattern": "猫"}, "can spell none"),
        ({"pattern": "cat", "ban": "CAT"}, "contradict"),
        ({"pattern": "[0-9]+", "include": "cat"}, "contradict"),
        ({"pattern": "a", "schema": {}}, "not both"),
        ({"schema": {"type": "thing"}}, "not a JSON Schema"),
        ({"schema": {"type": "number", "multipleOf": 0.1}}, "multipleOf"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"$ref": "other.json"}}, "another file"),
        ({"pattern": "a", "order": "ancestral"}, "may change a written token"),
    ],
)
def test_what_cannot_hold_is_refused_with_the_cause(model, options, cause):
    with pytest.raises(unmask.UnmaskError, match=cause):
        model.generate(**options)


def test_pattern_with_exponential_automaton_is_refused(model):
    with pytest.raises(unmask.UnmaskError, match="states"):
        model.generate(pattern="[ab]*a[ab]{30}")
