"""Text diffusion: models that write by refining a whole text in parallel."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unmask.errors import UnmaskError
from unmask.plugins import part

if TYPE_CHECKING:
    from unmask.evaluation.evaluate import evaluate
    from unmask.model import Model, load
    from unmask.objectives.likelihood import Score
    from unmask.sampling.filling import Filled
    from unmask.sampling.results import Result
    from unmask.training.dry_run import TrainingPlan
    from unmask.workflows.compare import compare
    from unmask.workflows.distill import distill
    from unmask.workflows.train import train

__all__ = [
    "Filled",
    "Model",
    "Result",
    "Score",
    "TrainingPlan",
    "UnmaskError",
    "compare",
    "distill",
    "evaluate",
    "load",
    "part",
    "train",
]

_HOMES = {
    "train": "workflows.train",
    "TrainingPlan": "training.dry_run",
    "compare": "workflows.compare",
    "distill": "workflows.distill",
    "evaluate": "evaluation.evaluate",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` and mistakes need no PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'unmask' has no attribute '{name}'")
    return getattr(import_module(f"unmask.{_HOMES.get(name, 'model')}"), name)
