"""What a run tells: events for whoever watches, a metrics file and a plot."""

import json
from dataclasses import dataclass
from pathlib import Path

from unmask.recipes.sections import HELPERS
from unmask.training.budget import RunState

METRICS, PLOT = "metrics.jsonl", "loss.png"


@dataclass(frozen=True)
class Validation:
    held_out: float
    unigram: float | None
    """None where `held_out` is only the loss, and not in nats per token."""
    is_best: bool
    samples: list[str]


class Observer:
    """Override what you want to see."""

    def stepped(self, state: RunState) -> None:
        """After every optimiser step."""

    def validated(self, state: RunState, validation: Validation) -> None:
        """After the denoiser is measured on held-out text."""


def write_metrics(staging_directory: Path, state: RunState) -> None:
    (staging_directory / METRICS).write_text("".join(json.dumps(row) + "\n" for row in state.metrics), "utf-8")


def write_plot(staging_directory: Path, state: RunState) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in state.metrics if row["stage"] not in HELPERS]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    lines = [
        ("held_out", "held-out", "o-"),
        ("train", "training loss", ".-"),
        ("unigram", "unigram baseline", "--"),
    ]
    has_nats = "unigram" in rows[0]
    for key, label, style in lines if has_nats else lines[:-1]:
        axes.plot([row["seconds"] for row in rows], [row[key] for row in rows], style, label=label)
    axes.set(xlabel="seconds", ylabel="nats per token" if has_nats else "loss")
    axes.legend()
    figure.savefig(staging_directory / PLOT, dpi=110)
