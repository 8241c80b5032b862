"""Fluency and diversity of each reveal order, temperature and number of steps, beside those of real text."""

import argparse
from itertools import product
from pathlib import Path

from common import QUALITY, describe_machine, header, quality, row

import unmask
from unmask.evaluation.judge import DEFAULT_JUDGE, Judge


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("real", type=Path, help="held-out text, one per line")
    parser.add_argument("-n", type=int, default=60)
    parser.add_argument("--orders", nargs="+", default=["random", "confidence", "margin", "entropy"])
    parser.add_argument("--temperatures", nargs="+", type=float, default=[1.0, 0.7])
    parser.add_argument("--steps", nargs="+", type=int, default=[None])
    arguments = parser.parse_args()
    describe_machine()
    model = unmask.load(arguments.model)
    judge = Judge(DEFAULT_JUDGE, model.device)

    header("Order", "Temperature", "Steps", *QUALITY)
    row("real text", "", "", *quality(judge, arguments.real.read_text("utf-8").splitlines()[: arguments.n]))
    for order, temperature, steps in product(arguments.orders, arguments.temperatures, arguments.steps):
        results = model.generate(n=arguments.n, order=order, temperature=temperature, steps=steps, seed=0)
        row(order, temperature, steps or "", *quality(judge, [result.text for result in results]))


if __name__ == "__main__":
    main()
