"""Options that several commands share."""

import os
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import unmask
from unmask.errors import UnmaskError

if TYPE_CHECKING:
    from unmask.model import Model

ModelName = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        help="A folder that train wrote, or a Hugging Face id or folder.",
        show_default="ModernBERT-base",
    ),
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps.", show_default="the fastest")]
Json = Annotated[bool, Option("--json", help="Print JSON, a line for each result.")]
Input = Annotated[str | None, Option("--input", help="A file with one text per line or row; - is standard input.")]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="ROLE=NAME",
        help="The column of the text, label, source, target, references, messages, system or input_ids: "
        "a name, a number from 1, or several joined by +.",
    ),
]
TargetFiles = Annotated[
    list[str] | None,
    Option("--target-file", help="The target of each line of the data. Repeat it for several references."),
]
Encoding = Annotated[
    str | None, Option(help="The encoding of the files, such as cp1252.", show_default="UTF-8, or by byte-order mark")
]
LayoutName = Annotated[
    str | None, Option("--layout", help="How plain text divides: lines, documents or running.", show_default="detected")
]
Trust = Annotated[bool, Option("--trust-remote-code", help="Let a model run the code that it comes with.")]
Int8 = Annotated[bool, Option("--int8", help="Multiply in 8 bits: faster on a CPU, and a little less exact.")]
From = Annotated[str | None, Option("--from", help="Start from this model.")]
Seed = Annotated[int | None, Option(help="The same seed gives the same result.")]
Label = Annotated[str | None, Option(help="Write text that has this label.")]
Valid = Annotated[
    str | None, Option(help="Validate on this; parallel files are SOURCE,TARGET.", show_default="held-out rows")
]
TrainingSteps = Annotated[int | None, Option(help="A budget in optimiser steps, which repeats exactly.")]
Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change the recipe.")]
Judge = Annotated[str | None, Option(help="The language model that judges open text, or none.", show_default="GPT-2")]
Classifier = Annotated[
    str | None, Option(help="A Hugging Face classifier of the labels.", show_default="one fitted to the real texts")
]


def leads() -> bool:
    """Of several processes that a launcher started, only the first reports."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    for item in items or []:
        if "=" not in item:
            raise UnmaskError(f"{flag} takes NAME=VALUE, not '{item}'.")
    return {name.strip(): value for name, _, value in (item.partition("=") for item in items or [])}


def settings(items: list[str] | None) -> dict[str, Any]:
    """Parse the `--set` options. Values are TOML, and a bare word is a string."""
    from unmask.recipes.bounded_toml import parse_setting_value

    return {key: parse_setting_value(key, value) for key, value in pairs(items, "--set").items()}


def load(name: str | None, device: str | None, trust: bool, int8: bool = False) -> "Model":
    if name is None:
        return unmask.load(device=device, int8=int8)
    return unmask.load(name, device, trust_remote_code=trust, int8=int8)
