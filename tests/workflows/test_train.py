import errno
import json
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
import transformers
from filelock import FileLock

import unmask
from unmask.text.stories import stories
from unmask.training import checkpoint, loop
from unmask.training.report import Observer


class At(Observer):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def stepped(self, state):
        if state.step == self.step:
            self.action()


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_same_weights(one, other):
    for name, network in one.parts.networks.items():
        torch.testing.assert_close(network.state_dict(), other.parts.networks[name].state_dict(), rtol=0, atol=0)


def test_a_run_leaves_metrics_and_a_plot(story_folder):
    last = metrics(story_folder)[-1]
    assert last["step"] == 1300
    assert last["held_out"] < last["unigram"] / 3
    assert (story_folder / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("stop", [1, 4, 47])
def test_a_resumed_run_equals_an_unbroken_one(quick_train, tmp_path, stop):
    options = {"steps": 80, "set": {"networks.denoiser.dropout": 0.1}}
    with pytest.raises(KeyboardInterrupt):
        quick_train(observer=At(stop, ctrl_c), **options)
    assert unmask.load(tmp_path / "model").generate()[0].text
    assert_same_weights(quick_train(resume=True, **options), quick_train(name="unbroken", **options))


def test_a_full_disk_loses_nothing(quick_train, tmp_path, monkeypatch):
    def half_written(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(unmask.UnmaskError, match="No space left"):
        quick_train(steps=80, observer=At(40, lambda: patch.setattr(checkpoint, "save_file", half_written)))
    assert unmask.load(tmp_path / "model").generate()[0].text
    assert_same_weights(quick_train(steps=80, resume=True), quick_train(name="unbroken", steps=80))


def test_kill_9(story_file, tmp_path):
    command = [sys.executable, "-m", "unmask", "train", story_file, "--out", tmp_path, "--steps", "250"]
    with subprocess.Popen([*command, "--set", "training.batch_tokens=256"], stderr=subprocess.PIPE, text=True) as run:
        validations = (line for line in run.stderr if "nats/token" in line)
        next(validations), next(validations)
        run.kill()
    assert unmask.load(tmp_path).generate()[0].text
    assert 0 < checkpoint.read_state(tmp_path).step < 250
    unmask.train(story_file, tmp_path, resume=True)
    assert metrics(tmp_path)[-1]["step"] == 250


def test_checkpoints_come_by_the_clock_too(quick_train, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "OVERHEAD_RATIO", 0)
    saved = []
    quick_train(observer=At(10, lambda: saved.append(checkpoint.read_state(tmp_path / "model").step)))
    assert saved == [9]


def test_a_time_budget_ends_the_run(quick_train, tmp_path, monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    class SecondPerStep(Observer):
        def stepped(self, state):
            clock[0] += 1

    quick_train(steps=None, minutes=0.5, observer=SecondPerStep())
    assert metrics(tmp_path / "model")[-1]["seconds"] == 30


def test_a_larger_budget_extends_a_finished_run(quick_train, tmp_path):
    before = quick_train(steps=40)
    assert_same_weights(before, quick_train(steps=None, resume=True))
    after = quick_train(steps=120, resume=True)
    assert metrics(tmp_path / "model")[-1]["step"] == 120
    assert after.score(stories(9, 1)).nats_per_token < before.score(stories(9, 1)).nats_per_token


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "already holds a model"),
        ({"resume": True, "data": stories(300, seed=1)}, "other data"),
        ({"resume": True, "recipe": "vanilla"}, "keeps the run's recipe"),
        ({"resume": True, "steps": None, "minutes": 1}, "same unit"),
        ({"overwrite": True, "data": ["tiny"]}, "too small"),
    ],
)
def test_an_existing_model_is_safe(quick_train, tmp_path, options, cause):
    before = quick_train(steps=2)
    with pytest.raises(unmask.UnmaskError, match=cause):
        quick_train(**options)
    assert_same_weights(before, unmask.load(tmp_path / "model", "cpu"))


def test_overwrite_replaces_a_model_but_no_other_folder(quick_train, tmp_path):
    quick_train(steps=2)
    assert quick_train(steps=2, recipe="vanilla", overwrite=True).recipe.name == "vanilla"
    with pytest.raises(unmask.UnmaskError, match="not a model folder"):
        quick_train(name=".", overwrite=True)


def test_two_runs_cannot_share_a_folder(quick_train, tmp_path):
    with FileLock(tmp_path / "model" / ".lock"), pytest.raises(unmask.UnmaskError, match="Another run"):
        quick_train()


def test_overfitting_stops_the_run_and_the_best_weights_stay(quick_train, tmp_path):
    rng = random.Random(0)
    noise = ["".join(rng.choices("abcdefgh", k=12)) for _ in range(60)]
    model = quick_train(noise[:20], valid=noise[20:], tokenizer="char", steps=1000)
    held_out = [row["held_out"] for row in metrics(tmp_path / "model") if row["stage"] == "denoise"]
    assert metrics(tmp_path / "model")[-1]["step"] < 900
    assert model.score(noise[20:]).nats_per_token < (min(held_out) + held_out[-1]) / 2


def test_seeds(quick_train):
    first, again, other = (quick_train(name=name, seed=seed) for name, seed in [("a", 1), ("b", 1), ("c", 2)])
    assert_same_weights(first, again)
    assert not torch.equal(first.parts.denoiser.head.weight, other.parts.denoiser.head.weight)


def test_running_text_has_no_ends(quick_train, tmp_path):
    (tmp_path / "play.txt").write_text("".join(f"A:\n{story[:30]}\n{story[30:]}\n\n" for story in stories(400)))
    model = quick_train(tmp_path / "play.txt", max_length=40, steps=60)
    assert (model.parts.lengths, model.parts.context) == (None, 40)
    assert any("\n" in result.text for result in model.generate(n=5, seed=0))


def test_long_documents_are_reported_and_learned_to_the_end(quick_train, caplog):
    caplog.set_level("INFO")
    model = quick_train([f"{'a' * (60 + n)}{'z' * 20}" for n in range(40)], tokenizer="char", max_length=16, steps=150)
    assert "longer than the context of 16" in caplog.text
    assert model.fill("zzzzzzz[MASK]zzzzzz", temperature=0)[0].blanks == ["z"]
    assert model.generate(temperature=0)[0].text == "a" * 16


def test_fine_tuning(quick_train, hub_folder, tmp_path):
    texts = stories(9, seed=1)
    tuned = quick_train(from_=hub_folder, steps=40, set={"training.learning_rate": 0.003, "training.batch_tokens": 256})
    assert (
        tuned.score(texts, draws=4).nats_per_token < unmask.load(hub_folder).score(texts, draws=4).nats_per_token - 0.3
    )
    _, report = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not report["missing_keys"]


def test_fine_tuning_resumes(quick_train, hub_folders):
    options = {"from_": hub_folders["roberta"], "set": {"training.batch_tokens": 256}}
    with pytest.raises(KeyboardInterrupt):
        quick_train(observer=At(9, ctrl_c), **options)
    assert_same_weights(quick_train(resume=True, **options), quick_train(name="unbroken", **options))


def test_starting_from_our_own_folder(quick_train, story_folder):
    assert quick_train(from_=story_folder, steps=2).score(stories(9, seed=1)).nats_per_token < 1.5


def test_learned_positions_fix_the_context(quick_train, tmp_path):
    quick_train(recipe="vanilla", steps=2)
    with pytest.raises(unmask.UnmaskError, match="learned positions"):
        quick_train(name="next", from_=tmp_path / "model", max_length=32)


@pytest.mark.parametrize("start", ["bert", "roberta"])
def test_a_tokenizer_for_another_script_stops_the_run(quick_train, hub_folders, start):
    with pytest.raises(unmask.UnmaskError, match="unknown to this tokenizer"):
        quick_train([f"今天天气很好{number}" for number in range(99)], from_=hub_folders[start])
