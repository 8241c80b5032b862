import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import unmask
from unmask.networks import hardware, inference
from unmask.networks.config import TransformerConfig
from unmask.networks.cross_entropy import Sample, inclusion_chances, weighted_loss
from unmask.networks.hardware import attention, choose_device
from unmask.networks.inference import ready_for_inference
from unmask.networks.layers import rotate, squared_relu
from unmask.networks.pretrained.loading import load_network
from unmask.networks.transformer import Transformer
from unmask.recipes.schema import read_recipe

TOKENS = torch.tensor([[0, 9, 4, 11, 12, 13, 2], [0, 14, 4, 2, 1, 1, 1]])
PRESENT = TOKENS != 1


def random_transformer(config):
    torch.manual_seed(0)
    network = Transformer(config.model_copy(update={"width": 32, "layers": 2}), 20, 20, 16, mask=4)
    for weight in network.parameters():
        nn.init.normal_(weight, std=0.3)
    return network


def logits(network, tokens, present=None):
    present = tokens != 1 if present is None else present
    hidden = network(tokens, present, torch.arange(tokens.numel()), torch.full([len(tokens)], 0.5))
    return network.head(hidden).unflatten(0, tokens.shape)


def assert_two_way_and_blind_to_padding(network):
    assert torch.allclose(logits(network, TOKENS)[1, :4], logits(network, TOKENS[1:, :4])[0], rtol=1e-3, atol=1e-4)
    assert not torch.allclose(logits(network, TOKENS)[0, 1], logits(network, TOKENS.where(TOKENS != 13, 7))[0, 1])


@pytest.mark.parametrize("recipe", ["masked", "vanilla"])
def test_transformer_sees_both_ways_but_not_padding(recipe):
    assert_two_way_and_blind_to_padding(random_transformer(read_recipe(recipe).networks["denoiser"]))


def test_causal_attention_hides_the_future():
    network = random_transformer(TransformerConfig(attention="causal"))
    before, after = logits(network, TOKENS)[0], logits(network, TOKENS.where(TOKENS != 12, 7))[0]
    assert torch.equal(before[:4], after[:4])
    assert not torch.allclose(before[5], after[5])


@pytest.mark.parametrize("given", ["none", "sinusoid", "embedding", "token"])
def test_time_input(given):
    network = random_transformer(TransformerConfig(time=given))
    assert_two_way_and_blind_to_padding(network)
    early, late = (network(TOKENS, PRESENT, torch.tensor([2]), torch.full([2], time)) for time in (0.1, 0.9))
    assert torch.equal(early, late) == (given == "none")


def test_both_forms_of_rotation_agree(monkeypatch):
    x, turns = torch.randn(3, 8), torch.randn(3, 4, 2)
    with_complex_numbers = rotate(x, turns)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert torch.allclose(rotate(x, turns), with_complex_numbers, atol=1e-6)


def test_chunked_loss_has_the_gradients_of_the_plain_one():
    torch.manual_seed(0)
    head, hidden = nn.Linear(8, 5000), torch.randn(700, 8, requires_grad=True)
    targets, weights = torch.randint(5000, [700]), torch.rand(700) / 700
    plain = F.cross_entropy(head(hidden), targets, reduction="none") @ weights
    chunked, _ = weighted_loss(head, hidden, targets, weights)
    assert chunked.item() == pytest.approx(plain.item(), rel=1e-5)
    inputs = [hidden, head.weight, head.bias]
    for ours, theirs in zip(
        torch.autograd.grad(3 * chunked, inputs), torch.autograd.grad(3 * plain, inputs), strict=True
    ):
        assert torch.allclose(ours, theirs, atol=1e-6)


def test_a_sampled_vocabulary_gives_an_unbiased_normaliser():
    torch.manual_seed(0)
    head, hidden, target = nn.Linear(8, 2000), torch.randn(1, 8), torch.tensor([1500])
    chances = inclusion_chances(1e5 / torch.arange(1, 2001), 300)
    assert chances.sum() == pytest.approx(300, rel=0.01)
    samples = (Sample.around(target, chances, torch.rand(2000)) for _ in range(500))
    losses = torch.stack([weighted_loss(head, hidden, target, torch.ones(1), sample)[0] for sample in samples])
    assert losses.exp().mean().item() == pytest.approx(F.cross_entropy(head(hidden), target).exp().item(), rel=0.02)


@torch.no_grad()
def test_layers_readied_for_inference_agree_and_follow_their_weights():
    layer, x = nn.Linear(512, 512), torch.randn(2, 3, 512)
    ready_for_inference(layer)
    for _ in range(2):
        assert torch.allclose(layer(x), F.linear(x, layer.weight, layer.bias), atol=1e-4)
        layer.weight.mul_(2)


def test_a_pass_converts_no_weights_once_it_is_warm(monkeypatch, hub_folders):
    monkeypatch.setattr(inference, "SMALLEST_WEIGHT", 1)
    for module in (hardware, inference):
        monkeypatch.setattr(module, "has_bf16", lambda device: True)
    monkeypatch.setattr(inference, "CAN_PACK", False)
    model = unmask.load(hub_folders["modernbert"], "cpu")
    model.generate(length=2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        model.generate(length=2)
    converted = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"]
    assert converted and list(model.parts.denoiser.head.weight.shape) not in converted


def test_pretrained_models_give_the_predictions_of_the_original(hub_folder):
    original = transformers.AutoModelForMaskedLM.from_pretrained(hub_folder)
    expected = original(input_ids=TOKENS, attention_mask=PRESENT.long()).logits
    network = load_network(str(hub_folder))
    assert torch.allclose(logits(network, TOKENS)[PRESENT], expected[PRESENT], rtol=1e-4, atol=1e-4)
    assert_two_way_and_blind_to_padding(network)


def test_pretrained_models_run_to_the_end_of_their_context_and_no_further(hub_folder):
    model = unmask.load(hub_folder)
    assert model.generate(length=model.parts.context, steps=1)[0].text
    with pytest.raises(unmask.UnmaskError, match="beyond the model's context"):
        model.generate(length=model.parts.context + 1)


def test_a_model_without_a_trained_head_is_refused(hub_folders, tmp_path):
    shutil.copytree(hub_folders["bert"], tmp_path, dirs_exist_ok=True)
    transformers.AutoModel.from_pretrained(tmp_path).save_pretrained(tmp_path)
    with pytest.raises(unmask.UnmaskError, match="lacks trained weights"):
        unmask.load(tmp_path)


def test_a_model_of_images_is_refused(tmp_path):
    transformers.ViTConfig().save_pretrained(tmp_path)
    with pytest.raises(unmask.UnmaskError, match="not a language model"):
        unmask.load(tmp_path)


@pytest.mark.parametrize("name", ["tpu", "cuda:99", "cpu:x", "cpu:"])
def test_unknown_devices(name):
    with pytest.raises(unmask.UnmaskError, match="no device"):
        choose_device(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "answerdotai/ModernBERT-base",
    ],
)
def test_released_weights(name):
    result = unmask.load(name).fill("The Eiffel Tower is in [MASK], the capital of France.", temperature=0)[0]
    assert result.blanks[0].lower() == "paris"


@pytest.mark.skipif(not inference.CAN_PACK, reason="needs an x86 CPU")
def test_int8_keeps_each_token_beside_one_with_huge_entries():
    torch.manual_seed(0)
    block, x = torch.nn.Sequential(torch.nn.Linear(512, 512)), torch.randn(2, 3, 512)
    x[0, 0] *= 1e4
    with torch.no_grad():
        exact = block(x)
        inference.ready_for_inference(block)
        inference.use_int8([block], torch.device("cpu"))
        errors = (block(x) - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert 1e-4 < errors.min() <= errors.max() < 0.02 and block.state_dict().keys() == {"0.weight", "0.bias"}


def test_int8_is_refused_where_it_cannot_gain(story_folder, cli):
    status, _, errors = cli("generate", "-m", story_folder, "--int8")
    assert status == 2 and "--int8" in errors


def test_squared_relu_has_the_right_gradient():
    x = torch.randn(5, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert torch.equal(squared_relu(x), x.relu().square()) and torch.autograd.gradcheck(squared_relu, x)


def test_attention_for_training_in_bf16_is_attention():
    parts = torch.randn(3, 2, 2, 9, 32, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    visible = torch.ones(2, 1, 9, 9, dtype=torch.bool).tril()
    exact = torch.nn.functional.scaled_dot_product_attention(*parts.float(), visible)
    torch.testing.assert_close(attention(*parts, visible).float(), exact, atol=0.04, rtol=0)
