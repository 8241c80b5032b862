"""A kill is simulated by copying the directory before each rename and deletion, which is the state that SIGKILL
leaves there: no cleanup has run."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import unmask
from unmask.serialization import model_directory, transaction
from unmask.text.stories import stories
from unmask.training import loop
from unmask.training.checkpoint import read_state
from unmask.training.report import Observer

OLD_DATA = stories(30)
NEW_DATA = stories(30, seed=1)
SETTINGS = {"training.batch_tokens": 64, "training.held_out_tokens": 64}
USER_FILES = {"notes.txt": b"notes", "script.py": b"print()", "data/rows.txt": b"rows"}


@pytest.fixture(autouse=True)
def skip_samples_and_plot(monkeypatch):
    monkeypatch.setattr(loop, "show_samples", lambda *_: [])
    monkeypatch.setattr(loop, "write_plot", lambda directory, _: (directory / "loss.png").write_bytes(b"plot"))


@pytest.fixture
def train(quick_train):
    def train_model(directory, data=OLD_DATA, **options):
        options["set"] = SETTINGS | options.get("set", {})
        return quick_train(data, name=directory, **{"steps": 2, **options})

    return train_model


@pytest.fixture
def record_kill_points(tmp_path):
    @contextmanager
    def record(directory):
        snapshots = []

        def wrap_operation(operation):
            def copy_then_run(*arguments, **options):
                if directory.exists() and (not snapshots or read_files(directory) != read_files(snapshots[-1])):
                    snapshots.append(shutil.copytree(directory, tmp_path / f"killed_{len(snapshots)}" / directory.name))
                return operation(*arguments, **options)

            return copy_then_run

        with pytest.MonkeyPatch.context() as patch:
            for name in ("replace", "rename", "unlink", "rmdir"):
                patch.setattr(os, name, wrap_operation(getattr(os, name)))
            yield snapshots

    return record


class FailAtStep(Observer):
    def __init__(self, step):
        self.step = step

    def stepped(self, state):
        if state.step == self.step:
            raise RuntimeError("step failed")


def read_files(directory):
    files = (file for file in directory.rglob("*") if file.is_file() and file.name != ".lock")
    return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def write_user_files(directory):
    for name, content in USER_FILES.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content)


def get_model_identity(model):
    parts = model.parts
    weights = [
        tensor.numpy().tobytes() for network in parts.networks.values() for tensor in network.state_dict().values()
    ]
    return hash((parts.recipe.model_dump_json(), parts.tokenizer.backend.to_str(), *weights))


def load_without_writing(directory):
    files = read_files(directory)
    model = unmask.load(directory, "cpu")
    assert read_files(directory) == files
    return model


def assert_flat(directory, expected_names):
    assert {file.name for file in directory.iterdir()} - {".lock"} == expected_names - {".lock"}


def list_names(directory):
    return {file.name for file in directory.iterdir()}


@pytest.mark.parametrize("old_base", [None, "llama"])
def test_overwrite_killed_at_any_point_leaves_old_or_new_model(
    train, tmp_path, record_kill_points, decoder_folders, hub_folders, old_base
):
    directory = tmp_path / "model"
    old_model = train(directory, from_=decoder_folders.get(old_base))
    write_user_files(directory)
    new_options = {"from_": hub_folders["roberta"]} if old_base else {"recipe": "autoregressive"}
    with record_kill_points(directory) as snapshots:
        new_model = train(directory, NEW_DATA, overwrite=True, **new_options)
    assert not list_names(directory) & {"chat_template.jinja", ".pending", ".committed", ".partial"}
    assert ("length.safetensors" in list_names(directory)) == ("length" in new_model.parts.networks)

    outcome_by_identity = {get_model_identity(old_model): "old", get_model_identity(new_model): "new"}
    outcomes = []
    for snapshot in snapshots:
        model = load_without_writing(snapshot)
        outcomes.append(outcome_by_identity[get_model_identity(model)])
        expected_model = old_model if outcomes[-1] == "old" else new_model
        assert model.parts.card == expected_model.parts.card
        assert model.parts.tokenizer.stock_files == expected_model.parts.tokenizer.stock_files
        if model_directory.has_manifest(snapshot / ".pending") or outcomes[-1] == "new":
            resumed_model = train(snapshot, NEW_DATA, resume=True, **new_options)
            assert get_model_identity(resumed_model) == get_model_identity(new_model)
            assert_flat(snapshot, list_names(directory))
        assert USER_FILES.items() <= read_files(snapshot).items()
    assert outcomes == sorted(outcomes, reverse=True)
    assert set(outcomes) == {"old", "new"}


def test_overwrite_works_after_overwrite_was_killed_at_any_point(train, tmp_path, record_kill_points):
    directory = tmp_path / "model"
    train(directory)
    with record_kill_points(directory) as snapshots:
        expected_model = train(directory, NEW_DATA, overwrite=True, recipe="autoregressive", steps=1)
    for snapshot in snapshots:
        model = train(snapshot, NEW_DATA, overwrite=True, recipe="autoregressive", steps=1)
        assert get_model_identity(model) == get_model_identity(expected_model)
        assert_flat(snapshot, list_names(directory))


@pytest.mark.parametrize("is_resumed", [False, True])
def test_run_killed_at_any_point_resumes_to_the_same_model(train, tmp_path, record_kill_points, stop_at, is_resumed):
    directory = tmp_path / "model"
    options = {"recipe": "autoregressive", "resume": True}
    if is_resumed:
        with pytest.raises(KeyboardInterrupt):
            train(directory, observer=stop_at(1), **options)
    with record_kill_points(directory) as snapshots:
        expected_model = train(directory, **options)
    assert len(snapshots) > 5
    for snapshot in snapshots:
        if is_resumed or model_directory.is_occupied(snapshot):
            load_without_writing(snapshot)
        assert get_model_identity(train(snapshot, **options)) == get_model_identity(expected_model)
        assert read_state(snapshot).finished
        assert_flat(snapshot, list_names(directory))


def test_save_killed_at_any_point_leaves_whole_model_or_empty_directory(tmp_path, record_kill_points, hub_folders):
    model = unmask.load(hub_folders["roberta"], "cpu")
    with record_kill_points(tmp_path / "model") as snapshots:
        model.save(tmp_path / "model")
    assert {model_directory.is_occupied(snapshot) for snapshot in snapshots} == {False, True}
    for snapshot in snapshots:
        if not model_directory.is_occupied(snapshot):
            model.save(snapshot)
        assert get_model_identity(load_without_writing(snapshot)) == get_model_identity(model)


@pytest.mark.parametrize("failing_step", [1, 3])
def test_failed_overwrite_keeps_the_previous_model_and_its_run(train, tmp_path, failing_step, caplog):
    """Steps 1 and 2 train the length network, and step 3 is the denoiser's first."""
    directory = tmp_path / "model"
    train(directory)
    files = read_files(directory)
    with pytest.raises(RuntimeError, match="step failed"):
        train(directory, NEW_DATA, overwrite=True, steps=40, observer=FailAtStep(failing_step))
    assert files.items() <= read_files(directory).items()
    assert "still holds the previous model" in caplog.text
    assert ("--resume continues it" in caplog.text) == (directory / ".pending").exists() == (failing_step == 3)
    train(directory, resume=True, steps=4)
    assert read_state(directory).step == 4


def test_resume_without_overwrite_extends_the_previous_model_if_both_runs_match(train, tmp_path, stop_at):
    directory = tmp_path / "model"
    train(directory)
    with pytest.raises(KeyboardInterrupt):
        train(directory, overwrite=True, steps=6, seed=1, observer=stop_at(3))
    train(directory, resume=True, steps=8)
    assert (read_state(directory).seed, read_state(directory).step) == (0, 8)


def test_overwrite_from_a_pretrained_model_keeps_a_config_of_the_user(train, tmp_path, decoder_folders):
    directory = tmp_path / "model"
    train(directory)
    (directory / "config.json").write_text('{"editor": "vi"}')
    with pytest.raises(unmask.UnmaskError, match=r"would replace .*config\.json"):
        train(directory, overwrite=True, from_=decoder_folders["gpt2"])
    assert (directory / "config.json").read_text() == '{"editor": "vi"}'


@pytest.mark.parametrize("options", [{"seed": 1}, {"overwrite": True}])
def test_interrupted_overwrite_keeps_the_previous_model_and_resumes(train, tmp_path, stop_at, options):
    directory = tmp_path / "model"
    old_model = train(directory)
    with pytest.raises(KeyboardInterrupt):
        train(directory, overwrite=True, steps=6, seed=1, observer=stop_at(3))
    assert get_model_identity(unmask.load(directory, "cpu")) == get_model_identity(old_model)
    train(directory, resume=True, steps=None, **options)
    train(tmp_path / "unbroken", steps=6, seed=1)
    expected_tensors = load_file(tmp_path / "unbroken" / "checkpoint.safetensors")
    torch.testing.assert_close(load_file(directory / "checkpoint.safetensors"), expected_tensors, rtol=0, atol=0)


def test_overwrite_replaces_the_model_at_the_first_validation_of_the_denoiser(train, tmp_path):
    directory = tmp_path / "model"
    train(directory)
    saved_seeds = {}

    class RecordSavedSeed(Observer):
        def stepped(self, state):
            saved_seeds[state.step] = read_state(directory).seed

    train(directory, overwrite=True, steps=44, seed=1, observer=RecordSavedSeed())
    assert saved_seeds == {step: int(step > 27) for step in range(1, 45)}


def test_overwrite_of_the_working_directory_keeps_its_inode_and_user_files(train, tmp_path, monkeypatch):
    directory = tmp_path / "model"
    train(directory)
    user_files = {"config.json": b'{"editor": "vi"}', "README.md": b"An edited card."}
    for name, content in user_files.items():
        (directory / name).write_bytes(content)
    monkeypatch.chdir(directory)
    unmask.train(NEW_DATA, ".", overwrite=True, steps=1, from_=".", set=SETTINGS, device="cpu")
    assert Path().samefile(directory)
    assert user_files.items() <= read_files(directory).items()


def test_overwritten_fine_tuned_model_opens_in_transformers(train, tmp_path, hub_folders):
    directory = tmp_path / "model"
    train(directory)
    model = train(directory, overwrite=True, from_=hub_folders["roberta"])
    hf_model = transformers.AutoModelForMaskedLM.from_pretrained(directory)
    torch.testing.assert_close(hf_model.state_dict(), model.parts.denoiser.model.state_dict())


def test_load_during_a_commit_returns_the_new_model(train, tmp_path, monkeypatch):
    directory = tmp_path / "model"
    train(directory)
    new_model = train(tmp_path / "new", seed=1)
    read_network = model_directory.read_network

    def read_then_commit(*arguments):
        read_network(*arguments)
        monkeypatch.setattr(model_directory, "read_network", read_network)
        with transaction.write_files(directory) as staging_directory:
            model_directory.write_parts(new_model.parts, staging_directory)

    monkeypatch.setattr(model_directory, "read_network", read_then_commit)
    assert get_model_identity(unmask.load(directory, "cpu")) == get_model_identity(new_model)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
@pytest.mark.parametrize(("recipe", "base"), [("masked", "gpt2"), ("ld4lg", "bart"), ("masked", None)])
def test_no_file_is_memory_mapped_when_resume_replaces_it(train, tmp_path, monkeypatch, decoder_folders, recipe, base):
    directory = tmp_path / "model"
    options = {"recipe": recipe, "from_": decoder_folders.get(base)}
    first_model = train(directory, **options)
    mapped_files = []
    replace = os.replace

    def record_maps_then_replace(source, destination):
        maps = Path("/proc/self/maps").read_text().splitlines()
        mapped_files.append([line.partition(str(directory))[2] for line in maps if str(directory) in line])
        replace(source, destination)

    monkeypatch.setattr(os, "replace", record_maps_then_replace)
    resumed_model = train(directory, resume=True, steps=4, **options)
    assert resumed_model.recipe == first_model.recipe
    assert mapped_files
    assert [name for names in mapped_files for name in names] == []
