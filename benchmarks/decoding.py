"""Milliseconds for each source, in each way that a model of pairs can write, beside the baseline and transformers.

The peer is a BART of the same shape with random weights, made to write as many tokens as the baseline does.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from common import best_seconds, describe_machine, header, row
from transformers import BartConfig, BartForConditionalGeneration

import unmask
from unmask.data.canvas import source_canvas

WAYS = {
    "Drafted and checked (default)": {},
    "Left to right, no drafts": {"draft": 0},
    "Parallel, 10 steps": {"steps": 10},
}
BATCHES = {1: 100, 64: 512}
ROUNDS = 3


def peer_of(model: unmask.Model):
    shape, tokenizer = model.recipe.networks["denoiser"], model.parts.tokenizer
    sizes = {"layers": shape.layers, "attention_heads": shape.width // shape.head_width}
    sizes["ffn_dim"] = shape.expansion * shape.width
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    bart = BartForConditionalGeneration(BartConfig(vocab_size=tokenizer.size, d_model=shape.width, **sides))
    bart.to(model.device).eval()

    @torch.no_grad()
    def write(sources: list[str], length: int) -> None:
        canvas = source_canvas(tokenizer.encode_batch(sources), tokenizer.specials).to(model.device)
        limits = {"min_new_tokens": length, "max_new_tokens": length}
        tokenizer.backend.decode_batch(bart.generate(canvas.tokens, attention_mask=canvas.present, **limits).tolist())

    return write


def spread(sources: list[str], count: int) -> list[str]:
    return [sources[number * len(sources) // count] for number in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="what `compare` made, with `masked` and `autoregressive` in it")
    parser.add_argument("pairs", type=Path, help="JSON Lines with a source")
    arguments = parser.parse_args()
    describe_machine()
    model, baseline = (unmask.load(arguments.runs / name) for name in ("masked", "autoregressive"))
    sources = [json.loads(line)["source"] for line in arguments.pairs.read_text("utf-8").splitlines()]
    ways = {name: partial(model.generate, **options) for name, options in WAYS.items()}
    ways["`autoregressive`"] = baseline.generate
    peer, best = peer_of(baseline), {}
    for size, count in BATCHES.items():
        some = spread(sources, count)
        batches = [some[first : first + size] for first in range(0, count, size)]
        lengths = [max(result.calls for result in baseline.generate(batch)) for batch in batches]
        jobs = {name: lambda way=way, batches=batches: list(map(way, batches)) for name, way in ways.items()}
        jobs["transformers"] = lambda batches=batches, lengths=lengths: list(map(peer, batches, lengths))
        best[size] = {name: 1000 * seconds / count for name, seconds in best_seconds(jobs, ROUNDS).items()}
    header("Way", "Passes alone", *(f"Batch {size}" for size in BATCHES))
    for name, way in {**ways, "transformers": baseline.generate}.items():
        passes = fmean(way(source)[0].calls for source in spread(sources, BATCHES[1]))
        row(name, f"{passes:.1f}", *(f"{best[size][name]:.2f} ms" for size in BATCHES))


if __name__ == "__main__":
    main()
