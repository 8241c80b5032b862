import itertools
import math
import random
from statistics import fmean, stdev

import numpy as np
import pytest
import torch

import unmask
from unmask.data.canvas import canvas_of
from unmask.data.corpus import Corpus, Tokens
from unmask.data.sources import open_source
from unmask.objectives.categorical import CategoricalDenoising
from unmask.objectives.denoising import Denoising
from unmask.objectives.likelihood import text_bounds
from unmask.text.stories import stories


def bounds(sampler, texts, draws, objective=None):
    tokens = Corpus(open_source(texts)).tokenize(sampler.tokenizer)
    objective = objective or Denoising(sampler.network, sampler.process)
    means, variances = text_bounds(sampler, objective, tokens, draws, 0, lambda share: None)
    return means, np.sqrt(variances)


def test_with_an_exact_denoiser_the_bound_is_the_likelihood(oracle):
    distribution = {"aab": 0.4, "bba": 0.3, "abc": 0.2, "cca": 0.1}
    means, errors = bounds(oracle(distribution), list(distribution), 4000)
    assert (np.abs(means + np.log(list(distribution.values()))) < 4 * errors).all()
    assert errors.max() < 0.04


@pytest.mark.parametrize("recipe", ["masked", "vanilla"])
def test_the_bound_is_the_mean_over_every_order_of_writing(quick_train, recipe):
    sampler = quick_train(recipe=recipe, tokenizer="char", steps=60).sampler
    specials, ids = sampler.tokenizer.specials, sampler.tokenizer.encode("the ")

    def nats(order):
        row, total = torch.tensor([[specials.start, *[specials.mask] * 4, specials.end]]), 0
        for place in order:
            hidden = sampler.hidden(row, torch.ones_like(row).bool(), torch.tensor([place + 1]))
            total -= sampler.log_probs(hidden)[0, ids[place]].item()
            row[0, place + 1] = ids[place]
        return total

    means, errors = bounds(sampler, ["the "], 2000)
    assert means[0] == pytest.approx(fmean(map(nats, itertools.permutations(range(4)))), abs=4 * errors[0])


@pytest.mark.parametrize("levels", [3, 1000])
@pytest.mark.parametrize("kind", ["uniform", "nearest"])
def test_the_categorical_bound_is_tight_for_one_token(oracle, kind, levels):
    distribution = {"a": 0.6, "b": 0.3, "c": 0.1}
    sampler = oracle(distribution, kind, levels)
    means, errors = bounds(sampler, list(distribution), 4096, CategoricalDenoising(sampler.network, sampler.process))
    chances = np.array(list(distribution.values()))
    assert chances @ means == pytest.approx(-chances @ np.log(chances), abs=4 * chances @ errors)
    assert chances @ errors < 0.08


@pytest.mark.parametrize(
    ("recipe", "tokenizer"),
    [("masked", "bpe"), ("masked", "char"), ("masked", "lower-casing"), ("block", "char"), ("udlm", "char")],
)
def test_random_strings_never_score_below_their_entropy(quick_train, hub_folders, recipe, tokenizer):
    rng = random.Random(0)
    texts = ["".join(rng.choices("aAbB", k=rng.choice([8, 9, 10, 11]))) for _ in range(3000)]
    words = str(hub_folders["bert"]) if "-" in tokenizer else tokenizer
    model = quick_train(texts[:2700], recipe=recipe, tokenizer=words, steps=150)
    entropy_bits = fmean(2 * len(text) + 2 for text in texts[2700:]) / fmean(map(len, texts[2700:]))
    bits = model.score(texts[2700:], draws=16).bits_per_byte
    assert bits > entropy_bits - 0.005
    assert tokenizer != "char" or bits < entropy_bits + (0.1 if recipe == "masked" else 0.5)


def test_length_probabilities_sum_to_one(model):
    texts = Tokens(np.zeros(1), np.zeros(100_000), np.arange(100_000), running=False)
    assert np.exp(model.parts.lengths.log_prob(texts, model.parts.tokenizer.specials)).sum() == pytest.approx(
        1, abs=1e-4
    )


def test_the_standard_error_is_the_spread_between_seeds(model):
    scores = [model.score(stories(20, seed=7), seed=seed, draws=4) for seed in range(30)]
    assert stdev(s.nats_per_token for s in scores) == pytest.approx(fmean(s.stderr for s in scores), rel=0.35)


def test_score_repeats_adds_up_and_prefers_real_text(model):
    texts = [*stories(2, seed=7), " ".join(sorted(stories(1)[0].split())), " ".join(stories(12))]
    score = model.score(texts, per_row=True)
    assert score == model.score(texts, per_row=True)
    assert score.tokens == sum(map(len, model.parts.tokenizer.encode_batch(texts)))
    nats = sum(row.nats_per_token * row.tokens for row in score.rows)
    assert score.nats_per_token == pytest.approx(nats / score.tokens)
    assert score.bits_per_byte == pytest.approx(nats / math.log(2) / len("".join(texts)))
    assert score.rows[0].nats_per_token < 1.5 < score.rows[2].nats_per_token


def test_a_row_scores_the_same_with_any_batch_mates(model):
    alone, together = (
        model.score(texts, per_row=True, draws=8).rows[0] for texts in (["Mia left."], ["Mia left.", *stories(3)])
    )
    assert alone.nats_per_token == pytest.approx(together.nats_per_token, rel=0.01)


def test_the_loss_is_zero_when_nothing_is_masked(model):
    loss = Denoising(model.parts.denoiser, model.parts.process)(canvas_of([[5, 6]], [[0, 0]], 0), torch.Generator())
    assert loss.item() == 0


def test_nothing_to_score(model):
    with pytest.raises(unmask.UnmaskError, match="empty"):
        model.score([])
