"""The settings of a sampling call."""

import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from numpy.random import Generator, default_rng
from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt

from unmask.errors import UnmaskError, checked
from unmask.plugins import known

Order = Literal["random", "spread", "confidence", "margin", "entropy", "ancestral", "routing", "routing-cond"]
# Under these, the number of tokens that a step writes is not set beforehand, and a written token may change.
STEPPING_ORDERS = ("ancestral", "routing", "routing-cond")
SOLVER_NAMES = ("ancestral", "ancestral-large", "renoise", "ddim", "euler", "dpm++", "cedi")
Projection = Literal["greedy", "sampled", "multi-hot"]
Clamp = Literal["always", "end", "never"]

MAX_RESULTS = 100_000
MAX_STEPS = 1_000_000
MAX_CONTEXT = 16_384
MAX_DRAFT = 16
GREEDY_BELOW = 1e-5
GREEDY_SEED = 0
# The options of one way of writing. Giving one of them chooses that way.
SHORTCUTS = ("refresh", "graphs")  # but for these, which only change how its passes run
REVEALING = ("order", "entropy_bound", "revise", "remask", "remask_schedule", "self_prompts", *SHORTCUTS)
GAUSSIAN = ("solver", "clamp", "projection", "time_offset", "stop_at", "score_temperature")
PARALLEL = ("steps", "length_beam", *REVEALING, *GAUSSIAN)
LEFT_TO_RIGHT = ("draft",)
FILTERS = ("top_k", "top_p")
CONSTRAINTS = ("include", "ban", "pattern", "schema")
STEERING = ("classifier", "toward", "away", "reward")


class Sampling(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    left_to_right: bool = False
    """Whether every token is checked in order, so that the text is the left-to-right one, whatever was drafted."""
    draft: int | None = Field(None, ge=0, le=MAX_DRAFT)
    """Tokens drafted ahead in each left-to-right pass. None is as many as pay at the size of the batch."""
    order: Order = "random"
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    """At most this many passes for a text, or for each of its blocks. None reveals one token in each."""
    entropy_bound: float | None = Field(None, ge=0)
    refresh: int | None = Field(None, ge=1, le=1024)
    """One pass in this many is over the whole text, and the others use its keys and values. None is what pays."""
    graphs: bool = False
    """Whether passes are replayed as CUDA graphs."""
    remask: float = Field(0.0, ge=0, le=1)
    """ReMDM's η: how readily an ancestral step masks a written token again."""
    remask_schedule: Literal["cap", "rescale", "loop"] = "cap"
    self_prompts: int = Field(0, ge=0, le=16)
    """Further passes in each step, whose source begins with the guess of the pass before."""
    revise: int = Field(0, ge=0, le=100)
    """Rounds of masking the doubtful tokens of the finished text and writing them again."""
    solver: Annotated[str, AfterValidator(lambda name: known("solver", name, SOLVER_NAMES))] | None = None
    clamp: Clamp = "never"
    """When an estimate is moved to the nearest token's vector."""
    projection: Projection = "sampled"
    """How predicted logits become a corner, or a face, of the simplex."""
    time_offset: float = Field(0.0, ge=0)
    """Each step goes this many steps further than the network is next told (Chen et al. 2022)."""
    stop_at: float = Field(0.0, ge=0, lt=1)
    """The time at which the tokens are read from the estimate."""
    score_temperature: float = Field(1.0, ge=0.01, le=2)
    length_beam: int = Field(1, ge=1, le=64)
    """Write at this many of the likeliest lengths, and keep the text that scores best."""
    select: Literal["mbr", "score"] = "score"
    guidance: float = Field(1.0, ge=0, le=100)
    temperature: float = Field(1.0, ge=0)
    varied_temperature: float | None = Field(None, gt=0)
    """In place of `temperature` where several texts are wanted for an input, or a filter on the draws."""
    top_k: int | None = Field(None, ge=1)
    top_p: float = Field(1.0, ge=0, le=1)
    """The most probable token is always kept, so 0 is greedy."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1 or self.top_p == 0


class Request(BaseModel, extra="forbid", frozen=True):
    n: int = Field(1, ge=1, le=MAX_RESULTS)
    seed: int = Field(default_factory=lambda: secrets.randbits(63), ge=0)
    seeds: tuple[NonNegativeInt | None, ...] | None = None
    """One for each input, which then gets what it would in a call of its own with that seed, or for None with none."""
    length: int | None = Field(None, ge=1, le=MAX_CONTEXT)
    candidates: int | None = Field(None, ge=1, le=1024)

    def rng(self, index: int, *row: int) -> Generator:
        """The randomness of one row of an input, whatever else is in its batch."""
        if self.seeds is not None and index >= len(self.seeds):
            raise UnmaskError(f"There are {len(self.seeds)} seeds, and more inputs. Give one for each.")
        input_seed = self._get_input_seed(index)
        return default_rng([self.seed, index, *row] if input_seed is None else [input_seed, 0, *row])

    def _get_input_seed(self, index: int) -> int | None:
        return None if self.seeds is None else self.seeds[index]


class GreedyRequest(Request):
    """A greedy call without `seed`. Unmasking orders and lengths are still random, so inputs get a constant seed."""

    def _get_input_seed(self, index: int) -> int:
        input_seed = super()._get_input_seed(index)
        return GREEDY_SEED if input_seed is None else input_seed


def resolve_derived_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with `parallel` expressed as `left_to_right`, and `ban_file` as an item of `ban`."""
    resolved = dict(options)
    if (parallel := resolved.pop("parallel", None)) is not None:
        if not isinstance(parallel, bool):
            raise UnmaskError(f"parallel must be a boolean, not {parallel!r:.60}.")
        if resolved.get("left_to_right") == parallel:
            raise UnmaskError(f"parallel={parallel} conflicts with left_to_right={parallel}. Pass only one of them.")
        resolved["left_to_right"] = not parallel
    if (ban_file := resolved.pop("ban_file", None)) is not None:
        if not isinstance(ban_file, str | os.PathLike):
            raise UnmaskError(f"ban_file must be a path, not {ban_file!r:.60}.")
        resolved["ban"] = [*list_phrases(resolved.get("ban")), Path(ban_file)]
    return resolved


def list_phrases(phrases: object) -> list[object]:
    """Return the items of `include` or `ban`, which is None, one phrase or path, or an iterable of them."""
    if isinstance(phrases, Iterable) and not isinstance(phrases, str):
        return list(phrases)
    return [] if phrases is None else [phrases]


def read_options(options: Mapping[str, Any], defaults: Sampling) -> tuple[Request, Sampling]:
    given = {name: value for name, value in options.items() if value is not None}
    request = {name: given.pop(name) for name in Request.model_fields if name in given}
    if {"seed", "seeds"} <= request.keys():
        raise UnmaskError("Give a seed or seeds, not both.")
    if "entropy_bound" in given:
        given.setdefault("steps", None)  # the bound sets the pace, unless a limit is asked for as well
        if defaults.order in STEPPING_ORDERS:
            given.setdefault("order", "entropy")
    if given.keys() & {"steps", "remask"}:
        given.setdefault("entropy_bound", None)
    if given.get("remask"):
        given.setdefault("order", "ancestral")
    elif "remask_schedule" in given and not defaults.remask:
        raise UnmaskError("--remask-schedule needs a --remask above 0.")
    asked = checked(Request, request, "Bad option")
    if defaults.varied_temperature and (max(asked.n, asked.candidates or 1) > 1 or given.keys() & FILTERS):
        given.setdefault("temperature", defaults.varied_temperature)
    parallel, ordered = (
        [flag(name) for name in way if given.get(name) is not None and name not in SHORTCUTS]
        for way in (PARALLEL, LEFT_TO_RIGHT)
    )
    if "left_to_right" in given:
        (ordered if given["left_to_right"] else parallel).append(
            "--left-to-right" if given["left_to_right"] else "--parallel"
        )
    if parallel and ordered:
        raise UnmaskError(f"{parallel[0]} is for writing in parallel, so it cannot go with {ordered[-1]}.")
    if parallel or ordered:
        given.setdefault("left_to_right", bool(ordered))
    sampling = checked(Sampling, defaults.model_dump() | given, "Bad option")
    if sampling.is_greedy and "seed" not in request:
        return GreedyRequest(**asked.model_dump() | {"seed": GREEDY_SEED}), sampling
    return asked, sampling


def flag(name: str) -> str:
    """An option as the command spells it. A reward is a function, which only Python can give."""
    return "a reward" if name == "reward" else "--" + name.replace("_", "-")
