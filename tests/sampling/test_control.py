import math
import re
from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import unmask
from unmask.sampling.options import Sampling
from unmask.sampling.particles import steered
from unmask.sampling.rewards import Reward
from unmask.text.excerpts import excerpts
from unmask.text.stories import stories
from unmask.text.template import parse_template
from unmask.text.words import Phrases

WORDS = ["the", "a", "Mia", "was", "to the", "and", "so", "her", "it was", ",", "park"]


@settings(max_examples=15)
@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=6, unique=True), st.integers(0, 99))
def test_no_output_holds_a_banned_phrase(model, banned, seed):
    finder = re.compile("|".join(rf"\b{word}\b" if word != "," else word for word in banned), re.IGNORECASE)
    ban = [word.swapcase() for word in banned]
    assert not any(finder.search(one.text) for one in model.generate(n=4, ban=ban, seed=seed, steps=4))
    [filled] = model.fill("Mia went to the park. ___ So it was ___.", ban=ban, seed=seed, steps=4, candidates=2)
    assert filled.text.startswith("Mia went to the park. ")
    assert not any(map(finder.search, filled.blanks))


def test_a_ban_holds_in_any_tokenization_and_from_a_file(quick_train, tmp_path):
    model = quick_train(
        [f"the {animal} sat" for animal in ["cat", "Cat", "CAT", "cats"] * 30], tokenizer="char", steps=150
    )
    assert any(re.search(r"(?i)\bcat\b", one.text) for one in model.generate(n=20, seed=0))
    (tmp_path / "banned.txt").write_text("\ufeffdog\r\n\r\n cat \r\n")
    assert not any(
        re.search(r"(?i)\bcat\b", one.text) for one in model.generate(n=20, seed=0, ban=tmp_path / "banned.txt")
    )


@pytest.mark.parametrize(
    ("phrase", "text", "is_in"),
    [
        ("cat", "concatenate", False), ("cat", "the CAT's", True), ("ice cream", "Ice\n cream!", True),
        ("straße", "STRASSE", True), ("猫", "我的猫很", True), ("c++", "in C++17", True), ("a.b", "axb", False),
    ],
)  # fmt: skip
def test_what_counts_as_a_phrase(phrase, text, is_in):
    assert Phrases([phrase]).are_in(text) == is_in


@settings(max_examples=15)
@given(st.lists(st.sampled_from([*WORDS, "Zoë", "x-ray 7"]), min_size=1, max_size=3, unique=True), st.integers(0, 99))
def test_every_output_holds_the_phrases_in_its_new_text(model, phrases, seed):
    for result in model.generate(["", "Mia went to the park"], include=phrases, seed=seed, steps=4):
        assert all(phrase in result.text for phrase in phrases)
    [filled] = model.fill("Mia went to the park. ___ Then ___ sat.", include=phrases, seed=seed, steps=4, candidates=2)
    assert all(any(phrase in blank for blank in filled.blanks) for phrase in phrases)


def test_a_phrase_goes_where_the_model_prefers(reviewer):
    texts = [one.text for one in reviewer.generate(include=["cake", "awful"], n=30, seed=0)]
    assert sum(bool(re.fullmatch(r"the cake was (very )*awful\.", text)) for text in texts) >= 20


def test_a_constraint_that_nothing_drafted_can_keep_is_an_error_and_not_an_output(model):
    with pytest.raises(unmask.UnmaskError, match="No draft kept"):
        model.fill("Mia ___{1 words}.", include=["went", "park"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"include": "the red ball", "ban": "RED"}, "contradict"),
        ({"include": ["one two three four five six"], "length": 3}, "room for 3"),
        ({"ban": [" "]}, "takes a word"),
        ({"include": list("abcdefghijklmnopqrstuvwxyzABCDEFG")}, "at most 32"),
        ({"reward": len, "candidates": 1}, "two or more"),
        ({"pattern": re.compile("a")}, "is a string"),
        ({"schema": True}, "is a dict"),
        ({"toward": "x"}, "give a --classifier"),
        ({"reward": lambda texts: [1]}, "a number for each"),
    ],
)
def test_refusals(model, options, cause):
    with pytest.raises(unmask.UnmaskError, match=cause):
        model.generate(**options)


@pytest.mark.parametrize(("recipe", "options"), [("autoregressive", {"ban": "a"}), ("udlm", {"pattern": "a"})])
def test_a_method_refuses_what_it_cannot_do(quick_train, recipe, options):
    with pytest.raises(unmask.UnmaskError, match=f"--{next(iter(options))}"):
        quick_train(recipe=recipe, steps=1).generate(**options)


@pytest.mark.parametrize("recipe", ["udlm", "cdcd", "mdlm"])
def test_other_kinds_of_noise_take_phrases_and_rewrite(quick_train, recipe):
    model = quick_train(recipe=recipe, steps=30)
    for result in model.generate(include="park", ban=["the", "a"], n=3, seed=0, steps=4):
        assert "park" in result.text
        assert not re.search(r"(?i)\b(the|a)\b", result.text)
    assert model.rewrite("Mia went to the park.", keep="park.", strength=0.5, seed=0, steps=4)[0].text.endswith(
        " park."
    )


def test_a_model_of_pairs_keeps_to_a_constraint(translator):
    assert "zwei" not in translator.generate("one two three", ban="zwei", seed=0)[0].text


def test_many_particles_follow_the_tilted_distribution(oracle, masked_rows):
    odds, rewards = {"aaa": 0.6, "abb": 0.3, "bba": 0.1}, {"aaa": 0, "abb": 1, "bba": 2}
    sampler = oracle(odds)

    def text_of(_, tokens):
        return sampler.tokenizer.decode(tokens[1:-1])

    reward = Reward(lambda texts: [rewards.get(text, 0.5) for text in texts], 1)
    particles = steered(sampler, masked_rows(sampler, 3000), [0] * 3000, text_of, reward, Sampling(), None)
    counts, tilted = (
        Counter(text_of(0, one.written.tokens) for one in particles),
        {t: odds[t] * math.exp(rewards[t]) for t in odds},
    )
    assert {text: counts[text] / 3000 for text in odds} == pytest.approx(
        {text: value / sum(tilted.values()) for text, value in tilted.items()}, abs=0.04
    )


def is_sad(text):
    return text.endswith(("bad.", "awful.", "cold."))


def test_a_reward_keeps_unwanted_texts_out(reviewer):
    assert sum(is_sad(one.text) for one in reviewer.generate(n=60, seed=0)) >= 12
    results = reviewer.generate(n=60, seed=0, reward=lambda texts: [-10 * is_sad(text) for text in texts])
    assert sum(is_sad(one.text) for one in results) <= 1


@pytest.fixture(scope="module")
def mood_classifier(tmp_path_factory, hub_folders, made):
    """Its tokenizer is not the reviewer's."""
    folder, rows = tmp_path_factory.mktemp("classifier"), made.reviews(64)
    words = transformers.AutoTokenizer.from_pretrained(hub_folders["roberta"])
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(hub_folders["roberta"], id2label={0: "glad", 1: "SAD"})
    network = transformers.AutoModelForSequenceClassification.from_config(config)
    inputs, optimizer = (
        words([row["text"] for row in rows], padding=True, return_tensors="pt"),
        torch.optim.Adam(network.parameters(), 5e-3),
    )
    for _ in range(120):
        network(**inputs, labels=torch.tensor([int(row["label"] == "Sad") for row in rows])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def test_a_classifier_with_another_tokenizer_steers_toward_and_away(reviewer, mood_classifier):
    toward, away = (
        reviewer.generate(n=20, seed=0, classifier=mood_classifier, **{way: "sad"}) for way in ("toward", "away")
    )
    assert sum(is_sad(one.text) for one in toward) >= 19
    assert sum(is_sad(one.text) for one in away) <= 1
    assert is_sad(reviewer.fill("the tea was ___{1}.", classifier=mood_classifier, toward="sad", seed=0)[0].text)
    assert re.fullmatch(
        r"the tea was very (bad|awful|cold)\.",
        reviewer.rewrite("the tea was very good.", classifier=mood_classifier, toward="sad", seed=0)[0].text,
    )


def test_without_labels_of_its_own_a_model_takes_the_classifiers(model, mood_classifier):
    options = {"classifier": mood_classifier, "seed": 0, "steps": 3}
    assert model.generate(label="sad", **options) == model.generate(toward="sad", **options)
    with pytest.raises(unmask.UnmaskError, match="Choose from: glad, SAD"):
        model.generate(label="odd", **options)


def test_a_document_longer_than_the_context_is_filled_through_windows(model):
    lines = stories(120, seed=3)
    text = "\r\n".join(
        line.replace(" the ", " ___ ", 1) if number % 25 < 2 else line for number, line in enumerate(lines)
    )
    [filled], template = model.fill(text, seed=0, steps=4), parse_template(text)
    assert filled.text == template.join(filled.blanks)
    assert len(filled.blanks) == len(filled.confidence) == len(template.blanks) > 4
    assert filled.blanks.count("the") > len(filled.blanks) / 2


@given(st.lists(st.integers(0, 90), min_size=2, max_size=30), st.integers(64, 200))
def test_windows_fit_and_have_each_blank_once(sizes, width):
    template = parse_template("___".join(f" {'word ' * size}" for size in sizes))
    windows = excerpts(template, width, lambda text: len(text.split()))
    assert sum(len(window.blanks) for window in windows) == len(template.blanks)
    assert all(len(" ".join(window.parts).split()) + len(window.blanks) <= width for window in windows)


@pytest.mark.slow
def test_a_model_learns_to_grow_and_shrink_a_blank(quick_train):
    texts = [
        f"{name} {' '.join([word] * count)} end" for name, word, count in [("few", "la", 1), ("many", "lo", 7)] * 60
    ]
    size = {"networks.denoiser.width": 64, "networks.denoiser.layers": 2, "process.resizing": 0.6}
    model = quick_train(texts, steps=500, set=size)
    short, long = (
        [len(model.fill(f"{name} ___{{1,9}} end", candidates=1, seed=seed)[0].blanks[0].split()) for seed in range(10)]
        for name in ("few", "many")
    )
    assert sum(short) <= 15
    assert sum(long) >= 55


def test_a_model_that_writes_its_own_end_still_does_under_constraints(quick_train):
    rows = [
        {"source": f"{kind} {n}", "target": {"short": "yes.", "long": "no, not at all, never."}[kind]}
        for kind in ("short", "long")
        for n in range(80)
    ]
    model = quick_train(rows, recipe="mdlm", steps=600, set={"text.length": "end-token"})
    written = model.generate(["short 3", "long 3"], ban="zzz")
    assert [one.text for one in written] == ["yes.", "no, not at all, never."]


@pytest.mark.parametrize("words", range(112, 132, 3))
def test_a_text_of_any_length_near_the_context_is_filled(model, words):
    [filled] = model.fill("He sat. ___ He" + " the" * words + ". ___ He ___{0,2}", steps=1, candidates=1)
    assert len(filled.blanks) == 3


def test_a_long_text_without_spaces_is_filled(model):
    assert len(model.fill("今天天气很好___，" * 12, steps=1, candidates=1)[0].blanks) == 12
