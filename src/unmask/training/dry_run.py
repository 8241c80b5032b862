"""What `train --dry-run` reports."""

from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch

from unmask.data.column_layouts import Task
from unmask.data.corpus import Corpus, cut_source
from unmask.recipes.parts import Parts
from unmask.training.budget import Budget
from unmask.training.corpora import Corpora
from unmask.training.data import TrainingData
from unmask.training.memory_estimate import estimate_training_memory

EXAMPLE_COUNT = 20
MAX_EXAMPLE_CHARACTERS = 10_000


@dataclass(frozen=True)
class TrainingPlan:
    """How the data was read, and the model that would be trained on it.

    The fields from `recipe` on are unset if the data is too small to train on.

    Attributes:
        task: Chat is "pairs".
        row_count: The examples in DATA. Each reference of a pair, and each answer of a conversation, is one.
        training_row_count: Those of them that are not held out.
        validation_row_count: The held-out examples, or those of `--valid`.
        labels: The classes.
        unused_columns: The columns of DATA that have no role.
        unused_files: The files, sheets and splits of DATA that were not read.
        skipped_rows: For each reason, the number of rows or answers that gave no example.
        examples: The first `EXAMPLE_COUNT` examples, with `text` and `label`, or `source` and `target`.
        decoded_examples: The same after the chat template, tokenization, truncation and decoding.
        memory_bytes: The estimated peak for the networks, their optimizer and their activations.
    """

    task: Task
    row_count: int
    training_row_count: int
    validation_row_count: int
    labels: list[str]
    unused_columns: list[str]
    unused_files: list[str]
    skipped_rows: dict[str, int]
    examples: list[dict[str, str]]
    recipe: str | None = None
    decoded_examples: list[dict[str, str]] = field(default_factory=list)
    parameter_count: int | None = None
    vocabulary_size: int | None = None
    context_length: int | None = None
    training_token_count: int | None = None
    memory_bytes: int | None = None
    budget: str | None = None
    device: str | None = None


def _read_first_rows(corpus: Corpus) -> list[tuple[str, str]]:
    return list(islice(corpus.rows(np.ones(len(corpus), bool)), EXAMPLE_COUNT))


def _format_example(task: Task, text: str, condition: str) -> dict[str, str]:
    text = text[:MAX_EXAMPLE_CHARACTERS]
    if task == "pairs":
        return {"source": condition[:MAX_EXAMPLE_CHARACTERS], "target": text}
    if task == "label" and condition:
        return {"text": text, "label": condition}
    return {"text": text}


def describe_data(corpora: Corpora) -> TrainingPlan:
    corpus = corpora.train
    held_out_count = int(corpora.held_out_mask.sum())
    return TrainingPlan(
        task=corpus.task,
        row_count=len(corpus),
        training_row_count=len(corpus) - held_out_count,
        validation_row_count=len(corpora.valid) if corpora.valid else held_out_count,
        labels=corpus.labels,
        unused_columns=corpus.report.unused_columns,
        unused_files=[name for names in corpus.report.unused_files.values() for name in names],
        skipped_rows=dict(corpus.report.skipped_rows),
        examples=[_format_example(corpus.task, text, condition) for text, condition in _read_first_rows(corpus)],
    )


def describe_run(
    corpora: Corpora, parts: Parts, data: TrainingData, budget: Budget, device: torch.device
) -> TrainingPlan:
    tokenizer = parts.tokenizer
    chat_format = parts.recipe.chat
    decoded_examples = []
    for text, condition in _read_first_rows(corpora.train):
        if corpora.train.task == "pairs":
            [source_ids] = chat_format.encode([condition], tokenizer) if chat_format else [tokenizer.encode(condition)]
            source_limit = parts.recipe.text.source_context or len(source_ids)
            condition = tokenizer.decode(cut_source(source_ids, source_limit, bool(chat_format)))
        decoded_text = tokenizer.decode(tokenizer.encode(text[:MAX_EXAMPLE_CHARACTERS]))
        decoded_examples.append(_format_example(corpora.train.task, decoded_text, condition))
    return replace(
        describe_data(corpora),
        recipe=parts.recipe.name,
        decoded_examples=decoded_examples,
        parameter_count=parts.denoiser.size,
        vocabulary_size=tokenizer.size,
        context_length=parts.context,
        training_token_count=data.train.total,
        memory_bytes=estimate_training_memory(parts, data, device),
        budget=str(budget),
        device=str(device),
    )
