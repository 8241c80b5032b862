"""Turning records, which hold a value for each role, into training examples and model inputs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from unmask.data.column_layouts import ColumnLayout
from unmask.data.columns import join_texts
from unmask.data.messages import (
    TRUNCATED_CHATS,
    Message,
    build_prompt,
    format_tools,
    is_message_list,
    iterate_answers,
    merge_messages,
    parse_messages,
)
from unmask.data.report import ReadReport
from unmask.data.tokenizer import Tokenizer
from unmask.data.values import SEQUENCE_TYPES, convert_to_text, is_false, normalize_name, parse_list
from unmask.errors import UnmaskError

# The location of a row, its value for each role, and its layout.
Record = tuple[str, dict[str, Any], ColumnLayout]

REJECTED_ANSWERS = "answers that are marked as bad, by a weight of 0 or a false label"


class Example(NamedTuple):
    texts: tuple[str, ...]
    """The text, or the target or references of a pair."""
    condition: str = ""
    """The source or the label."""
    row_index: int = 0
    """The index of its row, counting skipped rows."""


class TokenizedText(str):
    """The decoded text of an `input_ids` cell, which keeps the ids."""

    token_ids: Sequence[int]


def _count_empty_row(report: ReadReport, layout: ColumnLayout, role: str) -> None:
    report.skipped_rows[f"rows whose '{layout.required.get(role, role)}' is empty or missing"] += 1


def build_text_examples(
    records: Iterable[Record], report: ReadReport, tokenizer: Tokenizer | None
) -> Iterator[Example]:
    """Yield the texts, with their labels if they have any. `tokenizer` decodes `input_ids`."""
    labelled_count = 0
    unlabelled_count = 0
    for row_index, (location, record, layout) in enumerate(records):
        if "input_ids" in layout.required:
            texts = _decode_token_ids(record.get("input_ids"), location, tokenizer)
        else:
            texts = [convert_to_text(record.get("text"), location)]
        if not texts or not texts[0] or texts[0].isspace():
            _count_empty_row(report, layout, next(iter(layout.required)))
            continue
        label = record.get("label")
        if isinstance(label, (*SEQUENCE_TYPES, dict)):  # Tags for each token are not a class.
            report.add_unused_columns([layout.required.get("label", "label")])
            label = None
        label = "" if label is None else _convert_label(label, location)
        if label:
            labelled_count += 1
        else:
            unlabelled_count += 1
        for text in texts:
            yield Example((text,), label, row_index)
    if labelled_count and unlabelled_count:
        report.notes.append(f"{unlabelled_count:,} rows have no 'label', and count as text without a label.")


def _convert_label(label: Any, location: str) -> str:
    if isinstance(label, float) and label.is_integer():
        label = int(label)  # In a data frame, one missing label turns the others into floats.
    return convert_to_text(label, location).strip()


def _decode_token_ids(value: Any, location: str, tokenizer: Tokenizer | None) -> list[str]:
    """Return the documents in an `input_ids` cell, which start, end and padding tokens delimit."""
    if tokenizer is None:
        raise UnmaskError(f"{location}: 'input_ids' needs the tokenizer that produced them. Give it with --tokenizer.")
    items = [] if value is None or (isinstance(value, str) and not value.strip()) else parse_list(value)
    if items is None or not all(str(item).isdecimal() and len(str(item)) < 10 for item in items):
        raise UnmaskError(f"{location}: 'input_ids' must be a list of non-negative integers.")
    token_ids = list(map(int, items))
    if max(token_ids, default=0) >= tokenizer.size:
        raise UnmaskError(f"{location}: token id {max(token_ids)} is outside the vocabulary of {tokenizer.size:,}.")
    specials = tokenizer.specials
    if specials.mask in token_ids:
        raise UnmaskError(f"{location}: 'input_ids' holds the mask token {specials.mask}. Give uncorrupted text.")
    texts: list[str] = []
    for is_delimiter, group in groupby(token_ids, {specials.start, specials.end, specials.pad}.__contains__):
        document_ids = list(group)
        if not is_delimiter and (text := TokenizedText(tokenizer.decode(document_ids))).strip():
            text.token_ids = document_ids
            texts.append(text)
    return texts


def build_pair_examples(records: Iterable[Record], report: ReadReport) -> Iterator[Example]:
    """Yield the pairs. In a conversation each answer is a target, and the messages before it are its source."""
    has_false_labels = False
    other_label = ""
    for row_index, (location, record, layout) in enumerate(records):
        label = record.get("label")
        if label is not None:
            has_false_labels |= is_false(label)
            if not is_false(label) and normalize_name(label) not in ("", "true", "1", "1.0"):
                other_label = str(label)
                report.add_unused_columns([layout.required.get("label", "label")])
            if has_false_labels and other_label:
                raise UnmaskError(
                    f"{location}: a 'label' of 0 or false marks an answer as bad, but the column also holds "
                    f"'{other_label[:30]}'. If it holds classes, leave it out with --column label=."
                )
        is_rejected = label is not None and is_false(label)
        messages = _assemble_messages(record, location, report)
        if messages is not None:
            answers = list(iterate_answers(merge_messages(messages)))
            if not answers:
                report.skipped_rows["rows that hold no answer"] += 1
            prompt_answer_count = _count_prompt_answers(record, location)
            for conversation, answer in answers[prompt_answer_count:]:
                if answer.is_target and not is_rejected:
                    if conversation.is_truncated:
                        report.truncated_rows[TRUNCATED_CHATS] += 1
                    yield Example((answer.content,), conversation, row_index)
                else:
                    report.skipped_rows[REJECTED_ANSWERS] += 1
            continue
        source = _extract_source(record, location)
        references = _extract_references(record, location)
        if not source:
            _count_empty_row(report, layout, "source")
        elif not references:
            _count_empty_row(report, layout, "references" if "references" in layout.required else "target")
        elif is_rejected:
            report.skipped_rows[REJECTED_ANSWERS] += 1
        else:
            yield Example(references, source, row_index)
    if has_false_labels:
        report.notes.append("A 'label' of 0 or false marks a bad answer. To learn those too, give --column label=.")


def build_inputs(records: Iterable[Record], report: ReadReport) -> Iterator[str]:
    """Yield a model input for every record: its text, source or conversation, or "" if that is empty."""
    for location, record, layout in records:
        if not layout.is_pairs:
            text = convert_to_text(record.get("text"), location)
            yield "" if text.isspace() else text
        elif (messages := _assemble_messages(record, location, report)) is None:
            yield _extract_source(record, location)
        elif any(message.role == "user" for message in messages):
            yield build_prompt(messages, location)
        else:
            yield ""


def _extract_source(record: Mapping[str, Any], location: str) -> str:
    source = convert_to_text(record.get("source"), location).strip()
    if "context" in record:
        return join_texts([source, convert_to_text(record["context"], location)])
    return source


def _extract_references(record: Mapping[str, Any], location: str) -> tuple[str, ...]:
    """Return the references, or else the target. Text in a `references` cell may spell a list of texts."""
    for role in ("references", "target"):
        value = record.get(role)
        if value is None:
            continue
        if role == "references" and isinstance(value, str):
            items = parse_list(value)
            if items is not None and all(isinstance(item, str) for item in items):
                value = items
        if isinstance(value, SEQUENCE_TYPES):
            references = tuple(filter(None, (convert_to_text(item, location).strip() for item in value)))
        else:
            target = convert_to_text(value, location).strip()
            references = (target,) if target else ()
        if references:
            return references
    return ()


def _assemble_messages(record: Mapping[str, Any], location: str, report: ReadReport) -> list[Message] | None:
    """Return the conversation that a record holds or implies, or None if it is a plain pair."""
    system_prompt = convert_to_text(record["system"], location).strip() if "system" in record else ""
    tools = format_tools(record["tools"], location) if "tools" in record else ""
    history = _parse_history(record["history"], location) if "history" in record else []
    if "messages" in record:
        messages = parse_messages(record["messages"], location, report)
    else:
        has_source_messages = is_message_list(record.get("source"))
        has_target_messages = is_message_list(record.get("target"))
        if not (system_prompt or tools or history or has_source_messages or has_target_messages):
            return None
        if has_source_messages:
            prompt = parse_messages(record["source"], location, report)
        elif source := _extract_source(record, location):
            prompt = [Message("user", source)]
        elif has_target_messages:
            prompt = []
        else:
            return None
        if has_target_messages:
            completion = parse_messages(record["target"], location, report)
        else:
            completion = [Message("assistant", text) for text in _extract_references(record, location)[:1]]
        messages = history + _append_completion(prompt, completion, has_source_messages)
    if messages and messages[0].role == "system":
        system_prompt = join_texts(dict.fromkeys([system_prompt, messages.pop(0).content]))
    if system_prompt or tools:
        messages.insert(0, Message("system", join_texts([system_prompt, tools])))
    return messages


def _append_completion(prompt: list[Message], completion: list[Message], is_conversational: bool) -> list[Message]:
    """Concatenate the two. In some preference data the completion repeats the prompt, or its last messages."""
    if not is_conversational and completion and completion[0].role != "assistant":
        return completion
    for start in range(len(prompt)):
        if completion[:1] == prompt[start : start + 1] and completion[: len(prompt) - start] == prompt[start:]:
            return prompt[:start] + completion
    return prompt + completion


def _count_prompt_answers(record: Mapping[str, Any], location: str) -> int:
    """Return the number of answers in a conversational prompt, which are context and not targets."""
    if "source" not in record or not is_message_list(record["source"]):
        return 0
    # A final answer in the prompt is a prefix that the completion continues.
    return sum(
        message.role == "assistant" for message in merge_messages(parse_messages(record["source"], location))[:-1]
    )


def _parse_history(value: Any, location: str) -> list[Message]:
    messages = []
    for exchange in parse_list(value) or []:
        if not isinstance(exchange, SEQUENCE_TYPES) or len(exchange) != 2:
            raise UnmaskError(f"{location}: 'history' must be a list of [question, answer] pairs.")
        messages.append(Message("user", convert_to_text(exchange[0], location).strip()))
        messages.append(Message("assistant", convert_to_text(exchange[1], location).strip()))
    return messages


def group_references(examples: Iterable[Example]) -> list[list[Example]]:
    """Group the examples that have equal sources and a single target each, in order of first appearance."""
    groups: dict[object, list[Example]] = {}
    for index, example in enumerate(examples):
        groups.setdefault(example.condition if len(example.texts) == 1 else index, []).append(example)
    return list(groups.values())
