"""The sampling options, declared once for every command that samples."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Option

# For each option of `Model.generate`: its type, its help, and its flag where that is not its name.
OPTIONS: dict[str, tuple[Any, ...]] = {
    "n": (int, "Results for each input.", "-n"),
    "length": (int, "At most this many new tokens, in a text or in a ___."),
    "temperature": (float, "0 is greedy; 1 is the model's own. It scales Gaussian noise."),
    "top_k": (int, "Draw from the K likeliest tokens."),
    "top_p": (float, "Draw from the likeliest tokens that add up to P."),
    "seed": (int, "The same seed gives the same result."),
    "guidance": (float, "How hard to follow the label, source or classifier. 1 is plain; more is stronger."),
    "candidates": (int, "Drafts to choose among."),
    "select": (str, "Choose the candidate by mbr (most like the others) or by score (likeliest)."),
    "include": (list[str], "A phrase that the new text must hold. May be repeated."),
    "ban": (list[str], "A word or phrase that it must not hold, in any case. May be repeated."),
    "ban_file": (Path, "A file with a banned word or phrase on each line."),
    "pattern": (str, "A regular expression that the new text, or each blank, must match."),
    "schema": (Path, "A JSON Schema file that it must follow."),
    "classifier": (str, "A Hugging Face text classifier to steer by."),
    "toward": (str, "The classifier's label to steer toward."),
    "away": (str, "The classifier's label to steer away from."),
    "steps": (int, "Write in parallel, in at most this many steps; in a model of blocks, for each block."),
    "order": (str, "random or spread; by confidence, margin or entropy; ancestral, routing or routing-cond."),
    "entropy_bound": (float, "Reveal as many tokens a pass as stay within these nats of error."),
    "refresh": (int, "Read the whole text in one pass of this many, and use a cache in the others. 1 is exact."),
    "graphs": (bool, "Replay each pass as a CUDA graph.", "--graphs"),
    "remask": (float, "The chance that a step masks a written token again (ReMDM)."),
    "remask_schedule": (str, "When --remask applies: cap, rescale or loop."),
    "self_prompts": (int, "Further passes in each step that see the last one's guess."),
    "solver": (str, "For Gaussian noise: ancestral, ancestral-large, renoise, ddim, euler, dpm++ or cedi."),
    "clamp": (str, "When to move an estimate to the nearest token: always, end or never."),
    "projection": (str, "On the simplex, what each pass points to: greedy, sampled or multi-hot."),
    "time_offset": (float, "Move this many steps further than the network is told."),
    "stop_at": (float, "Read the tokens out at this time, from 0 (the end) to 1."),
    "score_temperature": (float, "For the euler solver: below 1, noise is shed faster."),
    "revise": (int, "Rounds of masking doubtful tokens and writing them again."),
    "length_beam": (int, "Write a target at this many lengths, and keep the likeliest."),
    "left_to_right": (bool, "Check every token in order, or write purely in parallel.", "--left-to-right/--parallel"),
    "draft": (int, "Tokens to draft ahead in each left-to-right pass."),
}


def with_sampling(*, without: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the sampling flags. It receives those that were used, checked, as its argument `options`."""
    names = [name for name in OPTIONS if name not in without]

    def parameter(name: str) -> inspect.Parameter:
        kind, text, *flags = OPTIONS[name]
        annotation = Annotated[kind | None, Option(*flags, help=text, rich_help_panel="Sampling", show_default=False)]  # type: ignore[valid-type]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**arguments: Any) -> None:
            from unmask.sampling.options import CONSTRAINTS, STEERING, Sampling, read_options, resolve_derived_options

            options = {name: value for name in names if (value := arguments.pop(name)) is not None}
            options = resolve_derived_options(options)
            # A mistake should not wait for the model to load.
            read_options({name: options[name] for name in options if name not in (*CONSTRAINTS, *STEERING)}, Sampling())
            command(options=options, **arguments)

        own = [one for one in inspect.signature(command).parameters.values() if one.name != "options"]
        signature = inspect.Signature([*own, *map(parameter, names)])
        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {name: one.annotation for name, one in signature.parameters.items()}
        return run

    return decorate
