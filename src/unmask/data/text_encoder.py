"""Encoding untrusted text: in bounded memory, and never as a special token."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import Any, TypeVar

import numpy as np
import tokenizers
from numpy.typing import NDArray

from unmask.data.chunking import (
    MAX_CHUNK_CHARACTERS,
    Chunk,
    group_into_batches,
    split_into_chunks,
)
from unmask.errors import UnmaskError

MAX_SUBWORD_CHARACTERS = 32

Offsets = list[tuple[int, int]]
RowT = TypeVar("RowT")


class TextEncoder:
    """Encodes text with `backend`. The only special id in its output is `unknown_id`, for text outside the vocabulary.

    `encode_special_tokens` only stops the library from matching added tokens. A model that has special tokens in its
    own vocabulary, as Unigram models do, still produces them, so they are replaced by ordinary subwords.

    Args:
        backend: Its padding and truncation are disabled; its vocabulary and pipeline are not modified.
        control_ids: The ids of the pad, mask, start and end tokens, whether or not `backend` marks them as special.
        unknown_id: The id of the unknown token, if there is one.
    """

    def __init__(self, backend: tokenizers.Tokenizer, control_ids: Iterable[int], unknown_id: int | None) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True
        self._backend = backend
        self._unknown_id = unknown_id
        marked_ids = {token_id for token_id, token in backend.get_added_tokens_decoder().items() if token.special}
        self.special_ids = frozenset({*marked_ids, *control_ids, *([] if unknown_id is None else [unknown_id])})
        self._reachable_special_ids = frozenset(
            token_id
            for token_id in self.special_ids
            if token_id not in marked_ids or backend.model.id_to_token(token_id) is not None
        )

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """The token ids of each text. They do not depend on the other texts."""
        if sum(map(len, texts)) <= MAX_CHUNK_CHARACTERS:
            return self._encode_short_texts(texts)
        return list(self._iterate_rows(texts, lambda token_ids: list(self._intern_ids(token_ids))))

    def encode_batch_compact(self, texts: Sequence[str]) -> list[Sequence[int]]:
        """As `encode_batch`, but a long text's ids are an array, which takes half the memory of a list."""
        return list(self._iterate_rows(texts, lambda token_ids: array("I", token_ids)))

    def _iterate_rows(
        self, texts: Sequence[str], collect_long_row: Callable[[Iterator[int]], RowT]
    ) -> Iterator[list[int] | RowT]:
        for is_long, group in groupby(texts, lambda text: len(text) > MAX_CHUNK_CHARACTERS):
            if is_long:
                for text in group:
                    yield collect_long_row(chain.from_iterable(self._encode_chunks(text)))
            else:
                for batch in group_into_batches(group):
                    yield from self._encode_short_texts(batch)

    def encode_with_offsets(self, text: str) -> tuple[list[int], NDArray[np.int32]]:
        """The ids of `encode_batch`, and the [token_count, 2] start and end indices of their characters in `text`."""
        token_ids: list[int] = []
        offset_arrays = []
        for chunk in split_into_chunks(text, self._is_token_boundary):
            chunk_ids, offsets = self._encode_short_text_with_offsets(text[chunk.overlap_start : chunk.end])
            start = chunk.overlap_start
            overlap_token_count = self._count_overlap_tokens(text, chunk, chunk_ids)
            if overlap_token_count is None:
                chunk_ids, offsets = self._encode_short_text_with_offsets(text[chunk.start : chunk.end])
                start = chunk.start
            token_ids.extend(self._intern_ids(chunk_ids[overlap_token_count:]))
            offset_arrays.append(np.array(offsets[overlap_token_count:], np.int32).reshape(-1, 2) + start)
        return token_ids, np.concatenate(offset_arrays)

    def _encode_chunks(self, text: str) -> Iterator[list[int]]:
        chunks = list(split_into_chunks(text, self._is_token_boundary))
        batches = group_into_batches(text[chunk.overlap_start : chunk.end] for chunk in chunks)
        rows = chain.from_iterable(map(self._encode_short_texts, batches))
        for chunk, chunk_ids in zip(chunks, rows, strict=True):
            overlap_token_count = self._count_overlap_tokens(text, chunk, chunk_ids)
            if overlap_token_count is None:
                [chunk_ids] = self._encode_short_texts([text[chunk.start : chunk.end]])
            yield chunk_ids[overlap_token_count:]

    def _is_token_boundary(self, before: str, after: str) -> bool:
        prefix_ids, joined_ids = self._encode_short_texts([before, before + after])
        return joined_ids[: len(prefix_ids)] == prefix_ids

    def _count_overlap_tokens(self, text: str, chunk: Chunk, chunk_ids: list[int]) -> int | None:
        """How many of `chunk_ids` encode the overlap. None if a token spans `chunk.start`."""
        [overlap_ids] = self._encode_short_texts([text[chunk.overlap_start : chunk.start]])
        return len(overlap_ids) if chunk_ids[: len(overlap_ids)] == overlap_ids else None

    def _intern_ids(self, token_ids: Iterable[int]) -> Iterator[int]:
        """With one int object per id, a list takes 8 bytes per token instead of 40."""
        return map(self._id_objects.__getitem__, token_ids)

    @cached_property
    def _id_objects(self) -> list[int]:
        return list(range(max(self._backend.get_vocab().values()) + 1))

    def _encode_short_texts(self, texts: Sequence[str]) -> list[list[int]]:
        rows = [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        if self._reachable_special_ids:
            for index, row in enumerate(rows):
                special_ids = self._reachable_special_ids.intersection(row)
                if special_ids and not all(self._is_unknown_text(token_id, texts[index]) for token_id in special_ids):
                    rows[index], _ = self._encode_short_text_with_offsets(texts[index])
        return rows

    def _encode_short_text_with_offsets(self, text: str) -> tuple[list[int], Offsets]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        token_ids: list[int] = []
        offsets: Offsets = []
        for token_id, token, (start, end) in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
            replacement_ids = [token_id]
            if token_id in self.special_ids and not self._is_unknown_text(token_id, text[start:end]):
                replacement_ids = self._split_special_token(token)
            token_ids.extend(replacement_ids)
            offsets.extend([(start, end)] * len(replacement_ids))
        return token_ids, offsets

    def _is_unknown_text(self, token_id: int, source: str) -> bool:
        """Whether `token_id` stands for text outside the vocabulary, and not for a token's name in `source`."""
        if token_id != self._unknown_id:
            return False
        normalizer = self._backend.normalizer
        return self._backend.id_to_token(token_id) not in (normalizer.normalize_str(source) if normalizer else source)

    def _split_special_token(self, token: str) -> list[int]:
        """Segment `token` into ordinary subwords by greedy longest match."""
        model = self._backend.model
        continuation_prefix = getattr(model, "continuing_subword_prefix", None) or ""
        token_ids: list[int] = []
        start = 0
        while start < len(token):
            for end in range(min(len(token), start + MAX_SUBWORD_CHARACTERS), start, -1):
                token_id = model.token_to_id((continuation_prefix if start else "") + token[start:end])
                if token_id is not None and token_id not in self.special_ids:
                    token_ids.append(token_id)
                    start = end
                    break
            else:
                token_ids.extend(self._encode_missing_character(token[start]))
                start += 1
        return token_ids

    def _encode_missing_character(self, character: str) -> list[int]:
        byte_ids = [self._backend.model.token_to_id(f"<0x{byte:02X}>") for byte in character.encode()]
        if None not in byte_ids:
            return byte_ids
        if self._unknown_id is None:
            raise UnmaskError(f"The tokenizer can encode {character!r} only as a special token. Use another tokenizer.")
        return [self._unknown_id]


class HuggingFaceTextEncoder:
    """A `TextEncoder` for a transformers tokenizer whose model is used as it is, such as a judge or a classifier."""

    def __init__(self, hf_tokenizer: Any) -> None:
        self._hf_tokenizer = hf_tokenizer
        self._template = dict(hf_tokenizer("a", return_special_tokens_mask=True))
        special_tokens_mask = self._template.pop("special_tokens_mask")
        self._text_start = special_tokens_mask.index(0)
        self._text_end = len(special_tokens_mask) - special_tokens_mask[::-1].index(0)
        self._encoder = None
        if backend := getattr(hf_tokenizer, "backend_tokenizer", None):
            self._encoder = TextEncoder(backend, hf_tokenizer.all_special_ids, hf_tokenizer.unk_token_id)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """The token ids of each text, without start and end tokens."""
        if self._encoder:
            return self._encoder.encode_batch(texts)
        # A tokenizer written in Python has no backend.
        encoded = self._hf_tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False)
        special_ids = set(self._hf_tokenizer.all_special_ids)
        unknown_id = self._hf_tokenizer.unk_token_id
        return [[unknown_id if token_id in special_ids else token_id for token_id in row] for row in encoded.input_ids]

    def build_model_inputs(self, texts: Sequence[str], max_length: int) -> Any:
        """The equivalent of `hf_tokenizer(texts, padding=True, truncation=True, max_length=max_length)`, as tensors."""
        max_text_length = max_length - len(self._template["input_ids"]) + self._text_end - self._text_start
        features = []
        for row in self.encode_batch(texts):
            is_truncated_left = self._hf_tokenizer.truncation_side == "left"
            text_ids = row[-max_text_length:] if is_truncated_left else row[:max_text_length]
            feature = {}
            for name, values in self._template.items():
                text_values = text_ids if name == "input_ids" else [values[self._text_start]] * len(text_ids)
                feature[name] = values[: self._text_start] + text_values + values[self._text_end :]
            features.append(feature)
        return self._hf_tokenizer.pad(features, padding=len(features) > 1, return_tensors="pt", verbose=False)
