import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import unmask
from unmask.sampling.blanks import Plan
from unmask.sampling.constraints import Constraints
from unmask.text.template import parse_template

STORY = "Mia walked to the park. She met a grey duck that quacked. She gave the duck some bread. Mia went home calm."
PARTS = st.text(st.characters(codec="utf-8", exclude_characters="_\\[{"), max_size=5)


@pytest.mark.parametrize("words", ["quacked", "some bread", "to the", "went home"])
def test_an_open_blank_gets_the_length_it_needs(model, words):
    fills = [model.fill(STORY.replace(words, "___"), seed=seed)[0].blanks for seed in range(5)]
    assert fills.count([words]) >= 4


def test_several_open_blanks(model):
    template = STORY.replace("walked", "___").replace("some bread", "___")
    assert sum(model.fill(template, seed=seed)[0].text == STORY for seed in range(20)) >= 12


@given(st.lists(PARTS, min_size=2, max_size=4))
def test_text_outside_the_blanks_comes_back_unchanged(model, parts):
    result = model.fill("___{1,3}".join(parts), steps=4, seed=0)[0]
    assert result.text == "".join(part + fill for part, fill in zip(parts, [*result.blanks, ""], strict=True))
    assert len(result.confidence) == len(parts) - 1
    assert all(0 <= confidence <= 1 for confidence in result.confidence)


def test_hub_models_keep_case_spacing_and_seams(hub_folder):
    for result in unmask.load(hub_folder).fill("___ MIA  Ünï ___{2} went\t___{3 words} 🙂", n=3, seed=0):
        first, second, third = result.blanks
        assert result.text == f"{first} MIA  Ünï {second} went\t{third} 🙂"
        assert len(third.split()) == 3
        assert second == second.strip() != ""


@pytest.mark.parametrize("tokenizer", ["bpe", "char"])
@pytest.mark.parametrize(("size", "counts"), [("1", {1}), ("4", {4}), ("0,3", {0, 1, 2, 3})])
def test_word_counts_hold_even_for_an_untrained_model(quick_train, tokenizer, size, counts):
    model = quick_train(tokenizer=tokenizer, steps=1)
    results = model.fill([f"Mia ___{{{size} words}} home.", f"___{{{size} words}}"], n=16, candidates=16, seed=0)
    assert {len(result.blanks[0].split()) for result in results} == counts


def test_a_blank_after_punctuation_holds_a_whole_word(hub_folders):
    model = unmask.load(hub_folders["bert"])
    words = {piece[1:] for piece in model.parts.tokenizer.pieces if piece.startswith(" ")}
    assert {result.blanks[0] for result in model.fill('She said "[MASK]".', n=9, seed=0)} <= words


@pytest.mark.parametrize(
    ("text", "is_sentence"),
    [
        ("It rained. ___ We left.", True),
        ("It rained. ___", True),
        ("Mr. ___ Smith left.", False),
        ("___ Smith left.", False),
        ("Hi. ___ était là.", False),
    ],
)
def test_only_a_gap_between_sentences_must_be_long(model, text, is_sentence):
    plan = Plan(parse_template(text), Constraints(model.parts.tokenizer), 128)
    assert (min(len(shapes[0]) for shapes in plan.shapes(32, np.random.default_rng(0))) >= 5) == is_sentence


def test_a_blank_between_sentences_ends_like_one(quick_train):
    for result in quick_train(steps=1).fill("It rained. ___ We left.", n=9, seed=0):
        assert result.blanks[0][-1] in ".!?"


def test_token_counts(quick_train):
    model = quick_train(tokenizer="char", steps=1)
    for blank, sizes in [("[MASK]", {1}), ("___{5}", {5}), ("___{0,2}", {0, 1, 2})]:
        assert {len(result.blanks[0]) for result in model.fill(f"Mia {blank}.", n=9, candidates=9, seed=0)} == sizes
    assert max(len(result.blanks[0]) for result in model.fill("Mia ___.", n=9, length=2, seed=0)) == 2


def test_twenty_blanks(model):
    result = model.fill(" the ".join(["___"] * 20), seed=0)[0]
    assert len(result.blanks) == 20
    assert all(map(str.strip, result.blanks))


def test_blanks_shrink_to_fit_the_context(model):
    result = model.fill(" the" * (model.parts.context - 3) + " ___ the ___{1,900}", seed=0)[0]
    assert len(result.blanks) == 2


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("template", ["Mia ___ home.", "___ walked ___ the ___{5}"])
def test_steps_cover_every_pass(model, steps, template):
    passes = []
    with model.parts.denoiser.register_forward_hook(lambda *_: passes.append(1)):
        result = model.fill(template, steps=steps, seed=0)[0]
    assert result.calls <= len(passes) <= steps


def test_prefix_and_suffix_are_literal(model):
    result = model.fill(prefix="a ___ [MASK] ", suffix=r" \___")[0]
    assert result.text == "a ___ [MASK] " + result.blanks[0] + r" \___"


def test_results_come_in_input_order_and_differ(model):
    results = model.fill(["___ went ___.", STORY.replace("park", "___")], n=3, seed=0)
    assert [result.index for result in results] == [0, 0, 0, 1, 1, 1]
    assert len({result.text for result in results}) == 6


@pytest.mark.parametrize("text", ["___{129}", "___{999999999}", "___{999999999 words}"], ids=len)
def test_beyond_the_context(model, text):
    with pytest.raises(unmask.UnmaskError, match="context holds 128"):
        model.fill(text)
