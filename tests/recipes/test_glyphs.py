import pytest
import torch
from PIL import Image

import unmask
from unmask.data.canvas import canvas_of
from unmask.data.tokenizer import train_bpe, train_characters
from unmask.diffusion.estimating import Estimator
from unmask.diffusion.gaussian import Level
from unmask.diffusion.glyphs import draw_tokens
from unmask.diffusion.pages import reader_states
from unmask.text.stories import stories

SMALL = {"networks.denoiser.width": 32, "training.batch_tokens": 256}


@pytest.fixture(scope="module")
def painter(tmp_path_factory):
    settings = SMALL | {"space.cascade": True, "stages.0.share": 1, "stages.1.share": 0.1, "stages.2.share": 0.1}
    out = tmp_path_factory.mktemp("glyphs")
    return unmask.train(stories(600), out, recipe="glyphdiffusion", steps=120, set=settings, device="cpu")


def canvas_for(model, texts):
    specials = model.parts.tokenizer.specials
    rows = [[specials.start, *row, specials.end] for row in model.parts.tokenizer.encode_batch(texts)]
    return canvas_of(rows, [[0] + [1] * (len(row) - 1) for row in rows], specials.pad)


def test_a_line_has_the_same_shape_under_any_vocabulary_and_only_the_end_is_blank():
    small, large = train_characters(["ab \n"]), train_bpe(stories(500), 600)
    for tokenizer in (small, large):
        pictures = draw_tokens(tokenizer, None)
        assert pictures.shape == (tokenizer.size, 12, 48)
        written = [token for token, piece in enumerate(tokenizer.pieces) if piece.isprintable() or piece == "\n"]
        assert [token for token in written if not pictures[token].any()] == [tokenizer.specials.end]


def test_the_reader_returns_the_text_of_a_clean_page(painter):
    parts, canvas = painter.parts, canvas_for(painter, stories(30, seed=1))
    table, tokens = parts.reading.space.table(), canvas.tokens[canvas.free]
    hidden = reader_states(Estimator(parts.reader, parts.reading, canvas, table), table[tokens])
    assert (parts.reader.head(hidden).argmax(-1) == tokens).float().mean() >= 0.95


def test_the_cascade_begins_at_half_the_resolution_and_the_prediction_is_the_noise(painter):
    process = painter.parts.process
    assert (process.space.shape, painter.parts.enlarging.process.space.shape) == ((6, 24), (12, 48))
    clean, noise, level = torch.rand(4, 144), torch.randn(4, 144), Level.of(torch.full([4], 0.2))
    noisy, guess = level.mix(clean, noise), torch.rand(4, 144)
    torch.testing.assert_close(process.error(guess, clean, noisy, level), noise - level.noise_in(noisy, guess))


def test_a_page_does_not_depend_on_its_batch_mates(painter, fp32):
    parts, texts = painter.parts, ["Mia sat.", stories(1)[0]]

    def hidden(canvas):
        lines = parts.process.space.table()[canvas.tokens[canvas.free]]
        estimator = Estimator(parts.denoiser, parts.process, canvas, parts.process.space.table())
        return estimator.hidden(lines, Level.of(torch.full([len(lines)], 0.5)), None, None)

    alone = hidden(canvas_for(painter, texts[:1]))
    torch.testing.assert_close(hidden(canvas_for(painter, texts))[: len(alone)], alone, atol=1e-4, rtol=0)


def test_the_animation_is_of_the_text_that_is_returned_and_replaces_no_other_file(painter, tmp_path):
    assert painter.animate(tmp_path / "a.gif", steps=8, seed=0) == painter.generate(steps=8, seed=0)[0]
    with Image.open(tmp_path / "a.gif") as film:
        assert film.n_frames > 4
    (tmp_path / "photo.gif").write_bytes(b"GIF89a")
    with pytest.raises(unmask.UnmaskError, match="already exists"):
        painter.animate(tmp_path / "photo.gif")


def test_characters_that_the_font_lacks_are_reported_before_training(quick_train, caplog, tmp_path):
    with pytest.raises(unmask.UnmaskError, match=r"cannot draw 3 .* 猫 \(U\+732B\)"):
        quick_train([f"猫猫が 好 {number}" for number in range(99)], recipe="glyphdiffusion", tokenizer="char")
    assert not (tmp_path / "model").exists()
    quick_train([*stories(99), *["A 猫."] * 5], recipe="glyphdiffusion", steps=2)
    assert "cannot draw 1 of" in caplog.text
    with pytest.raises(unmask.UnmaskError, match="Cannot read the font"):
        quick_train(name="other", recipe="glyphdiffusion", set={"space.font": __file__})


@pytest.mark.parametrize("step", [1, 4, 14])
def test_a_run_resumed_in_any_stage_equals_an_unbroken_one(quick_train, made, stop_at, step):
    options = {"recipe": "glyphdiffusion", "steps": 26, "set": {"space.cascade": True}}
    whole = quick_train(made.pairs(99), "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        quick_train(made.pairs(99), observer=stop_at(step), **options)
    resumed = quick_train(made.pairs(99), resume=True, **options)
    for name, network in whole.parts.networks.items():
        torch.testing.assert_close(resumed.parts.networks[name].state_dict(), network.state_dict())
