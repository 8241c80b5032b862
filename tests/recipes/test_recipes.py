import random
from collections import ChainMap
from itertools import product

import pytest

import unmask
from unmask.diffusion import neighbours
from unmask.recipes.schema import read_recipe, recipe_names
from unmask.text.stories import GROUPS, is_valid, stories


@pytest.mark.parametrize("recipe", [name for name in recipe_names() if "text" in read_recipe(name).tasks])
def test_train_save_load_sample(quick_train, start_for, tmp_path, recipe):
    settings = {"training.learning_rate": 0.01, "training.embedding_rate_factor": 1} if start_for(recipe) else {}
    # These train on a part of each text, so they need longer.
    steps = {"genie": 500, "ssd-lm": 700, "sed": 200}.get(recipe, 120)
    settings |= {"process.condition_dropout": 0.9} if recipe == "genie" else {}
    model = quick_train(recipe=recipe, from_=start_for(recipe), steps=steps, set=settings)
    model.save(tmp_path / "copy")
    copy = unmask.load((tmp_path / "copy").rename(tmp_path / "moved"), "cpu")
    assert copy.recipe == model.recipe
    prompts = [""] if model.recipe.space.is_latent else ["", "Mia"]
    assert copy.generate(prompts, seed=0) == model.generate(prompts, seed=0)
    if not model.recipe.space.is_latent:  # a bound on pixels is far from tight
        assert copy.score(stories(20, seed=1)).nats_per_token < (30 if recipe == "glyphdiffusion" else 4.6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [name for name in recipe_names() if "pairs" in read_recipe(name).tasks and not read_recipe(name).starts_from],
)
def test_every_recipe_learns_to_translate_numbers(tmp_path, made, recipe):
    rows = list({row["source"]: row for row in made.pairs(12_000)}.values())
    size = {"networks.denoiser.width": 64, "networks.denoiser.layers": 2, "training.batch_tokens": 512}
    steps = {"vanilla": 2500, "glyphdiffusion": 1000}.get(recipe, 600)
    size["networks.denoiser.layers"] -= recipe == "glyphdiffusion"
    model = unmask.train(rows[100:], tmp_path, recipe=recipe, steps=steps, set=size)
    assert unmask.evaluate(rows[:100], model)["exact"] >= 95


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "steps", "passes"), [("diffusion-nat", 260, 4), ("diffusionbert", 540, 8)])
def test_the_pretrained_recipes_learn_to_write_digits(tmp_path, recipe, steps, passes):
    rng, names = random.Random(0), ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    runs = dict.fromkeys(tuple(rng.choices(range(9), k=rng.randint(2, 5))) for _ in range(6000))
    rows = [{"source": " ".join(names[n] for n in run), "target": " ".join(str(n + 1) for n in run)} for run in runs]
    settings = {"training.batch_tokens": 256, "training.held_out_tokens": 256}
    settings |= {"stages.0.share": 0.75, "stages.1.share": 0.25} if recipe == "diffusionbert" else {}
    model = unmask.train(rows[100:], tmp_path, recipe=recipe, steps=steps, set=settings)
    assert unmask.evaluate(rows[:100], model, steps=passes)["exact"] >= 95


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["ld4lg", *(name for name in recipe_names() if "pairs" not in read_recipe(name).tasks)]
)
def test_the_recipes_without_a_source_learn_sentences_whose_words_agree(tmp_path, recipe):
    forms = ["{name} lost {their} {toy} at the {place}.", "The {animal} {sound}, so {name} gave it {food}."]
    forms.append("It was {weather}, so {name} took {their} {gear}.")
    valid = {form.format_map(ChainMap(*choice)) for form in forms for choice in product(*GROUPS[:4], GROUPS[6])}
    size = {"networks.denoiser.width": 64, "networks.denoiser.layers": 2, "training.batch_tokens": 512}
    size |= {"networks.denoiser.width": 128, "networks.denoiser.layers": 3} if recipe == "ld4lg" else {}
    size |= {"stages.1.max_steps": 30} if recipe == "latentops" else {}
    model = unmask.train(sorted(valid) * 10, tmp_path, recipe=recipe, steps=2000, set=size)
    texts = [result.text for result in model.generate(n=200, seed=0)]
    assert sum(text in valid for text in texts) >= (160 if recipe == "ld4lg" else 180)
    assert len(set(texts)) >= 80


@pytest.mark.slow
def test_the_default_learns_the_agreements_in_the_stories(tmp_path):
    model = unmask.train(
        stories(20_000), tmp_path, steps=3000, set={"training.batch_tokens": 1024, "training.compile": False}
    )
    assert sum(is_valid(result.text) for result in model.generate(n=200, seed=0)) >= 160


@pytest.mark.slow
def test_the_textbook_recipe_gets_well_past_word_frequencies(tmp_path):
    size = {"networks.denoiser.width": 64, "networks.denoiser.layers": 2, "training.batch_tokens": 1024}
    model = unmask.train(stories(20_000), tmp_path, recipe="vanilla", steps=4000, set=size)
    assert model.score(stories(100, seed=1)).nats_per_token < 1.2  # word frequencies give 4.2


def test_nearest_neighbours_refuse_a_large_vocabulary(quick_train, monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_VOCABULARY", 200)
    with pytest.raises(unmask.UnmaskError, match="at most 200 tokens"):
        quick_train(recipe="d3pm-nearest", tokenizer="char")


def test_a_users_own_weights_for_the_spindle(quick_train):
    parts = quick_train(recipe="mdlm", set={"process.spindle": 0.3, "process.token_weights": {"the": 20}}).parts
    assert parts.process.spindle.information[parts.tokenizer.encode(" the")].tolist() == [20]


@pytest.mark.parametrize(
    ("recipe", "options", "cause"),
    [
        ("udlm", {"order": "confidence"}, "no masks"),
        ("udlm", {"remask": 0.1}, "no masks"),
        ("block", {"revise": 1}, "finished block is final"),
        ("mdlm", {"self_prompts": 1}, "self_prompting"),
        ("mdlm", {"remask": 0.1, "order": "random"}, "ancestral"),
    ],
)
def test_a_way_of_sampling_that_a_process_lacks_is_refused(quick_train, recipe, options, cause):
    with pytest.raises(unmask.UnmaskError, match=cause):
        quick_train(recipe=recipe, steps=1).generate(**options)


def test_a_file_extends_another_but_not_itself(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "rdm"\n[process]\nkind = "uniform"\n')
    process = read_recipe(tmp_path / "mine.toml").process
    assert (process.kind, process.loss, process.levels) == ("uniform", "surrogate", 50)
    (tmp_path / "mine.toml").write_text('extends = "mine.toml"')
    with pytest.raises(unmask.UnmaskError, match="extends itself"):
        read_recipe(tmp_path / "mine.toml")


def test_a_users_own_file(quick_train, tmp_path):
    (tmp_path / "mine.toml").write_text('[process]\nschedule = "cosine"\n')
    recipe = quick_train(recipe=tmp_path / "mine.toml").recipe
    assert (recipe.name, recipe.process.schedule, len(recipe.stages)) == ("mine", "cosine", 1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"training.speed": 1}, "training.speed: no such setting"),
        ({"a.b": 1}, "no setting 'a.b'"),
        ({"networks.denoiser.attention": "causal"}, "must see both ways"),
        ({"networks.denoiser.width": 100}, "multiple of head_width"),
        ({"stages.1.objective": "length"}, "last stage"),
        ({"process.schedule": "sqrt"}, "'linear', 'cosine'"),
        ({"process.kind": "uniform"}, "the loss is 'bound' or 'surrogate'"),
        ({"process.block": 4}, "end-token"),
        ({"process.cross_entropy": 0.1}, "needs both"),
    ],
)
def test_nonsense_is_refused_with_the_reason(settings, cause):
    with pytest.raises(unmask.UnmaskError, match=cause):
        read_recipe("masked").updated(settings)
