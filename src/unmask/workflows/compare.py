"""`compare`: train several recipes alike, and measure them alike."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel

from unmask.data.column_layouts import Task
from unmask.data.context import Split
from unmask.data.corpus import Corpus
from unmask.data.parallel import TargetFiles, attach_target_files
from unmask.data.plain_text import Layout
from unmask.data.sources import Data, ReadOptions, open_source
from unmask.data.tokenizer import Tokenizer
from unmask.errors import UnmaskError, checked, first_line
from unmask.evaluation.curve import Point, curve, time_side_by_side
from unmask.evaluation.evaluate import FilePath, open_suite, run, scored, some_samples
from unmask.evaluation.open_text import OpenText
from unmask.evaluation.pairs import Pairs
from unmask.evaluation.report import page, plot
from unmask.evaluation.suite import Figures, Suite
from unmask.model import Model, load
from unmask.networks.hardware import choose_device
from unmask.recipes.schema import Recipe, read_recipe
from unmask.serialization import model_directory, transaction
from unmask.training.budget import Budget
from unmask.training.checkpoint import read_state
from unmask.training.corpora import load_named_tokenizer
from unmask.training.report import Observer
from unmask.training.team import launched_processes
from unmask.workflows.train import train

log = logging.getLogger(__name__)

RESULTS, PLOT, REPORT = "compare.json", "compare.png", "compare.html"


class Entry(BaseModel):
    """One recipe's outcome: its figures, or the error that stopped it."""

    budget: Budget
    measured_on: str
    figures: Figures = {}
    curve: list[Point] = []
    samples: list[dict[str, str]] = []
    error: str | None = None


class _Record(BaseModel):
    trained_on: str
    recipes: dict[str, Recipe] = {}
    entries: dict[str, Entry] = {}
    timed_together: list[str] = []


def compare(
    data: Data,
    out: FilePath,
    *,
    recipes: Sequence[FilePath] = ("masked", "autoregressive"),
    from_: FilePath | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    valid: Data | None = None,
    test: Data | None = None,
    judge: str | None = None,
    classifier: str | None = None,
    curves: bool = True,
    seed: int = 0,
    set: Mapping[str, Any] | None = None,
    column: Mapping[str, str] | None = None,
    layout: Layout | None = None,
    target_file: TargetFiles = None,
    encoding: str | None = None,
    trust_remote_code: bool = False,
    device: str | torch.device | None = None,
    observe: Callable[[str], AbstractContextManager[Observer | None]] = lambda name: nullcontext(),
) -> dict[str, Entry]:
    """Give each recipe the same budget, in `out/NAME`, and evaluate it on `test`, `valid` or the held-out rows.

    Calling it again goes on from where it stopped. `observe` gives the observer of each recipe's training. Without
    `curves`, each recipe is measured with its own sampling options only.
    """
    if launched_processes() > 1:
        raise UnmaskError("A comparison runs in one process. Start it without torchrun or accelerate launch.")
    if (minutes is None) == (steps is None):
        raise UnmaskError("Give each recipe's budget, as --minutes or as --steps.")
    out, budget, chosen = (
        Path(out),
        checked(Budget, {"minutes": minutes, "steps": steps}, "Bad budget"),
        choose_device(device),
    )
    recipes = recipes.split(",") if isinstance(recipes, str) else recipes
    names = {Path(recipe).stem: recipe for recipe in recipes if read_recipe(recipe)}
    if not names or len(names) < len(recipes):
        raise UnmaskError("Name one or more recipes, each under a different name: --recipes masked,autoregressive.")
    data = attach_target_files(_repeatable(data), target_file)
    valid = _repeatable(valid)
    test = _repeatable(test)
    read_options = ReadOptions(column, layout, encoding)
    source = open_source(data, read_options)
    tokenizer = load_named_tokenizer(from_, set or {}, trust_remote_code) if source.is_tokenized else None
    corpus = Corpus(source, tokenizer=tokenizer)
    valid_fingerprint = _compute_fingerprint(valid, read_options, "validation", tokenizer)
    conditions = [corpus.fingerprint, valid_fingerprint, seed, set or {}, *([str(from_)] if from_ else [])]
    record = _open_record(out, json.dumps(conditions, sort_keys=True))
    examples = valid if test is None else test
    if examples is None:
        examples = _held_out_rows(corpus)
        read_options = replace(read_options, columns=None)
    at_hand = None if corpus.task == "pairs" else _TrainingTexts(corpus, ~corpus.held_out() | (valid is not None))
    split: Split = "validation" if test is None else "test"
    suite = open_suite(
        examples,
        read_options,
        chosen,
        judge=judge,
        classifier=classifier,
        train=at_hand,
        tokenizer=tokenizer,
        split=split,
    )
    if isinstance(suite, OpenText) and corpus.layout == "running":
        suite = replace(suite, is_running=True)
    if isinstance(suite, OpenText) == (corpus.task == "pairs"):
        raise UnmaskError("The training data and the data to evaluate on must both be pairs, or neither.")
    scored_data: dict[str, Any] = {
        "data": examples,
        "column": read_options.columns,
        "layout": "running" if corpus.layout == "running" else layout,
        "encoding": encoding,
    }
    if isinstance(suite, Pairs):  # a source can have dozens of references, and each takes several passes
        first_pairs = [{"source": example.condition, "target": example.texts[0]} for example in suite.part().examples]
        scored_data = {"data": first_pairs}
    fingerprint = _compute_fingerprint(examples, read_options, split, tokenizer)
    measured_on = json.dumps([fingerprint, judge, classifier, str(chosen)])

    for name, recipe in names.items():
        _check_resumable(out / name, record, read_recipe(recipe), corpus.task, budget)
    _write(out, record, suite, [])

    def is_current(name: str) -> bool:
        entry = record.entries.get(name)
        return entry is not None and (entry.budget, entry.measured_on) == (budget, measured_on)

    for name, recipe in names.items():
        if is_current(name) and not record.entries[name].error and (record.entries[name].curve or not curves):
            log.info("'%s' is already done.", name)
            continue
        try:
            with observe(name) as observer:
                model = train(
                    data, out / name, recipe=recipe, valid=valid, minutes=minutes, steps=steps, seed=seed, set=set,
                    column=column, layout=layout, resume=True, device=chosen, observer=observer, from_=from_,
                    encoding=encoding, trust_remote_code=trust_remote_code,
                )  # fmt: skip
            log.info("Evaluating '%s'.", name)
            written, costs = run(suite, model, {"seed": seed}, lambda share: None)
            costs |= {
                "parameters": model.parts.denoiser.size,
                "training_seconds": round(read_state(out / name).seconds),
            }
            if model.recipe.has_likelihood:
                score = model.score(seed=seed, **scored_data)
                costs["bits_per_byte" + "_bound" * score.bound] = score.bits_per_byte
            entry = Entry(budget=budget, measured_on=measured_on, figures=scored(suite, written) | costs)
            entry.curve = curve(suite, model, {"seed": seed}) if curves else []
            entry.samples = some_samples(suite, written)
        except Exception as error:  # whatever befalls one recipe, the others still run
            entry = Entry(
                budget=budget,
                measured_on=measured_on,
                error=str(error) if isinstance(error, UnmaskError) else first_line(error),
            )
            log.warning("'%s' failed: %s", name, entry.error)
        record.entries[name], record.timed_together = entry, []
        _write(out, record, suite, [other for other in names if is_current(other)])
    done = [name for name in names if not record.entries[name].error]
    if not {*done} <= {*record.timed_together}:
        _time_together(
            suite,
            {
                name: (load(out / name, chosen, trust_remote_code=trust_remote_code), record.entries[name])
                for name in done
            },
            seed,
            curves,
        )
        record.timed_together = done
    _write(out, record, suite, list(names))
    return {name: record.entries[name] for name in names}


def _time_together(suite: Suite, runs: Mapping[str, tuple[Model, Entry]], seed: int, curves: bool) -> None:
    defaults = {name: Point(way="default", options={"seed": seed}) for name in runs}
    time_side_by_side(
        suite,
        [(model, point) for name, (model, entry) in runs.items() for point in [defaults[name], *entry.curve * curves]],
    )
    for name, (_, entry) in runs.items():
        entry.figures |= {"milliseconds": defaults[name].milliseconds, "calls": defaults[name].calls}


def _repeatable(data: Any) -> Any:
    return list(data) if isinstance(data, Iterator) else data


@dataclass(frozen=True)
class _TrainingTexts:
    corpus: Corpus
    among: NDArray[np.bool_]

    def __iter__(self) -> Iterator[str]:
        return (text for text, _ in self.corpus.rows(self.among))


def _compute_fingerprint(data: Data | None, options: ReadOptions, split: Split, tokenizer: Tokenizer | None) -> str:
    if data is None:
        return ""
    return Corpus(open_source(data, options, split=split, is_secondary=True), tokenizer=tokenizer).fingerprint


def _open_record(out: Path, trained_on: str) -> _Record:
    results_file = transaction.resolve_file(out, RESULTS)
    if not results_file.exists():
        if model_directory.is_occupied(out):
            raise UnmaskError(f"{out} already exists and holds no comparison. Choose a new or empty folder.")
        return _Record(trained_on=trained_on)
    with model_directory.reading(results_file) as file:
        record = _Record.model_validate_json(file.read_bytes())
    if record.trained_on != trained_on:
        raise UnmaskError(f"{out} holds a comparison with other data, seed or settings. Choose another folder.")
    return record


def _check_resumable(run_folder: Path, record: _Record, recipe: Recipe, task: Task, budget: Budget) -> None:
    if model_directory.has_manifest(run_folder):
        had, task = read_state(run_folder).budget, "text" if task == "label" and recipe.leaves_labels_out else task
        if bool(had.steps) != bool(budget.steps) or had.total > budget.total:
            raise UnmaskError(f"{run_folder} has a budget of {had}. Give that or more, or choose another folder.")
        both = record.recipes.get(run_folder.name, recipe), recipe
        before, now = (one.for_task(task, {}).model_dump(exclude={"summary", "paper", "departs"}) for one in both)
        if before != now:
            raise UnmaskError(
                f"The recipe has changed since {run_folder} was trained. Rename it, or choose another folder."
            )
    record.recipes[run_folder.name] = recipe


def _held_out_rows(corpus: Corpus) -> list[dict[str, Any]]:
    """The rows that training holds out. A source's targets become its references."""
    rows = list(corpus.rows(corpus.held_out()))
    if not rows:
        raise UnmaskError(f"{corpus.name} has too few distinct rows to hold any out. Give --valid or --test.")
    if corpus.task != "pairs":
        return [{"text": text} | ({"label": label} if corpus.task == "label" else {}) for text, label in rows]
    references: dict[str, list[str]] = {}
    for target, source in rows:
        references.setdefault(source, []).append(target)
    return [{"source": source, "references": targets} for source, targets in references.items()]


def _write(out: Path, record: _Record, suite: Suite, names: Sequence[str]) -> None:
    entries = {name: record.entries[name] for name in names}
    done = {name: entry for name, entry in entries.items() if not entry.error}
    with transaction.write_files(out) as staging_directory:
        (staging_directory / RESULTS).write_text(record.model_dump_json(indent=2), "utf-8")
        if done:
            curves = {name: entry.curve for name, entry in done.items()}
            if any(curves.values()):
                (staging_directory / PLOT).write_bytes(plot(curves, suite.headline))
            figures, samples = ({name: getattr(e, part) for name, e in done.items()} for part in ("figures", "samples"))
            failures = [f"{name} failed: {entry.error}" for name, entry in entries.items() if entry.error]
            title = f"{', '.join(done)}: {next(iter(done.values())).budget} of training each"
            (staging_directory / REPORT).write_text(
                page(title, figures, curves, suite.headline, samples, failures), "utf-8"
            )
