"""`eval`: score a model, or another system's outputs, on a file of real examples."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Unpack, cast

import torch

from unmask.data.column_layouts import TEXT_LAYOUTS
from unmask.data.context import Split
from unmask.data.corpus import MAX_LABELS
from unmask.data.examples import group_references
from unmask.data.files import get_file_format
from unmask.data.parallel import TargetFiles, attach_target_files, list_paths
from unmask.data.plain_text import Layout
from unmask.data.sources import Data, ReadOptions, open_source
from unmask.data.tables import READERS
from unmask.data.tokenizer import Tokenizer
from unmask.errors import UnmaskError
from unmask.evaluation import classifiers
from unmask.evaluation.curve import curve
from unmask.evaluation.diversity import evenly
from unmask.evaluation.judge import DEFAULT_JUDGE, Judge
from unmask.evaluation.open_text import OpenText
from unmask.evaluation.pairs import Pairs
from unmask.evaluation.report import page
from unmask.evaluation.suite import Figures, Output, Progress, Suite
from unmask.model import Model, load
from unmask.networks.hardware import choose_device
from unmask.output_files import validate_output_path, write_output_file
from unmask.recipes.faults import foreign_options
from unmask.sampling.arguments import Options
from unmask.sampling.options import LEFT_TO_RIGHT, PARALLEL, flag, resolve_derived_options

FilePath = str | os.PathLike[str]

SHOWN_SAMPLES = 24
NO_JUDGE = "none"


def evaluate(
    data: Data,
    model: Model | FilePath | None = None,
    *,
    outputs: Data | None = None,
    judge: str | None = None,
    classifier: str | None = None,
    train: Data | None = None,
    save: FilePath | None = None,
    report: FilePath | None = None,
    column: Mapping[str, str] | None = None,
    layout: Layout | None = None,
    target_file: TargetFiles = None,
    encoding: str | None = None,
    trust_remote_code: bool = False,
    device: str | torch.device | None = None,
    progress: Progress = lambda share: None,
    **options: Unpack[Options],
) -> Figures:
    """The figures of `unmask eval --json`. Options are those of the command."""
    if (model is None) == (outputs is None):
        raise UnmaskError("Give one thing to evaluate: a model with -m, or a file with --outputs.")
    if outputs is not None and (given := [name for name, value in options.items() if value is not None]):
        raise UnmaskError(f"{flag(given[0])} is for sampling a model, so it cannot go with --outputs.")
    data = attach_target_files(data, target_file)
    read_options = ReadOptions(column, layout, encoding)
    _validate_destinations(save, report, [data, outputs, train])
    chosen = model.device if isinstance(model, Model) and device is None else choose_device(device)
    loaded = (
        model if model is None or isinstance(model, Model) else load(model, chosen, trust_remote_code=trust_remote_code)
    )
    tokenizer = loaded.parts.tokenizer if loaded else None
    suite = open_suite(data, read_options, chosen, judge=judge, classifier=classifier, train=train, tokenizer=tokenizer)
    if save and get_file_format(Path(save)) not in READERS and isinstance(suite, OpenText) and suite.classifier:
        raise UnmaskError("A text on each line would lose the labels. Give --save a name that ends with .jsonl.")
    options = cast(Options, resolve_derived_options(options))
    options["seed"] = options.get("seed") or 0
    written, costs = run(suite, loaded, options, progress) if loaded else (suite.read(outputs or [], read_options), {})
    if save:
        _save(Path(save), suite.rows(written))
    figures = scored(suite, written) | costs
    if report:
        name = Path(model).name if isinstance(model, str | os.PathLike) else loaded.recipe.name if loaded else "outputs"
        points = curve(suite, loaded, options) if loaded else []
        title = f"{name} on {next((path.name for path in list_paths(data)), 'the data')}"
        text = page(title, {name: figures}, {name: points}, suite.headline, {name: some_samples(suite, written)})
        write_output_file(Path(report), text.encode())
    return figures


def open_suite(
    data: Data,
    read_options: ReadOptions,
    device: torch.device,
    *,
    judge: str | None = None,
    classifier: str | None = None,
    train: Data | None = None,
    tokenizer: Tokenizer | None = None,
    split: Split = "test",
) -> Suite:
    """Read the real examples in `data`. `tokenizer` decodes them if they are pre-tokenized."""
    source = open_source(data, read_options, split=split, is_secondary=True)
    records = list(source.records)
    examples = list(replace(source, records=iter(records)).iterate_examples(tokenizer))
    if not examples:
        raise source.build_empty_error()
    if source.task == "pairs":
        if judge not in (None, NO_JUDGE) or classifier or train is not None:
            raise UnmaskError(f"--judge, --classifier and --train are for open text, and {source.name} holds pairs.")
        groups = group_references(examples)
        if len(groups) < len(examples):
            source.report.notes.append(f"{len(examples):,} pairs are the references of {len(groups):,} sources.")
        source.log_report()
        return Pairs(source.name, groups, len(records))
    source.log_report()
    labels = sorted({example.condition for example in examples} - {""})
    labels = labels if len(labels) <= MAX_LABELS else []
    real = [Output(example.texts[0], example.condition if labels else "") for example in examples]
    teller: classifiers.Classifier | None = None
    if classifier and not labels:
        raise UnmaskError(f"--classifier needs a label column in {source.name}.")
    if classifier:
        teller = classifiers.Pretrained(classifier, labels, device)
    elif labels:
        teller = classifiers.Linear(*zip(*((one.text, one.given) for one in real if one.given), strict=True))

    def training() -> Iterable[str]:
        if train is None:
            return ()
        training_source = open_source(train, read_options, TEXT_LAYOUTS, is_secondary=True)
        return (example.texts[0] for example in training_source.iterate_examples(tokenizer))

    train = list(train) if isinstance(train, Iterator) else train
    training()  # a wrong path should not wait for the sampling
    reader = None if judge == NO_JUDGE else Judge(judge or DEFAULT_JUDGE, device)
    return OpenText(source.name, real, source.layout == "running", reader, teller, None if train is None else training)


def run(suite: Suite, model: Model, options: Options, progress: Progress) -> tuple[list[Output], Figures]:
    """What the model writes, and what that cost."""
    suite.check(model, options)
    start = time.perf_counter()
    written = suite.write(model, options, progress)
    costs: Figures = {"seconds": time.perf_counter() - start, "calls": fmean(output.calls for output in written)}
    request, sampling = model.settings(
        options, next((one.given for one in written if one.given and model.labels), None)
    )
    unused = {"varied_temperature", *(PARALLEL if sampling.left_to_right else LEFT_TO_RIGHT)}
    unused |= {*foreign_options(model.recipe)}
    costs |= {"candidates": request.candidates or 1, "sampling": sampling.model_dump(exclude=unused)}
    costs["sampling"] |= {"seed": request.seed, "length": request.length, "device": str(model.device)}
    if costs["candidates"] > 1:
        alone = suite.brief(suite.write(model, {**options, "candidates": None, "select": None}))
        costs[f"single_{suite.headline}"] = alone[suite.headline]
    return written, costs


def scored(suite: Suite, written: list[Output]) -> Figures:
    figures = suite.score(written)
    return figures | {"versions": {name: version(name) for name in ("unmask", "torch", "transformers", "sacrebleu")}}


def some_samples(suite: Suite, written: list[Output]) -> list[dict[str, str]]:
    rows = suite.samples(written)
    return [rows[index] for index in evenly(len(rows), SHOWN_SAMPLES)]


def _validate_destinations(save: FilePath | None, report: FilePath | None, inputs: list[Data | None]) -> None:
    used_paths = [path.resolve() for data in inputs for path in list_paths(data)]
    for path in (Path(name) for name in (save, report) if name):
        if path.resolve() in used_paths:
            raise UnmaskError(f"Writing to {path} would replace a file that this command uses. Choose another name.")
        validate_output_path(path)
        used_paths.append(path.resolve())
    if save and Path(save).suffix.lower() not in ("", ".txt", ".jsonl", ".json"):
        raise UnmaskError("--save writes JSON Lines, or a text on each line. End the name with .jsonl or .txt.")


def _save(path: Path, rows: list[dict[str, str]]) -> None:
    if get_file_format(path) in READERS:
        lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    else:
        lines = [" ".join([*row.values()][-1].splitlines()) for row in rows]
    write_output_file(path, "".join(line + "\n" for line in lines).encode())
