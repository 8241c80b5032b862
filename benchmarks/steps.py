"""Time and memory of one training step of each recipe that starts from scratch, against the default at one size."""

import argparse
import tempfile
import time
from itertools import accumulate, islice, pairwise
from pathlib import Path
from statistics import median

from common import describe_machine, header, row
from torch.profiler import profile

import unmask
from unmask.data.sources import open_source
from unmask.recipes.schema import read_recipe, recipe_names
from unmask.training.report import Observer

STEPS, WARM_UP = 24, 4


class Meter(Observer):
    """Times the steps of the denoiser, and follows the allocations of its last."""

    def __init__(self) -> None:
        self.times, self.profiler = [], profile(profile_memory=True)

    def stepped(self, state) -> None:
        if state.step == STEPS:
            self.profiler.stop()
        elif state.tokens:
            self.times.append(time.perf_counter())
        if state.step == STEPS - 1:
            self.profiler.start()

    def costs(self) -> tuple[float, float]:
        events = [event for event in self.profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
        return 1000 * median(b - a for a, b in pairwise(self.times[WARM_UP:])), peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--recipes", type=lambda names: names.split(","), default=recipe_names())
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocabulary", type=int, default=4096)
    arguments = parser.parse_args()
    source = open_source(arguments.data)
    rows = [record for _, record, _ in islice(source.records, 5000)]
    describe_machine()
    header("Recipe", "ms", "Ratio", "MB", "Ratio")
    default = None
    for name in dict.fromkeys(["masked", *arguments.recipes]):
        recipe = read_recipe(name)
        if recipe.pretrained or source.task not in recipe.tasks:
            continue
        settings = {"networks.denoiser.width": arguments.width, "networks.denoiser.layers": arguments.layers}
        settings |= {"training.batch_tokens": 2048, "parallel_only": recipe.denoises}
        settings["text.vocabulary"] = None if recipe.process.kind == "nearest" else arguments.vocabulary
        with tempfile.TemporaryDirectory() as out:
            unmask.train(rows, out, recipe=name, steps=STEPS, set=settings, observer=(meter := Meter()), device="cpu")
        (milliseconds, megabytes), default = meter.costs(), default or meter.costs()
        ratios = f"{milliseconds / default[0]:.2f}", f"{megabytes / default[1]:.2f}"
        row(f"`{name}`", f"{milliseconds:.0f}", ratios[0], f"{megabytes:.0f}", ratios[1])


if __name__ == "__main__":
    main()
