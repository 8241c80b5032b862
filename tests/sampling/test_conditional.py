import itertools
from collections import Counter
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch

from unmask import UnmaskError
from unmask.data.canvas import source_canvas
from unmask.sampling.options import Sampling
from unmask.sampling.revising import revise
from unmask.sampling.runner import Written
from unmask.sampling.sampler import Row
from unmask.sampling.slots import Slot

GOOD = ("good.", "great.", "lovely.")


def texts(results):
    return [result.text for result in results]


@pytest.fixture(scope="module")
def held_out(made):
    return list(zip(*((row["source"], row["target"]) for row in made.pairs(60, seed=1)), strict=True))


@pytest.mark.parametrize(
    "options",
    [{}, {"steps": 4}, {"steps": 3, "revise": 2}, {"length_beam": 3}, {"candidates": 4}, {"guidance": 1.5},
     {"candidates": 4, "select": "score", "left_to_right": False}],
)  # fmt: skip
def test_every_way_of_writing_translates(translator, held_out, options):
    written = texts(translator.generate(held_out[0], seed=0, **options))
    assert fmean(map(str.__eq__, written, held_out[1])) >= 0.85


@pytest.mark.parametrize("options", [{}, {"temperature": 3.0}, {"temperature": 2.0, "guidance": 2.0, "length": 4}])
def test_drafts_never_change_the_text(fp32, translator, held_out, options):
    plain, *drafted = (texts(translator.generate(held_out[0], draft=draft, seed=0, **options)) for draft in (0, 1, 4))
    assert drafted == [plain, plain]


def test_drafts_save_passes(translator):
    [plain], [drafted] = (translator.generate("one two three four five six", draft=draft) for draft in (0, None))
    assert plain.calls == len(translator.parts.tokenizer.encode(plain.text)) + 1
    assert drafted.calls <= plain.calls / 2 + 1


def test_a_result_does_not_depend_on_its_batch(translator, held_out):
    together = texts(translator.generate(held_out[0], temperature=3, seed=1))
    assert texts(translator.generate(held_out[0][:2], temperature=3, seed=1)) == together[:2]


def test_one_result_is_greedy_and_several_are_drawn(translator):
    assert translator.settings({})[1].temperature == 0
    assert translator.settings({"n": 2})[1].temperature == translator.settings({"top_k": 5})[1].temperature > 0
    assert translator.settings({"n": 2, "temperature": 0})[1].temperature == 0


@pytest.mark.parametrize("select", ["mbr", "score"])
def test_candidates_beat_a_single_draw(translator, held_out, select):
    def right(**options):
        return sum(
            map(str.__eq__, texts(translator.generate(held_out[0], temperature=2, seed=0, **options)), held_out[1])
        )

    assert right(candidates=12, select=select) > right() + 5


def test_a_length_beam_tries_several_lengths(translator):
    frames = []
    translator.generate("one two three", length_beam=3, watch=frames.append)
    assert len({draft.count(None) for draft in frames[0]}) == 3


def test_inputs_are_read_only_as_needed(translator):
    read = itertools.count()
    results = translator.iter_generate("one two" for _ in read)
    assert [result.index for result in itertools.islice(results, 600)] == list(range(600))
    assert next(read) <= 2048


def test_a_long_source_is_cut_with_a_warning(translator, caplog):
    assert translator.generate("one" + " two" * 199)[0].text
    assert "72 tokens in all" in caplog.text


def test_filling_a_target(translator):
    assert translator.fill("eins ___{1} drei", source="one five three", temperature=0)[0].blanks == ["fünf"]
    with pytest.raises(UnmaskError, match="--draft applies to generate"):
        translator.fill("eins ___", source="one two", draft=0)


def test_a_planted_wrong_token_is_replaced_and_a_given_one_is_not(oracle):
    sampler = oracle({"aaaaaa": 0.5, "bbbbbb": 0.5})
    specials, tokens = sampler.tokenizer.specials, sampler.tokenizer.encode("aabaaa")

    def revised(slots):
        row = Row(np.random.default_rng(0), [specials.start, *tokens, specials.end], [Slot.GIVEN, *slots, Slot.GIVEN])
        [done] = revise(sampler, [row], [replace(Written.nothing_in(row), calls=1)], Sampling(revise=3, temperature=0))
        return sampler.tokenizer.decode(done.tokens[1:-1])

    assert revised([Slot.ANY] * 6) == "aaaaaa"
    assert revised([Slot.ANY, Slot.ANY, Slot.GIVEN, Slot.ANY, Slot.ANY, Slot.ANY])[2] == "b"


def test_guidance_is_the_product_of_powers(fp32, reviewer):
    sampler, specials = reviewer.sampler, reviewer.parts.tokenizer.specials
    row = torch.tensor([[specials.start, *[specials.mask] * 5, specials.end]])

    @torch.no_grad()
    def log_probs(label, guidance=1.0):
        condition = sampler.read(source_canvas([sampler.tokenizer.encode(label)], specials), guidance)
        return sampler.log_probs(sampler.hidden(row, row >= 0, torch.tensor([4]), condition))

    wanted = (3 * log_probs("Happy") - 2 * log_probs("")).log_softmax(-1)
    torch.testing.assert_close(log_probs("Happy", 3.0), wanted, atol=1e-3, rtol=1e-3)


def test_labels(reviewer):
    def good(**options):
        return fmean(result.text.endswith(GOOD) for result in reviewer.generate(n=100, seed=0, **options))

    assert reviewer.labels == ["Happy", "Sad"]
    assert good(label="happy") > 0.9
    assert good(label="SAD") < 0.1
    assert 0.25 < good() < 0.75
    assert 0.25 < good(label="happy", guidance=0) < 0.75
    assert reviewer.fill("the tea was ___{1}.", label="Happy")[0].text.endswith(GOOD)
    assert reviewer.generate("the soup was", label="Happy", seed=0)[0].text.endswith(GOOD)


def test_a_text_is_likelier_under_its_own_label(reviewer):
    right, wrong = (reviewer.score([{"text": "the tea was good.", "label": label}]) for label in ("Happy", "Sad"))
    assert right.nats_per_token < reviewer.score(["the tea was good."]).nats_per_token < wrong.nats_per_token


def test_left_to_right_draws_follow_the_exact_likelihood(quick_train):
    model = quick_train(
        ["ab", "ab", "ab", "ab", "b", "b", "bab"] * 50,
        recipe="autoregressive",
        tokenizer="char",
        steps=200,
        set={"training.batch_tokens": 2048},
    )
    counts = Counter(texts(model.generate(n=3000, temperature=1, seed=0)))
    for text, share in [("ab", 4 / 7), ("b", 2 / 7), ("bab", 1 / 7)]:
        score = model.score([text])
        assert (score.bound, score.stderr) == (False, 0)
        assert np.exp(-score.nats_per_token * score.tokens) == pytest.approx(counts[text] / 3000, abs=0.03)
        assert counts[text] / 3000 == pytest.approx(share, abs=0.08)
    prompted = model.generate(["ba", "", "a"], temperature=0)
    assert [(result.text, result.calls) for result in prompted] == [("b", 3), ("ab", 3), ("b", 3)]


@pytest.mark.parametrize(
    ("which", "options", "cause"),
    [
        ("reviewer", {"label": "angry"}, "Unknown label 'angry'. Choose from: Happy, Sad"),
        ("reviewer", {"guidance": 2}, "needs a --label"),
        ("model", {"label": "a"}, "without labels"),
        ("model", {"draft": 2}, "parallel only"),
        ("model", {"length_beam": 2}, "model of pairs"),
        ("model", {"select": "mbr"}, "among --candidates"),
        ("translator", {}, "input 1 is empty"),
        ("translator", {"steps": 2, "draft": 2}, "--steps is for writing in parallel"),
        ("translator", {"draft": 9}, "at most"),
    ],
)
def test_what_a_model_cannot_honour_is_refused(request, which, options, cause):
    with pytest.raises(UnmaskError, match=cause):
        request.getfixturevalue(which).generate(**options)


def test_a_left_to_right_model_refuses_steps_and_blanks(quick_train):
    model = quick_train(recipe="autoregressive")
    with pytest.raises(UnmaskError, match="takes no --steps"):
        model.generate(steps=4)
    with pytest.raises(UnmaskError, match="cannot fill"):
        model.fill("Mia ___ home.")
