"""The commands that measure."""

from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import unmask
from unmask.cli import options as opt
from unmask.cli.inputs import spool_to_file
from unmask.cli.sampling_options import with_sampling
from unmask.cli.terminal import emit, emit_json, emit_table, progress_bar

if TYPE_CHECKING:
    from unmask.sampling.arguments import Options


def score(
    file: Annotated[str, Argument(help="The text to score, in any form that train reads; - is standard input.")],
    model: opt.ModelName = None,
    per_row: Annotated[bool, Option("--per-row", help="A result for each text.")] = False,
    draws: Annotated[int | None, Option(help="Random maskings of each text.", show_default="4 to 64")] = None,
    seed: Annotated[int, Option(help="Of the maskings.")] = 0,
    column: opt.Columns = None,
    layout: opt.LayoutName = None,
    target_file: opt.TargetFiles = None,
    encoding: opt.Encoding = None,
    as_json: opt.Json = False,
    trust: opt.Trust = False,
    device: opt.Device = None,
) -> None:
    """The negative log-likelihood of a text, or an upper bound on it. Lower is better."""
    reading: dict[str, Any] = {
        "column": opt.pairs(column, "--column"),
        "layout": layout,
        "target_file": target_file,
        "encoding": encoding,
    }
    with spool_to_file(file) as source, progress_bar("Scoring") as bar:
        total = opt.load(model, device, trust).score(
            source, per_row=per_row, seed=seed, draws=draws, progress=bar, **reading
        )
    next_index = 0
    for row in total.rows or [total]:
        if as_json:
            emit_json({name: value for name, value in asdict(row).items() if name != "rows" and value is not None})
        else:
            if row.index is not None:
                emit("\n" * (row.index - next_index), end="")  # An empty line for each empty row.
                next_index = row.index + 1
            nats = f"at most {row.nats_per_token:.4f} ± {row.stderr:.4f}" if row.bound else f"{row.nats_per_token:.4f}"
            emit(f"{nats} nats per token, {row.bits_per_byte:.4f} bits per byte ({row.tokens:,} tokens)")


@with_sampling(without=("classifier", "toward", "away"))
def evaluate(
    options: "Options",
    file: Annotated[str, Argument(help="Real examples: pairs, labelled texts or texts.")],
    model: Annotated[str | None, Option("--model", "-m", help="The model to evaluate.")] = None,
    outputs: Annotated[
        str | None, Option(help="Another system's outputs, in place of a model; - is standard input.")
    ] = None,
    judge: opt.Judge = None,
    classifier: opt.Classifier = None,
    train: Annotated[str | None, Option(help="The training text, to measure how much is copied from it.")] = None,
    save: Annotated[Path | None, Option(help="Write the outputs to this .jsonl or .txt file.")] = None,
    report: Annotated[Path | None, Option(help="Write a page with samples and plots to this .html file.")] = None,
    column: opt.Columns = None,
    layout: opt.LayoutName = None,
    target_file: opt.TargetFiles = None,
    encoding: opt.Encoding = None,
    as_json: opt.Json = False,
    trust: opt.Trust = False,
    device: opt.Device = None,
) -> None:
    """Score what a model writes, or another system's outputs, against real examples."""
    reading: dict[str, Any] = {
        "column": opt.pairs(column, "--column"),
        "layout": layout,
        "target_file": target_file,
        "encoding": encoding,
    }
    with (
        spool_to_file(file) as real,
        spool_to_file(outputs) if outputs else nullcontext() as theirs,
        progress_bar("Writing") as bar,
    ):
        figures = unmask.evaluate(
            real, model, outputs=theirs, judge=judge, classifier=classifier, train=train, save=save, report=report,
            trust_remote_code=trust, device=device, progress=bar, **reading, **options,
        )  # fmt: skip
    if as_json:
        emit_json(figures)
        return
    from unmask.evaluation.tables import figure_table, notes

    emit_table(figure_table({"model" if model else "outputs": figures}))
    emit("\n".join(["", *notes(figures)]))
