from itertools import pairwise

import numpy as np
import pytest
import torch

import unmask
from unmask.data.canvas import Canvas, source_canvas
from unmask.networks.pretrained.attention import View
from unmask.objectives.denoising import Denoising
from unmask.sampling import blocks
from unmask.sampling.options import Sampling
from unmask.sampling.sampler import Row
from unmask.sampling.slots import Slot
from unmask.text.stories import stories

TOKENS = torch.arange(30, 42)[None]
ALL = torch.ones_like(TOKENS).bool()
TEXT = Canvas(TOKENS, ALL, torch.arange(12)[None] > 0)


@pytest.fixture(params=[None, "gpt2", "llama", "bart"])
def writer(request, quick_train, made, decoder_folders, fp32):
    settings = {"training.learning_rate": 0.01} | ({} if request.param else {"networks.denoiser.layers": 2})
    return quick_train(made.pairs(100), recipe="block", from_=decoder_folders.get(request.param), steps=3, set=settings)


def log_probs(model, clean, noisy, source=None):
    objective, memory = model.parts.noising(), source and model.parts.denoiser.read(source)
    present = torch.ones_like(clean).bool()
    free = present & (torch.arange(clean.shape[1]) > 0)
    hidden = objective.hidden(Canvas(clean, present, free), noisy, free, torch.ones(len(clean)), memory)
    return torch.cat([torch.zeros(1, model.parts.denoiser.head.out_features), model.sampler.log_probs(hidden)])


@torch.no_grad()
def test_a_noisy_block_sees_the_clean_ones_before_it_and_no_others(writer):
    noisy = TOKENS.masked_fill(TEXT.free, writer.parts.process.mask)
    for place in range(4, 8):
        before, after = (log_probs(writer, TOKENS.where(place != TOKENS - 30, new), noisy) for new in (7, 9))
        torch.testing.assert_close(before[:8], after[:8])
        assert not torch.allclose(before[8], after[8])


@torch.no_grad()
def test_the_cache_gives_what_training_computes(writer):
    sampler, specials = writer.sampler, writer.parts.tokenizer.specials
    laid = [([31, 32, 33, 34, 35], [40, 41]), ([], [42, 43, 44, 45])]
    rows = [
        Row(np.random.default_rng(0), [specials.start, *prompt, *[specials.mask] * (15 - len(prompt))], source=source)
        for prompt, source in laid
    ]
    for row in rows:
        row.slots = [Slot.ANY if token == specials.mask else Slot.GIVEN for token in row.tokens]
    frames = [(f.tokens.clone(), f.log_probs.clone()) for f in blocks.frames(sampler, rows, Sampling(steps=2))]
    (text, scores), checked = frames[-1], 0
    for index, row in enumerate(rows):
        source = source_canvas([row.source], specials)
        for (before, _), (after, _) in pairwise(frames):
            unwritten = (before[index] == specials.mask) | (before[index] == specials.pad)
            noisy = before[index].masked_fill(unwritten & torch.tensor(row.slots).bool(), specials.mask)
            expected = log_probs(writer, text[index, None], noisy[None], source)[:, : sampler.tokenizer.size]
            expected = (expected + sampler._bans[Slot.ANY]).log_softmax(-1)
            for place in ((before[index] != after[index]) & (after[index] != specials.mask)).nonzero()[:, 0]:
                assert scores[index, place].item() == pytest.approx(
                    expected[place, text[index, place]].item(), abs=2e-3
                )
                checked += 1
    assert checked == 25


@torch.no_grad()
def test_blocks_of_one_give_the_left_to_right_likelihood(quick_train, decoder_folders, fp32):
    model = quick_train(recipe="block", from_=decoder_folders["llama"], steps=2, set={"process.block": 1})
    expected = model.parts.denoiser.model(input_ids=TOKENS, labels=TOKENS, view=View(None)).loss.item() * 11
    assert model.parts.noising().bound(TEXT, torch.rand(1), torch.rand(1, 12)).item() == pytest.approx(expected, 1e-4)


@torch.no_grad()
def test_one_block_is_plain_masked_diffusion(quick_train, fp32):
    parts = quick_train(recipe="block", set={"process.block": 12}).parts
    plain = Denoising(parts.denoiser, parts.process)
    draw = torch.tensor([0.6]), torch.rand(1, 12)
    assert parts.noising().bound(TEXT, *draw).item() == pytest.approx(plain.bound(TEXT, *draw).item(), rel=1e-4)


@pytest.mark.parametrize("recipe", ["block", "autoregressive"])
def test_running_text_goes_on_past_the_training_length(quick_train, recipe):
    model = quick_train([" ".join(stories(300))], recipe=recipe, tokenizer="char", max_length=16, layout="running")
    assert len(model.generate("Mia", length=70, seed=0)[0].text) == 70


def test_steps_count_for_each_block_and_a_row_stops_at_its_end(quick_train):
    model = quick_train(["abcdefghij"] * 100, recipe="block", tokenizer="char", steps=200)
    assert [(r.text, r.calls) for r in model.generate(steps=2, temperature=0)] == [("abcdefghij", 6)]
    with pytest.raises(unmask.UnmaskError, match="cannot fill"):
        model.fill("ab___")
