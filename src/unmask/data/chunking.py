"""Splitting long texts and large batches, since the tokenizers library needs some 200 bytes per input character."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

MAX_CHUNK_CHARACTERS = 1 << 15
MAX_BATCH_CHARACTERS = 1 << 18
OVERLAP_CHARACTERS = 256
MAX_BOUNDARY_CANDIDATES = 32
WHITESPACE_RUN = re.compile(r"\s+")


class Chunk(NamedTuple):
    """The span `text[start:end]`. It is encoded from `overlap_start`, so that it is not treated as a text's start."""

    overlap_start: int
    start: int
    end: int


def split_into_chunks(text: str, is_boundary: Callable[[str, str], bool] | None = None) -> Iterator[Chunk]:
    """Cover `text` with chunks of at most MAX_CHUNK_CHARACTERS, split at whitespace where there is any.

    Args:
        text: The text to split.
        is_boundary: Given the characters before and after an index, whether no token spans it. None accepts any index.
    """
    overlap_start = 0
    start = 0
    while len(text) - start > MAX_CHUNK_CHARACTERS:
        end = start + MAX_CHUNK_CHARACTERS
        next_overlap_start = end
        for index in _find_boundary_candidates(text, start + OVERLAP_CHARACTERS, end):
            before = text[index - OVERLAP_CHARACTERS : index]
            after = text[index : index + OVERLAP_CHARACTERS]
            if is_boundary is None or is_boundary(before, after):
                end = index
                next_overlap_start = index - OVERLAP_CHARACTERS
                break
        yield Chunk(overlap_start, start, end)
        overlap_start = next_overlap_start
        start = end
    yield Chunk(overlap_start, start, len(text))


def _find_boundary_candidates(text: str, min_index: int, max_index: int) -> Iterator[int]:
    """The starts of the last whitespace runs, then their ends, then the last indices; each in descending order."""
    runs = list(islice(WHITESPACE_RUN.finditer(text[min_index:max_index][::-1]), MAX_BOUNDARY_CANDIDATES))
    return chain(
        (max_index - run.end() for run in runs),
        (max_index - run.start() for run in runs),
        range(max_index, max_index - MAX_BOUNDARY_CANDIDATES, -1),
    )


def split_texts(texts: Iterable[str]) -> Iterator[str]:
    """The chunks of all `texts`, without overlap, for computing statistics."""
    for text in texts:
        for chunk in split_into_chunks(text):
            yield text[chunk.start : chunk.end]


def group_into_batches(texts: Iterable[str]) -> Iterator[list[str]]:
    """Group consecutive texts. A batch ends with the text that brings it to MAX_BATCH_CHARACTERS."""
    batch: list[str] = []
    character_count = 0
    for text in texts:
        batch.append(text)
        character_count += len(text)
        if character_count >= MAX_BATCH_CHARACTERS:
            yield batch
            batch = []
            character_count = 0
    if batch:
        yield batch
