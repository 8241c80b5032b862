"""Each call of each model, in Python and as a command, on a usual input and on ten times that."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from common import best_seconds, describe_machine, header, row
from torch.utils.flop_counter import FlopCounterMode

import unmask
from unmask.networks.hardware import matrix_rate

# A child's peak memory starts at its parent's, so a small process stands between.
LAUNCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))"""


def command(*arguments: object) -> str:
    """Its time and its peak memory."""
    start, words = time.perf_counter(), [sys.executable, "-m", "unmask", *map(str, arguments)]
    megabytes = float(subprocess.check_output([sys.executable, "-c", LAUNCHER, *words]))
    return f"{time.perf_counter() - start:.1f} s, {megabytes:.0f} MB"


def saved(rows: list[dict[str, str]], folder: Path) -> Path:
    (file := folder / "rows.jsonl").write_text("".join(json.dumps(own) + "\n" for own in rows))
    return file


def packed_work(input_shape: torch.Size, *_: object, out_shape: torch.Size) -> int:
    """PyTorch's counter does not know the product with prepacked weights."""
    return 2 * out_shape.numel() * input_shape[-1]


def blanked(text: str) -> str:
    words = text.split()
    return " ".join([*words[:2], "___", *words[4:]])


def measure(name: str, examples: list[dict[str, str]], usual: int, with_commands: bool, folder: Path) -> None:
    model = unmask.load(name)
    is_pairs = model.recipe.task == "pairs"
    texts = [one["target" if is_pairs else "text"] for one in examples]
    source = {"source": examples[0]["source"]} if is_pairs else {}
    prompts = [""] if model.recipe.space.is_latent else [text.split()[0] for text in texts]
    inputs: dict[str, list[Any]] = {
        "generate": [one["source"] for one in examples] if is_pairs else prompts,
        "fill": list(map(blanked, texts)),
        "rewrite": texts,
        "score": examples,
    }
    for verb, given in inputs.items():
        options = {"seed": 0} | (source if verb in ("fill", "rewrite") else {})
        call, sizes = partial(getattr(model, verb), **options), (1, usual, 10 * usual)
        parts = [list(islice(cycle(given), size)) for size in sizes]
        try:
            call(parts[0])
        except unmask.UnmaskError:
            continue  # it is not something that this model does
        one, some, many = best_seconds({len(part): partial(call, part) for part in parts}, 2).values()
        with FlopCounterMode(
            display=False, custom_mapping={torch.ops.mkldnn._linear_pointwise: packed_work}
        ) as counter:
            outcome = call(parts[1])
        passes = "" if verb == "score" else f"{fmean(result.calls for result in outcome):.0f}"
        share = counter.get_total_flops() / some / matrix_rate(model.device)
        cells = [passes, f"{1e3 * one:.0f}", f"{some:.2f}", f"{many / some:.1f}", f"{share:.0%}"]
        for part in parts[1:] if with_commands and all(given) else ():
            file = saved(part if verb == "score" else [{"text": text} for text in part], folder)
            flags = [f"--{key}={value}" for key, value in options.items()]
            cells.append(command(verb, *["--input"] * (verb != "score"), file, "-m", name, *flags))
        row(model.recipe.name, verb, *cells)
    if with_commands and is_pairs:
        files = (saved(examples[:size], folder) for size in (usual, 10 * usual))
        row(model.recipe.name, "eval", *[""] * 5, *(command("eval", file, "-m", name) for file in files))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with text, or with a source and a target or references")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--usual", type=int, default=16, help="How many inputs are usual.")
    parser.add_argument("--commands", action="store_true", help="Time the commands too.")
    arguments = parser.parse_args()
    describe_machine()
    examples = [json.loads(line) for line in arguments.data.read_text("utf-8").splitlines()]
    examples = [
        {"source": one["source"], "target": one["references"][0]} if "references" in one else one for one in examples
    ]
    sizes = arguments.usual, 10 * arguments.usual
    columns = ["Passes", "One input, ms", f"{sizes[0]} inputs, s", "Ten times that, times", "Share of the matrix rate"]
    header("Recipe", "Call", *columns, *(f"Command, {size}" for size in sizes if arguments.commands))
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.models:
            measure(name, examples, arguments.usual, arguments.commands, Path(folder))
    print(f"\n--help takes {command('--help')}.")


if __name__ == "__main__":
    main()
