"""A new method from outside the package: analog bits in base three. Run it with a text file and an output folder."""

import math
import sys
from pathlib import Path

import torch

import unmask
from unmask.diffusion.spaces import Space


@unmask.part("space", "trits")
class Trits(Space):
    """A token's number in base three, with the digits at -2, 0 and 2."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__(vocabulary, math.ceil(math.log(vocabulary, 3)))
        digits = torch.arange(vocabulary)[:, None] // 3 ** torch.arange(self.width) % 3
        self.register_buffer("digits", 2.0 * digits - 2)

    def table(self) -> torch.Tensor:
        return self.digits


if __name__ == "__main__":
    data, out = sys.argv[1:]
    model = unmask.train(data, out, recipe=Path(__file__).with_suffix(".toml"), steps=600)
    print(model.generate(seed=0)[0].text)
