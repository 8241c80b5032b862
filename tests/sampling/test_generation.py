import random

import pytest

import unmask
from unmask.text.stories import is_valid, stories


def texts(results):
    return [result.text for result in results]


def test_texts_are_whole_varied_and_often_agree(model):
    written = texts(model.generate(n=100, seed=0))
    assert sum(text.endswith(".") for text in written) >= 98
    assert len(set(written)) >= 95
    at_once = texts(model.generate(n=100, seed=0, steps=1))
    assert sum(map(is_valid, written)) >= 10 > 2 >= sum(map(is_valid, at_once))


def test_seeds(model):
    assert model.generate(n=3, seed=1) == model.generate(n=3, seed=1) != model.generate(n=3, seed=2)
    assert model.generate(n=3) != model.generate(n=3)


@pytest.mark.parametrize("order", ["random", "confidence"])
def test_a_row_does_not_depend_on_its_batch_mates(model, order):
    alone = model.generate("Mia", seed=3, steps=8, order=order)
    ragged = model.generate(["Mia", "", stories(1)[0][:60]], n=2, seed=3, steps=8, order=order)
    assert ragged[0] == alone[0]
    assert [result.index for result in ragged] == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("steps", [1, 3, 7, 1000])
@pytest.mark.parametrize("options", [{}, {"order": "margin"}, {"entropy_bound": 0.01}])
def test_no_mask_is_left_and_passes_are_counted_truly(model, steps, options):
    passes = []
    with model.parts.denoiser.register_forward_hook(lambda *_: passes.append(1)):
        results = model.generate(n=4, steps=steps, temperature=5, seed=0, **options)
    assert max(result.calls for result in results) == len(passes) <= steps
    assert not any("<|" in result.text for result in results)


def test_length_is_a_cap(model):
    assert model.generate(n=5, seed=0, length=5000) == model.generate(n=5, seed=0)
    assert {result.calls for result in model.generate(n=5, length=4)} == {4}
    assert all(text.endswith(".") for text in texts(model.generate(n=9, length=29, seed=0)))


@pytest.mark.parametrize(("prompt", "start"), [("Mia walked to", " the"), ("Mia walked to ", "the")])
def test_prompts_join_with_one_space(model, prompt, start):
    assert model.generate(prompt, temperature=0, seed=0)[0].text.startswith(start)


def test_the_prompt_decides_where_the_text_ends(quick_train):
    rng = random.Random(0)
    data = [f"{kind}:" + "".join(rng.choices("xyz", k=size)) for kind, size in [("a", 6), ("b", 14)] * 500]
    model = quick_train(data, tokenizer="char", steps=200, set={"stages.0.share": 0.9})
    for prompt, size in [("a:", 6), ("b:", 14), ("b:xxxx", 10)]:
        assert {len(text) for text in texts(model.generate(prompt, n=10, seed=0))} == {size}


def test_temperature_zero_is_the_limit(model):
    assert model.generate(n=3, temperature=0, seed=0) == model.generate(n=3, temperature=1e-6, seed=0)


@pytest.mark.parametrize(
    "option", [{"temperature": 3}, {"top_k": 1}, {"top_p": 0.3}, {"order": "entropy"}, {"steps": 2}]
)
def test_each_option_has_an_effect(model, option):
    assert texts(model.generate(n=5, seed=0, **option)) != texts(model.generate(n=5, seed=0))


@pytest.mark.parametrize(
    "option",
    [
        {"n": 0},
        {"n": 10**9},
        {"length": 10**9},
        {"steps": 0},
        {"temperature": float("nan")},
        {"top_p": -0.1},
        {"order": "x"},
        {"seed": -1},
        {"colour": 1},
        {"candidates": 0},
    ],
)
def test_bad_options_are_named(model, option):
    with pytest.raises(unmask.UnmaskError, match=next(iter(option))):
        model.generate(**option)


def test_a_prompt_beyond_the_context(model):
    with pytest.raises(unmask.UnmaskError, match=r"Prompt 2 has \d+ tokens"):
        model.generate(["Mia", "word " * 999])
