"""`fill` with `n` above 1, on a denoiser whose logits are known."""

import json

import pytest
import torch

import unmask

# In descending order of probability. The first has all but 0.005% of it, so sampling yields no other.
WORDS = ["park", "ball", "duck", "home", "went", "bread", "gave"]


@pytest.fixture(scope="module")
def peaked_model(hub_folders):
    """Every position has the same logits, and only `WORDS` are possible."""
    model = unmask.load(hub_folders["bert"], "cpu")
    tokenizer = model.parts.tokenizer
    logits = torch.full([tokenizer.size], -1e6)
    for rank, word in enumerate(WORDS):
        [token_id] = tokenizer.encode(word)
        logits[token_id] = -10.0 * rank
    model.parts.denoiser.head.register_forward_hook(lambda _, __, output: logits.repeat(len(output), 1))
    return model


def fill_blanks(model, template, **options):
    return [" ".join(result.blanks) for result in model.fill(template, **options)]


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"steps": 1}, {"candidates": 1}, {"order": "ancestral"}])
def test_single_mask_gives_most_probable_tokens_in_order(peaked_model, options):
    results = peaked_model.fill("Mia saw a [MASK].", n=5, **options)
    assert [result.text for result in results] == [f"Mia saw a {word}." for word in WORDS[:5]]
    expected = torch.arange(0.0, -70, -10).softmax(0)[:5].tolist()
    assert [result.confidence[0] for result in results] == pytest.approx(expected, rel=1e-3, abs=0)
    assert all("".join(piece.text for piece in result.history[-1]) == result.text for result in results)


@pytest.mark.parametrize("template", ["Mia saw ___.", "Mia ___{2}.", "Mia [MASK] a [MASK].", "Mia ___{0,1} saw it."])
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_results_are_distinct_for_any_blank(peaked_model, template, temperature):
    assert len(set(fill_blanks(peaked_model, template, n=6, temperature=temperature))) == 6


def test_two_masks_are_ranked_by_joint_probability(peaked_model):
    best, *runners_up = fill_blanks(peaked_model, "Mia [MASK] a big old [MASK].", n=3)
    assert best == "park park"
    assert set(runners_up) == {"park ball", "ball park"}


def test_alternatives_satisfy_constraints(peaked_model):
    assert fill_blanks(peaked_model, "Mia saw a [MASK].", n=3, ban="ball") == ["park", "duck", "home"]
    fills = fill_blanks(peaked_model, "Mia saw ___{2}.", n=4, include="bread")
    assert len(set(fills)) == 4
    assert all("bread" in fill for fill in fills)


def test_reward_ranks_alternatives(peaked_model):
    fills = fill_blanks(
        peaked_model, "Mia saw a [MASK].", n=3, reward=lambda texts: [100.0 * ("duck" in text) for text in texts]
    )
    assert fills == ["duck", "park", "ball"]


def test_pattern_gives_matches_that_differ_in_several_tokens(peaked_model):
    fills = fill_blanks(peaked_model, "Mia saw ___{2}.", n=3, pattern="park ball|duck home|went bread", seed=0)
    assert fills == ["park ball", "duck home", "went bread"]


@pytest.mark.parametrize(("options", "count"), [({}, len(WORDS)), ({"top_k": 2}, 2), ({"top_p": 0.5}, 1)])
def test_repeats_follow_when_fewer_texts_exist(peaked_model, options, count):
    fills = fill_blanks(peaked_model, "Mia saw a [MASK].", n=9, **options)
    assert fills == WORDS[:count] + ["park"] * (9 - count)


@pytest.mark.parametrize("recipe", ["d3pm-uniform", "diffusion-lm", "cdcd"])
def test_results_are_distinct_for_other_noise(quick_train, recipe):
    model = quick_train(recipe=recipe, steps=2)
    fills = fill_blanks(model, "Mia saw a [MASK].", n=5, temperature=0, steps=4)
    assert len(set(fills)) == 5
    assert all(fill.strip() and "<|" not in fill for fill in fills)


def test_command_prints_n_distinct_results_for_each_input(cli, hub_folders, write_files):
    path = write_files({"input.txt": "Mia saw a [MASK].\nTom ___{2} home.\n"}) / "input.txt"
    _, output, _ = cli("fill", "--input", path, "-m", hub_folders["roberta"], "-n", 3, "--temperature", 0, "--json")
    results = [json.loads(line) for line in output.splitlines()]
    assert [result["index"] for result in results] == [0, 0, 0, 1, 1, 1]
    assert len({result["text"] for result in results}) == 6
