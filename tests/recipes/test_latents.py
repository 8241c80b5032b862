import pytest
import torch

import unmask
from unmask.data.canvas import source_canvas
from unmask.diffusion.flow import flow
from unmask.networks.pretrained.decoders import EncoderDecoder
from unmask.networks.pretrained.loading import load_network
from unmask.text.attributes import Attributes
from unmask.text.stories import stories
from unmask.training.report import Observer


@pytest.fixture
def latent(quick_train, start_for):
    def train(recipe, data=None, **options):
        return quick_train(data, recipe=recipe, from_=start_for(recipe), **options)

    return train


@pytest.mark.parametrize("recipe", ["ld4lg", "latentops"])
def test_training_changes_no_weight_of_the_pretrained_model(latent, start_for, recipe):
    after = latent(recipe, steps=30).parts.helpers["frozen"].model.state_dict()
    for name, weight in load_network(str(start_for(recipe))).model.state_dict().items():
        assert torch.equal(after[name][: len(weight)], weight)


def test_states_are_normalised_and_at_full_width_come_back_as_they_were(latent, fp32):
    parts = latent("ld4lg", steps=2).parts
    texts = source_canvas(parts.tokenizer.encode_batch(stories(40, seed=1)), parts.tokenizer.specials)
    latents = parts.space.encoded(texts)
    assert (float(latents.mean()), float(latents.std())) == pytest.approx((0, 1), abs=0.1)
    ours, its_own = parts.space.memory(latents, texts.present), parts.space.model.read(texts)
    for rebuilt, true in zip(ours.encoded, its_own.encoded, strict=True):
        torch.testing.assert_close(
            *(one.keys.transpose(1, 2)[texts.present] for one in (rebuilt, true)), atol=1e-3, rtol=0
        )


def test_each_text_is_encoded_once(latent, monkeypatch, made):
    rows, encode = [], EncoderDecoder.encode

    def counting(self, source):
        rows.extend(tuple(row[flags].tolist()) for row, flags in zip(source.tokens, source.present, strict=True))
        return encode(self, source)

    class Late(Observer):
        def stepped(self, state):
            monkeypatch.setattr(EncoderDecoder, "encode", counting)

    latent("ld4lg", made.reviews(300), steps=60, observer=Late(), set={"stages.0.share": 0.1})
    texts = [row for row in rows if row[0] == 0]  # loading probes the model with a row that has no start token
    assert len(texts) == len(set(texts)) > 50


def test_the_label_and_the_earlier_estimate_enter_by_cross_attention_alone(latent, made, fp32):
    model = latent("ld4lg", made.reviews(200), steps=30)
    network, specials = model.parts.denoiser, model.parts.tokenizer.specials
    noisy, present = torch.randn(5, model.parts.space.size), torch.ones(1, 5, dtype=torch.bool)

    def outputs():
        memories = [network.read(source_canvas([model.parts.label_tokens(one)], specials)) for one in model.labels]
        inputs = [(None, memories[0]), (None, memories[1]), (noisy.flip(0), memories[0])]
        return [network.predict(noisy, torch.full((5, 1), 0.5), present, *one) for one in inputs]

    plain, *others = outputs()
    assert not any(torch.allclose(plain, other) for other in others)
    for block in network.layers:
        block.cross.mix.weight.data.zero_()
    plain, *others = outputs()
    assert all(torch.allclose(plain, other) for other in others)


def test_without_operators_a_latent_stays_and_under_a_linear_one_it_moves_by_half_the_integral_of_beta():
    latents, slope = torch.randn(3, 8), torch.randn(8)
    torch.testing.assert_close(flow(latents, lambda z: 0 * z.sum(-1)), latents)
    torch.testing.assert_close(flow(latents, lambda z: z @ slope), latents + 5.025 * slope, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_attributes_compose_in_a_pair_that_no_text_has_and_edit_a_sentence(latent, made):
    rows = [row | {"label": f"{row['label']}, {row['text'].split()[1]}"} for row in made.reviews(3000)]
    unseen = [row | {"label": "Sad,"} if row["label"] == "Sad, tea" else row for row in rows]
    size = {"networks.denoiser.width": 64, "training.batch_tokens": 512, "space.width": 16}
    model = latent("latentops", unseen, steps=500, set=size | {"stages.1.share": 0.04, "stages.2.share": 0.2})
    sad = ("bad.", "awful.", "cold.")
    texts = [result.text for result in model.generate(label="tea, sad", n=40, seed=0)]
    assert sum(" tea " in text and text.endswith(sad) for text in texts) >= 28  # by chance, 5
    happy = sorted({row["text"] for row in rows if row["label"].startswith("Happy")})
    assert sum(new.text == old for new, old in zip(model.rewrite(happy, strength=0), happy, strict=True)) >= 34
    edited = [result.text for result in model.rewrite(happy, label="sad")]
    assert (
        sum(new.endswith(sad) and new.split()[1] == old.split()[1] for new, old in zip(edited, happy, strict=True))
        >= 24
    )


def test_the_fields_of_a_label():
    attributes = Attributes(["yes, Long, no", "no,short,yes", ",short,"])
    assert attributes.codes("no, long, no") == [0, 0, 0]
    assert attributes.codes("SHORT") == [-1, 1, -1]
    assert attributes.codes(",,yes") == [-1, -1, 1]
    for label, cause in [("yes", "Ambiguous"), ("long,short", "Contradictory"), ("tall", "Unknown")]:
        with pytest.raises(unmask.UnmaskError, match=cause):
            attributes.codes(label)
    assert Attributes(["food, drink", "staff"]).codes("Food, drink") == [0]


@pytest.mark.parametrize(("recipe", "step"), [("ld4lg", 25), ("latentops", 15), ("latentops", 36), ("latentops", 39)])
def test_a_run_resumed_in_any_stage_equals_an_unbroken_one(latent, made, stop_at, fp32, recipe, step):
    whole = latent(recipe, made.reviews(200), name="whole", steps=40)
    with pytest.raises(KeyboardInterrupt):
        latent(recipe, made.reviews(200), steps=40, observer=stop_at(step))
    resumed = latent(recipe, made.reviews(200), steps=40, resume=True)
    for name, network in whole.parts.networks.items():
        torch.testing.assert_close(resumed.parts.networks[name].state_dict(), network.state_dict(), atol=5e-3, rtol=0)


@pytest.mark.parametrize("recipe", ["ld4lg", "latentops"])
def test_what_a_latent_cannot_do_is_refused(latent, recipe):
    model = latent(recipe, steps=3)
    for call, cause in [
        (lambda: model.generate("Mia"), "no prompt"),
        (lambda: model.fill("a ___"), "cannot fill"),
        (lambda: model.generate(top_k=3), "does not apply"),
        (lambda: model.generate(ban="the"), "cannot take --ban"),
        (lambda: model.rewrite("Mia sat.", keep="Mia"), "no --keep"),
        (lambda: model.rewrite("Mia sat. " * 200), "encodes 1 to"),
    ]:
        with pytest.raises(unmask.UnmaskError, match=cause):
            call()


@pytest.mark.parametrize("recipe", ["ld4lg", "latentops"])
def test_running_text_is_written_without_special_tokens(latent, story_file, recipe):
    model = latent(recipe, story_file, steps=3, layout="running", max_length=24)
    assert not any("pad" in result.text for result in model.generate(n=3, seed=0))


def test_the_wrong_kind_of_pretrained_model_is_refused(quick_train, decoder_folders):
    with pytest.raises(unmask.UnmaskError, match="such as BART"):
        quick_train(recipe="ld4lg", from_=decoder_folders["gpt2"])
    with pytest.raises(unmask.UnmaskError, match="such as GPT-2"):
        quick_train(recipe="latentops", from_=decoder_folders["bart"])
