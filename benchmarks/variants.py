"""Ways to train on pairs, each for the same time, by lower-cased BLEU on the validation split."""

import argparse
import tempfile
from pathlib import Path

import torch
from common import describe_machine, header, row

import unmask
from unmask.evaluation.evaluate import open_suite

PLAIN = {"parallel_only": True}
VARIANTS = {
    "default": {},
    "untaught": {"stages.2.taught": False},
    "prefix": {"networks.denoiser.conditioning": "prefix"},
    "plain": PLAIN,
    "plain-prefix": PLAIN | {"networks.denoiser.conditioning": "prefix"},
    "plain-joint": PLAIN | {"networks.denoiser.conditioning": "joint"},
    "plain-end-token": PLAIN | {"text.length": "end-token"},
    "plain-glancing": PLAIN | {"process.glancing": 0.5},
    "plain-light-masks": PLAIN | {"process.time_power": 1.5},
}
DECODINGS = {
    "2 steps": {"steps": 2},
    "10 steps": {"steps": 10},
    "10, revised twice": {"steps": 10, "revise": 2},
    "10, at 3 lengths": {"steps": 10, "length_beam": 3},
    "checked": {"left_to_right": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.jsonl.gz and valid.jsonl")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    arguments = parser.parse_args()
    describe_machine("sacrebleu")
    valid = arguments.data / "valid.jsonl"
    suite = open_suite(valid, torch.device("cpu"))
    header("Variant", *DECODINGS)
    for name in arguments.variants:
        with tempfile.TemporaryDirectory() as out:
            model = unmask.train(
                arguments.data / "train.jsonl.gz", out, valid=valid, minutes=arguments.minutes, set=VARIANTS[name]
            )
        cells = []
        for options in DECODINGS.values():
            try:
                cells.append(f"{suite.brief(suite.write(model, options))[suite.headline]:.1f}")
            except unmask.UnmaskError:  # this variant cannot write that way
                cells.append("")
        row(name, *cells)


if __name__ == "__main__":
    main()
