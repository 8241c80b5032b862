"""What the benchmarks share: the machine's description, timing, judged quality, and tables."""

import platform
import time
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from statistics import fmean

import torch

from unmask.evaluation.diversity import entropy
from unmask.evaluation.judge import Judge
from unmask.networks.hardware import choose_device, fast_dtype
from unmask.runtime import configure_process

# Every benchmark imports this module, and so runs with the command's settings.
configure_process()


def describe_machine(*packages: str) -> None:
    device = choose_device()
    name = (
        torch.cuda.get_device_name()
        if device.type == "cuda"
        else f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    )
    versions = ", ".join(f"{package} {version(package)}" for package in ("unmask", "torch", "transformers", *packages))
    print(f"{name}, {torch.get_num_threads()} threads, {fast_dtype(device)}; {versions}\n")


def header(*names: str) -> None:
    row(*names)
    row(*["---"] * len(names))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def best_seconds(contenders: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    best = dict.fromkeys(contenders, float("inf"))
    for name, call in [*contenders.items()] * rounds:
        start = time.perf_counter()
        call()
        best[name] = min(best[name], time.perf_counter() - start)
    return best


QUALITY = "GPT-2 perplexity", "Entropy within a text", "Entropy of all"


def own_entropies(judge: Judge, texts: list[str]) -> list[float]:
    return [entropy(Counter(ids).values()) for ids in judge.tokenizer(texts).input_ids]


def quality(judge: Judge, texts: list[str]) -> list[str]:
    """Loops lower the entropy within a text, and sameness that of all the texts together."""
    rows, within = judge.tokenizer(texts).input_ids, fmean(own_entropies(judge, texts))
    together = entropy(Counter(token for ids in rows for token in ids).values())
    return [f"{judge.read(texts).perplexity:.0f}", f"{within:.2f}", f"{together:.2f}"]
