"""Greedy generation with unmodified Hugging Face decoders, compared with transformers' `generate`."""

import json
import shutil
from types import SimpleNamespace

import openai
import pytest
import torch
import transformers
from tokenizers import Tokenizer, processors

import unmask
from unmask.harness import UnmaskLM

MAX_NEW_TOKENS = 12
PROMPTS = ["Mia lost her ball.", "Tom went to the ", "one\n", "a", ""]
MESSAGES = [{"role": "user", "content": "Who lost the ball?"}]

pytestmark = pytest.mark.usefixtures("fp32")


class Reference:
    def __init__(self, name):
        self.name = str(name)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def generate_ids(self, prompt, max_new_tokens=MAX_NEW_TOKENS):
        if isinstance(prompt, str):
            token_ids = self.tokenizer.encode(prompt) or [self.model.generation_config.bos_token_id]
        else:
            token_ids = self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        input_ids = torch.tensor([token_ids])
        output_ids = self.model.generate(
            input_ids, attention_mask=torch.ones_like(input_ids), do_sample=False, max_new_tokens=max_new_tokens
        )
        return output_ids[0, len(token_ids) :].tolist()

    def generate_output(self, prompt, max_new_tokens=MAX_NEW_TOKENS):
        """Return the text and the finish reason."""
        token_ids = self.generate_ids(prompt, max_new_tokens)
        has_stopped = token_ids[-1] in torch.tensor(self.model.generation_config.eos_token_id)
        return self.tokenizer.decode(token_ids, skip_special_tokens=True), "stop" if has_stopped else "length"


@pytest.fixture(scope="module", params=["without_bos", "with_bos"])
def reference(request, decoder_folders, tmp_path_factory):
    """A random Llama that generates only whole characters, and has three ids in `eos_token_id`.

    They are the tokenizer's end token, another special token, and an ordinary token.
    """
    directory = shutil.copytree(decoder_folders["llama"], tmp_path_factory.mktemp("decoder") / "model")
    if request.param == "with_bos":
        backend = Tokenizer.from_file(str(directory / "tokenizer.json"))
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        backend.save(str(directory / "tokenizer.json"))
    reference = Reference(directory)
    tokenizer = reference.tokenizer
    weight = reference.model.lm_head.weight.data
    for token_id in range(len(tokenizer)):
        text = tokenizer.decode([token_id], skip_special_tokens=True)
        if not (text and text.isascii() and text.isprintable()):
            weight[token_id] = 0
    # Each special token takes over the logit of a token that is generated after a few steps.
    special_ids = [tokenizer.eos_token_id, tokenizer.bos_token_id]
    for special_id, prompt in zip(special_ids, [PROMPTS[0], MESSAGES], strict=True):
        replaced_id = reference.generate_ids(prompt)[3]
        weight[[special_id, replaced_id]] = weight[[replaced_id, special_id]]
    reference.model.generation_config.eos_token_id = special_ids
    used_ids = reference.generate_ids(PROMPTS[0]) + reference.generate_ids(MESSAGES)
    ordinary_id = next(token_id for token_id in reference.generate_ids(PROMPTS[1])[1:] if token_id not in used_ids)
    reference.model.generation_config.eos_token_id = [*special_ids, ordinary_id]
    last_ids = [reference.generate_ids(prompt)[-1] for prompt in (PROMPTS[0], MESSAGES, PROMPTS[1])]
    assert last_ids == reference.model.generation_config.eos_token_id
    reference.model.save_pretrained(directory)
    return reference


@pytest.fixture
def decoder(reference):
    return unmask.load(reference.name, "cpu")


def test_generate_equals_transformers(reference, decoder):
    expected = [reference.generate_output(prompt) for prompt in PROMPTS]
    results = decoder.generate(PROMPTS, temperature=0, length=MAX_NEW_TOKENS)
    assert [(result.text, result.finish_reason) for result in results] == expected
    assert {finish_reason for _, finish_reason in expected} == {"stop", "length"}


def test_stop_token_ends_generation_when_length_exceeds_context(reference, decoder):
    [result] = decoder.generate(PROMPTS[0], temperature=0, length=1000)
    assert (result.text, result.finish_reason) == reference.generate_output(PROMPTS[0])


def test_command_equals_transformers(reference, cli):
    status, output, _ = cli("generate", PROMPTS[0], "-m", reference.name, "--temperature", 0, "--json")
    result = json.loads(output)
    assert status == 0
    assert (result["text"], result["finish_reason"]) == reference.generate_output(PROMPTS[0])


def test_server_equals_transformers(reference, decoder, serving):
    options = {"model": "any", "temperature": 0, "max_tokens": MAX_NEW_TOKENS}
    with openai.OpenAI(base_url=f"{serving(decoder)}/v1", api_key="unused", max_retries=0) as client:
        choices = client.completions.create(prompt=PROMPTS, **options).choices
        expected = [reference.generate_output(prompt) for prompt in PROMPTS]
        assert [(choice.text, choice.finish_reason) for choice in choices] == expected
        for prompt, (expected_text, _) in zip(PROMPTS, expected, strict=True):
            chunks = client.completions.create(prompt=prompt, stream=True, **options)
            assert "".join(chunk.choices[0].text for chunk in chunks) == expected_text
        [choice] = client.chat.completions.create(messages=MESSAGES, **options).choices
        assert (choice.message.content, choice.finish_reason) == reference.generate_output(MESSAGES)


def test_harness_equals_transformers(reference, decoder):
    requests = [SimpleNamespace(args=(prompt, {"max_gen_toks": MAX_NEW_TOKENS, "until": []})) for prompt in PROMPTS]
    assert UnmaskLM(decoder).generate_until(requests) == [reference.generate_output(prompt)[0] for prompt in PROMPTS]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_decoders_equal_transformers(name, serving):
    reference = Reference(name)
    model = unmask.load(name, "cpu")
    prompts = ["This story has been updated.", "The capital of France is", "def add(a, b):\n", "One, two, ", ""]
    results = model.generate(prompts, temperature=0, length=MAX_NEW_TOKENS)
    assert [(result.text, result.finish_reason) for result in results] == list(map(reference.generate_output, prompts))
    if reference.tokenizer.chat_template:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        with openai.OpenAI(base_url=f"{serving(model)}/v1", api_key="unused", max_retries=0) as client:
            [choice] = client.chat.completions.create(model="any", messages=messages, temperature=0).choices
        assert (choice.message.content, "stop") == reference.generate_output(messages, 64)
        assert choice.finish_reason == "stop"
