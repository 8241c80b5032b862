"""Time for `masked` to reach the held-out bits per byte of `vanilla` at its best learning rate and the same size."""

import argparse
import json
import tempfile
from pathlib import Path

from common import describe_machine, header, row

import unmask

SIZE = {
    "text.vocabulary": 4096,
    "networks.denoiser.width": 96,
    "networks.denoiser.layers": 2,
    "networks.denoiser.expansion": 2,
}
SHARES = [1 / 40, 1 / 28, 1 / 20, 1 / 14, 1 / 10, 1 / 7, 1 / 5, 1 / 3, 1 / 2, 1]


def run(folder: Path, recipe: str, minutes: float, rate: float | None = None) -> tuple[float, float]:
    """Each run has its own budget and so its own complete decay. Seconds cover all stages and any compilation."""
    with tempfile.TemporaryDirectory() as out:
        settings = SIZE | {"training.learning_rate": rate}
        model = unmask.train(folder / "train.txt.gz", out, recipe=recipe, minutes=minutes, set=settings)
        seconds = json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[-1])["seconds"]
    lines = (folder / "valid.txt").read_text("utf-8").splitlines()
    bits = model.score(lines[:1000] if model.parts.lengths else folder / "valid.txt", draws=4).bits_per_byte
    row(folder.name, recipe, model.recipe.training.learning_rate, f"{seconds:.1f}", f"{bits:.3f}")
    return seconds, bits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=3.5, help="of each vanilla run")
    parser.add_argument("--rates", nargs="+", type=float, default=[0.001, 0.003, 0.01], help="to try for vanilla")
    parser.add_argument("--sets", nargs="+", default=["news", "tiny_shakespeare"])
    arguments = parser.parse_args()
    describe_machine()
    header("Data", "Recipe", "Learning rate", "Seconds", "Bits per byte")
    for name in arguments.sets:
        folder = arguments.data / name
        slow, target = min(
            (run(folder, "vanilla", arguments.minutes, rate) for rate in arguments.rates), key=lambda r: r[1]
        )
        for share in SHARES:
            fast, bits = run(folder, "masked", arguments.minutes * share)
            if bits <= target:
                row(name, "ratio", "", f"{slow / fast:.1f} times", "")
                break


if __name__ == "__main__":
    main()
