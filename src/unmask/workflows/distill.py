"""`distill`: from a model to one that writes in fewer passes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unmask.data.sources import Data
from unmask.errors import UnmaskError
from unmask.model import Model
from unmask.recipes.schema import Recipe, read_recipe
from unmask.serialization import model_directory
from unmask.workflows.train import train

PASSES, TEACHER_TURNS = 8, 4
# A trained network needs only a nudge. A pretrained one keeps the rate that fine-tuning has.
PARALLEL_RATE, DRAFTING_RATE = 0.0002, 0.001
CHECKING = 0.7


def distill(
    data: Data,
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    passes: int | None = None,
    set: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Teach `model` to write in fewer passes, on texts like those of `data`. The other options are those of `train`.

    A model of pairs that writes left to right learns to draft its own outputs. A masked one learns to do in one step
    what it did in four, and then writes in `passes` steps, 8 by default.
    """
    if Path(out).resolve() == Path(model).resolve():
        raise UnmaskError("The student would replace its teacher. Choose another --out.")
    teacher = model_directory.open_parts(model, options.get("trust_remote_code", False)).recipe
    recipe = read_recipe("masked").updated({"name": "distilled", "tasks": [teacher.task]})
    settings = _settings(teacher, recipe.for_task(teacher.task, {}), passes)
    if options.get("resume") and model_directory.is_occupied(Path(out)):
        # The saved recipe already holds the settings that apply to its data.
        settings = {"sampling.steps": passes} if passes else {}
    student: Model = train(data, out, recipe=recipe, from_=model, set=settings | dict(set or {}), **options)
    return student


def _settings(teacher: Recipe, usual: Recipe, passes: int | None) -> dict[str, Any]:
    lengths, stage = usual.stages[0].model_dump(), {"objective": "denoise", "share": 1 - usual.stages[0].share}
    if teacher.reads_left_to_right and teacher.task == "pairs":
        if passes is not None:
            raise UnmaskError(
                "This model will check its drafts, so its passes follow from the text. Leave out --passes."
            )
        own: dict[str, Any] = {"stages": [lengths, stage | {"checking": CHECKING, "drafting": 1.0, "taught": True}]}
        return own | ({} if teacher.pretrained else {"training.learning_rate": DRAFTING_RATE})
    if not teacher.can_distil:
        raise UnmaskError(
            f"A model of '{teacher.name}' cannot be distilled. That takes one of plain masked noise, "
            "or one of pairs that writes left to right."
        )
    steps = PASSES if passes is None else passes
    own = {
        "stages": [lengths, stage | {"distilled": TEACHER_TURNS}],
        "process": teacher.process.model_dump(),
        "text.length": teacher.text.length,
        "sampling": teacher.sampling.model_dump()
        | {"order": "spread", "steps": steps, "remask": 0, "entropy_bound": None},
        "training.compile": False,
        "paper": "Deschenaux and Gulcehre 2024, Beyond Autoregression",
    }
    return own | ({} if teacher.pretrained else {"training.learning_rate": PARALLEL_RATE})
