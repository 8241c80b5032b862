"""Inputs and outputs of a forward pass for which a Hugging Face model has no parameter.

An adapter registers the hooks of this module once. They read the calling thread's `ForwardContext`, and do nothing
without one. So a forward pass modifies no module, and threads can share a model.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass
class ForwardContext:
    """The state of one forward pass.

    Attributes:
        embeddings: [batch_size, sequence_length, hidden_size]; the output of the table with `replace_embeddings`.
        output_indices: Long [output_count]; the only flat positions that the layers with `gather_output_positions`
            compute.
        skips_attention_mask: Whether the pass has a `View`, so that transformers need not build a mask.
        head_input: Written by `capture_head_input`: [batch_size, sequence_length, hidden_size].
        batch_shape: Written by `gather_output_positions`: (batch_size, sequence_length).
    """

    embeddings: Tensor | None = None
    output_indices: Tensor | None = None
    skips_attention_mask: bool = False
    head_input: Tensor | None = None
    batch_shape: tuple[int, ...] = ()


class _ThreadState(threading.local):
    context: ForwardContext | None = None


_thread_state = _ThreadState()


def get_forward_context() -> ForwardContext | None:
    return _thread_state.context


@contextmanager
def set_forward_context(context: ForwardContext) -> Iterator[None]:
    """Make `context` the calling thread's for the duration of the block."""
    previous_context = _thread_state.context
    _thread_state.context = context
    try:
        yield
    finally:
        _thread_state.context = previous_context


def replace_embeddings(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    """Forward hook of an embedding table: return the context's `embeddings`, if it has any."""
    context = get_forward_context()
    if context is None or context.embeddings is None:
        return output
    return context.embeddings


def capture_head_input(module: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
    """Forward pre-hook of the vocabulary projection: store its input, and pass it zero positions instead."""
    context = get_forward_context()
    if context is None:
        return None
    context.head_input = inputs[0]
    return inputs[0][:, :0]


def gather_output_positions(module: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
    """Forward pre-hook of a linear layer: reduce its input to [output_count, in_features]."""
    context = get_forward_context()
    if context is None or context.output_indices is None:
        return None
    context.batch_shape = inputs[0].shape[:2]
    return inputs[0].flatten(0, 1)[context.output_indices]


def scatter_output_positions(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    """Forward hook that reverses `gather_output_positions`, with zeros at the other positions."""
    context = get_forward_context()
    if context is None or context.output_indices is None:
        return output
    full_output = output.new_zeros(*context.batch_shape, output.shape[-1])
    full_output.flatten(0, 1)[context.output_indices] = output
    return full_output
