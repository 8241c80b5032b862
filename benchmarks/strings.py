"""Copying and reversing strings of 5 to 20 letters from an alphabet of eight: exact matches on held-out rows."""

import argparse
import random
import tempfile

from common import describe_machine, header, row

import unmask

ROWS, HELD_OUT = 10_000, 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=1)
    arguments = parser.parse_args()
    describe_machine()
    rng = random.Random(0)
    strings = list(dict.fromkeys("".join(rng.choices("abcdefgh", k=rng.randint(5, 20))) for _ in range(ROWS)))
    header("Task", "Default", "Purely parallel")
    for task, way in {"copy": 1, "reverse": -1}.items():
        rows = [{"source": text, "target": text[::way]} for text in strings]
        with tempfile.TemporaryDirectory() as out:
            model = unmask.train(rows[HELD_OUT:], out, minutes=arguments.minutes)
        scores = (unmask.evaluate(rows[:HELD_OUT], model, left_to_right=checked)["exact"] for checked in (True, False))
        row(task, *(f"{score:.1f}%" for score in scores))


if __name__ == "__main__":
    main()
