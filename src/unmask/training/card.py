"""The model card. It quotes nothing of the data but its name and labels."""

import json
import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch

from unmask.data.corpus import Corpus
from unmask.model import Model
from unmask.networks.hardware import has_bf16
from unmask.recipes.sections import HELPERS
from unmask.serialization.model_card import append_checksum
from unmask.serialization.redaction import get_basename, is_hub_id
from unmask.training.budget import RunState

USES = {"text": "-n 5", "label": "-n 5 --label LABEL", "pairs": '"A SOURCE"'}


def _code(text: str) -> str:
    """As a Markdown code span that a table's cell can hold."""
    return "`" + re.sub(r"[`|\x00-\x1f]", " ", text) + "`"


def _hardware(device: torch.device, processes: int) -> str:
    name = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} {device.type.upper()}"
    )
    threads = f", {torch.get_num_threads()} threads" if device.type == "cpu" else ""
    return f"{processes} × {name}{threads}, {'bf16' if has_bf16(device) else 'fp32'}"


def _score(model: Model, state: RunState) -> str:
    rows = [row for row in state.metrics if row["stage"] not in HELPERS]
    best = min((row for row in rows if row["stage"] == rows[-1]["stage"]), key=lambda row: row["held_out"])
    if "unigram" not in best:
        return f"loss {best['held_out']:.3f}"
    bound = "" if model.recipe.reads_left_to_right else "at most "
    return f"{bound}{best['held_out']:.3f} nats per token; token frequencies alone give {best['unigram']:.3f}"


def render_card(output_directory: Path, model: Model, corpus: Corpus, state: RunState, process_count: int) -> bytes:
    recipe = model.recipe
    base = recipe.pretrained or recipe.space.pretrained
    metadata = {"library_name": "unmask", "pipeline_tag": "text-generation", "tags": ["text-diffusion", recipe.name]}
    if base and is_hub_id(base):
        metadata["base_model"] = base
    facts = {
        "Recipe": _code(recipe.name) + (f" ({recipe.paper})" if recipe.paper else ""),
        "Started from": _code(get_basename(base)) if base else "",
        "Size": f"{model.parts.denoiser.size:,} parameters, {model.parts.tokenizer.size:,} tokens of vocabulary, "
        f"a context of {model.parts.context:,}",
        "Data": f"{_code(get_basename(corpus.name))}: {corpus.summary}",
        "Labels": ", ".join(map(_code, recipe.labels)),
        "Cost": f"{state.seconds / 60:.1f} minutes, {state.step:,} steps and {state.tokens:,} tokens",
        "Hardware": _hardware(model.device, process_count),
        "Held-out score": _score(model, state),
        "Made with": f"unmask {version('unmask')}, PyTorch {torch.__version__}, seed {state.seed}",
    }
    lines = [
        *("---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items()), "---", ""),
        *(f"# {_code(output_directory.resolve().name)}", "", "A text model, trained with unmask.", ""),
        *("```sh", f"unmask generate -m FOLDER_OR_HUB_ID {USES[recipe.task]}", "```", ""),
        *("| | |", "|---|---|", *(f"| {name} | {fact} |" for name, fact in facts.items() if fact), ""),
        "It can repeat passages of its training text. The score is on text like that, and says little about any other.",
    ]
    return append_checksum("\n".join(lines) + "\n\n")
