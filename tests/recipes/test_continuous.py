import json
import shutil

import pytest
import torch
import transformers

import unmask
from unmask.data.canvas import canvas_of
from unmask.diffusion.estimating import Estimator
from unmask.diffusion.gaussian import Level
from unmask.networks.vectors import VectorTransformer
from unmask.sampling import solvers
from unmask.sampling.sampler import Condition
from unmask.text.stories import stories

SMALL = {"networks.denoiser.width": 64, "networks.denoiser.layers": 2, "training.batch_tokens": 512}


@pytest.fixture(scope="module")
def steered(tmp_path_factory, made):
    settings = SMALL | {"stages.0.share": 0.6, "stages.1.share": 0.4, "sampling.steps": 16}
    out = tmp_path_factory.mktemp("steered")
    return unmask.train(made.reviews(2000), out, recipe="diffusion-lm", steps=400, set=settings, device="cpu")


def texts(model, *inputs, **options):
    return [result.text for result in model.generate(*inputs, **{"n": 8, "seed": 0} | options)]


def test_a_classifier_steers_a_denoiser_that_never_saw_the_labels(steered, made):
    def sad(**options):
        return sum(text.endswith(("bad.", "awful.", "cold.")) for text in texts(steered, n=40, **options))

    assert sad(label="Sad") >= 36 > 30 > sad() > 10 > 4 >= sad(label="Happy")
    assert texts(steered, label="Sad", guidance=0) == texts(steered)
    rows = made.reviews(5)
    assert steered.score(rows) == steered.score([row | {"label": "Sad"} for row in rows])


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "ddim"},
        {"solver": "ancestral"},
        {"temperature": 0.3},
        {"time_offset": 5},
        {"stop_at": 0.9},
        {"clamp": "never"},
    ],
)
def test_each_option_has_an_effect(steered, options):
    assert texts(steered, n=30, **options) != texts(steered, n=30)


def test_a_row_does_not_depend_on_its_batch_mates(steered, fp32):
    assert texts(steered, ["the tea", "the"], label="Sad")[:8] == texts(steered, "the tea", label="Sad")


def test_the_animation_shows_every_pass_and_changes_nothing(steered):
    drafts = []
    assert texts(steered, n=1, watch=drafts.append) == texts(steered, n=1)
    assert (len(drafts), None in drafts[0][0], None in drafts[1][0]) == (17, True, False)


def test_a_blank_is_filled_with_what_fits(steered):
    assert steered.fill("the tea ___{1} good.", seed=0)[0].text == "the tea was good."


def test_every_clamped_estimate_is_a_row_of_the_table(steered, monkeypatch):
    estimates = []
    monkeypatch.setitem(
        solvers.SOLVERS, "renoise", lambda step: estimates.append(step.estimate) or solvers.renoise(step)
    )
    texts(steered, clamp="always")
    assert len(estimates) == 15
    assert (torch.cat(estimates)[:, None] == steered.parts.process.space.table()).all(-1).any(-1).all()


def test_the_source_is_the_same_at_every_step(quick_train, made, monkeypatch):
    model, sources, denoise = quick_train(made.pairs(99), recipe="diffuseq", steps=2), [], VectorTransformer.denoise
    monkeypatch.setattr(VectorTransformer, "denoise", lambda *inputs: sources.append(inputs[-1]) or denoise(*inputs))
    model.generate("one two", steps=5)
    assert [torch.equal(source, sources[0]) for source in sources] == [True] * 5


@torch.no_grad()
def test_at_no_guidance_sed_sees_neither_the_context_nor_its_earlier_estimate(quick_train):
    model = quick_train(recipe="sed", steps=40)
    specials, level = model.parts.tokenizer.specials, Level.of(torch.tensor([0.5]))

    def hidden(guidance, token, earlier):
        canvas = canvas_of([[specials.start, token, specials.mask]], [[0, 0, 1]], specials.pad)
        ask = model.sampler.asking(canvas, Condition(guidance=guidance))
        return ask(torch.ones(1, model.recipe.space.width), level, torch.full((1, model.recipe.space.width), earlier))

    assert torch.equal(hidden(0, 300, 1.0), hidden(0, 301, -1.0))
    assert not torch.equal(hidden(1, 300, 1.0), hidden(1, 301, 1.0))
    assert not torch.equal(hidden(1, 300, 1.0), hidden(1, 300, -1.0))


def test_an_estimate_from_tokens_lies_within_the_sphere(quick_train):
    parts = quick_train(recipe="cdcd", steps=5).parts
    table, width = parts.process.space.table(), parts.process.space.width
    estimator = Estimator(parts.denoiser, parts.process, None, table)
    estimate = estimator.clean(torch.randn(9, 32), torch.randn(9, width), Level.of(torch.rand(9)))
    assert torch.allclose(table.norm(dim=-1), torch.tensor(width**0.5))
    assert estimate.norm(dim=-1).max() <= width**0.5 + 1e-4


@pytest.mark.parametrize(("recipe", "step"), [("cdcd", 25), ("sed", 2), ("sed", 25), ("diffusion-lm", 45)])
def test_a_resumed_run_equals_an_unbroken_one(quick_train, made, stop_at, recipe, step):
    rows, options = made.reviews(200), {"recipe": recipe, "steps": 50}
    whole = quick_train(rows, "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        quick_train(rows, observer=stop_at(step), **options)
    resumed = quick_train(rows, resume=True, **options)
    for name, network in whole.parts.networks.items():
        torch.testing.assert_close(resumed.parts.networks[name].state_dict(), network.state_dict(), rtol=0, atol=0)
    if warp := resumed.parts.process.warp:
        assert not torch.equal(warp.shares[0], warp.knots)


def test_a_larger_budget_goes_to_the_denoiser_before_its_classifier(quick_train, made, tmp_path):
    rows = made.reviews(200)
    quick_train(rows, recipe="diffusion-lm", steps=50)
    quick_train(rows, resume=True, steps=60)
    stages = [json.loads(line) for line in (tmp_path / "model" / "metrics.jsonl").read_text().splitlines()]
    assert [(row["stage"], row["step"]) for row in stages[-2:]] == [("denoise", 58), ("classify", 60)]


def test_a_classifier_that_was_never_trained_does_not_steer(quick_train, made, stop_at, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        quick_train(made.reviews(200), recipe="diffusion-lm", observer=stop_at(3))
    with pytest.raises(unmask.UnmaskError, match="before its classifier's"):
        unmask.load(tmp_path / "model", "cpu").generate(label="Sad")


def test_a_frozen_space_stays_so_in_a_run_that_starts_from_it(quick_train, tmp_path):
    first, second = (
        quick_train(name="first", recipe="sed"),
        quick_train(recipe="sed", from_=tmp_path / "first", steps=30),
    )
    assert torch.equal(first.parts.process.space.table(), second.parts.process.space.table())
    with pytest.raises(unmask.UnmaskError, match="different things"):
        quick_train(name="third", recipe="sed", from_=tmp_path / "first", set={"gaussian.head": "linear"})


def test_a_default_guidance_is_dropped_where_there_is_nothing_to_follow(quick_train):
    assert quick_train(steps=1, set={"sampling.guidance": 2}).settings({})[1].guidance == 1


def test_pairs_start_from_paragraph_denoising(quick_train, made, tmp_path):
    first = quick_train([" ".join(row.values()) for row in made.pairs(300)], "text", recipe="genie")
    assert first.fill("one ___{1} three ___{1} zwei", seed=0)[0].text.endswith(" zwei")
    settings = {"training.learning_rate": 1e-9}
    second = quick_train(made.pairs(99), recipe="genie", from_=tmp_path / "text", steps=1, set=settings)
    for name in ("space.embedding.weight", "encoder.0.up.weight", "layers.0.cross.mix.weight"):
        torch.testing.assert_close(*(model.parts.denoiser.get_parameter(name) for model in (first, second)))


@pytest.mark.parametrize(
    "settings",
    [
        {"space.kind": "layer-norm"},
        {"gaussian.head": "linear", "gaussian.prediction": "noise", "sampling.clamp": "end"},
        {"gaussian.head": "linear", "gaussian.prediction": "velocity", "process.schedule": "cosine"},
        {"gaussian.head": "linear", "gaussian.prediction": "mean", "process.levels": 20},
        {"gaussian.noise_factor": 2, "gaussian.preserving": True, "networks.denoiser.positions": "learned"},
    ],
)
def test_the_parts_that_no_recipe_takes_train_and_write(quick_train, tmp_path, settings):
    before, after = (quick_train(name=str(n), recipe="diffusion-lm", steps=n, set=settings) for n in (1, 60))
    assert after.score(stories(20)).nats_per_token < before.score(stories(20)).nats_per_token
    assert after.fill("Mia ___{2} the park.", seed=0)[0].text.endswith(" the park.")


def test_pretrained_embeddings_are_saved_and_stay_frozen(quick_train, hub_folders, tmp_path):
    settings = {"space.kind": "frozen", "gaussian.prior": 0, "space.pretrained": str(hub_folders["bert"])}
    first, later = (quick_train(name=str(n), recipe="diffusion-lm", steps=n, set=settings) for n in (1, 9))
    assert torch.equal(first.parts.process.space.table(), later.parts.process.space.table())
    assert first.parts.process.space.spacing() > 1


def test_output_that_is_all_padding_is_reported(quick_train, caplog):
    rows = [f"{number:03}" for number in range(999)]  # the end token is the commonest, and so the first guess
    quick_train(rows, recipe="cdcd", tokenizer="char", steps=1, set={"sampling.temperature": 0, "sampling.steps": 1})
    assert "all padding" in caplog.text


def test_a_run_that_diverges_says_so_and_keeps_a_model(quick_train, tmp_path, monkeypatch):
    monkeypatch.setattr(Estimator, "clean", lambda self, hidden, noisy, *_: noisy * hidden[:, :1] * torch.nan)
    with pytest.raises(unmask.UnmaskError, match="diverged"):
        quick_train(recipe="analog-bits", steps=30)
    monkeypatch.undo()
    assert unmask.load(tmp_path / "model", "cpu").generate(seed=0)[0].text


@pytest.mark.parametrize(
    ("recipe", "settings", "cause"),
    [
        ("diffusion-lm", {"gaussian.rounding": 0}, "collapse"),
        ("diffusion-lm", {"space.kind": "frozen"}, "space.pretrained"),
        ("diffusion-lm", {"process.schedule": "root-cosine"}, "'sqrt'"),
        ("diffusion-lm", {"process.schedule": "exploding"}, "needs a warp"),
        ("diffusion-lm", {"gaussian.prediction": "noise"}, "head='linear'"),
        ("diffusion-lm", {"process.spindle": 0.3}, "for masked noise"),
        ("cdcd", {"gaussian.anchor": 1}, "cross-entropy"),
        ("cdcd", {"gaussian.clipping": True}, "chooses the times"),
        ("analog-bits", {"gaussian.rounding": 1}, "fixed by the vocabulary"),
        ("sed", {"sampling.score_temperature": 0.8}, "euler"),
        ("sed", {"space.width": 24}, "embedder's width"),
        ("mdlm", {"gaussian.clipping": True}, "process.kind='gaussian'"),
        ("mdlm", {"sampling.solver": "ddim"}, "--solver does not apply to masked noise"),
    ],
)
def test_parts_that_cannot_work_together_are_refused_before_the_data_is_read(tmp_path, recipe, settings, cause):
    (tmp_path / "broken.jsonl").write_text('{"text": "fine"}\n' * 5000 + "{broken")
    with pytest.raises(unmask.UnmaskError, match=cause):
        unmask.train(tmp_path / "broken.jsonl", tmp_path / "out", recipe=recipe, set=settings)


@pytest.mark.parametrize("options", [{"order": "random"}, {"top_k": 5}, {"revise": 1}, {"score_temperature": 0.8}])
def test_an_option_for_another_process_is_refused(steered, options):
    with pytest.raises(unmask.UnmaskError, match=next(iter(options)).replace("_", "-")):
        steered.generate(**options)


def test_discrete_and_gaussian_models_do_not_start_from_each_other(quick_train, story_folder, model):
    with pytest.raises(unmask.UnmaskError, match="different things"):
        quick_train(recipe="cdcd", from_=story_folder)
    with pytest.raises(unmask.UnmaskError, match="--clamp does not apply to masked noise"):
        model.generate(clamp="never")


def test_a_pretrained_encoder_reads_the_source_frozen_and_is_saved_whole(quick_train, made, hub_folder, tmp_path):
    stock = shutil.copytree(hub_folder, tmp_path / "stock")
    original = transformers.AutoModelForMaskedLM.from_pretrained(stock).base_model.eval()
    settings = {"networks.denoiser.source_encoder": str(stock), "text.source_context": 64}
    quick_train(made.pairs(99), recipe="genie", tokenizer=str(stock), steps=3, set=settings)
    shutil.rmtree(stock)
    model, tokens = unmask.load(tmp_path / "model", "cpu"), torch.arange(5, 12)[None]
    torch.testing.assert_close(model.parts.denoiser.source_encoder.model(tokens)[0], original(tokens)[0])
    assert model.generate("one two")[0].text


def test_an_optional_blank_beside_a_label(quick_train, made):
    model = quick_train(made.reviews(200), recipe="cdcd", steps=2)
    assert model.fill("the ___{0,2} soup", label="Sad", seed=0)[0].text.endswith(" soup")
