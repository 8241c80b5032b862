import os

import torch
import transformers
from transformers.integrations import is_fsdp_enabled

from unmask.networks.pretrained.loading import load_for_inference, load_network


def test_second_rank_loads_all_weights_under_accelerate_fsdp(decoder_folders, monkeypatch):
    directory = str(decoder_folders["llama"])
    expected_weights = transformers.AutoModelForCausalLM.from_pretrained(directory).state_dict()
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert is_fsdp_enabled()
    # What transformers omits on this rank depends on its version, so also check that it never takes that path.
    fsdp_states = []
    from_pretrained = transformers.AutoModelForCausalLM.from_pretrained

    def record_fsdp_state(*arguments, **options):
        fsdp_states.append(is_fsdp_enabled())
        return from_pretrained(*arguments, **options)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", record_fsdp_state)

    denoiser = load_network(directory)
    judge, _ = load_for_inference(directory, "AutoModelForCausalLM", "judge", torch.device("cpu"))

    torch.testing.assert_close(denoiser.model.state_dict(), expected_weights)
    torch.testing.assert_close(judge.state_dict(), expected_weights)
    assert fsdp_states == [False, False]
    assert os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] == "true"
