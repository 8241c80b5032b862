"""The share of the machine's matrix rate that training the default recipe puts into the network's own products.

Attention, the optimiser's products and everything else count as time, and not as work.
"""

import argparse
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch
from common import describe_machine, header, row
from torch.utils.flop_counter import FlopCounterMode

import unmask
from unmask.data.sources import open_source
from unmask.networks.hardware import choose_device, matrix_rate
from unmask.training.report import Observer

# (width, layers, vocabulary, tokens in a batch)
SIZES = {"cpu": (256, 6, 8192, 4096), "cuda": (768, 16, 32768, 65536)}
WARM_UP, STEPS = 5, 24


class Meter(Observer):
    """Notes when each step of the denoiser ends, and the work that a `counter` has seen by then."""

    def __init__(self, counter: FlopCounterMode) -> None:
        self.counter, self.marks = counter, []

    def stepped(self, state) -> None:
        if torch.cuda.is_available() and (len(self.marks) == WARM_UP or state.step == STEPS):
            torch.cuda.synchronize()
        counts = self.counter.get_flop_counts().get("Global", {})
        work = sum(counts.get(product, 0) for product in (torch.ops.aten.mm, torch.ops.aten.addmm))
        self.marks += [(time.perf_counter(), work, state.tokens)] * bool(state.tokens)

    def totals(self) -> list[float]:
        return [last - first for first, last in zip(self.marks[WARM_UP], self.marks[-1], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    describe_machine()
    device = choose_device()
    names = "networks.denoiser.width", "networks.denoiser.layers", "text.vocabulary", "training.batch_tokens"
    settings = dict(zip(names, SIZES[device.type], strict=True))
    texts = [record for _, record, _ in islice(open_source(arguments.data).records, 60_000)]

    def run(counter: FlopCounterMode, compiled: bool = False) -> tuple[int, list[float]]:
        with tempfile.TemporaryDirectory() as out:
            own = settings | {"training.compile": compiled}
            model = unmask.train(texts, out, steps=STEPS, set=own, observer=(meter := Meter(counter)))
        return model.parts.denoiser.size, meter.totals()

    with FlopCounterMode(display=False) as counter:  # counting is slow, so the same steps are then timed without it
        size, (_, work, tokens) = run(counter)
    header("Parameters", "Compiled", "Tokens a second", "GFLOP/s", "Matrix rate", "Share")
    for compiled in (False, True):
        seconds, rate = run(FlopCounterMode(display=False), compiled)[1][0], matrix_rate(device)
        rates = f"{tokens / seconds:,.0f}", f"{work / seconds / 1e9:.0f}", f"{rate / 1e9:.0f}"
        row(f"{size / 1e6:.1f}M", compiled, *rates, f"{work / seconds / rate:.0%}")


if __name__ == "__main__":
    main()
