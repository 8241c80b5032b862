"""Faults that users of other text-diffusion code have reported, and that no other test rules out for every recipe."""

import re
import shutil
from functools import cache
from importlib.metadata import version
from itertools import takewhile

import pytest
import torch
import transformers
from safetensors.torch import load_file

import unmask
from unmask.networks import hardware
from unmask.networks.pretrained import attention
from unmask.networks.pretrained.loading import load_network
from unmask.recipes.schema import read_recipe, recipe_names
from unmask.sampling.loop import frames
from unmask.sampling.options import Sampling
from unmask.sampling.sampler import LOGIT_ROWS
from unmask.sampling.watching import Onlooker
from unmask.text.stories import stories
from unmask.training import loop

TINY = {"networks.denoiser.width": 32, "networks.denoiser.layers": 1, "training.batch_tokens": 128}
RECIPES = {name: read_recipe(name) for name in recipe_names()}
# The simplex draws tokens too. Under other Gaussian noise the temperature scales the noise.
DRAWING = [name for name, one in RECIPES.items() if one.process.kind != "gaussian" or one.space.kind == "simplex"]
FILLING = [name for name, one in RECIPES.items() if one.denoises and not (one.process.block or one.space.is_latent)]


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    """It takes longer than these runs' steps."""
    monkeypatch.setattr(loop, "write_plot", lambda *_: None)


@pytest.fixture(scope="module")
def rough(tmp_path_factory, made, hub_folders, decoder_folders):
    """A recipe's model with shaken weights, so that its odds depend on all that it sees and favour no real text."""
    bart, gpt2 = decoder_folders["bart"], decoder_folders["gpt2"]
    starts = {"diffusionbert": hub_folders["roberta"], "diffusion-nat": bart, "ld4lg": bart, "latentops": gpt2}

    @cache
    def model(name):
        pairs = made.pairs(40)
        data = [row["target"] for row in pairs] if "text" in RECIPES[name].tasks else pairs
        size = {"training.batch_tokens": 128} if name in ("diffusionbert", "diffusion-nat") else TINY
        # In a few steps these land on the same mean from any noise.
        steps = {"analog-bits": 12, "cdcd": 12, "difformer": 40}.get(name, 3)
        size = size | ({} if name in ("autoregressive", "latentops") else {"sampling.steps": steps})
        out = tmp_path_factory.mktemp(name)
        trained = unmask.train(data, out, recipe=name, from_=starts.get(name), steps=4, set=size, device="cpu")
        generator = torch.Generator().manual_seed(0)
        for weight in trained.parts.denoiser.parameters():
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
        return trained

    return model


def texts(model, prompts=None, **options):
    prompts = prompts or ("one two" if model.recipe.task == "pairs" else "")
    return [result.text for result in model.generate(prompts, **{"n": 4, "seed": 0, "length": 7} | options)]


def test_a_few_unknown_tokens_are_reported_and_the_run_goes_on(quick_train, hub_folders, caplog):
    quick_train([*stories(40), *(f"猫 {story}" for story in stories(20, seed=1))], from_=hub_folders["bert"], steps=1)
    assert re.search(r"\d\.\d\d% of the tokens are unknown", caplog.text)


def test_progress_has_the_baseline_the_pace_and_samples_and_its_path_works_in_each_command(cli, made, jsonl, tmp_path):
    file, size = jsonl("pairs.jsonl", made.pairs(30)), [f"--set={key}={value}" for key, value in TINY.items()]
    _, out, notes = cli("train", file, "--out", tmp_path / "a b", "--steps", 10, *size)
    assert re.search(r"nats/token \(unigram [\d.]+\).* [\d,]+ tokens/s, \d+:\d\d left\n +[a-z ]+ → \w", notes)
    for command in [
        ("generate", "one two"),
        ("fill", "eins ___", "--source", "one two", "--steps", 2),
        ("rewrite", "eins zwei", "--source", "one two", "--steps", 2),
        ("score", file),
        ("eval", file, "--length", 3),
    ]:
        assert cli(*command, "-m", out.strip())[0] == 0
        status, _, errors = cli(*command, "-m", tmp_path / "wrong")
        assert (status, "Give a folder that `train` wrote" in errors) == (2, True)


def test_training_warns_when_its_samples_collapse(quick_train, caplog):
    # Greedy, a new network writes the commonest token everywhere.
    quick_train(stories(40), steps=2, set={"sampling.temperature": 0, "training.learning_rate": 1e-9})
    assert "mostly one token" in caplog.text


def test_short_targets_on_a_long_canvas_still_give_text(quick_train, made):
    rows = [row | {"target": "ja gut"} for row in made.pairs(40)]
    canvas = {"parallel_only": True, "text.length": "end-token", "text.room": [0, 24], "training.learning_rate": 0.03}
    assert texts(quick_train(rows, steps=60, set=canvas), n=1, length=None) == ["ja gut"]


def test_what_loads_after_a_short_run_is_the_raw_weights_and_no_average(quick_train, tmp_path):
    quick_train(steps=20)
    raw = load_file(tmp_path / "model" / "checkpoint.safetensors")
    for name, weight in unmask.load(tmp_path / "model", "cpu").parts.denoiser.named_parameters():
        assert torch.equal(weight, raw[f"weight/{name}"]), name


def test_a_missing_compiler_is_noticed(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not hardware.can_compile(torch.device("cpu"))


def test_a_decoder_that_stays_causal_is_refused(decoder_folders, monkeypatch):
    def hiding_later_places(query, keys, values, visible, **options):  # as a back end with its own rule would
        return plain(query, keys, values, None, **options | {"is_causal": True})

    plain = attention.attention
    monkeypatch.setattr(attention, "attention", hiding_later_places)
    with pytest.raises(unmask.UnmaskError, match=r"attention is converted|see to the right"):
        load_network(str(decoder_folders["llama"]))


@torch.no_grad()
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_converted_decoder_keeps_its_shift_and_mask_without_the_original(
    quick_train, decoder_folders, tmp_path, name
):
    stock = shutil.copytree(decoder_folders[name], tmp_path / "stock")
    original = transformers.AutoModelForCausalLM.from_pretrained(stock)
    with torch.enable_grad():
        quick_train(stories(20), from_=stock, steps=1, set={"training.learning_rate": 1e-12, "text.context": 16})
    shutil.rmtree(stock)
    parts = unmask.load(tmp_path / "model", "cpu").parts
    assert parts.process.mask == parts.tokenizer.specials.mask >= original.config.vocab_size
    # With one token before it there is nothing to the right, so both ways of attending agree.
    row = torch.tensor([[30, parts.process.mask]])
    hidden = parts.denoiser(row, torch.tensor([[True, False]]), torch.tensor([1]))
    found = parts.denoiser.head(hidden)[:, : original.config.vocab_size]
    torch.testing.assert_close(found, original(row[:, :1]).logits[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("recipe", ["multinomial", "diffuseq"])
def test_the_importance_of_times_survives_a_resume(quick_train, made, stop_at, tmp_path, recipe):
    rows, options = made.pairs(40), {"recipe": recipe, "steps": 8, "set": {"sampling.steps": 2}}
    quick_train(rows, "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        quick_train(rows, observer=stop_at(6), **options)
    quick_train(rows, resume=True, **options)
    # So short a run still draws its times evenly, and the weights alone would not show a loss.
    resumed, whole = (load_file(tmp_path / name / "checkpoint.safetensors") for name in ("model", "whole"))
    assert whole["objective/draws"].any()
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_samples_differ_and_follow_their_seed(rough, recipe):
    model = rough(recipe)
    source = "one two three four five six" if model.recipe.task == "pairs" else ""
    written, again, other = (texts(model, source, n=12, seed=seed) for seed in (0, 0, 1))
    assert len(set(written)) > 1
    assert again == written != other


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_row_is_written_and_scored_the_same_in_a_ragged_batch(rough, fp32, recipe):
    model, short, long = rough(recipe), "eins", "zwei drei vier eins zwei drei"
    prompts = ["", ""] if model.recipe.space.is_latent else [short, long]
    assert texts(model, prompts, n=2)[:2] == texts(model, prompts[:1], n=2)
    if model.recipe.has_likelihood:
        rows = [{"source": text, "target": text} if model.recipe.task == "pairs" else text for text in (short, long)]
        draws = None if model.recipe.reads_left_to_right else 4
        alone, together = (model.score(some, per_row=True, draws=draws).rows[0] for some in (rows[:1], rows))
        assert alone.nats_per_token == pytest.approx(together.nats_per_token, rel=1e-3)


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_extreme_setting_gives_text_or_an_error_and_the_next_call_works(rough, recipe):
    model = rough(recipe)
    before, refusals = texts(model, n=1), []
    for options in [{"temperature": 1e300}, {"top_p": 1e-300}, {"top_k": 10**9}, {"guidance": 100}, {"length": 1}]:
        try:
            assert "<|" not in texts(model, n=1, **options)[0]
        except unmask.UnmaskError as error:
            refusals.append(str(error))
    assert len(refusals) < 5, refusals
    assert texts(model, n=1) == before


class LastPass(Onlooker):
    """Keeps the tokens of the open places, since decoding would hide the special ones."""

    def see(self, view):
        end, rows = view.sampler.tokenizer.specials.end, zip(view.rows, view.frame.tokens.tolist(), strict=True)
        written = [[token for slot, token in zip(row.slots, tokens, strict=False) if slot] for row, tokens in rows]
        self.tokens = {token for row in written for token in takewhile(end.__ne__, row)}


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_mask_or_special_token_is_left_whatever_the_length_and_steps(rough, recipe):
    model = rough(recipe)
    for length, steps in [(1, 3), (7, 1), (9, 2)]:
        last, paced = LastPass(), {} if recipe in ("autoregressive", "latentops") else {"steps": steps}
        texts(model, length=length, temperature=5, watch=last, **paced)
        assert last.tokens
        assert last.tokens.isdisjoint(model.parts.tokenizer.specials.model_dump().values())


@pytest.mark.parametrize("recipe", DRAWING)
def test_temperature_zero_is_the_limit(rough, recipe):
    assert texts(rough(recipe), temperature=0) == texts(rough(recipe), temperature=1e-6)


@pytest.mark.parametrize("order", ["confidence", "margin", "entropy"])
def test_positions_are_ranked_before_temperature_and_filters(oracle, masked_rows, order):
    # The middle is the surest, and sharpening would tie it with the others.
    exact = oracle({"aaa": 0.6, "bab": 0.3, "bbb": 0.1})
    for options in [{"temperature": 0}, {"temperature": 1e-3}, {"top_k": 1}, {"top_p": 0.1}]:
        steps = frames(exact, masked_rows(exact, 20), Sampling(order=order, **options))
        next(steps)
        assert (next(steps).tokens[:, 1:-1] != exact.process.mask).sum(0).tolist() == [0, 20, 0]


def test_open_text_is_not_written_surest_first_and_pairs_are_greedy():
    ranked = {
        name
        for name, recipe in RECIPES.items()
        if "text" in recipe.tasks and recipe.for_task("text", {}).sampling.order not in ("random", "ancestral")
    }
    assert ranked == {"vanilla"}  # the textbook baseline
    temperatures = {name: RECIPES[name].for_task("pairs", {}).sampling.temperature for name in DRAWING}
    assert temperatures == dict.fromkeys(DRAWING, 0)


@pytest.mark.parametrize("recipe", FILLING)
def test_twenty_blanks_from_start_to_end_leave_the_given_text_alone(rough, recipe):
    model = rough(recipe)
    source = "one two" if model.recipe.task == "pairs" else None
    [result] = model.fill(" zwei ".join(["___{1}"] * 20), source=source, steps=2, candidates=1, seed=0)
    assert len(result.blanks) == 20
    assert all(result.blanks)
    assert result.text == " zwei ".join(result.blanks)


@pytest.mark.parametrize(
    ("recipe", "usual", "changed"),
    [
        ("autoregressive", {}, {"top_k": 1}),
        ("autoregressive", {}, {"top_p": 0.01}),
        ("block", {}, {"top_k": 1}),
        ("cdcd", {}, {"score_temperature": 0.2}),
        ("diffusion-nat", {}, {"self_prompts": 0}),
        ("glyphdiffusion", {}, {"temperature": 0}),
        ("latentops", {}, {"temperature": 0}),
        ("ld4lg", {}, {"temperature": 0}),
        ("masked", {}, {"revise": 2}),
        ("masked", {"candidates": 8}, {"select": "mbr"}),
        ("mdlm", {"remask": 0.5, "steps": 8}, {"remask_schedule": "loop"}),
        ("ssd-lm", {}, {"projection": "greedy"}),
        ("udlm", {}, {"top_p": 0.01}),
    ],
)
def test_an_option_has_an_effect(rough, recipe, usual, changed):
    assert texts(rough(recipe), **usual | changed) != texts(rough(recipe), **usual)


def test_an_evaluation_records_what_it_takes_to_repeat_it(rough, made):
    figures = unmask.evaluate(made.pairs(3), rough("diff-glat"), seed=5, temperature=0.5)
    assert figures["sampling"].items() >= {"seed": 5, "temperature": 0.5, "steps": 3, "order": "ancestral"}.items()
    assert figures["versions"].items() >= {name: version(name) for name in ("unmask", "torch")}.items()


@pytest.mark.parametrize(
    ("recipe", "options"), [("masked", {}), ("masked", {"order": "entropy", "revise": 1}), ("mdlm", {}), ("udlm", {})]
)
def test_logits_exist_only_in_chunks(rough, recipe, options):
    model, rows = rough(recipe), []
    with model.parts.denoiser.head.register_forward_hook(lambda _, __, out: rows.append(out.shape[:-1].numel())):
        texts(model, n=80, steps=1, **options)
    assert max(rows) == LOGIT_ROWS
