"""A corpus on disk: its texts in an Arrow file, and its tokens in one memory-mapped array."""

import hashlib
import json
import logging
import tempfile
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from unmask.data.chat import ChatFormat, Conversation
from unmask.data.examples import TokenizedText
from unmask.data.sources import Source
from unmask.data.tokenizer import Tokenizer
from unmask.data.values import normalize_name, resolve_label
from unmask.errors import UnmaskError

log = logging.getLogger(__name__)

BATCH_CHARACTERS = 1 << 18
# The unit in which a long text is sampled.
EXCERPT_CHARACTERS = 1 << 15
SCHEMA = pa.schema(
    [
        ("text", pa.large_string()),
        ("condition", pa.large_string()),
        ("is_conversation", pa.bool_()),
        ("token_ids", pa.large_list(pa.uint32())),
    ]
)
# A column with more values than this holds ids or measurements, not classes.
MAX_LABELS = 1000


def _batch_rows(rows: Iterable[tuple[str, str]]) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the texts and the conditions of about `BATCH_CHARACTERS` at a time."""
    texts: list[str] = []
    conditions: list[str] = []
    character_count = 0
    for text, condition in rows:
        texts.append(text)
        conditions.append(condition)
        character_count += len(text) + len(condition)
        if character_count >= BATCH_CHARACTERS:
            yield texts, conditions
            texts = []
            conditions = []
            character_count = 0
    if texts:
        yield texts, conditions


def _build_record_batch(texts: list[str], conditions: list[str]) -> pa.RecordBatch:
    is_conversation = [isinstance(condition, Conversation) for condition in conditions]
    stored_conditions = [
        json.dumps(condition.turns) if isinstance(condition, Conversation) else condition for condition in conditions
    ]
    token_ids = [text.token_ids if isinstance(text, TokenizedText) else None for text in texts]
    return pa.record_batch([texts, stored_conditions, is_conversation, token_ids], schema=SCHEMA)


def _get_source_key(source: str) -> str:
    """All the answers of a conversation share its opening question."""
    if isinstance(source, Conversation):
        source = next(text for role, text in source.turns if role == "user")
    return normalize_name(source)


class Corpus:
    """The texts of a source, read once into a nameless temporary file that not even a killed run leaves behind.

    Beside each is its condition: its source or its label. A pair with several references counts once for each.

    Args:
        source: The data, which is consumed. What it did not use is logged.
        labels: The accepted labels. None accepts any, and an empty list ignores the label column.
        tokenizer: The tokenizer of pre-tokenized data.
    """

    def __init__(self, source: Source, labels: Sequence[str] | None = None, tokenizer: Tokenizer | None = None) -> None:
        self.name = source.name
        self.layout = source.layout
        self.task = source.task
        self.report = source.report
        self.bytes = 0
        self.is_chat = False
        self.row_indices = array("q")
        """The index of each text's row in the source, counting skipped rows."""
        self._label_spellings: dict[str, str] = {}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the corpus
        hashes = array("I")
        digest = hashlib.sha256()
        with pa.ipc.new_file(self._file, SCHEMA) as writer:
            for texts, conditions in _batch_rows(self._read_rows(source, labels, tokenizer)):
                self.is_chat = self.is_chat or Conversation in map(type, conditions)
                writer.write_batch(_build_record_batch(texts, conditions))
                keys = map(_get_source_key, conditions) if self.task == "pairs" else texts
                hashes.extend(map(zlib.crc32, map(str.encode, keys)))
                self.bytes += len("".join(texts + conditions if self.task == "pairs" else texts).encode())
                digest.update("\0".join(texts + conditions).encode())
        self._hashes = np.asarray(hashes)
        self._digest = digest.hexdigest()
        if len(self._label_spellings) > MAX_LABELS:
            self.report.notes.append(f"The label column has over {MAX_LABELS} different values, so it is not used.")
        if self.task != "pairs":
            self.task = "label" if 0 < len(self._label_spellings) <= MAX_LABELS else "text"
        if not hashes:
            raise source.build_empty_error()
        source.log_report()

    def _read_rows(
        self, source: Source, labels: Sequence[str] | None, tokenizer: Tokenizer | None
    ) -> Iterator[tuple[str, str]]:
        is_pairs = source.task == "pairs"
        for texts, condition, row_index in source.iterate_examples(tokenizer):
            if condition and not is_pairs:
                condition = self._register_label(condition, labels)
            for text in texts:
                self.row_indices.append(row_index)
                yield text.rstrip() if self.layout == "lines" else text, condition

    def _register_label(self, label: str, labels: Sequence[str] | None) -> str:
        """Return the spelling under which `label` is stored."""
        if labels is not None and not labels:
            self.report.add_unused_columns(["label"])
            return ""
        if len(self._label_spellings) > MAX_LABELS:
            return label
        key = normalize_name(label)
        if key not in self._label_spellings:
            self._label_spellings[key] = label if labels is None else resolve_label(label, labels)
        return self._label_spellings[key]

    @property
    def labels(self) -> list[str]:
        """Each as it was first spelt."""
        return sorted(self._label_spellings.values()) if self.task == "label" else []

    def __len__(self) -> int:
        return len(self._hashes)

    @property
    def summary(self) -> str:
        size = f"{self.bytes / 1e6:.1f} MB" if self.bytes >= 1e6 else f"{self.bytes / 1e3:.1f} kB"
        if self.layout == "running":
            return f"{size} of running text"
        unit = {"lines": "line", "documents": "file", None: "row"}[self.layout]
        labels = f" with {len(self.labels)} labels" if self.labels else ""
        if self.is_chat:
            return f"{len(self):,} answers ({size} with what comes before each)"
        if self.task == "pairs":
            return f"{len(self):,} pairs ({size})"
        return f"{len(self):,} texts{labels}, one per {unit} ({size})"

    @property
    def fingerprint(self) -> str:
        return (hashlib.sha256(self._hashes.tobytes()).hexdigest() if self.task == "text" else self._digest)[:16]

    def batches(self, column: str = "text") -> Iterator[list[Any]]:
        """Yield the values of one column of `SCHEMA`, in batches."""
        reader = pa.ipc.open_file(self._file)
        for batch_index in range(reader.num_record_batches):
            batch = reader.get_batch(batch_index)
            values = batch[column].to_pylist()
            if self.is_chat and column == "condition":
                values = [
                    Conversation([(role, text) for role, text in json.loads(value)]) if is_conversation else value
                    for value, is_conversation in zip(values, batch["is_conversation"].to_pylist(), strict=True)
                ]
            yield values

    def rows(self, row_mask: NDArray[np.bool_]) -> Iterator[tuple[str, str]]:
        """Yield the texts at which `row_mask` is True, each with its condition."""
        texts, conditions = (chain.from_iterable(self.batches(column)) for column in ("text", "condition"))
        return compress(zip(texts, conditions, strict=True), row_mask)

    def sample(self, row_mask: NDArray[np.bool_], size_bytes: int) -> list[str]:
        """Return about `size_bytes` of the texts in `row_mask` and their conditions, spread evenly over the corpus."""
        stride = self.bytes // size_bytes + 1
        excerpts = []
        for row_index, row in enumerate(self.rows(row_mask)):
            for text in row[:1] if self.task == "text" else row:
                if len(text) <= EXCERPT_CHARACTERS:
                    if row_index % stride == 0:
                        excerpts.append(text)
                else:
                    starts = range(0, len(text), EXCERPT_CHARACTERS)[-row_index % stride :: stride]
                    excerpts += [text[start : start + EXCERPT_CHARACTERS] for start in starts]
        return excerpts

    def held_out(self) -> NDArray[np.bool_]:
        """Flag a twentieth of the texts, up to 200 kB. Going by hash keeps equal texts, or sources, on one side."""
        distinct = np.unique(self._hashes)
        count = min(len(distinct) // 20, max(8, 200_000 * len(self) // self.bytes))
        # A handful of texts repeated over and over is there to be memorised; otherwise spare at least one.
        count = max(count, int(len(distinct) >= max(5, len(self) / 2)))
        return np.asarray(self._hashes < distinct[count])

    def tokenize(self, tokenizer: Tokenizer, chat: ChatFormat | None = None) -> "Tokens":
        texts = self._tokenize(tokenizer, "text")
        return texts if self.task == "text" else replace(texts, sources=self._tokenize(tokenizer, "condition", chat))

    def _tokenize(self, tokenizer: Tokenizer, column: str, chat: ChatFormat | None = None) -> "Tokens":
        dtype = np.uint16 if tokenizer.size <= 1 << 16 else np.uint32
        lengths = array("q")
        with tempfile.TemporaryFile() as file:
            for batch, stored_rows in zip(self.batches(column), self.batches("token_ids"), strict=True):
                if column == "text" and None not in stored_rows:
                    rows = stored_rows
                else:
                    rows = chat.encode(batch, tokenizer) if chat else tokenizer.encode_batch_compact(batch)
                lengths.extend(map(len, rows))
                file.write(np.fromiter(chain.from_iterable(rows), dtype).tobytes())
            if not file.tell():
                raise UnmaskError(f"The tokenizer finds no tokens in {self.name}.")
            file.flush()
            ids = np.asarray(np.memmap(file, dtype, mode="r"))
        sizes = np.asarray(lengths)
        return Tokens(ids, sizes.cumsum() - sizes, sizes, self.layout == "running", is_chat=bool(chat))


@dataclass(frozen=True)
class Tokens:
    """Text `i` is `ids[starts[i] : starts[i] + lengths[i]]`."""

    ids: NDArray[np.unsignedinteger[Any]]
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    running: bool
    sources: "Tokens | None" = None
    """What each text is given: its source, or its label as text."""
    is_chat: bool = False
    """Whether these are laid out as conversations, which have marks at both ends and so are cut in the middle."""
    left_out: NDArray[np.int64] | None = None
    """How many tokens each text skips after its first half."""
    given: NDArray[np.int64] | None = None
    """How many tokens at the start of each text are not to be scored."""

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> "Tokens":
        sizes = np.array(list(map(len, rows)), np.int64)
        return cls(np.array([*chain.from_iterable(rows), 0], np.uint32), sizes.cumsum() - sizes, sizes, False)

    @property
    def total(self) -> int:
        return int(self.lengths.sum())

    @property
    def total_with_sources(self) -> int:
        return self.total + (self.sources.total if self.sources else 0)

    def select(self, which: NDArray[Any]) -> "Tokens":
        sources = self.sources.select(which) if self.sources else None
        left_out, given = (None if own is None else own[which] for own in (self.left_out, self.given))
        starts, lengths = self.starts[which], self.lengths[which]
        return replace(self, starts=starts, lengths=lengths, sources=sources, left_out=left_out, given=given)

    def indices(self, texts: NDArray[np.int64] | int, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where these places of these texts are in `ids`."""
        skipped = 0 if self.left_out is None else self.left_out[texts] * (places >= self.lengths[texts] // 2)
        return np.asarray(self.starts[texts] + places + skipped)

    def conditioned(self, wanted: bool) -> "Tokens":
        """With sources or without. Texts that have none are given empty ones."""
        return replace(self, sources=(self.sources or replace(self, lengths=0 * self.lengths)) if wanted else None)

    def source_rows(self) -> list[list[int] | None]:
        if not (sources := self.sources):
            return [None] * len(self.lengths)
        return [sources.ids[sources.indices(i, np.arange(length))].tolist() for i, length in enumerate(sources.lengths)]

    def with_sources_within(self, limit: int | None, name: str) -> "Tokens":
        if not (self.sources and limit):
            return self
        sources, lengths = self.sources, self.sources.lengths.clip(max=limit)
        warn_of_cut_sources(sources.lengths, limit, name, sources.is_chat)
        left_out = sources.lengths - lengths if sources.is_chat else None
        return replace(self, sources=replace(sources, lengths=lengths, left_out=left_out))

    def counts(self, vocabulary_size: int) -> NDArray[np.int64]:
        """How often each token occurs, from an even sample of some ten million."""
        stride = self.total // 10_000_000 + 1
        counts = np.zeros(vocabulary_size, np.int64)
        spans = zip(self.starts[::stride].tolist(), self.lengths[::stride].tolist(), strict=True)
        for start, length in spans:
            np.add.at(counts, self.ids[start : start + length], 1)
        return counts


def cut_source(tokens: list[int], limit: int, is_chat: bool) -> list[int]:
    """As `Tokens.with_sources_within` reads it."""
    if is_chat and len(tokens) > limit:
        return tokens[: limit // 2] + tokens[limit // 2 - limit :]
    return tokens[:limit]


def warn_of_cut_sources(lengths: NDArray[np.int64], limit: int, name: str, is_chat: bool) -> None:
    if len(long := lengths[lengths > limit]):
        log.warning(
            f"{len(long):,} of {len(lengths):,} sources in {name} are longer than the model's {limit:,} tokens, and "
            f"lose their {'middles' if is_chat else 'ends'}: {(long - limit).sum():,} tokens in all, "
            f"{long.max() - limit:,} from the longest. "
            "Training with --set text.source_context=N sets the limit."
        )
