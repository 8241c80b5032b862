"""A network's own likeliest tokens, for the methods that show them back to it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from unmask.data.canvas import Canvas, flat_positions
from unmask.networks.base import Network
from unmask.networks.memory import Memory, joined

GUESSED_ROWS = 256


@contextmanager
def trial(memory: Memory | None) -> Iterator[Memory | None]:
    """For a pass without gradients in the middle of a training step. It writes into its memory, so it gets a copy."""
    with torch.no_grad():
        yield memory and memory.select(torch.arange(len(memory.seen), device=memory.seen.device))
    torch.clear_autocast_cache()  # it now holds weights that were converted without their gradients


def guessed(
    network: Network, tokens: Tensor, present: Tensor, wanted: Tensor, time: Tensor | None, memory: Memory | None
) -> Tensor:
    """The rows with the network's first choice at each `wanted` position."""
    with trial(memory) as own:
        hidden = network(tokens, present, flat_positions(wanted), time, own)
        guesses = torch.cat([likeliest(network.head(part)) for part in hidden.split(GUESSED_ROWS)])
    return tokens.masked_scatter(wanted, guesses)


def likeliest(logits: Tensor) -> Tensor:
    """On a CPU, NumPy's argmax is vectorised and PyTorch's is not."""
    return torch.from_numpy(logits.float().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def prompted(source: Canvas, draft: Tensor, present: Tensor) -> Canvas:
    """Each source behind a draft of its target: self-prompting (Zhou et al. 2023)."""
    tokens, present, _ = joined(Canvas(draft, present, present), source.tokens, source.present, draft[0, :0])
    return Canvas(tokens, present, torch.zeros_like(present))
