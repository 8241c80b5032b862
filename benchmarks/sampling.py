"""Sampling ModernBERT-base beside the diffusers LLaDA2Pipeline: with the same passes, and with our defaults."""

import argparse
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from common import QUALITY, best_seconds, describe_machine, header, quality, row
from transformers import AutoModelForMaskedLM, AutoTokenizer

import unmask
from unmask.evaluation.judge import DEFAULT_JUDGE, Judge
from unmask.model import DEFAULT_MODEL
from unmask.networks.hardware import fast_dtype

PROMPT = "The storm hit the coast at midnight, and by the morning the harbour was"
# (rows, new tokens, passes)
CASES = [(1, 64, 16), (8, 64, 8), (1, 256, 8)]
LENGTH, ROUNDS = 64, 3

Writer = Callable[..., list[str]]


def diffusers_writer(name: str, device: torch.device, dtype: torch.dtype) -> Writer:
    from diffusers import BlockRefinementScheduler, LLaDA2Pipeline

    tokenizer = AutoTokenizer.from_pretrained(name, clean_up_tokenization_spaces=False)
    network = AutoModelForMaskedLM.from_pretrained(name, dtype=dtype).to(device).eval()
    pipeline = LLaDA2Pipeline(network, BlockRefinementScheduler(), tokenizer)
    pipeline.set_progress_bar_config(disable=True)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids[:, :-1]

    def write(n: int, length: int, steps: int, temperature: float) -> list[str]:
        # It spreads its steps over the whole block, prompt included, so it must be asked for more than it will make.
        block = prompt.shape[1] + length
        asked = next(own for own in range(block, 0, -1) if steps * (block // own) + min(steps, block % own) >= length)
        # It can draw the mask token and then needs further passes. Those are not held against it.
        allowed, texts = iter([None] * steps), []

        def keep(_, __, ___, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            texts[:] = state["block_x"][:, -length:].tolist()
            return {}

        with network.register_forward_pre_hook(lambda *_: next(allowed)), suppress(StopIteration):
            pipeline(
                input_ids=prompt.expand(n, -1), gen_length=block, block_length=block, temperature=temperature,
                num_inference_steps=asked, threshold=1.1, editing_threshold=None, eos_early_stop=False,
                callback_on_step_end=keep, callback_on_step_end_tensor_inputs=["block_x"],
            )  # fmt: skip
        assert not list(allowed), "the peer made fewer passes"
        return tokenizer.batch_decode(texts, skip_special_tokens=True)

    return write


def own_writer(model: unmask.Model, **fixed: object) -> Writer:
    model.generate(length=2)  # the first call builds the tables of allowed tokens
    return lambda **options: [result.text for result in model.generate(PROMPT, seed=0, **fixed | options)]


def same_passes(peer: Writer, ways: dict[str, Writer]) -> None:
    header("Rows × tokens × passes, greedy", "diffusers", *ways)
    for n, length, steps in CASES:
        options = {"n": n, "length": length, "steps": steps, "temperature": 0.0}
        seconds = best_seconds({name: partial(way, **options) for name, way in {"": peer, **ways}.items()}, ROUNDS)
        ratios = (f"{seconds[''] / seconds[name]:.2f} times" for name in ways)
        row(f"{n} × {length} × {steps}", f"{seconds['']:.2f} s", *ratios)


def with_quality(ways: dict[str, Writer], judge: Judge | None, samples: int) -> None:
    header("Way", "Seconds for one", f"For {samples}", *(QUALITY if judge else ()))
    alone = best_seconds({name: partial(way, n=1, length=LENGTH) for name, way in ways.items()}, ROUNDS)
    for name, way in ways.items():
        start, texts = time.perf_counter(), way(n=samples, length=LENGTH)
        seconds = time.perf_counter() - start
        scores = quality(judge, [PROMPT + text for text in texts]) if judge else ()
        row(name, f"{alone[name]:.3f}", f"{seconds:.2f}", *scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    parser.add_argument("--samples", type=int, default=16, help="For the quality of each way.")
    parser.add_argument("--judge", default=DEFAULT_JUDGE, help="Or none.")
    arguments = parser.parse_args()
    describe_machine("diffusers")
    model = unmask.load(name := arguments.model)
    torch.manual_seed(0)
    peers = {dtype: diffusers_writer(name, model.device, dtype) for dtype in {torch.float32, fast_dtype(model.device)}}
    trials = best_seconds({dtype: partial(peer, 1, LENGTH, 2, 0.0) for dtype, peer in peers.items()}, ROUNDS)
    peer, ours = peers[min(trials, key=trials.get)], {"Default": own_writer(model)}
    if model.device.type == "cpu":
        ours |= {"`--refresh 1`": own_writer(model, refresh=1), "`--int8`": own_writer(unmask.load(name, int8=True))}
    else:
        ours |= {"`--graphs`": own_writer(model, graphs=True)}
    same_passes(peer, ours | {"`--order confidence`": own_writer(model, order="confidence")})
    print()
    temperature = model.recipe.sampling.temperature
    theirs = {f"diffusers, {steps} passes": partial(peer, steps=steps, temperature=temperature) for steps in (64, 16)}
    judge = None if arguments.judge == "none" else Judge(arguments.judge, model.device)
    with_quality(ours | {"`--steps 16`": own_writer(model, steps=16)} | theirs, judge, arguments.samples)


if __name__ == "__main__":
    main()
