import json
import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from unmask.networks import hardware
from unmask.runtime import ONEDNN_CACHE_VARIABLES
from unmask.training.team import Team

TESTS_DIRECTORY = Path(__file__).parent
CUDA = torch.device("cuda")


def test_library_leaves_host_state_unchanged(hub_folders, decoder_folders, tmp_path):
    model_directories = [hub_folders["bert"], decoder_folders["gpt2"], TESTS_DIRECTORY / "format_1"]
    environment = {name: value for name, value in os.environ.items() if name not in ONEDNN_CACHE_VARIABLES}
    command = [sys.executable, TESTS_DIRECTORY / "host_program.py", tmp_path, *model_directories]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == {"import": [], "load": [], "concurrent load": [], "sample": [], "train": []}


def test_command_configures_process_and_keeps_user_values(cli, monkeypatch):
    monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "7")
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    assert cli("--help")[0] == 0
    assert os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == "7"
    assert os.environ["LRU_CACHE_CAPACITY"] == "128"


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_cudnn_attention_is_disabled_until_last_overlapping_call_exits(fp32):
    first_call = hardware.mixed_precision(CUDA)
    second_call = hardware.select_attention_backends(CUDA)
    assert torch.backends.cuda.cudnn_sdp_enabled()
    with first_call:
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        second_call.__enter__()
    is_enabled_during_second_call = torch.backends.cuda.cudnn_sdp_enabled()
    second_call.__exit__(None, None, None)
    assert not is_enabled_during_second_call
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_train_restores_log_level_on_secondary_rank(quick_train, monkeypatch, caplog):
    monkeypatch.setattr(Team, "join", lambda device: replace(Team(device), rank=1))
    caplog.set_level(logging.INFO, "unmask")
    quick_train(dry_run=True)
    assert caplog.records == []
    assert logging.getLogger("unmask").level == logging.INFO
