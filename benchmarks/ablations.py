"""One choice of Gaussian diffusion at a time, on a small task: runs of number words, to be reversed as digits."""

import argparse
import random
import tempfile

from common import describe_machine, header, row

import unmask

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SIZE = {"networks.denoiser.width": 64, "networks.denoiser.layers": 2, "training.batch_tokens": 512}
RELEASE = {"solver": "ancestral-large", "temperature": 0.5}
CHANGES = {
    "`diffuseq`": {},
    "Predicting noise": {"gaussian.prediction": "noise"},
    "The linear schedule": {"process.schedule": "linear"},
    "Self-conditioning": {"gaussian.self_conditioning": "coin"},
    "The anchor loss": {"gaussian.anchor": 1},
    "The mixture head": {"gaussian.head": "mixture"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    arguments, rng = parser.parse_args(), random.Random(0)
    runs = dict.fromkeys(tuple(rng.choices(range(10), k=rng.randint(3, 8))) for _ in range(10_000))
    rows = [{"source": " ".join(NAMES[n] for n in run), "target": " ".join(map(str, run[::-1]))} for run in runs]
    describe_machine()
    header("Exact, for each seed", "Clamped", "Not clamped")
    for name, change in CHANGES.items():
        exact = {"always": [], "never": []}
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as out:
                model = unmask.train(
                    rows[200:], out, recipe="diffuseq", steps=arguments.steps, seed=seed, set=SIZE | change
                )
            for clamp, scores in exact.items():
                scores.append(f"{unmask.evaluate(rows[:200], model, clamp=clamp, **RELEASE)['exact']:.0f}")
        row(name, *map(", ".join, exact.values()))


if __name__ == "__main__":
    main()
