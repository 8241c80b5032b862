"""The schema of a recipe file, and reading one."""

import os
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from unmask.data.chat import ChatFormat
from unmask.data.column_layouts import Task
from unmask.diffusion.method import GaussianMethod
from unmask.errors import UnmaskError, checked
from unmask.networks.config import TransformerConfig
from unmask.recipes.bounded_toml import read_toml_file, truncate_text, validate_settings
from unmask.recipes.faults import cannot_honour, gaussian_faults
from unmask.recipes.sections import (
    CLASSIFIER,
    DENOISER,
    HELPERS,
    LENGTH,
    ProcessConfig,
    Section,
    SpaceConfig,
    Stage,
    TextConfig,
    TrainingConfig,
)
from unmask.sampling.options import Sampling

BUILT_IN = Path(__file__).parent
MAX_EXTENDS_DEPTH = 32
READ_SOURCES = [DENOISER, LENGTH, CLASSIFIER]


class Recipe(Section):
    name: str
    summary: str = ""
    paper: str = ""
    departs: str = ""
    """The main ways in which it differs from the paper."""
    tasks: tuple[Task, ...] = ("text", "label", "pairs")
    why_not: str = ""
    """The reason that the method serves no other task."""
    task: Task = "text"
    """The one that the data chose."""
    labels: tuple[str, ...] = ()
    parallel_only: bool = False
    """Leave out whatever trains or writes left to right."""
    text: TextConfig = TextConfig()
    process: ProcessConfig = ProcessConfig()
    space: SpaceConfig = SpaceConfig()
    gaussian: GaussianMethod = GaussianMethod()
    networks: dict[str, TransformerConfig] = {DENOISER: TransformerConfig()}
    pretrained: str | None = None
    """The Hugging Face model that the denoiser begins as, unless --from names another."""
    training: TrainingConfig = TrainingConfig()
    stages: tuple[Stage, ...] = (Stage(objective="denoise", share=1),)
    sampling: Sampling = Sampling()
    label: dict[str, Any] = {}
    pairs: dict[str, Any] = {}
    """What is different for each of these tasks."""
    converted: dict[str, Any] = {}
    """What is different when training starts from a pretrained model that wrote left to right."""

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        objectives, denoiser = [stage.objective for stage in self.stages], self.networks.get(DENOISER)
        after = [name for name in ("bridge", "classify") if name in objectives]
        last, *rest = [str(name) for name in objectives[-len(after) - 1 :]] or [""]
        if (
            last not in ("denoise", "left-to-right", "autoencode")
            or rest != after
            or len({*objectives}) < len(objectives)
        ):
            raise ValueError(
                "the last stage must be 'denoise', 'left-to-right' or 'autoencode', with any 'bridge' and 'classify' "
                "after it, and none twice"
            )
        trained = {stage.network for stage in self.stages}
        if not denoiser or trained != set(self.networks):
            raise ValueError(f"the stages train {sorted(trained)}, but the networks are {sorted(self.networks)}")
        if "denoise" in objectives and denoiser.attention != "full":
            raise ValueError("a masked denoiser must see both ways, so its attention must be 'full'")
        if LENGTH in self.networks and (self.networks[LENGTH].attention != "causal" or self.networks[LENGTH].shifted):
            raise ValueError(
                "the length network must not see the end it predicts: it must be 'causal', and not shifted"
            )
        if any(not (config.width and config.layers) for name, config in self.networks.items() if name != DENOISER):
            raise ValueError("only the denoiser is sized automatically; give the other networks a width and layers")
        if any(config.source_encoder for name, config in self.networks.items() if name != DENOISER):
            raise ValueError("only the denoiser takes a source_encoder")
        if any(
            (stage.checking or stage.taught or stage.distilled) and stage.objective != "denoise"
            for stage in self.stages
        ):
            raise ValueError("'checking', 'taught' and 'distilled' belong to a 'denoise' stage")
        if any(stage.drafting and not (stage.checking or stage.objective == "left-to-right") for stage in self.stages):
            raise ValueError("'drafting' belongs to a stage that trains left to right")
        if any(stage.taught for stage in self.stages) and (self.task != "pairs" or not self.reads_left_to_right):
            raise ValueError("a 'taught' stage needs pairs, and some 'checking' to keep its teacher")
        if ("left-to-right" in objectives or self.reads_left_to_right) and (
            not denoiser.shifted or denoiser.conditioning == "joint"
        ):
            raise ValueError(
                "left-to-right training needs a 'shifted' network whose conditioning is not 'joint'; "
                "set parallel_only=true to do without it"
            )
        if self.sampling.left_to_right not in (self.reads_left_to_right, not self.denoises):
            raise ValueError("sampling.left_to_right asks for a way of writing that the last stage does not train")
        if self.process.draft and not (self.denoises and self.reads_left_to_right):
            raise ValueError("process.draft needs a last stage that denoises, with some 'checking'")
        return self

    @model_validator(mode="after")
    def _process_fits(self) -> Self:
        process, denoiser = self.process, self.networks[DENOISER]
        is_plain = process.loss == "mean" and process.kind == "masked" and not (process.block or process.self_prompting)
        if self.reads_left_to_right and not is_plain:
            raise ValueError(
                "left-to-right training goes only with masked noise and the 'mean' loss, without blocks or "
                "self-prompting; set parallel_only=true to do without it"
            )
        if any(stage.distilled for stage in self.stages) and not (self.can_distil and self.sampling.steps):
            raise ValueError("a 'distilled' stage needs sampling.steps, and plain masked noise that writes in parallel")
        if self.sampling.refresh or self.sampling.graphs:
            raise ValueError("'refresh' and 'graphs' depend on the device, so they are given to a call, and not saved")
        if process.block and (LENGTH in self.networks or self.text.length != "end-token"):
            raise ValueError(
                "blocks go on until an end token, so they need text.length='end-token' and no length stage"
            )
        if process.block and process.kind == "masked" and (denoiser.time != "none" or denoiser.conditioning == "joint"):
            raise ValueError("the cache of blocks is exact only without a time input and without 'joint' conditioning")
        if process.self_prompting and (self.tasks != ("pairs",) and self.task != "pairs"):
            raise ValueError("self-prompting puts a guess before the source, so it is for pairs")
        if reason := cannot_honour(self, self.sampling):
            raise ValueError(reason)
        return self

    @model_validator(mode="after")
    def _gaussian_parts_fit(self) -> Self:
        if reason := next(gaussian_faults(self), None):
            raise ValueError(reason)
        return self

    @property
    def chat(self) -> ChatFormat | None:
        """Only sources are laid out so. A model of another task keeps the layout for those that start from it."""
        return self.text.chat if self.task == "pairs" else None

    @property
    def final_stage(self) -> int:
        """The index of the denoiser's last."""
        return max(index for index, stage in enumerate(self.stages) if stage.network == DENOISER)

    @property
    def denoises(self) -> bool:
        """False for a model that only writes left to right."""
        return self.stages[self.final_stage].objective != "left-to-right"

    @property
    def reads_left_to_right(self) -> bool:
        return not self.denoises or self.stages[self.final_stage].checking > 0

    @property
    def reads_in_order(self) -> bool:
        """Whether tokens are learned from all the clean text before them, which is soon known by heart."""
        return self.reads_left_to_right or bool(self.process.block and self.process.kind == "masked")

    @property
    def can_distil(self) -> bool:
        """Whether its steps can be merged: each reveals some masks in any order, and nothing else."""
        process = self.process
        extras = process.block, process.self_prompting, process.resizing, process.spindle, self.reads_left_to_right
        return process.kind == "masked" and not any(extras)

    @property
    def starts_from(self) -> str | None:
        """What --from is, unless it is given."""
        return self.space.pretrained if self.space.is_latent else self.pretrained

    @property
    def has_likelihood(self) -> bool:
        """Or a bound on it."""
        return self.process.kind != "own-guess" and not self.space.is_latent

    @property
    def leaves_labels_out(self) -> bool:
        """Whether labelled data is taken as plain text."""
        return "label" not in self.tasks and "text" in self.tasks

    def for_task(self, task: Task, settings: Mapping[str, Any], converted: bool = False) -> "Recipe":
        """With the task's own section laid over the rest, and the user's `settings` over that."""
        validate_settings(settings)
        if task not in self.tasks:
            refusal = f"The recipe '{self.name}' is for {' and '.join(self.tasks)}, and the data is {task}."
            raise UnmaskError(f"{refusal} {self.why_not}".strip())
        values = self.model_dump(mode="json", exclude={"label", "pairs"})
        values = _merged(values, {"label": self.label, "pairs": self.pairs}.get(task, {})) | {"task": task}
        values = _merged(values, values["converted"] if converted else {}) | {"converted": {}}
        cascade = values["space"]["cascade"] = settings.get("space.cascade", values["space"]["cascade"])
        wanted = {"classify": task != "text", "enlarge": cascade}
        values["stages"] = [stage for stage in values["stages"] if wanted.get(stage.get("objective"), True)]
        for objective, name in HELPERS.items():
            if all(stage.get("objective") != objective for stage in values["stages"]):
                values["networks"].pop(name, None)
        for name, network in values["networks"].items():
            readers = [DENOISER] * bool(values["gaussian"]["paragraph"]) if task == "text" else READ_SOURCES
            network["conditioning"] = (network.get("conditioning") or "prefix") if name in readers else None
        recipe = checked(Recipe, values, f"The recipe '{self.name}' for {task}")
        if settings.get("parallel_only", recipe.parallel_only) is True:
            recipe = recipe.without_left_to_right()
        recipe = recipe.updated(settings)
        if (recipe.task, recipe.labels) != (task, ()):
            raise UnmaskError("The task and the labels come from the data, and cannot be set.")
        has_source = recipe.text.source_context or any(one.conditioning for one in recipe.networks.values())
        if task == "text" and has_source and not recipe.gaussian.paragraph:
            raise UnmaskError("Conditioning and text.source_context apply to pairs and labels, and the data is text.")
        return recipe.without_lengths() if recipe.text.length == "end-token" else recipe

    def without_left_to_right(self) -> "Recipe":
        if not self.denoises:
            raise UnmaskError(f"The recipe '{self.name}' only writes left to right, and so needs a network that can.")
        if self.process.kind == "gaussian":
            return self
        moved = sum(stage.share for stage in self.stages if stage.objective == "left-to-right")
        *others, last = (stage.model_dump() for stage in self.stages if stage.objective != "left-to-right")
        last |= {"share": min(1, last["share"] + moved), "checking": 0, "drafting": 0, "taught": False}
        off = {"process.draft": 0, "sampling.left_to_right": False, f"networks.{DENOISER}.shifted": False}
        off[f"networks.{DENOISER}.linked"] = False
        return self.updated({"parallel_only": True, "stages": [*others, last], **off})

    def training_for(self, stage: Stage) -> TrainingConfig:
        own = stage.training.model_dump(exclude_none=True) if stage.training else {}
        return self.training.model_copy(update=own)

    def without_lengths(self) -> "Recipe":
        """For text that has no ends to learn, or that holds its own."""
        return self.without(LENGTH)

    def without(self, network: str) -> "Recipe":
        stages = tuple(stage for stage in self.stages if stage.network != network)
        networks = {name: config for name, config in self.networks.items() if name != network}
        return self.model_copy(update={"stages": stages, "networks": networks})

    def completed(self, settings: Mapping[str, Any]) -> "Recipe":
        """As `updated`, but only where there is no value yet."""
        return self.updated(settings, keep=True)

    def updated(self, settings: Mapping[str, Any], keep: bool = False) -> "Recipe":
        """A copy with values at dotted keys replaced: {"training.learning_rate": 0.01}."""
        validate_settings(settings)
        values = self.model_dump(mode="json")
        for key, value in settings.items():
            *path, last = key.split(".")
            try:
                table: Any = values
                for name in path:
                    table = table[int(name) if isinstance(table, list) else name]
                if not keep or table[last] is None:
                    table[last] = value
            except (LookupError, TypeError, ValueError):
                raise UnmaskError(
                    f"There is no setting '{truncate_text(key)}'. `unmask recipes NAME` shows the sections."
                ) from None
        return checked(Recipe, values, "Bad setting")


def _merged(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Tables are merged key by key, and anything else is replaced."""
    return base | {
        key: _merged(base[key], value)
        if isinstance(base.get(key), dict) and isinstance(value, dict)
        else deepcopy(value)
        for key, value in changes.items()
    }


def recipe_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def recipe_path(name: str | os.PathLike[str]) -> Path:
    path = BUILT_IN / f"{name}.toml" if name in recipe_names() else Path(name)
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for a name that is too long
        raise UnmaskError(
            f"There is no recipe '{truncate_text(str(name))}'. "
            f"Choose from {', '.join(recipe_names())}, or give a TOML file."
        )
    return path


def _read_recipe_values(path: Path, extending_paths: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The values of the file at `path`, merged over those of the file that it `extends`."""
    values = read_toml_file(path)
    base_name = values.pop("extends", None)
    if base_name is None:
        return values
    if not isinstance(base_name, str):
        raise UnmaskError(f"{path}: extends must be a recipe name or a file name, not {type(base_name).__name__}.")
    base_path = recipe_path(base_name if base_name in recipe_names() else path.parent / base_name).resolve()
    extending_paths = (*extending_paths, path.resolve())
    if base_path in extending_paths:
        raise UnmaskError(f"{base_path} extends itself, by way of {path.name}.")
    if len(extending_paths) >= MAX_EXTENDS_DEPTH:
        raise UnmaskError(f"{extending_paths[0]}: extends chains more than the limit of {MAX_EXTENDS_DEPTH} files.")
    return _merged(_read_recipe_values(base_path, extending_paths) | {"name": path.stem}, values)


def read_recipe(name: str | os.PathLike[str]) -> Recipe:
    path = recipe_path(name)
    recipe = checked(Recipe, {"name": path.stem, **_read_recipe_values(path)}, str(path))
    for task in recipe.tasks:
        recipe.for_task(task, {})  # so that a fault in any section is refused now
    return recipe
