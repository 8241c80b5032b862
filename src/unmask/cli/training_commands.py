"""The commands that train."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer
from typer import Argument, Option

import unmask
from unmask.cli import options as opt
from unmask.cli.inputs import spool_to_file
from unmask.cli.plan_view import emit_plan
from unmask.cli.terminal import emit, emit_json, emit_results, emit_table, note, progress_bar
from unmask.errors import UnmaskError

if TYPE_CHECKING:
    from unmask.data.plain_text import Layout
    from unmask.model import Model
    from unmask.training.report import Observer

DEMO_PAUSE = 0.08
DATA_HELP = "A file, a directory or a Hugging Face data set."
Out = Annotated[Path, Option(help="The folder to write the model to.")]
Resume = Annotated[bool, Option("--resume", help="Continue the run in --out.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the model in --out.")]


@contextmanager
def _watched(title: str) -> Iterator["Observer"]:
    from unmask.cli.training_view import TrainingView

    with progress_bar(title, hidden=not opt.leads()) as bar:
        yield TrainingView(bar)


def demo(
    data: Annotated[str | None, Argument(help="Your own text.", show_default="built-in stories")] = None,
    minutes: Annotated[float, Option(help="How long to train.")] = 1.5,
    out: Annotated[Path | None, Option(help="Keep the model in this folder.")] = None,
    column: opt.Columns = None,
    encoding: opt.Encoding = None,
    device: opt.Device = None,
) -> None:
    """Train a small model, then watch it write and fill blanks."""
    from unmask.data.sources import ReadOptions
    from unmask.text.stories import is_valid
    from unmask.workflows.demo import demo_templates, train_demo

    columns = opt.pairs(column, "--column")
    templates = demo_templates(data, ReadOptions(columns, encoding=encoding))
    with _watched("Training") as observer:
        model = train_demo(
            data, out, minutes=minutes, column=columns, encoding=encoding, device=device, observer=observer
        )
    note("\nWriting, from nothing but masks:", "bold")
    emit_results(partial(model.generate, n=4), pause=DEMO_PAUSE)
    note("\nFilling blanks:", "bold")
    for template in templates:
        note(template, "dim")
        emit_results(partial(model.fill, template), pause=DEMO_PAUSE)
    if not data:
        valid = sum(is_valid(result.text) for result in model.generate(n=100))
        note(f"\n{valid} of 100 new stories pass the checker: every name, pronoun and noun agrees.")
        note("Next, your own text: unmask train FILE --out DIR")


def train(
    data: Annotated[str, Argument(help=DATA_HELP)],
    out: Annotated[Path | None, Option(help="The directory to write the model to. A dry run needs none.")] = None,
    recipe: Annotated[str | None, Option(help="A recipe's name or a TOML file.", show_default="masked")] = None,
    from_: opt.From = None,
    lora: Annotated[int | None, Option(metavar="RANK", help="Train adapters, and merge them into the model.")] = None,
    valid: opt.Valid = None,
    minutes: Annotated[float | None, Option(help="The time budget.", show_default="1 to 10, by the data")] = None,
    steps: opt.TrainingSteps = None,
    tokenizer: Annotated[str | None, Option(help="bpe, char, or a Hugging Face id.", show_default="bpe")] = None,
    max_length: Annotated[int | None, Option(help="The context, in tokens.", show_default="by the data")] = None,
    seed: opt.Seed = None,
    set_: opt.Settings = None,
    column: opt.Columns = None,
    layout: opt.LayoutName = None,
    target_file: opt.TargetFiles = None,
    encoding: opt.Encoding = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show how the data is read and the model that it gets. Write nothing.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result of --dry-run as JSON.")] = False,
    resume: Resume = False,
    overwrite: Overwrite = False,
    fsdp: Annotated[bool, Option("--fsdp", help="Give each of several processes a slice of a large model.")] = False,
    log_with: Annotated[list[str] | None, Option(help="Also report to tensorboard or wandb.")] = None,
    trust: opt.Trust = False,
    device: opt.Device = None,
) -> None:
    """Train a model on your texts, labelled texts or pairs."""
    if as_json and not dry_run:
        raise UnmaskError("--json prints the result of --dry-run. A run writes its figures to metrics.jsonl in --out.")
    if out is None and not dry_run:
        raise UnmaskError("Give the directory to write the model to, as --out DIR.")
    job: Callable[..., Any] = partial(
        unmask.train, out=out, recipe=recipe, from_=from_, valid=valid, minutes=minutes, steps=steps,
        tokenizer=tokenizer, max_length=max_length, seed=seed, set=opt.settings(set_), layout=layout,
        column=opt.pairs(column, "--column"), target_file=target_file, encoding=encoding, resume=resume,
        overwrite=overwrite, device=device, lora=lora, fsdp=fsdp, log_with=log_with or (), trust_remote_code=trust,
    )  # fmt: skip
    if out is not None and not dry_run:
        _run(job, data, out)
        return
    with spool_to_file(data) as source:
        plan = job(source, dry_run=True)
    if as_json:
        emit_json(asdict(plan))
    else:
        emit_plan(plan)


def distill(
    data: Annotated[str, Argument(help=DATA_HELP)],
    model: Annotated[
        str, Option("--model", "-m", help="The teacher: a folder that train wrote, or a Hugging Face id.")
    ],
    out: Out,
    passes: Annotated[int | None, Option(min=1, help="The steps that it is to write in.", show_default="8")] = None,
    valid: opt.Valid = None,
    minutes: Annotated[float | None, Option(help="The time budget.", show_default="10")] = None,
    steps: opt.TrainingSteps = None,
    seed: opt.Seed = None,
    set_: opt.Settings = None,
    column: opt.Columns = None,
    layout: opt.LayoutName = None,
    target_file: opt.TargetFiles = None,
    encoding: opt.Encoding = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    trust: opt.Trust = False,
    device: opt.Device = None,
) -> None:
    """Teach a model to write in fewer passes."""
    settings, columns = opt.settings(set_), opt.pairs(column, "--column")
    job = partial(
        unmask.distill, model=model, out=out, passes=passes, valid=valid, minutes=minutes, steps=steps, seed=seed,
        set=settings, column=columns, layout=layout, resume=resume, overwrite=overwrite, device=device,
        target_file=target_file, encoding=encoding, trust_remote_code=trust,
    )  # fmt: skip
    _run(job, data, out)


def _run(job: Callable[..., "Model"], data: str, out: Path) -> None:
    try:
        with spool_to_file(data) as source, _watched("Training") as observer:
            model = job(source, observer=observer)
    except KeyboardInterrupt:
        note("Stopped. The same command with --resume continues.")
        raise
    if not opt.leads():
        return
    label = f"--label {shlex.quote(model.labels[0])} " if model.labels else ""
    request = '"A SOURCE"' if model.recipe.task == "pairs" else f"{label}-n 5"
    note(f"Done. Try: unmask generate -m {shlex.quote(str(out))} {request}")
    emit(str(out))


def compare(
    data: Annotated[str, Argument(help=DATA_HELP)],
    out: Annotated[Path, Option(help="The folder for the models, the plot and the report.")],
    recipes: Annotated[str, Option(help="Names or TOML files, with commas between.")] = "masked,autoregressive",
    from_: opt.From = None,
    minutes: Annotated[float | None, Option(help="The time budget of each recipe.")] = None,
    steps: opt.TrainingSteps = None,
    valid: opt.Valid = None,
    test: Annotated[
        str | None, Option(help="Evaluate on this, as for --valid.", show_default="what is validated on")
    ] = None,
    judge: opt.Judge = None,
    classifier: opt.Classifier = None,
    curves: Annotated[bool, Option(help="Also measure each recipe at 1 to 32 steps.")] = True,
    seed: Annotated[int, Option(help="For training and sampling.")] = 0,
    set_: opt.Settings = None,
    column: opt.Columns = None,
    layout: opt.LayoutName = None,
    target_file: opt.TargetFiles = None,
    encoding: opt.Encoding = None,
    resume: Annotated[bool, Option("--resume", hidden=True, help="It always resumes.")] = False,
    as_json: opt.Json = False,
    trust: opt.Trust = False,
    device: opt.Device = None,
) -> None:
    """Train several recipes under one budget, and set quality against latency. The same command resumes."""
    settings, columns = opt.settings(set_), opt.pairs(column, "--column")
    from unmask.evaluation.tables import curve_table, figure_table
    from unmask.workflows.compare import PLOT, REPORT

    try:
        with spool_to_file(data) as source:
            entries = unmask.compare(
                source, out, recipes=[name.strip() for name in recipes.split(",") if name.strip()], minutes=minutes,
                steps=steps, valid=valid, test=test, judge=judge, classifier=classifier, seed=seed, set=settings,
                column=columns, layout=cast("Layout | None", layout), from_=from_, trust_remote_code=trust,
                target_file=target_file, encoding=encoding, curves=curves, device=device, observe=_watched,
            )  # fmt: skip
    except KeyboardInterrupt:
        note("Stopped. The same command continues.")
        raise
    done = {name: entry for name, entry in entries.items() if not entry.error}
    for name, entry in entries.items():
        if as_json:
            emit_json({"recipe": name, **entry.figures, **entry.model_dump(include={"curve", "error"})})
        if entry.error:
            note(f"{name} failed: {entry.error}", "red")
    points = {name: entry.curve for name, entry in done.items() if entry.curve}
    if done and not as_json:
        emit_table(figure_table({name: entry.figures for name, entry in done.items()}))
        if points:
            emit("")
            emit_table(curve_table(points))
    if done:
        note(f"The report with samples is {out / REPORT}" + (f", and the plot is {out / PLOT}." if points else "."))
    if len(done) < len(entries):
        raise typer.Exit(1)
