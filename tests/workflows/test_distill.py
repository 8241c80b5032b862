import pytest
import torch
from safetensors.torch import load_file

import unmask
from unmask.data.canvas import canvas_of
from unmask.objectives.distilling import Distilling
from unmask.sampling.options import Sampling


def all_masked(model, texts, turns):
    specials, objective = (
        model.parts.tokenizer.specials,
        Distilling(model.parts.denoiser, model.parts.process, Sampling(steps=1), turns),
    )
    rows = [[specials.start, *row, specials.end] for row in model.parts.tokenizer.encode_batch(texts)]
    batch = canvas_of(rows, [[0, *[1] * (len(row) - 2), 0] for row in rows], specials.pad)
    return objective(batch, torch.Generator().manual_seed(0)).item()


def test_one_turn_of_the_teacher_teaches_nothing_and_two_do(model):
    texts = ["Mia lost her ball at the park.", "Tom was happy."] * 4
    assert all_masked(model, texts, 1) == pytest.approx(0, abs=1e-6) and all_masked(model, texts, 2) > 0.05


def test_in_one_pass_a_student_mixes_up_fewer_texts_than_its_teacher(quick_train, tmp_path, cli):
    texts, data = ["a b c d"] * 7 + ["e f g h"] * 3, tmp_path / "texts.txt"
    data.write_text("\n".join(texts * 100))
    teacher = quick_train(texts * 100, steps=150, set={"sampling.temperature": 1.0})
    arguments = ["distill", data, "-m", tmp_path / "model", "--out", tmp_path / "student", "--layout", "lines"]
    assert cli(*arguments, "--passes", 1, "--steps", 100, "--set", "training.batch_tokens=512")[0] == 0
    results = unmask.load(tmp_path / "student").generate(n=200, seed=0)
    assert {result.calls for result in results} == {1}
    assert (
        sum(one.text in texts for one in results)
        > 100
        > 90
        > sum(one.text in texts for one in teacher.generate(n=200, seed=0, steps=1))
    )


def test_a_resumed_run_keeps_its_teacher(story_folder, story_file, tmp_path, stop_at):
    options = {"steps": 8, "set": {"training.batch_tokens": 256}, "device": "cpu"}
    unmask.distill(story_file, story_folder, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        unmask.distill(story_file, story_folder, tmp_path / "broken", observer=stop_at(4), **options)
    unmask.distill(story_file, story_folder, tmp_path / "broken", resume=True, **options)
    torch.testing.assert_close(*(load_file(tmp_path / name / "checkpoint.safetensors") for name in ("whole", "broken")))


def test_a_left_to_right_teacher_learns_to_draft(quick_train, made, tmp_path):
    pairs, asked = made.pairs(2000), made.pairs(8, 9)
    teacher = quick_train(pairs, recipe="autoregressive", steps=200, set={"networks.denoiser.width": 64})
    student = unmask.distill(
        pairs, tmp_path / "model", tmp_path / "student", steps=150, set={"training.batch_tokens": 256}, device="cpu"
    )
    before, after = ([model.generate(pair["source"])[0] for pair in asked] for model in (teacher, student))
    assert sum(one.text == pair["target"] for one, pair in zip(after, asked, strict=True)) >= 7
    assert sum(one.calls for one in after) < 0.75 * sum(one.calls for one in before)


def test_what_cannot_be_distilled_is_refused(story_folder, story_file, pair_folder, made, request, tmp_path):
    gaussian = request.config.rootpath / "tests" / "format_4"
    for arguments, options, cause in [
        ((story_file, gaussian, tmp_path / "out"), {}, "cannot be distilled"),
        ((story_file, story_folder, story_folder), {"overwrite": True}, "replace its teacher"),
        ((made.pairs(99), story_folder, tmp_path / "out"), {}, "is for text, and the data is pairs"),
        ((made.pairs(99), pair_folder, tmp_path / "out"), {"passes": 4}, "Leave out --passes"),
    ]:
        with pytest.raises(unmask.UnmaskError, match=cause):
            unmask.distill(*arguments, steps=2, **options)
