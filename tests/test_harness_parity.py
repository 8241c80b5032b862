"""`UnmaskLM` on stock decoders, compared with the harness's `hf` backend."""

import itertools
import random
import shutil
from types import SimpleNamespace

import pytest
import transformers
from lm_eval.models.huggingface import HFLM
from tokenizers import Tokenizer, processors

import unmask
from unmask.harness import UnmaskLM
from unmask.networks import hardware, inference
from unmask.text.stories import stories

TOLERANCE = 0.001
PAIRS = [
    ("The capital of France is", " Paris"),
    ("The capital of France is ", "Paris"),
    ("The capital of France is  ", " Paris"),
    ("Question: 2 + 2?\nAnswer:\n", "4"),
    ("A table:\t", "one\ttwo\n"),
    ("", "Hello world"),
    ("", " Hello"),
    ("An unbelie", "vable story about it"),
    ("One, two, three, four,", " five"),
    ("Größe und Maß: ", "naïve café"),
    ("東京は日本の", "首都です。"),
    ("Привет,", " мир 😨"),
    ("def add(a, b):\n    ", "return a + b"),
]
CHATS = [
    [("user", "What is the capital of France?")],
    [("system", "Réponds brièvement."), ("user", "東京?")],
    [("user", "1 + 1?"), ("assistant", "2"), ("user", "2 + 2? ")],
    [("user", "Name a colour."), ("assistant", "The colour is")],
]


def build_requests(arguments):
    return [SimpleNamespace(args=args, task_name="test") for args in arguments]


def build_pairs(random_pair_count, long_text):
    rng = random.Random(0)
    pairs = [*PAIRS, (long_text, " The end."), (long_text + " ", "Größe")]
    for story in stories(random_pair_count):
        split_index = rng.choice([index for index, character in enumerate(story) if character == " "])
        context = rng.choice(["", "Über 東京: ", "Story:\n"]) + story[:split_index]
        words = story[split_index + 1 :].split(" ")
        continuation = " ".join(words[: rng.choice([1, 1, 3, 20])])
        variants = [(context, " " + continuation), (context + " ", continuation), ("", continuation)]
        pairs.append(rng.choices(variants, [4, 2, 1])[0])
    return pairs


def build_chat_pairs(actual_model, expected_model):
    pairs = []
    for turns in CHATS:
        messages = [{"role": role, "content": content} for role, content in turns]
        add_generation_prompt = messages[-1]["role"] == "user"
        context = actual_model.apply_chat_template(messages, add_generation_prompt)
        assert context == expected_model.apply_chat_template(messages, add_generation_prompt)
        pairs += [(context, continuation) for continuation in ["The", " blue", "Paris.", "4", "日本"]]
    return pairs


def assert_equal_likelihoods(actual_model, expected_model, pairs, texts):
    """Return the `hf` backend's is_greedy flags."""
    if expected_model.tokenizer.chat_template:
        pairs = pairs + build_chat_pairs(actual_model, expected_model)
    requests = build_requests(pairs)
    actual, actual_flags = zip(*actual_model.loglikelihood(requests), strict=True)
    expected, expected_flags = zip(*expected_model.loglikelihood(requests), strict=True)
    rolling_requests = build_requests([(text,) for text in texts])
    actual_rolling = actual_model.loglikelihood_rolling(rolling_requests)
    expected_rolling = expected_model.loglikelihood_rolling(rolling_requests)
    for name, left, right in [("loglikelihood", actual, expected), ("rolling", actual_rolling, expected_rolling)]:
        max_difference = max(abs(a - b) for a, b in zip(left, right, strict=True))
        print(f"{name}: {len(left)} requests, maximum difference {max_difference:.6f}")
    assert actual == pytest.approx(expected, abs=TOLERANCE)
    assert actual_rolling == pytest.approx(expected_rolling, abs=TOLERANCE)
    assert actual_flags == expected_flags
    return expected_flags


@pytest.fixture
def bf16_cpu(monkeypatch):
    for module in (hardware, inference):
        monkeypatch.setattr(module, "has_bf16", lambda device: True)


@pytest.fixture(params=["gpt2", "llama", "llama_with_bos"])
def decoder_directory(request, decoder_folders, tmp_path):
    if request.param != "llama_with_bos":
        return str(decoder_folders[request.param])
    directory = shutil.copytree(decoder_folders["llama"], tmp_path / "llama_with_bos")
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(directory / "tokenizer.json"))
    assert transformers.AutoTokenizer.from_pretrained(directory).encode("a")[0] == 0
    return str(directory)


def load_both_backends(name, **arguments):
    return UnmaskLM(name, "cpu", **arguments), HFLM(name, device="cpu", dtype="float32", **arguments)


def test_likelihoods_equal_hf_backend_on_tiny_decoders(decoder_directory, bf16_cpu):
    actual_model, expected_model = load_both_backends(decoder_directory)
    long_text = " ".join(stories(12))
    assert len(actual_model.tok_encode(long_text)) > 2 * actual_model.max_length
    # Of all single-token continuations, one is greedy.
    pieces = {piece for piece in actual_model.model.parts.tokenizer.pieces if piece}
    pairs = build_pairs(20, long_text) + list(itertools.product(["one.", "Tom lost it.", "six!"], sorted(pieces)))
    pairs = [pair for pair in pairs if not pair[0] or expected_model._encode_pair(*pair)[1]]
    flags = assert_equal_likelihoods(actual_model, expected_model, pairs, [long_text, "Größe 東京", " ", "a"])
    assert set(flags) == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "max_length"), [("distilbert/distilgpt2", None), ("HuggingFaceTB/SmolLM2-135M-Instruct", 1024)]
)
def test_likelihoods_equal_hf_backend_on_published_decoders(name, max_length, bf16_cpu):
    actual_model, expected_model = load_both_backends(name, max_length=max_length)
    long_text = " ".join(stories(100))
    assert len(actual_model.tok_encode(long_text)) > actual_model.max_length
    texts = [long_text, *stories(10), *("".join(pair) for pair in PAIRS)]
    flags = assert_equal_likelihoods(actual_model, expected_model, build_pairs(285, long_text), texts)
    assert set(flags) == {True, False}


def record_input_ids(model):
    """Return a list to which each forward pass of a Hugging Face model appends its first row of token ids."""
    rows = []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, arguments: rows.append(arguments[0][0].tolist()))
    return rows


@pytest.mark.parametrize("length_argument", ["max_gen_toks", "max_new_tokens"])
@pytest.mark.parametrize("repeat_count", [1, 100])
def test_generation_uses_same_prompt_tokens_as_hf_backend(decoder_directory, length_argument, repeat_count, caplog):
    actual_model, expected_model = load_both_backends(decoder_directory)
    prompt = "Mia lost her ball. " * repeat_count
    if expected_model.tokenizer.chat_template and "with_bos" not in decoder_directory:
        prompt = actual_model.apply_chat_template([{"role": "user", "content": prompt}])
    actual_rows = record_input_ids(actual_model.model.parts.denoiser.model)
    expected_rows = record_input_ids(expected_model.model)
    requests = build_requests([(prompt, {length_argument: 5, "until": []})])
    expected_model.generate_until(requests)
    caplog.clear()
    actual_model.generate_until(requests)
    prefill_row, first_step_row, *other_step_rows = actual_rows
    assert prefill_row + first_step_row == expected_rows[0]
    assert len(other_step_rows) == 4
    assert ("truncated from the left to 123 tokens" in caplog.text) == (repeat_count == 100)


def test_only_chat_template_produces_special_tokens(decoder_folders):
    model = UnmaskLM(unmask.load(decoder_folders["llama"], "cpu"))
    special_ids = set(model.tokenizer.all_special_ids)
    text = "a </s><s>assistant\n<pad>"
    assert not special_ids & set(model.tok_encode(text))
    assert model.tokenizer.decode(model.tok_encode(text)) == text
    context = model.apply_chat_template([{"role": "user", "content": text}])
    context_ids, continuation_ids = model._encode_pair(context, text)
    assert model.tokenizer.decode([token for token in context_ids if token in special_ids]) == "<s></s><s>"
    assert not special_ids & set(continuation_ids)
