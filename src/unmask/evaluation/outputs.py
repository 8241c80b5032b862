"""Reading another system's outputs for pairs, and aligning them with the sources."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from unmask.data.column_layouts import PAIR_LAYOUTS, ColumnLayout
from unmask.data.examples import Example
from unmask.data.sources import Data, ReadOptions, open_source
from unmask.data.values import convert_to_text, normalize_name
from unmask.errors import UnmaskError
from unmask.text.overlap import words

log = logging.getLogger(__name__)

ALIGNMENT_HINT = "Give one output for each source, in the same order."


class _OutputRow(NamedTuple):
    text: str
    source: str = ""
    input_index: str = ""
    """The `index` that `generate --json` gave it."""

    @property
    def is_blank(self) -> bool:
        return not (self.text.strip() or self.source or self.input_index)


def read_aligned_outputs(
    data: Data, options: ReadOptions, groups: Sequence[Sequence[Example]], row_count: int, reference_name: str
) -> list[str]:
    """Return one output for each group, or the same number of outputs for each.

    Args:
        data: The outputs: one for each distinct source, or one for each row of the references.
        options: The user's options for reading.
        groups: The reference rows of each source.
        row_count: The number of reference rows, skipped ones included.
        reference_name: The name of the references, for messages.
    """
    name, rows = _read_output_rows(data, options)
    input_indices = [int(row.input_index) for row in rows if row.input_index.isdecimal()]
    if input_indices != sorted(input_indices):
        raise UnmaskError(f"The rows of {name} are not in the order of their index. {ALIGNMENT_HINT}")
    first_examples = [group[0] for group in groups]
    examples = sorted((example for group in groups for example in group), key=lambda example: example.row_index)
    if len(groups) < len(examples) and all(row.is_blank for row in rows[len(groups) :]):
        rows = rows[: len(groups)]  # Trailing empty lines must not pass for the outputs of further rows.
    for aligned_examples in (examples, first_examples):
        if alignments := _list_alignments(rows, aligned_examples, row_count):
            break
    else:
        row_note = f" in {len(examples):,} rows" if len(examples) > len(groups) else ""
        raise UnmaskError(
            f"{name} has {len(rows):,} outputs, and {reference_name} has {len(groups):,} sources{row_note}. "
            f"{ALIGNMENT_HINT}"
        )
    if len({tuple(row.text for row in alignment) for alignment in alignments}) > 1:
        raise UnmaskError(
            f"{name} has empty lines and {reference_name} has incomplete rows, so it is unclear which output is "
            "whose. Remove the incomplete rows."
        )
    outputs_per_source = len(alignments[0]) // len(aligned_examples)
    texts_by_example: dict[Example, list[str]] = {}
    for output_index, row in enumerate(alignments[0]):
        example = aligned_examples[output_index // outputs_per_source]
        if row.source and words(row.source) != words(example.condition):
            raise UnmaskError(
                f"The source of output {output_index + 1} in {name} is not that of its row in {reference_name}. "
                f"{ALIGNMENT_HINT}"
            )
        texts_by_example.setdefault(example, []).append(row.text)
    if len(aligned_examples) > len(groups):
        log.warning("%s has an output for each row. The first output for each source is scored.", name)
    return [text for example in first_examples for text in texts_by_example[example][:outputs_per_source]]


def _list_alignments(rows: list[_OutputRow], examples: Sequence[Example], row_count: int) -> list[list[_OutputRow]]:
    """Return every assignment of `rows` to `examples` that the counts allow. An empty line may be an output or not."""

    def has_count(count: int) -> bool:
        return len(rows) >= count and all(row.is_blank for row in rows[count:])

    alignments = []
    if has_count(len(examples)):
        alignments.append(rows[: len(examples)])
    if has_count(row_count) and len({example.row_index for example in examples}) == len(examples):
        alignments.append([rows[example.row_index] for example in examples])
    non_empty_rows = [row for row in rows if not row.is_blank]
    if len(non_empty_rows) == len(examples):
        alignments.append(non_empty_rows)
    outputs_per_source, remainder = divmod(len(rows), len(examples))
    if not alignments and outputs_per_source > 1 and not remainder:
        in_groups = (row.source or row.input_index == str(i // outputs_per_source) for i, row in enumerate(rows))
        if all(in_groups):
            alignments.append(rows)
    return alignments


def _read_output_rows(data: Data, options: ReadOptions) -> tuple[str, list[_OutputRow]]:
    """Return every line or row, empty ones too. Columns have the usual names, or those of the references."""
    columns = {normalize_name(role): normalize_name(name) for role, name in (options.columns or {}).items()}
    custom_names = {role: name for role, name in columns.items() if name and not name.isdecimal()}
    known_targets = [layout.required["target"] for layout in PAIR_LAYOUTS if "target" in layout.required]
    text_names = dict.fromkeys(["target", custom_names.get("target", "target"), "text", *known_targets])
    optional_roles = {
        "source": ("source", custom_names.get("source", "source")),
        "index": ("index",),
        "calls": ("calls",),
    }
    layouts = [ColumnLayout({"text": name}, optional_roles) for name in text_names]
    source = open_source(data, replace(options, columns=None, layout=None), layouts, default_layout="lines")
    rows = []
    for location, record, layout in source.records:
        if record and "text" not in record:
            raise UnmaskError(f"{location} has no column '{layout.required['text']}'.")
        source_text = record.get("source")
        rows.append(
            _OutputRow(
                convert_to_text(record.get("text"), location),
                source_text if isinstance(source_text, str) else "",
                convert_to_text(record.get("index"), location) if "calls" in record else "",
            )
        )
    return source.name, rows
