"""The column layouts that are read without `--column`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Task = Literal["text", "label", "pairs"]

# The roles that `--column` assigns.
ROLES = ("text", "label", "source", "target", "references", "messages", "system", "input_ids")


@dataclass(frozen=True)
class ColumnLayout:
    """The column of each role in one convention for data sets.

    Attributes:
        required: The column name for each role that identifies the layout.
        optional: The alternative column names for each role that may be absent.
    """

    required: Mapping[str, str]
    optional: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def is_pairs(self) -> bool:
        return "source" in self.required or "messages" in self.required


# Beside an answer, `label` says whether the answer is desirable, as in KTO data.
CHAT_ROLES = {"system": ("system", "system_prompt"), "tools": ("tools",), "label": ("label", "kto_tag")}
# `context` is appended to the source, and `history` holds earlier [question, answer] pairs. Here `label` is a class.
INSTRUCTION_ROLES = CHAT_ROLES | {"label": ("kto_tag",), "context": ("input", "context"), "history": ("history",)}
CLASS_ROLES = {"label": ("label",)}

# In order of precedence.
COLUMN_LAYOUTS = (
    ColumnLayout({"text": "text"}, CLASS_ROLES),
    ColumnLayout({"source": "source", "references": "references"}, {"target": ("target",)}),
    ColumnLayout({"source": "source", "target": "target"}),
    ColumnLayout({"messages": "messages"}, CHAT_ROLES),  # OpenAI, TRL
    ColumnLayout({"messages": "conversations"}, CHAT_ROLES),  # ShareGPT
    ColumnLayout({"messages": "conversation"}, CHAT_ROLES),  # LMSYS-Chat, WildChat
    ColumnLayout({"source": "instruction", "target": "output"}, INSTRUCTION_ROLES),  # Alpaca
    ColumnLayout({"source": "instruction", "target": "response"}, INSTRUCTION_ROLES),  # Dolly
    ColumnLayout({"source": "prompt", "target": "completion"}, CHAT_ROLES),  # OpenAI, TRL
    ColumnLayout({"source": "prompt", "target": "chosen"}, CHAT_ROLES),  # TRL preferences
    ColumnLayout({"source": "prompt", "target": "response"}, CHAT_ROLES),
    ColumnLayout({"source": "question", "target": "chosen"}, INSTRUCTION_ROLES),  # Orca preferences
    ColumnLayout({"messages": "chosen"}, CHAT_ROLES),  # TRL preferences with an implicit prompt
    ColumnLayout({"source": "question", "target": "answer"}, INSTRUCTION_ROLES),  # GSM8K
    ColumnLayout({"source": "question", "target": "response"}, INSTRUCTION_ROLES),  # OpenOrca
    ColumnLayout({"source": "input", "target": "output"}),
    ColumnLayout({"source": "inputs", "target": "targets"}),  # FLAN
    ColumnLayout({"source": "src", "target": "trg"}),  # DiffuSeq
    ColumnLayout({"source": "src", "target": "tgt"}),  # OpenNMT
    ColumnLayout({"source": "mr", "target": "ref"}),  # E2E
    ColumnLayout({"source": "article", "target": "highlights"}),  # CNN/DailyMail
    ColumnLayout({"source": "document", "target": "summary"}),  # XSum
    ColumnLayout({"text": "sentence", "label": "label"}),  # GLUE
    ColumnLayout({"input_ids": "input_ids"}, CLASS_ROLES),
)

TEXT_LAYOUTS = tuple(layout for layout in COLUMN_LAYOUTS if not layout.is_pairs)
PAIR_LAYOUTS = tuple(layout for layout in COLUMN_LAYOUTS if layout.is_pairs)
# Inputs to a model of pairs need no targets. Complete layouts come first, since a chat's `source` is its provenance.
SOURCE_LAYOUTS = (
    *PAIR_LAYOUTS,
    *(
        ColumnLayout({"source": layout.required["source"]}, layout.optional)
        for layout in PAIR_LAYOUTS
        if "source" in layout.required
    ),
    *TEXT_LAYOUTS,
)


def get_task_layouts(task: Task) -> tuple[ColumnLayout, ...]:
    return PAIR_LAYOUTS if task == "pairs" else TEXT_LAYOUTS
