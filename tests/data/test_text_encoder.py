import random
import string
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from unmask import UnmaskError
from unmask.data.chunking import MAX_CHUNK_CHARACTERS
from unmask.data.text_encoder import HuggingFaceTextEncoder, TextEncoder
from unmask.data.tokenizer import from_stock, load_stock, train_bpe, train_characters
from unmask.evaluation.judge import Judge
from unmask.text.stories import stories

SPECIAL_TOKENS = {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "unk": "<unk>", "mask": "<mask>"}
CHARACTERS = list(string.ascii_letters + string.punctuation)
MODEL_TYPES = ["unigram", "bpe", "wordpiece"]
LOOKALIKES = "a <s> b</s>c <mask> <pad><pad> <unk> <mask>"


def create_hf_tokenizer(model_type):
    """A tokenizer whose model can produce its special tokens from ordinary text."""
    tokens = [*SPECIAL_TOKENS.values(), "▁", *CHARACTERS, "▁t", "he", "▁the", "<s", "<m", "as", "k>", "<mas"]
    if model_type == "wordpiece":
        tokens += [f"##{character}" for character in CHARACTERS]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    if model_type == "unigram":
        backend = tokenizers.Tokenizer(models.Unigram([(token, -1.0) for token in tokens], vocabulary["<unk>"]))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.decoder = decoders.Metaspace()
        backend.normalizer = normalizers.NFKC()
    elif model_type == "bpe":  # as Llama's: no pre-tokenizer, and a space before every text
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("<", "s"), ("<s", ">"), ("<", "m"), ("a", "s"), ("k", ">")]
        merges += [("<m", "as"), ("<mas", "k>")]
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>"))
        steps = [normalizers.NFKC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
        backend.decoder = decoders.Metaspace()
    else:
        backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        backend.decoder = decoders.WordPiece()
        backend.normalizer = normalizers.NFKC()
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    roles = {f"{role}_token": token for role, token in SPECIAL_TOKENS.items()}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def create_tokenizer(name):
    if name == "trained-bpe":
        return train_bpe(stories(50), 512)
    if name == "trained-char":
        return train_characters(stories(50))
    return from_stock(create_hf_tokenizer(name))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize("text", [LOOKALIKES, LOOKALIKES.replace("<", "＜").replace(">", "＞")])
def test_special_token_names_are_encoded_as_text(model_type, text):
    tokenizer = create_tokenizer(model_type)
    assert tokenizer.specials.mask in tokenizer.backend.encode(text).ids
    token_ids = tokenizer.encode(text)
    assert min(token_ids) >= len(SPECIAL_TOKENS)
    assert tokenizer.decode(token_ids) == LOOKALIKES
    assert tokenizer.encode_with_offsets(text)[0] == token_ids


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_text_outside_the_vocabulary_is_still_unknown(model_type):
    tokenizer = create_tokenizer(model_type)
    assert tokenizer.encode("a 東 <unk>").count(tokenizer.specials.unknown) == 1


def test_special_token_without_subwords_is_unknown_or_refused():
    backend = tokenizers.Tokenizer(models.WordLevel({"?": 0, "!": 1, "a": 2}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert TextEncoder(backend, [1], 0).encode_batch(["a !"]) == [[2, 0]]
    with pytest.raises(UnmaskError, match="'!' only as a special token"):
        TextEncoder(backend, [1], None).encode_batch(["a !"])


@pytest.mark.slow
def test_xlm_roberta_encodes_special_token_names_as_text():
    tokenizer = from_stock(load_stock("FacebookAI/xlm-roberta-base"))
    token_ids = tokenizer.encode(LOOKALIKES)
    assert set(token_ids).isdisjoint(tokenizer.specials.model_dump().values())
    assert tokenizer.decode(token_ids) == LOOKALIKES


def test_judge_encodes_special_token_names_as_text(tmp_path):
    hf_tokenizer = create_hf_tokenizer("unigram")
    hf_tokenizer.save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=len(hf_tokenizer), n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    judge = Judge(str(tmp_path), torch.device("cpu"))
    inputs = []
    judge.model.register_forward_pre_hook(lambda model, arguments: inputs.append(arguments[0]))
    judge.read([LOOKALIKES])
    assert hf_tokenizer.decode(inputs[0][0, 1:]) == LOOKALIKES
    assert inputs[0][0, 1:].min() >= len(SPECIAL_TOKENS)


@pytest.mark.parametrize("truncation_side", ["left", "right"])
def test_build_model_inputs_matches_transformers_except_for_special_token_names(truncation_side):
    hf_tokenizer = create_hf_tokenizer("unigram")
    hf_tokenizer.truncation_side = truncation_side
    texts = ["the cat", "", stories(1)[0]]
    expected = hf_tokenizer(texts, padding=True, truncation=True, max_length=20)
    encoder = HuggingFaceTextEncoder(hf_tokenizer)
    assert {name: values.tolist() for name, values in encoder.build_model_inputs(texts, 20).items()} == dict(expected)
    assert encoder.build_model_inputs([LOOKALIKES], 100).input_ids[0, 1:-1].min() >= len(SPECIAL_TOKENS)


def test_tokenizer_without_a_backend_encodes_special_token_names_as_text():
    hf_tokenizer = transformers.ByT5Tokenizer()
    [token_ids] = HuggingFaceTextEncoder(hf_tokenizer).encode_batch(["a</s><pad>"])
    assert hf_tokenizer.decode(token_ids, skip_special_tokens=True) == "a</s><pad>"


@pytest.mark.parametrize("name", ["trained-bpe", "trained-char", *MODEL_TYPES])
@pytest.mark.parametrize("separators", [[" "], ["\n"], [" ", "  ", ".\n\n", "\t ", " \r\n", " " * 300]])
def test_long_text_has_the_ids_and_offsets_of_one_pass(name, separators):
    tokenizer = create_tokenizer(name)
    rng = random.Random(0)
    words = [*" ".join(stories(20)).split(), "1234567", "東京"]
    text = "".join(rng.choice(words) + rng.choice(separators) for _ in range(20_000))[: 2 * MAX_CHUNK_CHARACTERS + 999]
    expected = tokenizer.backend.encode(text, add_special_tokens=False)
    short_ids = tokenizer.encode("the")
    assert tokenizer.encode_batch(["the", text, "", "the"]) == [short_ids, expected.ids, [], short_ids]
    assert list(map(list, tokenizer.encode_batch_compact([text, "the"]))) == [expected.ids, short_ids]
    token_ids, offsets = tokenizer.encode_with_offsets(text)
    assert token_ids == expected.ids
    assert list(map(tuple, offsets.tolist())) == expected.offsets


@pytest.mark.parametrize("name", ["trained-bpe", "trained-char", "unigram", "bpe"])
def test_long_text_without_whitespace_round_trips(name):
    tokenizer = create_tokenizer(name)
    text = "".join(random.Random(0).choices(["the", "he", "<mask>", "A", "as"], k=MAX_CHUNK_CHARACTERS))
    token_ids = tokenizer.encode(text)
    assert tokenizer.decode(token_ids) == text
    assert tokenizer.specials.mask not in token_ids


@pytest.mark.parametrize("name", ["trained-bpe", "trained-char", *MODEL_TYPES])
@pytest.mark.parametrize("words", [[" the", " cat", "."], ["東", "🙂", "é"], ["\ufffd"], ["\ufffd", "🙂", " a"]])
def test_chunked_decoding_equals_one_pass(monkeypatch, name, words):
    monkeypatch.setattr("unmask.data.tokenizer.MAX_DECODE_TOKENS", 17)
    tokenizer = create_tokenizer(name)
    token_ids = tokenizer.encode("".join(random.Random(0).choices(words, k=500)))
    expected = tokenizer.backend.decode(token_ids, skip_special_tokens=False)
    assert tokenizer.decode(token_ids) == tokenizer.decode(np.array(token_ids, np.uint16)) == expected
    assert tokenizer.decode(np.array(token_ids[:5], np.uint16)) == tokenizer.decode(token_ids[:5])


PEAK_MEMORY_SCRIPT = """
import random, re, sys
from pathlib import Path
from unmask.data.tokenizer import has_useful_merges, train_bpe
from unmask.text.stories import stories

def get_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

kind, byte_count = sys.argv[1], int(sys.argv[2])
rng = random.Random(0)
if kind == "english":
    text = (" ".join(stories(1000)) * 200)[:byte_count]
elif kind == "dna":
    text = rng.randbytes(byte_count).translate(b"ACGT" * 64).decode()
else:
    text = "".join(rng.choices([chr(0x4E00 + index) for index in range(3000)], k=byte_count // 3))
initial_bytes = get_peak_bytes()
tokenizer = train_bpe([text], 512)
has_useful_merges([text], tokenizer)
assert tokenizer.decode(tokenizer.encode(text)) == text
print(get_peak_bytes() - initial_bytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("kind", "byte_count", "max_bytes"),
    [
        ("english", 2_000_000, 120e6),
        *(pytest.param(kind, 10_000_000, 400e6, marks=pytest.mark.slow) for kind in ("english", "dna", "chinese")),
    ],
)
def test_training_and_encoding_one_long_text_take_bounded_memory(kind, byte_count, max_bytes):
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, kind, str(byte_count)]
    assert int(subprocess.run(command, capture_output=True, check=True).stdout) < max_bytes
