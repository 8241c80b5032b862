"""Quality against passes and latency, as the number of steps changes."""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any, cast

from pydantic import BaseModel

from unmask.evaluation.suite import Suite
from unmask.model import Model
from unmask.recipes.faults import foreign_options
from unmask.sampling.arguments import Options
from unmask.sampling.options import CONSTRAINTS, LEFT_TO_RIGHT, PARALLEL

STEPS = (1, 2, 4, 8, 16, 32)
TIMED_REQUESTS, TIMING_SECONDS = 30, 5


class Point(BaseModel):
    way: str
    """Points of one way of writing lie on one line."""
    options: dict[str, Any]
    figures: dict[str, float] = {}
    calls: float = 0
    milliseconds: float = 0
    """For one request alone."""


def time_side_by_side(suite: Suite, points: Sequence[tuple[Model, Point]]) -> None:
    """Set each point's mean time and passes, over the same requests made one at a time, after one to warm up.

    The points take turns, since a machine's speed drifts by more than they may differ.
    """
    rounds: list[list[tuple[float, int]]] = []
    deadline = time.perf_counter() + TIMING_SECONDS * len(points)
    while len(rounds) <= TIMED_REQUESTS and (len(rounds) < 3 or time.perf_counter() < deadline):
        request = suite.part(len(rounds))
        rounds.append([])
        for model, point in points:
            start = time.perf_counter()
            calls = request.write(model, cast(Options, point.options))[0].calls
            rounds[-1].append((1000 * (time.perf_counter() - start), calls))
    for (_, point), own in zip(points, zip(*rounds[1:], strict=True), strict=True):
        point.milliseconds, point.calls = map(fmean, zip(*own, strict=True))


def curve(suite: Suite, model: Model, options: Options) -> list[Point]:
    """On a sample of the suite: each way that the model can write, with the other `options` as given."""
    recipe, quick = model.recipe, suite.part()

    def without(*names: str) -> Options:
        return cast(
            Options, {key: value for key, value in options.items() if key not in ("n", "left_to_right", *names)}
        )

    ways: list[tuple[str, Options]] = []
    if recipe.reads_left_to_right and not options.keys() & CONSTRAINTS:
        way = "drafted and checked" if recipe.process.draft else "left to right"
        ways.append((way, {**without(*PARALLEL), "left_to_right": True}))
    if "steps" in foreign_options(recipe):
        ways.append(("from a latent", without()))
    elif recipe.denoises:
        ways += [("parallel", {**without(*LEFT_TO_RIGHT), "steps": steps}) for steps in STEPS]
    points = [Point(way=way, options=dict(own), figures=quick.brief(quick.write(model, own))) for way, own in ways]
    time_side_by_side(suite, [(model, point) for point in points])
    return points
