import json
import pickle
from dataclasses import asdict

import pytest
from PIL import Image

import unmask
from unmask.sampling.film import text_of


def masks(still):
    return sum(piece.text is None for piece in still)


@pytest.mark.parametrize("options", [{}, {"revise": 2}, {"include": "park"}, {"order": "ancestral", "steps": 500}])
def test_a_history_goes_from_masks_to_the_text(model, options):
    [result] = model.generate("Mia ", seed=0, **options)
    first, *between, last = result.history
    assert first[0] == ("Mia ", None) and masks(first) > masks(between[len(between) // 2]) and len(between) < 130
    assert text_of(last) == "Mia " + result.text and all(0 < piece.confidence <= 1 for piece in last[1:])


def test_fills_rewrites_and_translations_have_theirs(model, reviewer, translator):
    [filled] = model.fill("Mia lost ___{2} at the ___{1}.", seed=0)
    assert [text_of(filled.history[0]), text_of(filled.history[-1])] == ["Mia lost ░░ at the ░.", filled.text]
    for options in ({"strength": 0.5}, {"label": "Happy"}):
        [result] = reviewer.rewrite("the soup was awful.", seed=0, **options)
        stills = list(map(text_of, result.history))
        assert stills[0] == "the soup was awful." and "░" in stills[1] and stills[-1] == result.text
    [result] = translator.generate("two six one", draft=0)
    assert list(map(text_of, result.history)) == ["", "zwei", "zwei sechs", "zwei sechs eins"]


def test_a_history_is_not_among_the_fields_and_only_the_first_results_keep_one(model):
    results = model.generate(n=260, seed=0, steps=2)
    assert json.loads(json.dumps(asdict(results[0]))).keys() == {"index", "text", "calls", "finish_reason"}
    assert pickle.loads(pickle.dumps(results)) == results
    assert [len(results[0].history), len(results[-1].history)] == [3, 1]


def test_animations_are_saved_and_never_replace_another_file(model, story_folder, cli, tmp_path):
    status, text, _ = cli("fill", "Mia lost ___{3}.", "-m", story_folder, "--animation", tmp_path / "a.gif")
    assert status == 0 and text.startswith("Mia lost") and Image.open(tmp_path / "a.gif").n_frames >= 4
    (tmp_path / "photo.gif").write_bytes(b"GIF89a")
    assert cli("generate", "-m", story_folder, "--animation", tmp_path / "photo.gif")[0] == 2
    assert (tmp_path / "photo.gif").read_bytes() == b"GIF89a"
    [result] = model.fill("猫 <i> ___", seed=0)
    with pytest.raises(unmask.UnmaskError, match=r"cannot draw '猫'.*\.html"):
        result.save_animation(tmp_path / "b.gif")
    result.save_animation(tmp_path / "b.html")
    assert "猫 &lt;i&gt;" in (tmp_path / "b.html").read_text("utf-8")


@pytest.mark.parametrize("verb", ["generate", "fill", "rewrite"])
def test_with_a_seed_for_each_input_each_gets_what_it_would_alone(model, verb):
    texts, call = ["Mia lost ___ at the ___.", "___ was happy.", "Tom found a ___{1}"], getattr(model, verb)
    alone = [result.text for seed, text in enumerate(texts) for result in call(text, n=2, seed=seed + 5)]
    assert [result.text for result in call(texts, n=2, seeds=[5, 6, 7])] == alone
    with pytest.raises(unmask.UnmaskError, match="2 seeds, and more inputs"):
        call(texts, seeds=[5, 6])
