"""The keyword arguments of the calls that write text."""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict

from unmask.sampling.constraints import PhraseList, Schema
from unmask.sampling.options import Clamp, Order, Projection
from unmask.sampling.rewards import RewardFunction


class Options(TypedDict, total=False):
    """The sampling options. One that is left out, or None, comes from the model's recipe."""

    n: int | None
    length: int | None
    steps: int | None
    order: Order | None
    entropy_bound: float | None
    refresh: int | None
    graphs: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    candidates: int | None
    select: Literal["mbr", "score"] | None
    guidance: float | None
    revise: int | None
    length_beam: int | None
    left_to_right: bool | None
    parallel: bool | None
    draft: int | None
    remask: float | None
    remask_schedule: Literal["cap", "rescale", "loop"] | None
    self_prompts: int | None
    solver: str | None
    projection: Projection | None
    clamp: Clamp | None
    time_offset: float | None
    stop_at: float | None
    score_temperature: float | None
    include: PhraseList | None
    ban: PhraseList | None
    ban_file: str | os.PathLike[str] | None
    pattern: str | None
    schema: Schema | None


class SteeredOptions(Options, total=False):
    """Under a classifier or a reward, `guidance` is its weight."""

    classifier: str | os.PathLike[str] | None
    toward: str | None
    away: str | None
    reward: RewardFunction | None
    seeds: Sequence[int | None] | None
