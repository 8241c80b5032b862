"""Printing the result of `train --dry-run`."""

import json
from typing import TYPE_CHECKING

from unmask.cli.terminal import emit

if TYPE_CHECKING:
    from unmask.training.dry_run import TrainingPlan

SHOWN_EXAMPLE_COUNT = 5
SHOWN_CHARACTERS = 400


def _quote_text(text: str) -> str:
    """Quote `text` on one line, without its middle if it is long."""
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[: SHOWN_CHARACTERS // 2]} […] {text[-SHOWN_CHARACTERS // 2 :]}"
    return json.dumps(text, ensure_ascii=False)


def emit_plan(plan: "TrainingPlan") -> None:
    from unmask.data.report import format_names

    skipped_rows = [f"{count:,} {reason}" for reason, count in plan.skipped_rows.items()]
    fields = {
        "Task": plan.task,
        "Rows": f"{plan.row_count:,} ({plan.training_row_count:,} for training), "
        f"and {plan.validation_row_count:,} for validation",
        "Labels": format_names(plan.labels),
        "Unused columns": format_names(plan.unused_columns) or "none",
        "Unused files": format_names(plan.unused_files),
        "Skipped": "; ".join(skipped_rows),
    }
    if plan.parameter_count and plan.memory_bytes:
        fields["Model"] = (
            f"{plan.recipe}, {plan.parameter_count / 1e6:,.2f}M parameters, vocabulary of {plan.vocabulary_size:,}, "
            f"context of {plan.context_length:,}"
        )
        fields["Training"] = f"{plan.budget} on {plan.device}, on {plan.training_token_count:,} tokens of text"
        fields["Memory"] = f"about {plan.memory_bytes / 1e6:,.0f} MB, besides Python and its libraries"
    for name, value in fields.items():
        if value:
            emit(f"{name + ':':16}{value}")
    emit("\nThe first rows, as the model will see them:" if plan.decoded_examples else "\nThe first rows:")
    for example in (plan.decoded_examples or plan.examples)[:SHOWN_EXAMPLE_COUNT]:
        emit("")
        for role, text in example.items():
            emit(f"  {role + ':':8}{_quote_text(text)}")
