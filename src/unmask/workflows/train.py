"""`train`: from data to a model directory."""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, overload

import torch

from unmask.data.parallel import TargetFiles, attach_target_files
from unmask.data.plain_text import Layout
from unmask.data.sources import Data, ReadOptions, open_source
from unmask.errors import UnmaskError, checked
from unmask.model import Model, load
from unmask.networks.hardware import choose_device, has_bf16, matrix_rate, preserve_rng_state, seed_step
from unmask.networks.pretrained.decoders import Decoder
from unmask.recipes.parts import Parts
from unmask.recipes.schema import Recipe, read_recipe
from unmask.recipes.sections import HELPERS
from unmask.runtime import preserve_log_level
from unmask.serialization import model_directory, transaction
from unmask.training import planning, sizing
from unmask.training.budget import Budget, RunState, StageState
from unmask.training.card import render_card
from unmask.training.checkpoint import read_state
from unmask.training.corpora import Corpora, load_named_tokenizer, read_corpora
from unmask.training.data import TrainingData, split
from unmask.training.dry_run import TrainingPlan, describe_data, describe_run
from unmask.training.loop import Run, run_stages
from unmask.training.memory_guard import report_allocation_failure
from unmask.training.report import Observer
from unmask.training.run_directory import RunDirectory, list_resumable_runs
from unmask.training.spreading import check_shardable
from unmask.training.team import Team
from unmask.training.trackers import Tracker, check_trackers, tracking

log = logging.getLogger(__name__)


@overload
def train(data: Data, out: str | os.PathLike[str], *, dry_run: Literal[False] = False, **options: Any) -> Model: ...


@overload
def train(
    data: Data, out: str | os.PathLike[str] | None = None, *, dry_run: Literal[True], **options: Any
) -> TrainingPlan: ...


@report_allocation_failure()  # type: ignore[misc]  # The overloads abbreviate the options.
@preserve_log_level("unmask")
def train(
    data: Data,
    out: str | os.PathLike[str] | None = None,
    *,
    recipe: str | os.PathLike[str] | Recipe | None = None,
    from_: str | os.PathLike[str] | None = None,
    valid: Data | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    tokenizer: str | None = None,
    max_length: int | None = None,
    seed: int | None = None,
    set: Mapping[str, Any] | None = None,
    column: Mapping[str, str] | None = None,
    layout: Layout | None = None,
    target_file: TargetFiles = None,
    encoding: str | None = None,
    dry_run: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    lora: int | None = None,
    fsdp: bool = False,
    log_with: str | Sequence[str] = (),
    trust_remote_code: bool = False,
    device: str | torch.device | None = None,
    observer: Observer | None = None,
) -> Model | TrainingPlan:
    """Train on `data`, write the model to `out`, and return its best checkpoint. Options are those of the command.

    With `dry_run`, nothing is written, `out` is optional, and the result is the plan of the run.
    """
    if out is None and (resume or not dry_run):
        raise UnmaskError("Give the directory to write the model to, as --out DIR.")
    if minutes is not None and steps is not None:
        raise UnmaskError("Give --minutes or --steps, not both.")
    if seed is not None and not 0 <= seed < 2**63:
        raise UnmaskError("The seed must be from 0 to 2^63 - 1.")
    budget = checked(Budget, {"minutes": minutes, "steps": steps}, "Bad budget")
    shortcuts = {"text.tokenizer": tokenizer, "text.context": max_length, "training.lora": lora}
    settings = {key: value for key, value in shortcuts.items() if value is not None} | dict(set or {})
    general = recipe if isinstance(recipe, Recipe) else read_recipe(recipe or "masked")
    team = Team.join(choose_device(device))
    chosen_device, tracked = team.device, [log_with] if isinstance(log_with, str) else list(log_with)
    fsdp = fsdp or (team.size > 1 and os.environ.get("ACCELERATE_USE_FSDP") == "true")
    check_trackers(tracked)
    if not team.leads:
        logging.getLogger("unmask").setLevel(logging.ERROR)
    directory = RunDirectory(Path(out or ""))
    output_directory = directory.output_directory
    if resume and not model_directory.is_occupied(output_directory):
        log.info("There is no run in %s to resume, so this one starts anew.", out)
        resume = False  # One command line both starts a job and restarts it.
    if out is not None:
        _check_out(output_directory, resume, overwrite)

    data = attach_target_files(data, target_file)
    read_options = ReadOptions(column, layout, encoding)
    if resume:

        @cache
        def read_saved_corpora(ignore_labels: bool) -> Corpora:
            load_tokenizer = cache(partial(load_named_tokenizer, from_ or out, settings, trust_remote_code))
            return read_corpora(open_source(data, read_options), valid, read_options, ignore_labels, load_tokenizer)

        recipe_name = general.name if recipe else None
        directory, corpora = _select_run(output_directory, read_saved_corpora, recipe_name, settings, seed, overwrite)
    else:
        source = open_source(data, read_options)
        task = "text" if source.task == "label" and general.leaves_labels_out else source.task
        # Errors in the settings are raised here, before the data is read.
        from_ = from_ or general.for_task(task, settings).starts_from
        load_tokenizer = cache(partial(load_named_tokenizer, from_, settings, trust_remote_code))
        corpora = read_corpora(source, valid, read_options, general.leaves_labels_out, load_tokenizer)
    if corpora.size_error and not dry_run:
        raise UnmaskError(corpora.size_error)
    log.info("%s", corpora.describe())
    if corpora.size_error:
        log.warning("%s", corpora.size_error)
        return describe_data(corpora)

    with preserve_rng_state(chosen_device), torch.enable_grad():
        if resume:
            parts = model_directory.open_parts(directory.path, trust_remote_code)
            state = _reopen(directory.path, budget, parts.recipe)
            if state.finished and not dry_run:
                team.wait()  # every process has read the files that the next line moves
                team.led(partial(_complete_final_save, directory))
                log.info("%s has spent its budget of %s. A larger one would extend it.", out, state.budget)
                return load(output_directory, chosen_device, trust_remote_code=trust_remote_code)
            training_data = split(
                corpora.train, corpora.held_out_mask, corpora.valid, parts.tokenizer, parts.recipe.chat
            )
            training_data = training_data.with_sources_within(parts.recipe.text.source_context)
        else:
            if not budget.total:
                budget = sizing.default_budget(corpora.train.bytes, from_ is not None)
                log.info("No --minutes or --steps given: the budget is %s.", budget)
            state = RunState(budget=budget, seed=seed or 0, fingerprint=corpora.fingerprint)
            parts, training_data = _plan_new_run(corpora, general, settings, state, team, from_, trust_remote_code)
        if parts.recipe.space.is_latent:
            training_data = training_data.in_pieces(parts.context, parts.recipe.space.tokens)
        if dry_run:
            return describe_run(corpora, parts, training_data, state.budget, chosen_device)
        model = Model(parts, chosen_device)
        _check_team(team, model, state, fsdp)
        _describe(model, training_data, state.budget, team.size)
        with ExitStack() as held:
            team.led(lambda: held.enter_context(transaction.lock_directory(output_directory)))
            team.led(lambda: _check_out(output_directory, resume, overwrite))
            if not resume:
                if parts.recipe.pretrained or parts.recipe.space.is_latent:
                    team.led(directory.reject_user_config)
                team.led(directory.delete_pending_run)
                directory.is_pending = team.led(partial(model_directory.has_manifest, output_directory))
            team.led(directory.complete_commits)
            if team.leads:
                held.enter_context(directory.handle_early_exit())
            facts: dict[str, str | int] = {"recipe": model.recipe.name, "parameters": parts.denoiser.size}
            trackers: list[Tracker | None] = []  # the leader's alone
            team.led(lambda: trackers.append(held.enter_context(tracking(tracked, output_directory, facts, state))))
            tracker = next(iter(trackers), None)
            render = partial(render_card, output_directory, model, corpora.train, state, team.size)
            run = Run(model, training_data, state, directory, observer or Observer(), team, render, fsdp, tracker)
            run_stages(run, is_new=not resume)
    del model, parts, render, run
    return load(output_directory, chosen_device, trust_remote_code=trust_remote_code)


def _plan_new_run(
    corpora: Corpora,
    general_recipe: Recipe,
    settings: Mapping[str, Any],
    state: RunState,
    team: Team,
    from_: str | os.PathLike[str] | None,
    trust_remote_code: bool,
) -> tuple[Parts, TrainingData]:
    """Choose the tokenizer and the sizes, and build the networks. Time that counts as training is added to `state`."""
    corpus = corpora.train
    seed_step(state.seed, team.device)
    rate = team.total(matrix_rate(team.device)) if team.size > 1 else None
    resources = sizing.Resources(state.budget, team.device, team.size, rate)
    start = None if from_ is None else model_directory.read_parts(from_, trust_remote_code)
    is_converted = start is not None and isinstance(start.denoiser, Decoder)
    recipe = general_recipe.for_task(corpus.task, settings, is_converted).updated({"labels": corpus.labels})
    recipe = planning.adapted(recipe, start, settings)
    tokenizer = planning.choose_tokenizer(recipe, start, corpus, ~corpora.held_out_mask, resources)
    recipe = planning.with_chat(recipe, corpus, tokenizer)
    training_data = split(corpus, corpora.held_out_mask, corpora.valid, tokenizer, recipe.chat)
    recipe = planning.with_limits(recipe, start, training_data)
    training_data = training_data.with_sources_within(recipe.text.source_context)
    start_time = time.monotonic()
    parts = planning.new_parts(recipe, start, training_data, resources)
    if recipe.space.kind == "states" and state.budget.minutes:  # Fitting their axes is training too.
        state.seconds = team.most(time.monotonic() - start_time)
        state.stage.began = state.seconds
        state.stage.end = state.seconds + recipe.stages[0].share * max(0, state.budget.total - state.seconds)
    return parts, training_data


def _check_out(out: Path, resume: bool, overwrite: bool) -> None:
    if not model_directory.is_occupied(out):
        return
    if not model_directory.has_manifest(out):
        raise UnmaskError(f"{out} already exists and is not a model folder. Choose a new or empty folder.")
    if not resume and not overwrite:
        raise UnmaskError(f"{out} already holds a model. Use --resume to continue it or --overwrite to replace it.")


def _select_run(
    output_directory: Path,
    read_saved_corpora: Callable[[bool], Corpora],
    recipe_name: str | None,
    settings: dict[str, Any],
    seed: int | None,
    overwrite: bool,
) -> tuple[RunDirectory, Corpora]:
    """Return the run that has this data, recipe, seed and settings, and the data.

    There are two runs if `--overwrite` was interrupted before it replaced the previous model. If both match,
    `overwrite` selects the interrupted one.
    """
    errors = []
    runs = list_resumable_runs(output_directory, overwrite)
    for directory in runs:
        try:
            saved_recipe, _ = model_directory.read_manifest(directory.path)
            state = read_state(directory.path)
            corpora = read_saved_corpora(saved_recipe.task == "text")
            if state.fingerprint != corpora.fingerprint:
                raise UnmaskError(
                    f"{output_directory} was trained on other data. "
                    "Give the same DATA and --valid, or start anew --from it."
                )
            _check_unchanged(saved_recipe, state, recipe_name, settings, seed)
        except UnmaskError as error:
            errors.append(error)
        else:
            if directory.is_pending:
                log.info("Resuming the --overwrite run that will replace the model in %s.", output_directory)
            elif len(runs) > 1:
                log.warning(
                    "Resuming the model in %s. Add --overwrite to resume the run that would replace it.",
                    output_directory,
                )
            return directory, corpora
    raise errors[0]


def _complete_final_save(directory: RunDirectory) -> None:
    """Move the files of a finished run into its output directory, if the run was killed before it had done so."""
    if directory.is_pending or transaction.has_incomplete_commit(directory.output_directory):
        with transaction.lock_directory(directory.output_directory):
            directory.complete_commits()
            if directory.is_pending:
                directory.replace_previous_model()


def _reopen(out: Path, budget: Budget, recipe: Recipe) -> RunState:
    state = read_state(out)
    if budget.total and budget != state.budget:
        if bool(budget.steps) != bool(state.budget.steps):
            raise UnmaskError(f"{out} has a budget of {state.budget}. Give the new one in the same unit.")
        if budget.total > max(state.spent, state.budget.total):
            state.finished, state.stage.plateau, state.stage.record, state.stage.limit = False, None, None, None
            state.stage.end = None
            if state.stage.index > recipe.final_stage:
                state.stage = _denoiser_again(state, recipe, budget)
        state.budget = budget
    return state


def _denoiser_again(state: RunState, recipe: Recipe, budget: Budget) -> StageState:
    """What is added to a budget is shared between the denoiser and the stages after it."""
    shares, spent = [stage.share for stage in recipe.stages[recipe.final_stage :]], state.spent
    return StageState(
        index=recipe.final_stage,
        began=spent,
        validated=spent,
        best=min(float(row["held_out"]) for row in state.metrics if row["stage"] not in HELPERS),
        end=spent + (budget.total - spent) * shares[0] / sum(shares),
        is_reopened=True,
    )


def _check_unchanged(
    saved: Recipe, state: RunState, name: str | None, settings: dict[str, Any], seed: int | None
) -> None:
    if name not in (None, saved.name) or seed not in (None, state.seed) or saved.updated(settings) != saved:
        raise UnmaskError("--resume keeps the run's recipe, seed and settings. To change them, start anew --from it.")


def _check_team(team: Team, model: Model, state: RunState, fsdp: bool) -> None:
    if fsdp:
        check_shardable(model.recipe, model.parts.denoiser, team)
    if team.size > 1:
        plan = model.recipe.model_dump_json(), model.parts.tokenizer.backend.to_str(), state.model_dump_json()
        if team.most(team.led(lambda: plan) != plan):
            raise UnmaskError(
                "The processes disagree about the run. They need the same DATA, hardware and shared --out."
            )


def _describe(model: Model, data: TrainingData, budget: Budget, processes: int) -> None:
    parts, precision = model.parts, "bf16" if has_bf16(model.device) else "fp32"
    devices = f"{processes} × {model.device.type}" if processes > 1 else model.device
    log.info(
        f"Training '{model.recipe.name}' for {budget} on {devices} ({precision}): "
        f"{parts.denoiser.size / 1e6:.2f}M parameters, {parts.tokenizer.size:,} tokens of vocabulary, "
        f"{data.train.total:,} tokens of text, {data.valid.total:,} to validate on."
    )
    if not data.train.running and (long := int((data.train.lengths > parts.context).sum())):
        log.info(
            f"{long:,} texts ({long / len(data.train.lengths):.1%}) are longer than the context of {parts.context} "
            "tokens. They are learned in full, a window at a time; --max-length sets the context."
        )
