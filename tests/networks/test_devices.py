import pytest
import torch

import unmask
from unmask.networks import hardware
from unmask.recipes.schema import read_recipe, recipe_names
from unmask.text.stories import is_valid, stories

ACCELERATORS = [
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")),
]


def exercise(model):
    assert all(result.text for result in model.generate(["", "Mia"], n=2, order="entropy", entropy_bound=1, top_p=0.9))
    assert all(model.fill("Mia ___ to the ___.")[0].blanks)
    assert 0 < model.score(stories(5)).nats_per_token < 8


@pytest.mark.parametrize("device", ACCELERATORS)
def test_an_accelerator_agrees_with_the_cpu(device, story_folder, model):
    moved, texts = unmask.load(story_folder, device), stories(50, seed=9)
    assert moved.score(texts).nats_per_token == pytest.approx(model.score(texts).nats_per_token, rel=0.02)
    valid = [sum(is_valid(result.text) for result in one.generate(n=200, seed=0)) for one in (moved, model)]
    assert valid[0] == pytest.approx(valid[1], abs=25)


@pytest.mark.parametrize("device", ACCELERATORS)
def test_training_on_an_accelerator(device, quick_train, hub_folders):
    quick_train(device=device)
    exercise(quick_train(device=device, steps=40, resume=True))
    exercise(quick_train(name="tuned", device=device, from_=hub_folders["modernbert"]))


def exercise_conditions(quick_train, made, device):
    settings = {"stages.2.checking": 0.1, "process.glancing": 0.5}
    pairs = quick_train(made.pairs(100), "pairs", device=device, steps=12, max_length=16, set=settings)
    for options in ({}, {"guidance": 2, "candidates": 2}, {"steps": 3, "revise": 1, "length_beam": 2}):
        assert all(result.text for result in pairs.generate(["one two", "six"], **options))
    assert 0 < pairs.score(made.pairs(5)).nats_per_token < 9
    labels = quick_train(made.reviews(100), "labels", device=device, steps=5, max_length=16, recipe="autoregressive")
    assert all(result.calls for result in labels.generate(["the tea", ""], label="Sad"))


@pytest.mark.parametrize("device", ACCELERATORS)
def test_pairs_and_labels_on_an_accelerator(device, quick_train, made, pair_folder, translator):
    exercise_conditions(quick_train, made, device)
    rows = made.pairs(100, seed=1)
    moved, own = (unmask.evaluate(rows, model)["exact"] for model in (unmask.load(pair_folder, device), translator))
    assert moved == pytest.approx(own, abs=3)


@pytest.mark.parametrize("device", ACCELERATORS)
@pytest.mark.parametrize("recipe", recipe_names())
def test_every_recipe_on_an_accelerator(device, quick_train, made, start_for, recipe):
    rows = made.pairs(100) if "pairs" in read_recipe(recipe).tasks else made.reviews(100)
    model = quick_train(rows, recipe=recipe, from_=start_for(recipe), device=device)
    label = model.labels[0] if model.labels else None
    inputs = ["", ""] if model.recipe.space.is_latent and model.labels else ["one two", "six"]
    assert all(result.calls for result in model.generate(inputs, n=2, label=label))
    assert not model.recipe.has_likelihood or 0 < model.score(rows[:5]).nats_per_token < 30


@pytest.mark.parametrize("device", ACCELERATORS)
def test_control_on_an_accelerator(device, label_folder):
    model = unmask.load(label_folder, device)
    assert model.generate(pattern="the (tea|cake) was cold", ban="tea")[0].text == "the cake was cold"
    assert "soup" in model.generate(include="soup", ban="good", reward=lambda texts: list(map(len, texts)))[0].text
    assert "good" not in model.rewrite("the tea was good.", label="Sad")[0].text


@pytest.mark.parametrize("device", ACCELERATORS)
def test_a_converted_model_on_an_accelerator(device, quick_train, made, decoder_folder):
    model = quick_train(
        made.pairs(100), from_=decoder_folder, lora=2, device=device, set={"training.checkpointing": True}
    )
    assert all(result.calls for result in model.generate(["one two", "six"], length=8))


def test_pairs_and_labels_in_bf16(monkeypatch, quick_train, made):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
    exercise_conditions(quick_train, made, "cpu")


@pytest.mark.parametrize("start", [None, "modernbert"])
def test_bf16_path(monkeypatch, quick_train, hub_folders, start):
    monkeypatch.setattr(hardware, "has_bf16", lambda device: True)
    exercise(quick_train(steps=5, **({"from_": hub_folders[start]} if start else {})))


@pytest.mark.slow
def test_compiling_changes_nothing(quick_train):
    plain, compiled = (quick_train(name=str(flag), set={"training.compile": flag}) for flag in (False, True))
    assert compiled.score(stories(9)).nats_per_token == pytest.approx(plain.score(stories(9)).nats_per_token, rel=0.01)
