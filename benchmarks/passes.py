"""The time of one sampling pass of each Gaussian recipe, against a masked one of the same size."""

import argparse
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

from common import describe_machine, header, row

import unmask
from unmask.data.sources import open_source
from unmask.recipes.schema import read_recipe, recipe_names

ROUNDS, STEPS, LENGTH = 7, 16, 32


def milliseconds(model, sources) -> float:
    """For one pass over the batch, with its share of all else in the call."""
    inputs = sources if model.recipe.task == "pairs" else [""] * len(sources)
    start = time.perf_counter()
    results = model.generate(inputs, steps=STEPS, length=LENGTH, seed=0)
    return 1000 * (time.perf_counter() - start) / max(result.calls for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    arguments = parser.parse_args()
    examples = list(islice(open_source(arguments.pairs).iterate_examples(), 5000))
    data = {
        "pairs": [{"source": example.condition, "target": example.texts[0]} for example in examples],
        "text": [example.texts[0] for example in examples],
    }
    size = {"networks.denoiser.width": 128, "networks.denoiser.layers": 4, "text.vocabulary": 2048}

    def started(name: str, task: str):
        """Every model writes end tokens on a canvas of one size, and the masked one takes a pass for each step."""
        settings = size | {"text.length": "end-token"}
        if name == "masked":
            settings |= {"parallel_only": True, "sampling.order": "confidence"}
        with tempfile.TemporaryDirectory() as out:
            return unmask.train(data[task], out, recipe=name, steps=2, set=settings)

    masked = {task: started("masked", task) for task in data}
    describe_machine()
    header("Recipe", "ms, 1 row", "Ratio", "ms, 32 rows", "Ratio")
    for name in (name for name in recipe_names() if read_recipe(name).process.kind == "gaussian"):
        task = "pairs" if "pairs" in read_recipe(name).tasks else "text"
        models, cells = (started(name, task), masked[task]), []
        for count in (1, 32):
            sources = [example.condition for example in examples[:count]]
            rounds = [[milliseconds(model, sources) for model in models] for _ in range(ROUNDS)]
            own, other = map(median, zip(*rounds, strict=True))
            cells += [f"{own:.1f}", f"{own / other:.2f}"]
        row(f"`{name}`", *cells)


if __name__ == "__main__":
    main()
