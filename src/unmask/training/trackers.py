"""TensorBoard and Weights & Biases, through Accelerate. They receive only metrics and a few hyperparameters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from unmask.errors import UnmaskError, first_line
from unmask.serialization.model_directory import LOGS
from unmask.training.budget import RunState

TRACKERS = ("tensorboard", "wandb")
# By default wandb uploads all of these. Arguments to wandb.init override its environment variables and settings files.
WANDB_SETTINGS = {
    "console": "off",  # stdout and stderr, which show validation text, samples and file names
    "x_disable_meta": True,  # the command line, paths, user name and environment
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "label_disable": True,  # labels parsed from the calling script
    "sagemaker_disable": True,  # the job's hyperparameters
    "host": "",
    "docker": "",
    "program": "unmask",
    "program_abspath": "unmask",
    "program_relpath": "unmask",
}

Tracker = Callable[[dict[str, float], int], None]


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if name not in TRACKERS:
            raise UnmaskError(f"--log-with takes {' or '.join(TRACKERS)}, not '{name}'.")
        if not find_spec(name):
            raise UnmaskError(f"--log-with needs {name}. Install it with: pip install 'unmask[{name}]'")


@contextmanager
def tracking(
    names: Sequence[str], out: Path, settings: dict[str, str | int], state: RunState
) -> Iterator[Tracker | None]:
    if not names:
        yield None
        return
    from accelerate import Accelerator
    from accelerate.utils import patch_environment

    # Under `accelerate launch --use_fsdp`, an Accelerator also configures FSDP, which fails on a CPU.
    with patch_environment(ACCELERATE_USE_FSDP="false"):
        accelerator = Accelerator(log_with=list(names), project_dir=out / LOGS)
    hyperparameters = settings | {"seed": state.seed, "budget": str(state.budget)}
    tracker_options = {"wandb": {"dir": out / LOGS, "settings": WANDB_SETTINGS}}
    try:
        # wandb reads this variable when it starts its service process.
        with patch_environment(WANDB_ERROR_REPORTING="false"):
            accelerator.init_trackers("unmask", hyperparameters, tracker_options)
    except Exception as error:  # each tracker has its own exception types
        raise UnmaskError(f"Cannot start {' and '.join(names)}: {first_line(error)}") from None
    try:
        yield accelerator.log
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()
