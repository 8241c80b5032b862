import numpy as np
import pytest
import torch
import transformers

import unmask
from unmask.data.canvas import canvas_of
from unmask.diffusion.spaces import Simplex
from unmask.sampling import solvers
from unmask.sampling.simplex import most_batch_tokens
from unmask.text.spans import with_one_block_free

SMALL = {"networks.denoiser.width": 64, "networks.denoiser.layers": 2, "training.batch_tokens": 256, "process.block": 4}
SAD = ("bad.", "awful.", "cold.")


@pytest.fixture(scope="module")
def critic(tmp_path_factory, made):
    """A classifier of the reviews, with a tokenizer of whole words."""
    rows, out = made.reviews(64), tmp_path_factory.mktemp("critic")
    names = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        ".",
        *sorted({word for row in rows for word in row["text"][:-1].split()}),
    ]
    words = transformers.BertTokenizer(vocab={name: number for number, name in enumerate(names)})
    size = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=len(names), id2label={0: "Happy", 1: "Sad"}, **size)
    )
    inputs = words([row["text"] for row in rows], padding=True, return_tensors="pt")
    labels, optimizer = (
        torch.tensor([int(row["label"] == "Sad") for row in rows]),
        torch.optim.Adam(model.parameters(), 3e-3),
    )
    for _ in range(60):
        # Smoothed, so that it is never too sure to have a gradient.
        torch.nn.functional.cross_entropy(model(**inputs).logits, labels, label_smoothing=0.4).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(out)
    words.save_pretrained(out)
    return out


@pytest.fixture(scope="module")
def simplex(tmp_path_factory, made, critic):
    texts, out = [row["text"] for row in made.reviews(2000)], tmp_path_factory.mktemp("simplex")
    return unmask.train(texts, out, recipe="ssd-lm", tokenizer=str(critic), steps=300, set=SMALL, device="cpu")


def texts(model, *inputs, **options):
    return [result.text for result in model.generate(*inputs, **{"n": 40, "seed": 0} | options)]


def test_a_clean_text_comes_back_exactly():
    table, tokens = torch.randn(50, 4), torch.arange(50)
    space = Simplex(50, 4, lambda: table)
    vectors = space.vectors(tokens, table)
    assert torch.equal(space.likeness(vectors, table).argmax(-1), tokens)
    assert torch.allclose(space.shown(vectors, None, table), table, atol=0.01)


def test_a_block_has_the_text_before_it_and_none_after():
    rows = [[2, *range(10, 17), 3], [2, 10, 11, 3]]
    batch = canvas_of(rows, [[token > 3 for token in row] for row in rows], 0)
    block = with_one_block_free(batch, torch.tensor([[2], [0]]), 3)
    assert (block.tokens[block.free].tolist(), block.present.sum(-1).tolist()) == ([12, 13, 14, 10, 11], [6, 3])


@pytest.mark.parametrize("options", [{"projection": "greedy"}, {}, {"projection": "multi-hot", "top_p": 0.9}])
def test_each_projection_is_of_signs_for_one_block_and_writes_the_language(simplex, made, monkeypatch, options):
    estimates = []
    monkeypatch.setitem(
        solvers.SOLVERS, "renoise", lambda step: estimates.append(step.estimate) or solvers.renoise(step)
    )
    written = texts(simplex, **options)
    assert np.isin(written, [row["text"] for row in made.reviews(2000)]).mean() >= 0.8
    assert torch.cat(estimates).abs().eq(1).all()
    assert ((estimates[0] > 0).sum(-1).max() > 1) == ("top_p" in options)
    assert estimates[0].shape == (40 * 4, simplex.parts.tokenizer.size)


def test_an_outside_classifier_steers_toward_and_away(simplex, critic):
    def sad(**options):
        return sum(text.endswith(SAD) for text in texts(simplex, **options))

    assert sad(classifier=critic, toward="sad") >= 33 > 30 > sad() > 10 > 4 >= sad(classifier=critic, away="Sad")
    assert texts(simplex, classifier=critic, toward="Sad", guidance=0) == texts(simplex)


def test_the_bound_is_above_the_entropy_and_below_word_frequencies(simplex, made):
    score = simplex.score([row["text"] for row in made.reviews(100, seed=1)], draws=32)
    assert np.log(72) < score.nats_per_token * score.tokens / 100 < 12


def test_rows_are_independent_and_watching_changes_nothing(simplex, fp32):
    alone = texts(simplex, "the tea was", n=3)
    assert texts(simplex, ["the tea was", "the"], n=3, watch=lambda drafts: None)[:3] == alone


def test_running_text_goes_on_past_the_context(quick_train, story_file):
    model = quick_train(story_file, recipe="ssd-lm", layout="running", tokenizer="char", max_length=20, steps=2)
    assert len(model.generate(length=50, steps=2, seed=0)[0].text) == 50


@pytest.mark.parametrize("name", ["roberta", "distilbert", "modernbert"])
def test_a_pretrained_model_starts_as_itself_and_is_saved(quick_train, made, hub_folders, fp32, name):
    model = quick_train(made.pairs(99), recipe="ssd-lm", from_=hub_folders[name], steps=2)
    network, tokens = model.parts.denoiser, torch.arange(5, 12)[None]
    features = torch.cat([model.parts.process.space.table()[tokens], torch.ones(1, 7, 1)], -1)
    at, present = torch.arange(7), torch.ones(1, 7, dtype=torch.bool)
    torch.testing.assert_close(network.denoise(features, present, at, None), network(tokens, present, at))
    assert model.generate("one two", steps=2, length=9)[0].calls in (2, 4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"clamp": "end"}, "does not apply to noise on the simplex"),
        ({"projection": "multi-hot"}, "needs one of them"),
        ({"projection": "greedy", "top_k": 3}, "draws no tokens"),
        ({"toward": "Sad"}, "give a --classifier"),
    ],
)
def test_what_cannot_be_honoured_is_refused(simplex, options, cause):
    with pytest.raises(unmask.UnmaskError, match=cause):
        simplex.generate(**options)


def test_a_classifier_needs_a_fitting_process_its_tokenizer_and_its_label(
    simplex, critic, quick_train, decoder_folders
):
    with pytest.raises(unmask.UnmaskError, match="Happy, Sad"):
        simplex.generate(classifier=critic, toward="glad")
    with pytest.raises(unmask.UnmaskError, match="another tokenizer"):
        quick_train(recipe="ssd-lm", steps=1).generate(classifier=critic, toward="Sad")
    with pytest.raises(unmask.UnmaskError, match="needs masked noise"):
        quick_train(name="sphere", recipe="cdcd", steps=1).generate(classifier=critic, toward="Sad")
    with pytest.raises(unmask.UnmaskError, match="cannot take a reward"):
        simplex.generate(reward=len)
    with pytest.raises(unmask.UnmaskError, match="not from a decoder"):
        quick_train(name="decoder", recipe="ssd-lm", from_=decoder_folders["gpt2"])


def test_rows_stay_within_a_pretrained_models_positions(quick_train, hub_folders):
    text = " ".join(["the"] * 90)
    model = quick_train(
        [f"{text} {n}" for n in range(9)], recipe="ssd-lm", from_=hub_folders["bert"], steps=30, max_length=94
    )
    assert model.score([text], draws=64).nats_per_token > 0


def test_a_large_vocabulary_gets_small_batches():
    assert most_batch_tokens(50_000, 8, torch.device("cpu")) / 4 * 8 * 50_000 * 4 < 300e6
