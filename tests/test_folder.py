import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import unmask
from unmask.data.canvas import canvas_of, source_canvas


@pytest.fixture
def copy(story_folder, tmp_path):
    return shutil.copytree(story_folder, tmp_path / "copy")


@pytest.mark.parametrize("name", ["unmask.json", "tokenizer.json", "model.safetensors", "length.safetensors"])
@pytest.mark.parametrize("damage", [lambda file: file.unlink(), lambda file: file.write_bytes(file.read_bytes()[:200])])
def test_a_damaged_file_is_named(copy, name, damage):
    damage(copy / name)
    with pytest.raises(unmask.UnmaskError, match=name):
        unmask.load(copy)


@pytest.mark.parametrize(
    "change", [lambda weights: weights.pop("gain"), lambda weights: weights.update(x=torch.ones(1))]
)
def test_missing_or_unexpected_weights(copy, change):
    weights = load_file(copy / "model.safetensors")
    change(weights)
    save_file(weights, copy / "changed")
    (copy / "changed").replace(copy / "model.safetensors")
    with pytest.raises(unmask.UnmaskError, match="damaged"):
        unmask.load(copy)


def test_a_newer_format(copy):
    (copy / "unmask.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(unmask.UnmaskError, match="newer unmask"):
        unmask.load(copy)


def test_a_wrong_path(tmp_path):
    with pytest.raises(unmask.UnmaskError, match="no model at"):
        unmask.load(tmp_path / "nothing")
    with pytest.raises(unmask.UnmaskError, match="not a model folder"):
        unmask.load(tmp_path)


def test_save_never_overwrites(model, copy):
    with pytest.raises(unmask.UnmaskError, match="already exists"):
        model.save(copy)


def test_a_folder_of_format_1_still_means_the_same():
    model = unmask.load(Path(__file__).with_name("format_1"), "cpu")
    assert model.score(["Mia walked to the park."]).nats_per_token == pytest.approx(3.053, rel=0.02)
    assert model.generate("Mia", seed=0)[0].text


def test_a_folder_of_format_2_still_means_the_same():
    model = unmask.load(Path(__file__).with_name("format_2"), "cpu")
    assert model.score([{"source": "one two", "target": "zwei eins"}]).nats_per_token == pytest.approx(7.49, rel=0.02)
    assert [model.generate("six one four", **way)[0].text for way in ({}, {"steps": 3})] == ["sechs eins vier"] * 2


def test_a_folder_of_format_3_still_means_the_same(fp32):
    model = unmask.load(Path(__file__).with_name("format_3"), "cpu")
    assert (model.recipe.process.kind, model.recipe.chat is None) == ("nearest", False)
    assert model.score([{"source": "one two", "target": "zwei eins"}]).nats_per_token == pytest.approx(8.21, rel=0.02)


def test_a_folder_of_format_4_still_means_the_same(fp32):
    model = unmask.load(Path(__file__).with_name("format_4"), "cpu")
    assert {*model.parts.networks} == {"denoiser", "embedder", "classifier"}
    assert model.score(["the tea was cold."]).nats_per_token == pytest.approx(2.84, rel=0.02)


@pytest.mark.parametrize(("recipe", "loss"), [("ld4lg", 2.709), ("latentops", 3.744), ("glyphdiffusion", 2.833)])
def test_a_folder_of_format_5_still_means_the_same(fp32, recipe, loss):
    model = unmask.load(Path(__file__).with_name("format_5") / recipe, "cpu")
    parts, words = model.parts, model.parts.tokenizer
    row = [words.specials.start, *words.encode("the tea was cold."), words.specials.end]
    batch = canvas_of([row], [[0] + [1] * (len(row) - 2) + [0]], words.specials.pad)
    batch = replace(batch, source=source_canvas([parts.label_tokens("Sad")], words.specials))
    objectives = [parts.objective(stage, torch.ones(9), model.sampler).eval() for stage in parts.recipe.stages]
    with torch.no_grad():
        found = sum(float(objective(batch, torch.Generator().manual_seed(0))) for objective in objectives)
    assert found == pytest.approx(loss, rel=0.02)
    assert model.generate(label="Sad", seed=0)[0].calls


def test_a_folder_of_format_6_still_means_the_same():
    model = unmask.load(Path(__file__).with_name("format_6"), "cpu")
    assert model.score([{"source": "one two", "target": "zwei eins"}]).nats_per_token == pytest.approx(8.33, rel=0.02)
    [result] = model.generate("six one four two five")
    assert (result.text, result.calls) == ("sechs eins vier zwei fünf", 2)
