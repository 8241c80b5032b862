"""`demo`: a short training run, and templates to show it off with."""

import random
import re
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

from unmask.data.column_layouts import TEXT_LAYOUTS
from unmask.data.sources import ReadOptions, open_source
from unmask.model import Model
from unmask.serialization.model_directory import require_empty
from unmask.text.stories import stories
from unmask.workflows.train import train

STORIES = 20_000
TEMPLATES = [
    "One rainy day, Nora took ___{1} ___{1} to the market. A grey ___{1} quacked at the gate. "
    "___{1} gave the duck ___{2}. Nora went home happy.",
    "Hugo lost his kite at the harbour. ___ The kite was under a brown tree. Hugo was proud.",
]


def train_demo(data: str | None, out: Path | None, **options: Any) -> Model:
    """Train on `data` or the built-in stories. Without `out` the folder is thrown away."""
    if out:
        require_empty(out)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        model: Model = train(data or stories(STORIES), out or scratch, **options)
        return model


def demo_templates(data: str | None, options: ReadOptions) -> list[str]:
    """For a user's text, the starts of a few of its own texts with some words blanked out."""
    if not data:
        return TEMPLATES
    rng, templates = random.Random(0), []
    for text in islice(open_source(data, options, TEXT_LAYOUTS).iterate_texts(), 3):
        start = re.sub(r"_{3,}|\[MASK\]|\\", " ", text[:100]).strip()
        words = re.findall(r"\S+\s*", start) if " " in start else list(start[:40])
        if words:
            place = rng.randrange(len(words))
            gap = words[place][len(words[place].rstrip()) :]
            templates.append("".join([*words[:place], "___" + gap, *words[place + 1 : max(place + 1, len(words) - 1)]]))
    return templates
