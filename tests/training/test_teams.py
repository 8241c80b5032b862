import importlib.util
import json
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import unmask
from unmask.data.corpus import Tokens
from unmask.data.tokenizer import Specials
from unmask.data.windows import training_batches
from unmask.training.checkpoint import read_state

MEMBER = Path(__file__).with_name("team_member.py")
SMALL = {"networks.denoiser.width": 32, "networks.denoiser.layers": 1, "training.batch_tokens": 256}
# What `accelerate launch --use_fsdp` sets.
ACCELERATE_FSDP_ENVIRONMENT = {"ACCELERATE_USE_FSDP": "true", "FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}


def launch(folder, jobs):
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    return subprocess.run(
        [sys.executable, *launcher, MEMBER, folder / "jobs.json"], capture_output=True, text=True, timeout=400
    )


@pytest.fixture(scope="module")
def team(tmp_path_factory, story_file, hub_folders, decoder_folders, made):
    """Two launches serve every test. The first ends with a kill -9 of its leader."""
    folder, batch = tmp_path_factory.mktemp("team"), {"training.batch_tokens": 256}
    plain = {"data": story_file, "steps": 12, "set": SMALL}
    tuned = {"data": story_file, "steps": 8, "from_": hub_folders["roberta"], "set": batch}
    sharded = {"data": made.pairs(300), "steps": 10, "from_": decoder_folders["llama"], "set": batch, "fsdp": True}
    jobs = {
        "plain": plain,
        "tuned": tuned | {"fsdp": True},
        "sharded": sharded,
        "ordered": sharded | {"recipe": "autoregressive"},
        "warped": plain | {"recipe": "cdcd"},
        "sampled": plain | {"recipe": "multinomial", "steps": None, "minutes": 0.03},
        "accelerate": tuned | {"environment": ACCELERATE_FSDP_ENVIRONMENT, "log_with": "tensorboard"},
        "overwritten": sharded | {"overwrite": True},
        "stopped": sharded | {"stop": (5, signal.SIGTERM)},
        "killed": plain | {"stop": (7, signal.SIGKILL)},
    }
    jobs = {name: job | {"out": folder / name} for name, job in jobs.items()}
    unmask.load(hub_folders["bert"], "cpu").save(folder / "overwritten")
    first = launch(folder, list(jobs.values()))
    assert "SIGKILL" in first.stderr and read_state(folder / "killed").step == 6, first.stderr
    assert read_state(folder / "stopped").step == 5
    second = launch(folder, [jobs[name] | {"stop": None, "resume": True} for name in ("killed", "stopped")])
    assert second.returncode == 0, second.stderr
    return jobs


@pytest.mark.parametrize("name", ["plain", "tuned", "ordered", "accelerate"])
def test_two_processes_have_the_gradients_of_one_with_twice_the_batch(team, name, tmp_path, fp32):
    spec = importlib.util.spec_from_file_location("member", MEMBER)
    spec.loader.exec_module(member := importlib.util.module_from_spec(spec))
    job = team[name]
    alone, _ = member.record(
        job
        | {"out": tmp_path / "one", "fsdp": False, "environment": {}, "set": job["set"] | {"training.accumulation": 2}}
    )
    together, _ = torch.load(f"{job['out']}.1.pt")
    assert len(alone) == len(together) >= job["steps"]
    for one, two in zip(alone, together, strict=True):
        assert (one - two).norm() <= 1e-3 * one.norm() > 0
    weights = (unmask.load(out, "cpu").parts.denoiser.state_dict() for out in (tmp_path / "one", job["out"]))
    torch.testing.assert_close(*weights, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("broken", "unbroken"), [("killed", "plain"), ("stopped", "sharded")])
def test_a_killed_run_resumes_to_the_same_weights(team, broken, unbroken):
    resumed, whole = (load_file(team[name]["out"] / "checkpoint.safetensors") for name in (broken, unbroken))
    torch.testing.assert_close(resumed, whole, atol=1e-6, rtol=1e-5)


def test_two_processes_overwrite_a_model(team):
    actual, expected = (load_file(team[name]["out"] / "model.safetensors") for name in ("overwritten", "sharded"))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize(("name", "counted"), [("warped", "counts"), ("sampled", "draws")])
def test_learned_times_stay_in_step_and_a_time_budget_stops_all_together(team, name, counted):
    (_, leader), (_, other) = (torch.load(f"{team[name]['out']}.{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(leader, other, atol=0, rtol=0)
    assert leader[counted].sum() > 0 and "2 × " in (team[name]["out"] / "README.md").read_text("utf-8")


def test_processes_take_turns_at_the_batches_of_one():
    tokens, specials = Tokens.of([[5 + text] * 6 for text in range(5)]), Specials(pad=0, mask=1, start=2, end=3)

    def texts(count, **options):
        return [int(one.tokens[0, 1]) for one in islice(training_batches(tokens, specials, 8, 8, 0, **options), count)]

    for stride in (3, 7):
        assert all(texts(9, skip=skip, stride=stride) == texts(99)[skip::stride][:9] for skip in range(12))


def test_trackers_get_the_figures(quick_train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    quick_train(log_with="tensorboard")
    last = json.loads((tmp_path / "model" / "metrics.jsonl").read_text().splitlines()[-1])
    [point] = EventAccumulator(str(tmp_path / "model" / "logs" / "unmask")).Reload().Scalars("denoise/held_out")
    assert (point.step, point.value) == (last["step"], pytest.approx(last["held_out"]))
    for options, cause in [({"log_with": "paper"}, "tensorboard or wandb"), ({"fsdp": True}, "torchrun")]:
        with pytest.raises(unmask.UnmaskError, match=cause):
            quick_train(name="other", **options)
