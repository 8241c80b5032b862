"""Reading the training and validation data of a run."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unmask.data.column_layouts import get_task_layouts
from unmask.data.corpus import Corpus
from unmask.data.sources import Data, ReadOptions, Source, open_source
from unmask.data.tokenizer import Tokenizer, from_stock, load_stock
from unmask.serialization import model_directory

MIN_TRAINING_BYTES = 200
TASK_NAMES = {"text": "text", "label": "text for a label", "pairs": "text to text"}


@dataclass(frozen=True)
class Corpora:
    train: Corpus
    valid: Corpus | None

    @property
    def fingerprint(self) -> str:
        return self.train.fingerprint + (self.valid.fingerprint if self.valid else "")

    @cached_property
    def held_out_mask(self) -> NDArray[np.bool_]:
        """True for the rows of `train` that are validated on, for lack of `valid`."""
        return np.zeros(len(self.train), bool) if self.valid else self.train.held_out()

    @property
    def size_error(self) -> str | None:
        if self.train.bytes >= MIN_TRAINING_BYTES:
            return None
        return (
            f"{self.train.name} is too small to train on: {self.train.bytes} bytes, "
            f"and the minimum is {MIN_TRAINING_BYTES}."
        )

    def describe(self) -> str:
        task_name = "chat" if self.train.is_chat else TASK_NAMES[self.train.task]
        return f"Task: {task_name}. Read {self.train.name} as {self.train.summary}."


def load_named_tokenizer(
    model: str | os.PathLike[str] | None, settings: Mapping[str, Any], trust_remote_code: bool
) -> Tokenizer | None:
    """Return the tokenizer of `model` or of `--tokenizer`, or None if the run will train its own."""
    if model is not None:
        return model_directory.open_parts(model, trust_remote_code).tokenizer
    name = settings.get("text.tokenizer", "bpe")
    return None if name in ("bpe", "char") else from_stock(load_stock(name))


def read_corpora(
    source: Source,
    valid: Data | None,
    options: ReadOptions,
    ignore_labels: bool,
    load_tokenizer: Callable[[], Tokenizer | None],
) -> Corpora:
    """Read `source`, and `valid` as data of the same task.

    Args:
        source: The training data.
        valid: The value of `--valid`.
        options: The user's options for reading.
        ignore_labels: Whether the recipe trains on the text alone.
        load_tokenizer: Returns the tokenizer that the user named. It is called only for pre-tokenized data.
    """
    corpus = Corpus(source, [] if ignore_labels else None, load_tokenizer() if source.is_tokenized else None)
    if valid is None:
        return Corpora(corpus, None)
    valid_source = open_source(
        valid,
        options,
        get_task_layouts(corpus.task),
        split="validation",
        default_layout="running" if corpus.layout == "running" else None,
        is_secondary=True,
    )
    return Corpora(corpus, Corpus(valid_source, corpus.labels, load_tokenizer() if valid_source.is_tokenized else None))
