"""Greedy decoding without a seed is a function of the input alone."""

import openai
import pytest

import unmask
from unmask.recipes.schema import read_recipe, recipe_names

pytestmark = pytest.mark.usefixtures("fp32")


@pytest.fixture(scope="module")
def masked_model(hub_folders):
    return unmask.load(hub_folders["roberta"], "cpu")


def assert_repeatable(call, inputs, **options):
    expected = [result.text for text in inputs for result in call(text, **options)]
    assert [result.text for result in call(inputs, **options)] == expected
    assert [result.text for text in inputs for result in call(text, seed=0, **options)] == expected


@pytest.mark.parametrize("recipe", recipe_names())
def test_greedy_decoding_is_repeatable_for_recipe(quick_train, start_for, made, recipe):
    is_pairs = "text" not in read_recipe(recipe).tasks
    model = quick_train(made.pairs(100) if is_pairs else None, recipe=recipe, from_=start_for(recipe), steps=4)
    inputs = ["one two", "three four five"] if is_pairs else ["Mia", "Tom went to"]
    options = {"temperature": 0}
    if recipe not in ("autoregressive", "latentops"):
        options["steps"] = 4
    if model.recipe.space.is_latent:
        inputs = ["", ""]
    elif model.recipe.denoises and not model.recipe.process.block:
        source = "one two three" if is_pairs else None
        assert_repeatable(model.fill, ["one ___ two", "one [MASK]"], source=source, **options)
    assert_repeatable(model.generate, inputs, length=12, **options)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}])
def test_greedy_decoding_is_repeatable_for_each_task(masked_model, options):
    assert_repeatable(masked_model.generate, ["Mia", "Tom went"], length=8, n=2, **options)
    assert_repeatable(masked_model.generate, ["Mia", "Tom went"], length=8, include="duck", **options)
    assert_repeatable(masked_model.fill, ["Mia ___ the ___.", "___ went home."], **options)
    assert_repeatable(masked_model.rewrite, ["Mia went to the park.", "Tom lost his ball."], strength=0.6, **options)


def test_seed_changes_greedy_order_and_sampling_stays_random(masked_model):
    assert len({masked_model.generate(length=12, temperature=0, seed=seed)[0].text for seed in range(4)}) > 1
    assert len({masked_model.generate(length=12)[0].text for _ in range(4)}) == 4
    assert len({result.text for result in masked_model.generate([""] * 4, length=12, seeds=[None] * 4)}) == 4


@pytest.mark.parametrize("suffix", [None, " went home."])
def test_greedy_stream_equals_unstreamed_response(masked_model, serving, suffix):
    request = {"model": "any", "prompt": "Mia", "suffix": suffix, "temperature": 0, "max_tokens": 12}
    if suffix:
        [expected] = masked_model.fill(prefix="Mia", suffix=suffix, temperature=0, length=12)[0].blanks
    else:
        expected = masked_model.generate("Mia", temperature=0, length=12)[0].text
    with openai.OpenAI(base_url=f"{serving(masked_model)}/v1", api_key="unused", max_retries=0) as client:
        assert client.completions.create(**request).choices[0].text == expected
        chunks = client.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected
