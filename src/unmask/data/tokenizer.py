"""Turning text into tokens and back, with one interface for trained and pretrained tokenizers."""

import json
import math
import random
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from pydantic import BaseModel
from tokenizers import decoders, models, pre_tokenizers, trainers

from unmask.data.chunking import group_into_batches, split_texts
from unmask.data.text_encoder import TextEncoder
from unmask.errors import UnmaskError, first_line

DEFAULT_SPECIAL_TOKENS = {"pad": "<|pad|>", "mask": "<|mask|>", "start": "<|start|>", "end": "<|end|>"}
# A word, up to three digits or a run of punctuation, each with the space before it; or whitespace.
# Runs are bounded, since BPE training takes quadratic time in the length of a pre-token.
PRE_TOKEN_PATTERN = r" ?['’]?[\p{L}\p{M}]{1,256}| ?\p{N}{1,3}| ?[^\s\p{L}\p{N}]{1,256}|\s{1,256}(?!\S)|\s{1,256}"
# Well below the 16 characters of the shortest common keys, so that the vocabulary cannot contain one.
MAX_TOKEN_CHARACTERS = 12
# The BPE trainer needs up to 160 bytes per byte of distinct words. In text without spaces, all are distinct.
MAX_DISTINCT_WORD_BYTES = 2_000_000
MAX_DECODE_TOKENS = 1 << 16
MAX_UTF8_BYTES = 4
REPLACEMENT_CHARACTER = "\ufffd"
SMALL_ALPHABET = 64
STOCK_FILES = ("tokenizer_config.json", "chat_template.jinja")
RESERVED = re.compile(r"\[unused\d+\]|\|\|\|[A-Z_]+\|\|\||madeupword\d+")


class Specials(BaseModel, frozen=True):
    pad: int
    mask: int
    start: int
    end: int
    unknown: int | None = None


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, specials: Specials) -> None:
        self.backend = backend
        """For the vocabulary and serialization. Text is encoded only by this class's methods."""
        self.specials = specials
        control_ids = [specials.pad, specials.mask, specials.start, specials.end]
        self._encoder = TextEncoder(backend, control_ids, specials.unknown)
        self.stock_files: dict[str, str] = {}
        """What transformers needs beside the tokens, kept so that a fine-tuned model opens there."""
        self.size: int = backend.get_vocab_size()
        # Decoders treat the first token of a text specially, so tokens are decoded behind this one.
        self._anchor: list[int] = self.encode("a")

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """The token ids of each text. "[MASK]" in a text is six characters, never the mask token."""
        return self._encoder.encode_batch(texts)

    def encode_batch_compact(self, texts: Sequence[str]) -> list[Sequence[int]]:
        """As `encode_batch`, but a long text's ids are an array, which takes half the memory of a list."""
        return self._encoder.encode_batch_compact(texts)

    def encode_with_offsets(self, text: str) -> tuple[list[int], NDArray[np.int32]]:
        """The token ids, and the [token_count, 2] start and end indices of their characters in `text`."""
        return self._encoder.encode_with_offsets(text)

    def decode(self, ids: Sequence[int] | NDArray[np.integer[Any]]) -> str:
        """The text that starts with these tokens."""
        if len(ids) <= MAX_DECODE_TOKENS:
            return self._decode_short_sequence(ids)
        texts = []
        start = 0
        while start < len(ids):
            text, start = self._decode_chunk(ids, start)
            texts.append(text)
        return "".join(texts)

    def _decode_short_sequence(self, ids: Sequence[int] | NDArray[np.integer[Any]]) -> str:
        token_ids = ids.tolist() if isinstance(ids, np.ndarray) else ids
        return str(self.backend.decode(token_ids, skip_special_tokens=False))

    def _decode_chunk(self, ids: Sequence[int] | NDArray[np.integer[Any]], start: int) -> tuple[str, int]:
        """The text of about MAX_DECODE_TOKENS tokens from `start`, and their end index, which splits no character."""
        prefix_ids = self._anchor if start else []
        prefix_length = len(self._decode_short_sequence(prefix_ids))
        max_end = min(len(ids), start + MAX_DECODE_TOKENS)
        candidates = []
        for end in range(max_end, max_end - MAX_UTF8_BYTES, -1):
            text = self._decode_short_sequence([*prefix_ids, *ids[start:end]])[prefix_length:]
            if end == len(ids) or not text.endswith(REPLACEMENT_CHARACTER):
                return text, end
            candidates.append((text, end))
        return min(candidates, key=lambda candidate: candidate[0].count(REPLACEMENT_CHARACTER))

    def decode_after(self, ids: Sequence[int]) -> str:
        """What these tokens add to a text, with the space that comes before a word."""
        return self.decode([*self._anchor, *ids])[len(self.decode(self._anchor)) :]

    @cached_property
    def drops_spaces(self) -> bool:
        """Whether a word is the same token with or without a space before it, as in WordPiece."""
        return self.decode_after(self._anchor).startswith(" ")

    @cached_property
    def pieces(self) -> list[str]:
        """Each token as `decode_after` gives it; empty for one that is never text."""
        skip = len(self.decode(self._anchor))
        texts = self.backend.decode_batch([[*self._anchor, token] for token in range(self.size)], False)
        return [
            "" if token in self._encoder.special_ids or RESERVED.fullmatch(text[skip:].strip()) else text[skip:]
            for token, text in enumerate(texts)
        ]

    @cached_property
    def spaces_lead_words(self) -> bool:
        """Whether a word's token includes the space before it, as it does everywhere but in character tokenizers."""
        return any(piece[:1] == " " and piece[1:2].isalnum() for piece in self.pieces)


def train_bpe(texts: Sequence[str], size: int) -> Tokenizer:
    """Byte-level BPE of about `size` tokens at most, whose merges never cut through a character.

    Merges are learned on characters and then spelt in bytes, after those that put each character together.
    """
    word_splitter = pre_tokenizers.Split(tokenizers.Regex(PRE_TOKEN_PATTERN), "isolated")
    byte_mapper = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    character_model = _train_character_bpe(texts, size - 256, word_splitter)
    byte_tokens = {token: byte_mapper.pre_tokenize_str(token)[0][0] for token in sorted(character_model["vocab"])}
    characters = [byte_token for token, byte_token in byte_tokens.items() if len(token) == 1]
    merges = [(character[:end], character[end]) for character in characters for end in range(1, len(character))]
    merges += [(byte_tokens[left], byte_tokens[right]) for left, right in character_model["merges"]]
    merges = list(dict.fromkeys(merges))
    tokens = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in merges])
    backend = tokenizers.Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence([word_splitter, byte_mapper])
    backend.decoder = decoders.ByteLevel()
    return _add_missing_special_tokens(backend)


def _train_character_bpe(texts: Sequence[str], vocabulary_size: int, word_splitter: Any) -> dict[str, Any]:
    """The serialized model, with the keys "vocab" and "merges"."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = word_splitter
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary_size,
        min_frequency=3,
        max_token_length=MAX_TOKEN_CHARACTERS + 1,  # the library's bound is exclusive
        initial_alphabet=sorted(set().union(*texts)),
        show_progress=False,
    )
    backend.train_from_iterator(_sample_training_chunks(texts), trainer)
    model: dict[str, Any] = json.loads(backend.to_str())["model"]
    return model


def _sample_training_chunks(texts: Sequence[str]) -> list[str]:
    """All chunks of `texts`, or a fixed random sample of them with MAX_DISTINCT_WORD_BYTES of distinct words."""
    chunks = list(split_texts(texts))
    random.Random(0).shuffle(chunks)
    distinct_words: set[str] = set()
    distinct_word_bytes = 0
    for index, chunk in enumerate(chunks):
        new_words = set(chunk.split()) - distinct_words
        distinct_words |= new_words
        distinct_word_bytes += len("".join(new_words).encode())
        if distinct_word_bytes > MAX_DISTINCT_WORD_BYTES:
            return chunks[:index]
    return chunks


def train_characters(texts: Sequence[str]) -> Tokenizer:
    """One token per character. Any other character is spelt in bytes, so nothing is unknown."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] + sorted(set().union(*texts))
    vocabulary = {name: token for token, name in enumerate(names)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return _add_missing_special_tokens(backend)


def has_useful_merges(texts: Sequence[str], merged: Tokenizer) -> bool:
    """Whether the texts have words to find. In digits or DNA, merges only hide the characters from the model."""
    character_counts = Counter(chain.from_iterable(texts))
    if len(character_counts) > SMALL_ALPHABET:
        return True
    token_counts: Counter[int] = Counter()
    for batch in group_into_batches(split_texts(texts)):
        token_counts.update(chain.from_iterable(merged.encode_batch(batch)))
    return _compute_total_entropy(token_counts) < 0.9 * _compute_total_entropy(character_counts)


def _compute_total_entropy(counts: Counter[Any]) -> float:
    """The negative log-likelihood, in nats, of all counted items under their unigram distribution."""
    total = counts.total()
    return -sum(count * math.log(count / total) for count in counts.values())


def load_stock(name: str, kind: str = "AutoTokenizer") -> Any:
    """A Hugging Face tokenizer, by the stock class of this name."""
    import transformers

    try:
        loaded = getattr(transformers, kind).from_pretrained(name, trust_remote_code=False)
        size = loaded.backend_tokenizer.get_vocab_size()
    except Exception as error:  # the library raises many unrelated types
        raise UnmaskError(f"Cannot load the tokenizer of '{name}': {first_line(error)}") from None
    if size <= len(loaded.all_special_ids):
        raise UnmaskError(f"'{name}' has no tokenizer files.")
    return loaded


def from_stock(loaded: Any, mask: int | None = None) -> Tokenizer:
    """A Hugging Face tokenizer, given our special tokens where it lacks its own."""
    backend = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    special_ids = {
        "pad": loaded.pad_token_id,
        "mask": loaded.mask_token_id if mask is None else mask,
        "start": loaded.bos_token_id if loaded.cls_token_id is None else loaded.cls_token_id,
        "end": loaded.eos_token_id if loaded.sep_token_id is None else loaded.sep_token_id,
    }
    known_ids = {role: token for role, token in special_ids.items() if token is not None}
    tokenizer = _add_missing_special_tokens(backend, unknown=loaded.unk_token_id, **known_ids)
    with tempfile.TemporaryDirectory() as directory:
        loaded.save_pretrained(directory)
        tokenizer.stock_files = read_tokenizer_files(Path(directory))
    return tokenizer


def read_tokenizer_files(directory: Path) -> dict[str, str]:
    return {name: (directory / name).read_text("utf-8") for name in STOCK_FILES if (directory / name).exists()}


def _add_missing_special_tokens(backend: tokenizers.Tokenizer, **known_ids: int) -> Tokenizer:
    missing = {role: name for role, name in DEFAULT_SPECIAL_TOKENS.items() if role not in known_ids}
    backend.add_special_tokens(list(missing.values()))
    added = {role: backend.token_to_id(name) for role, name in missing.items()}
    return Tokenizer(backend, Specials.model_validate(known_ids | added))
