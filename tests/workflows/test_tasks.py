import json
import random

import pytest
import torch
import transformers

import unmask
from unmask.recipes.schema import read_recipe, recipe_names

PARALLEL = {"parallel_only": True}


@pytest.mark.parametrize("task", ["pairs", "reviews"])
@pytest.mark.parametrize("recipe", recipe_names())
def test_every_recipe_takes_every_task_that_it_can(quick_train, made, start_for, tmp_path, recipe, task):
    rows, options = getattr(made, task)(200), {"recipe": recipe, "from_": start_for(recipe), "steps": 30}
    options["steps"] *= 2 if recipe in ("genie", "ssd-lm") else 1
    if (task, recipe) == ("reviews", "genie"):  # it pre-trains on any text
        assert quick_train(rows, **options).recipe.task == "text"
        return
    if {"reviews": "label"}.get(task, task) not in read_recipe(recipe).tasks:
        with pytest.raises(unmask.UnmaskError, match=r"is for [\w ]+, and the data is \w+\. \w"):
            quick_train(rows, **options)
        return
    model = quick_train(rows, **options)
    model.save(tmp_path / "copy")
    request = {"text": ["one two", "six"]} if task == "pairs" else {"label": "Sad"}
    assert unmask.load(tmp_path / "copy", "cpu").generate(**request, seed=0) == model.generate(**request, seed=0)
    if model.recipe.denoises and not (model.recipe.process.block or model.recipe.space.is_latent):
        condition = {"source": "one two"} if task == "pairs" else {"label": "Sad"}
        assert model.fill("the ___{1,2} was", **condition, seed=0)[0].text.endswith(" was")
    if recipe in ("diff-glat", "ld4lg", "latentops"):
        with pytest.raises(unmask.UnmaskError, match="no likelihood bound"):
            model.score(rows[:9])
    else:
        assert 0 < model.score(rows[:9]).nats_per_token < (30 if start_for(recipe) or recipe == "glyphdiffusion" else 7)


@pytest.mark.parametrize(
    "settings",
    [
        {"networks.denoiser.conditioning": "prefix"},
        PARALLEL | {"networks.denoiser.conditioning": "joint"},
        PARALLEL | {"text.length": "end-token"},
        PARALLEL | {"process.glancing": 0.5},
    ],
)
@pytest.mark.slow
def test_each_way_of_conditioning_and_ending_learns(quick_train, made, settings):
    size = {"networks.denoiser.width": 64, "networks.denoiser.layers": 2, "training.batch_tokens": 512}
    model = quick_train(made.pairs(2000), steps=450, set=size | settings | {"stages.0.share": 0.3})
    rows = made.pairs(40, seed=1)
    results = model.generate([row["source"] for row in rows])
    assert sum(result.text == row["target"] for result, row in zip(results, rows, strict=True)) >= 28
    assert model.score(rows).nats_per_token < 0.6


@pytest.mark.parametrize("step", [20, 52])
def test_a_run_resumed_in_any_stage_equals_an_unbroken_one(quick_train, made, stop_at, step):
    options = {"steps": 60, "set": {"networks.denoiser.dropout": 0.1, "networks.denoiser.token_dropout": 0.1}}
    whole = quick_train(made.pairs(300), "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        quick_train(made.pairs(300), observer=stop_at(step), **options)
    resumed = quick_train(made.pairs(300), resume=True, **options)
    torch.testing.assert_close(resumed.parts.denoiser.state_dict(), whole.parts.denoiser.state_dict())


def test_resuming_refuses_other_targets(quick_train, made):
    quick_train(made.pairs(200))
    with pytest.raises(unmask.UnmaskError, match="other data"):
        quick_train([row | {"target": "null"} for row in made.pairs(200)], resume=True)


@pytest.mark.parametrize("task", ["pairs", "reviews"])
def test_from_a_masked_language_model(quick_train, made, hub_folder, task):
    model = quick_train(getattr(made, task)(100), from_=hub_folder, steps=4)
    assert model.recipe.networks["denoiser"].conditioning == "joint"
    [result] = model.generate("one " * 200, steps=2) if task == "pairs" else model.generate(label="Sad", steps=2)
    assert result.text


@pytest.mark.parametrize("recipe", ["masked", "vanilla", "autoregressive", "block", "udlm"])
def test_from_a_model_of_text_to_one_of_pairs(quick_train, made, story_folder, model, recipe):
    tuned = quick_train(
        made.pairs(100), from_=story_folder, recipe=recipe, steps=2, set={"training.learning_rate": 1e-6}
    )
    torch.testing.assert_close(
        tuned.parts.denoiser.embedding.weight, model.parts.denoiser.embedding.weight, atol=1e-3, rtol=0
    )
    assert tuned.generate("one two")[0].calls


def test_long_sources_and_targets(quick_train, made, caplog):
    rows = [
        {"source": " ".join([row["source"]] * 80), "target": " ".join([row["target"]] * 4)} for row in made.pairs(60)
    ]
    model = quick_train(rows, max_length=16, steps=30)
    assert model.recipe.text.source_context >= 560
    assert model.score(rows[:4]).tokens == sum(len(model.parts.tokenizer.encode(row["target"])) for row in rows[:4])
    assert "lose their ends" not in caplog.text
    quick_train(rows, "cut", set={"text.source_context": 200})
    assert "longer than the model's 200 tokens" in caplog.text


def test_an_unknown_label_in_the_validation_data(quick_train, made):
    with pytest.raises(unmask.UnmaskError, match="Unknown label 'Odd'"):
        quick_train(made.reviews(100), valid=[{"text": "a", "label": "Odd"}])


def strings(count, seed):
    rng = random.Random(seed)
    return list(dict.fromkeys("".join(rng.choices("abcdefgh", k=rng.randint(5, 16))) for _ in range(count)))


def test_a_small_alphabet_gets_a_token_for_each_character(quick_train):
    model = quick_train([{"source": text, "target": text[::-1]} for text in strings(500, 0)])
    assert len(model.parts.tokenizer.encode("abcabcabc")) == 9


@pytest.mark.slow
@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize("recipe", ["masked", "autoregressive"])
def test_copy_and_reverse(tmp_path, recipe, way):
    rows = [{"source": text, "target": text[::way]} for text in strings(10_000, 0)]
    model = unmask.train(rows[200:], tmp_path, recipe=recipe, steps=900, set={"training.batch_tokens": 1024})
    assert unmask.evaluate(rows[:200], model)["exact"] >= 95


def test_a_tokenizer_that_starts_and_ends_with_one_token(quick_train, made, hub_folders, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_folders["roberta"])
    tokenizer.cls_token = tokenizer.sep_token
    tokenizer.save_pretrained(tmp_path / "words")
    rows = [{"source": row["source"], "target": "Mia walked."} for row in made.pairs(200)]
    model = quick_train(rows, tokenizer=str(tmp_path / "words"), steps=80)
    assert model.parts.tokenizer.specials.start == model.parts.tokenizer.specials.end
    assert model.generate("one two")[0].text == "Mia walked."


@pytest.mark.slow
def test_a_small_set_is_not_trained_until_it_is_known_by_heart(quick_train, made, tmp_path):
    rows = made.pairs(60)
    unrelated = [row | {"target": other["target"]} for row, other in zip(rows, made.pairs(60, seed=5), strict=True)]
    quick_train(unrelated, steps=5000, set={"stages.0.max_steps": 10})
    metrics = [json.loads(line) for line in (tmp_path / "model" / "metrics.jsonl").read_text().splitlines()]
    assert metrics[-1]["stage"] == "denoise"
    assert metrics[-1]["step"] < 1500
