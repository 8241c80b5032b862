"""Threads that share a model get the results of a single thread."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import unmask
from unmask.data.canvas import canvas_of
from unmask.networks import hardware, inference
from unmask.networks.pretrained.loading import load_network

TESTS_DIRECTORY = Path(__file__).parents[1]
PROMPTS = ["Mia", "Tom saw a", "Mia walked to the park and", "One day Tom lost"]
INPUT_IDS = torch.tensor([[0, 9, 4, 11, 12, 13, 2], [0, 14, 4, 2, 1, 1, 1]])


@pytest.fixture(autouse=True)
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def assert_threads_match_single_thread(calls):
    with ThreadPoolExecutor(4) as executor:  # First, so that the threads also race to fill the caches.
        actual = list(executor.map(lambda call: call(), calls * 2))
    assert actual == [call() for call in calls] * 2


def build_generate_calls(model):
    return [partial(model.generate, prompt, length=4, seed=seed) for seed, prompt in enumerate(PROMPTS)]


def build_fill_calls(model):
    return [partial(model.fill, f"{prompt} ___{{2}}.", seed=seed) for seed, prompt in enumerate(PROMPTS)]


def build_score_calls(model, **options):
    return [lambda text=text: model.score([text], **options).nats_per_token for text in PROMPTS]


def test_threads_share_masked_language_model(hub_folder):
    model = unmask.load(hub_folder, "cpu")
    calls = build_fill_calls(model) + build_generate_calls(model) + build_score_calls(model, draws=4)
    assert_threads_match_single_thread(calls)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_threads_share_decoder(decoder_folders, name):
    model = unmask.load(decoder_folders[name], "cpu")
    assert_threads_match_single_thread(build_generate_calls(model) + build_score_calls(model))


def test_threads_share_encoder_decoder(decoder_folders):
    network = load_network(str(decoder_folders["bart"]))

    @torch.no_grad()
    def compute_hidden_states(length):
        source = [list(range(5, 5 + length))]
        input_ids = INPUT_IDS[:1, :length]
        memory = network.read(canvas_of(source, source, 1))
        return network(input_ids, input_ids != 1, torch.arange(1, length), None, memory).tolist()

    assert_threads_match_single_thread([partial(compute_hidden_states, length) for length in range(2, 8)] * 4)


def test_threads_share_masked_language_model_with_continuous_inputs(hub_folders):
    network = load_network(str(hub_folders["roberta"]))
    network.mask = 4
    network.prepare_to_sample(4)

    @torch.no_grad()
    def denoise(features):
        attention_mask = torch.ones(features.shape[:2], dtype=torch.bool)
        return network.denoise(features, attention_mask, torch.arange(2), None).tolist()

    assert_threads_match_single_thread([partial(denoise, torch.rand(1, length, 33)) for length in range(2, 18)])


def test_threads_share_model_trained_from_scratch():
    model = unmask.load(TESTS_DIRECTORY / "format_1", "cpu")
    calls = build_fill_calls(model) + build_generate_calls(model) + build_score_calls(model, draws=4)
    assert_threads_match_single_thread(calls)


@pytest.mark.parametrize("recipe", ["latentops", "ld4lg"])
def test_threads_share_latent_model(recipe):
    model = unmask.load(TESTS_DIRECTORY / "format_5" / recipe, "cpu")
    assert_threads_match_single_thread([partial(model.generate, seed=seed) for seed in range(2)])


def test_threads_share_converted_weights_across_precisions(monkeypatch):
    monkeypatch.setattr(inference, "has_bf16", lambda device: True)
    monkeypatch.setattr(inference, "CAN_PACK", inference.CAN_PACK and hardware.has_bf16(torch.device("cpu")))
    layer = torch.nn.Linear(512, 512)
    inference.ready_for_inference(layer)
    inputs = torch.randn(1, 512)

    @torch.no_grad()
    def run_layer(use_bf16):
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bf16):
            return layer(inputs).tolist()

    assert_threads_match_single_thread([partial(run_layer, False), partial(run_layer, True)] * 20)


@torch.no_grad()
def test_loaded_masked_language_model_matches_transformers(hub_folder, fp32):
    attention_mask = INPUT_IDS != 1
    inputs = {"input_ids": INPUT_IDS, "attention_mask": attention_mask.long()}
    expected = transformers.AutoModelForMaskedLM.from_pretrained(hub_folder)(**inputs).logits[attention_mask]
    network = unmask.load(hub_folder, "cpu").parts.denoiser
    hidden_states = network(INPUT_IDS, attention_mask, attention_mask.flatten().nonzero()[:, 0])
    torch.testing.assert_close(network.head(hidden_states), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(network.model(**inputs).logits[attention_mask], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not inference.CAN_PACK, reason="needs an x86 CPU")
@torch.no_grad()
def test_int8_last_layer_computes_only_requested_positions(hub_folders, monkeypatch):
    monkeypatch.setattr(inference, "SMALLEST_WEIGHT", 1)
    network = unmask.load(hub_folders["bert"], "cpu", int8=True).parts.denoiser
    input_shapes = []
    layer = network.blocks()[-1].output.dense
    layer.register_forward_hook(lambda module, inputs, output: input_shapes.append(inputs[0].shape))
    network(INPUT_IDS, INPUT_IDS != 1, torch.tensor([2, 9]))
    assert inference.is_rounded(layer)
    assert input_shapes == [(2, 32)]
