import errno
import json
import re
import subprocess
import sys

import psutil
import pytest
import torch

from unmask import UnmaskError
from unmask.networks.pretrained.base import Pretrained
from unmask.recipes.schema import read_recipe, recipe_names
from unmask.text.stories import stories
from unmask.training import available_memory, memory_guard, planning
from unmask.training.available_memory import AvailableMemory, get_available_memory
from unmask.training.memory_estimate import estimate_training_memory
from unmask.training.memory_guard import MetaAllocationMode, report_allocation_failure

CPU = torch.device("cpu")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's memory limits")


class ValidationReached(Exception):
    pass


@pytest.fixture
def plan_training(quick_train, monkeypatch):
    """Run `train` up to the memory check, and return that check's arguments."""

    def raise_arguments(*arguments):
        raise ValidationReached(*arguments)

    def plan(*data, **options):
        monkeypatch.setattr(planning, "validate_training_memory", raise_arguments)
        with pytest.raises(ValidationReached) as reached:
            quick_train(*data, **options)
        return reached.value.args

    return plan


@pytest.fixture
def limit_memory(monkeypatch):
    def limit(byte_count):
        available = AvailableMemory(int(byte_count), "the test's limit")
        monkeypatch.setattr(memory_guard, "get_available_memory", lambda device: available)

    return limit


@pytest.mark.parametrize("recipe", recipe_names())
def test_estimate_on_the_meta_device_equals_that_of_real_networks(plan_training, start_for, made, recipe):
    tasks = read_recipe(recipe).tasks
    rows = made.pairs(100) if "pairs" in tasks else made.reviews(100)
    build_parts, data, *_ = plan_training(rows, recipe=recipe, from_=start_for(recipe))
    with MetaAllocationMode():
        meta_parts = build_parts()
    parts = build_parts()
    for network in meta_parts.networks.values():
        assert any(weight.is_meta for weight in network.parameters()) != isinstance(network, Pretrained)
    assert not any(weight.is_meta for network in parts.networks.values() for weight in network.parameters())
    estimate = estimate_training_memory(parts, data, CPU)
    assert estimate == estimate_training_memory(meta_parts, data, CPU) > 4 * parts.denoiser.size


@pytest.mark.parametrize(
    ("recipe", "settings", "expected"),
    [
        ("masked", {"networks.denoiser.width": 8192}, "networks.denoiser.width=8192"),
        ("masked", {"networks.denoiser.width": 512, "networks.denoiser.layers": 64}, "networks.denoiser.layers=64"),
        ("masked", {"networks.denoiser.width": 2048, "networks.denoiser.expansion": 16}, "expansion=16"),
        ("masked", {"networks.length.width": 8192}, "networks.length.width=8192"),
        ("masked", {"networks.denoiser.layers": 128, "training.batch_tokens": 2**20}, " training.batch_tokens=1048576"),
        (
            "masked",
            {"networks.length.layers": 64, "stages.0.training.batch_tokens": 2**20},
            "stages.0.training.batch_tokens=1048576",
        ),
        ("glyphdiffusion", {"networks.denoiser.width": 2048}, "networks.denoiser.width=2048"),
    ],
)
def test_oversized_run_is_refused_with_the_setting_to_lower(quick_train, limit_memory, recipe, settings, expected):
    limit_memory(1e9)
    with pytest.raises(UnmaskError, match=rf"needs about [\d.,]+ GB .* leaves 1.0 GB\. Lower.*{expected}"):
        quick_train(recipe=recipe, set=settings)


def test_oversized_context_is_refused(quick_train, limit_memory):
    limit_memory(1e9)
    texts = [" ".join(stories(500, seed=seed)) for seed in range(3)]
    with pytest.raises(UnmaskError, match=r"Lower text\.context=16384"):
        quick_train(texts, recipe="autoregressive", max_length=16384, set={"networks.denoiser.layers": 4})


def test_oversized_vocabulary_is_refused(quick_train, limit_memory):
    limit_memory(1e6)
    texts = ["".join(chr(0x4E00 + 10 * row + column) for column in range(10)) for row in range(500)]
    with pytest.raises(UnmaskError, match=r"Lower text\.vocabulary=8192"):
        quick_train(texts, recipe="autoregressive", set={"text.vocabulary": 8192})


def test_batch_tokens_beyond_the_data_is_not_refused(quick_train, limit_memory):
    limit_memory(1e8)
    assert quick_train(steps=1, set={"training.batch_tokens": 2**20}).recipe.training.batch_tokens == 2**20


def test_fine_tuning_that_does_not_fit_suggests_lora(plan_training, limit_memory, hub_folders):
    settings = {"training.batch_tokens": 16, "stages.0.training.batch_tokens": 16, "networks.length.width": 32}
    settings |= {"networks.length.expansion": 1, "text.context": 8}
    arguments = plan_training(from_=hub_folders["bert"], set=settings)
    limit_memory(1000)
    with pytest.raises(UnmaskError, match="--lora"):
        memory_guard.validate_training_memory(*arguments)


def test_validation_leaves_the_random_state_unchanged(plan_training):
    arguments = plan_training()
    expected = torch.get_rng_state()
    memory_guard.validate_training_memory(*arguments)
    assert torch.equal(torch.get_rng_state(), expected)


def test_cuda_run_is_checked_against_device_memory(plan_training, monkeypatch):
    build_parts, data, *_ = plan_training(set={"networks.denoiser.width": 2048})
    monkeypatch.setattr("unmask.networks.hardware.has_bf16", lambda device: True)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (8 * 10**9, 8 * 10**9))
    memory_guard.validate_training_memory(build_parts, data, torch.device("cuda:0"), 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2 * 10**8, 8 * 10**9))
    with pytest.raises(UnmaskError, match=r"the free memory of cuda:0 leaves 200 MB"):
        memory_guard.validate_training_memory(build_parts, data, torch.device("cuda:0"), 1)


@linux_only
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "LIMIT", "job/memory.swap.max": "0", "job/step/memory.max": "max"}),
        ("0::/", {"memory.max": "LIMIT", "memory.swap.max": "0"}),
        (
            "4:memory:/docker/id\n0::/",
            {"memory/memory.limit_in_bytes": "LIMIT", "memory/memory.memsw.limit_in_bytes": "LIMIT"},
        ),
    ],
)
def test_get_available_memory_reads_cgroup_limits(tmp_path, monkeypatch, membership, files):
    usage = psutil.Process().memory_info()
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content.replace("LIMIT", str(usage.rss - usage.shared + 10**8)))
    monkeypatch.setattr(available_memory, "PROCESS_CGROUP_FILE", tmp_path / "membership")
    monkeypatch.setattr(available_memory, "CGROUP_ROOT", tmp_path)
    assert get_available_memory(CPU) == (pytest.approx(1e8, rel=0.1), "the cgroup memory limit")


@linux_only
def test_command_exits_with_the_estimate_under_an_address_space_limit(story_file, tmp_path):
    script = """
import resource, psutil, torch
from unmask.cli.app import main
limit = psutil.Process().memory_info().vms + 4 * 10**9
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
main()
"""
    arguments = ["train", story_file, "--out", tmp_path / "model", "--steps", "2", "--device", "cpu"]
    arguments += ["--set", "networks.denoiser.width=8192"]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert result.returncode == 2
    assert re.search(r"needs about [\d.]+ GB .* ulimit -v .*width=8192", " ".join(result.stderr.split()))
    assert not (tmp_path / "model").exists()


def test_report_allocation_failure_converts_only_allocation_failures():
    with pytest.raises(UnmaskError, match="ran out of memory"), report_allocation_failure():
        torch.empty(2**60, dtype=torch.uint8)
    for error in (MemoryError(), torch.OutOfMemoryError(), OSError(errno.ENOMEM, "mmap")):
        with pytest.raises(UnmaskError, match="ran out of memory"), report_allocation_failure():
            raise error
    for error in (RuntimeError("shape mismatch"), OSError(errno.ENOSPC, "write")):
        with pytest.raises(type(error)), report_allocation_failure():
            raise error


PEAK_MEMORY_SCRIPT = """
import json, re, sys
from pathlib import Path
import unmask
from unmask.text.stories import stories
from unmask.training import memory_guard, planning
from unmask.training.memory_estimate import estimate_stage_memory, estimate_training_memory

def read_status_bytes(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

def record_estimate(build_parts, data, device, process_count):
    global estimate, min_bytes, initial_bytes
    with memory_guard.MetaAllocationMode():
        parts = build_parts()
    estimate = estimate_training_memory(parts, data, device)
    min_bytes = max(map(memory_guard.compute_min_bytes, estimate_stage_memory(parts, data, device)))
    initial_bytes = read_status_bytes("VmRSS")

planning.validate_training_memory = record_estimate
unmask.train(stories(3000), sys.argv[1], steps=3, device="cpu", set=json.loads(sys.argv[2]))
print(estimate, min_bytes, read_status_bytes("VmHWM") - initial_bytes)
"""


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "layers", "batch_tokens", "optimizer"),
    [(1024, 6, 128, "adamw"), (512, 12, 128, "muon"), (128, 4, 32768, "muon")],
)
def test_estimate_is_close_to_the_measured_peak(tmp_path, width, layers, batch_tokens, optimizer):
    settings = {"networks.denoiser.width": width, "networks.denoiser.layers": layers}
    settings |= {"training.batch_tokens": batch_tokens, "training.optimizer": optimizer}
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, tmp_path / "model", json.dumps(settings)]
    estimate, min_bytes, peak_bytes = map(int, subprocess.run(command, capture_output=True, check=True).stdout.split())
    assert min_bytes < peak_bytes
    assert 0.65 < estimate / peak_bytes < 1.5
