import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import unmask
from unmask.data.canvas import canvas_of
from unmask.networks.pretrained.loading import load_network

TOKENS = torch.tensor([[0, 9, 4, 11, 12, 13, 2], [0, 14, 4, 2, 1, 1, 1]])


def predictions(network, tokens, source=None):
    memory = source and network.read(canvas_of(source, source, 1))
    at = torch.arange(tokens.numel()).view_as(tokens)[:, 1:].flatten()
    return network.head(network(tokens, tokens != 1, at, None, memory)).unflatten(0, (len(tokens), -1))


@torch.no_grad()
@pytest.mark.parametrize("sources", [None, [[0, 20, 21, 22, 2], [0, 23, 2]]])
def test_a_converted_model_sees_both_ways_but_not_padding(decoder_folder, sources):
    network = load_network(str(decoder_folder))
    together = predictions(network, TOKENS, sources)
    alone = predictions(network, TOKENS[1:, :4], sources and sources[1:])
    torch.testing.assert_close(together[1, :3], alone[0], atol=1e-4, rtol=1e-3)
    assert not torch.allclose(together[0, 0], predictions(network, TOKENS.where(TOKENS != 13, 7), sources)[0, 0])


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_decoder_as_it_is_writes_what_transformers_writes(decoder_folders, name, fp32):
    model = unmask.load(decoder_folders[name], "cpu")
    words = model.parts.tokenizer
    prompt = torch.tensor([words.encode("Mia walked")])
    banned = model.sampler._bans[1, :-1].isinf().nonzero()[:, 0].tolist()
    stock = transformers.AutoModelForCausalLM.from_pretrained(decoder_folders[name])
    banned = [token for token in banned if token < stock.config.vocab_size]
    expected = stock.generate(prompt, max_new_tokens=12, do_sample=False, suppress_tokens=banned)[0, prompt.shape[1] :]
    assert model.generate("Mia walked", length=12, temperature=0)[0].text == words.decode_after(expected.tolist())


def test_a_raw_encoder_decoder_is_only_for_training(decoder_folders):
    with pytest.raises(unmask.UnmaskError, match="fine-tuned first"):
        unmask.load(decoder_folders["bart"])


def test_an_encoder_decoder_of_another_family_is_refused(tmp_path):
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    with pytest.raises(unmask.UnmaskError, match="BART's family"):
        unmask.load(tmp_path)


OWN_CODE = """
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import MaskedLMOutput

Path({marker!r}).touch()


class OwnConfig(PreTrainedConfig):
    model_type = {family!r}


class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.answers = torch.nn.Embedding(64, config.vocab_size)
        self.post_init()

    def forward(self, input_ids):
        return MaskedLMOutput(logits=self.answers.weight[: input_ids.shape[1]].expand(len(input_ids), -1, -1))
"""


@pytest.fixture(params=[("llada", 1), ("Dream", 0)])
def remote(request, decoder_folders, tmp_path, monkeypatch):
    """Laid out as those families are. It spells a sentence by position, and Dream's does so one position early."""
    (family, first), folder = request.param, tmp_path / request.param[0]
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    words = transformers.AutoTokenizer.from_pretrained(decoder_folders["llama"])
    words.add_special_tokens({"additional_special_tokens": ["<|mdm_mask|>"]})
    words.save_pretrained(folder)
    sentence, answers = words.encode("Mia walked to the park", add_special_tokens=False), torch.zeros(64, len(words))
    answers[range(first, first + len(sentence)), sentence] = 30
    save_file({"answers.weight": answers}, folder / "model.safetensors", {"format": "pt"})
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(tmp_path / "ran"), family=family))
    config = {"model_type": family, "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}}
    config |= {"vocab_size": len(words), "mask_token_id": len(words) - 1, "max_sequence_length": 64}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, len(sentence)


def test_a_models_own_code_runs_only_when_it_is_trusted(remote, tmp_path, cli, quick_train):
    folder, length = remote
    request = "generate", "-m", folder, "--length", length
    status, _, errors = cli(*request)
    assert status == 2
    assert "--trust-remote-code" in errors
    with pytest.raises(unmask.UnmaskError, match="--trust-remote-code"):
        quick_train(from_=folder)
    assert not (tmp_path / "ran").exists()
    assert cli(*request, "--trust-remote-code")[:2] == (0, "Mia walked to the park\n")


def test_a_model_tuned_from_such_code_needs_the_same_trust(remote, tmp_path, quick_train):
    quick_train(from_=remote[0], trust_remote_code=True, steps=3, set={"training.embedding_rate_factor": 1})
    with pytest.raises(unmask.UnmaskError, match="--trust-remote-code"):
        unmask.load(tmp_path / "model")
    assert unmask.load(tmp_path / "model", trust_remote_code=True).generate(seed=0)[0].text.startswith("Mia walked")
