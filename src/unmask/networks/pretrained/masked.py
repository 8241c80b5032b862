"""Any Hugging Face masked language model as a denoiser."""

from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from unmask.networks.base import VectorNetwork
from unmask.networks.memory import Memory, joined, joined_vectors
from unmask.networks.pretrained.attention import View, register_masked_lm_attention
from unmask.networks.pretrained.base import Pretrained
from unmask.networks.pretrained.forward_context import (
    ForwardContext,
    capture_head_input,
    gather_output_positions,
    replace_embeddings,
    scatter_output_positions,
    set_forward_context,
)
from unmask.networks.pretrained.tracing import find_layers_after_last_attention
from unmask.networks.stream import Stream, two_way

# Relative to the largest hidden state.
PROBE_TOLERANCE = 1e-3


class MaskedLanguageModel(Pretrained, VectorNetwork):
    """Runs a Hugging Face model, and returns the input of its vocabulary projection as the hidden states."""

    mask: int
    """The mask token's id, which only `denoise` needs."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._head_name = self._find_separable_head()
        if self._head_name:
            self.head.register_forward_pre_hook(capture_head_input)
        model.get_input_embeddings().register_forward_hook(replace_embeddings)

    @property
    def head(self) -> nn.Module:  # type: ignore[override]
        return self.model.get_submodule(self._head_name) if self._head_name else nn.Identity()

    @property
    def context(self) -> int:
        return super().context - self._position_offset

    @property
    def _position_offset(self) -> int:
        """RoBERTa's position ids start after its padding id."""
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        padding_index = getattr(table, "padding_idx", None)
        return 0 if padding_index is None else int(padding_index) + 1

    def forward(
        self, tokens: Tensor, present: Tensor, at: Tensor, time: Tensor | None = None, memory: Memory | None = None
    ) -> Tensor:
        if memory and memory.source:
            tokens, present, at = joined(memory.source, tokens, present, at)
        return self._forward_full_sequence(tokens, present, at)

    def denoise(
        self, features: Tensor, present: Tensor, at: Tensor, memory: Memory | None, source: Tensor | None = None
    ) -> Tensor:
        """As `forward`, for `features` [batch_size, sequence_length, embedding_size + 1] whose last channel is √ᾱ.

        The mask's embedding is added with weight 1 - √ᾱ, since the model already reads it as an unknown token.
        """
        if source is not None and memory and memory.source:
            features, present, at = joined_vectors(source, memory.source.present, features, present, at)
        mask_embedding = self.model.get_input_embeddings().weight[self.mask]
        embeddings = features[..., :-1] + (1 - features[..., -1:]) * mask_embedding
        input_ids = torch.full(present.shape, self.mask, device=present.device)
        return self._forward_full_sequence(input_ids, present, at, embeddings)

    def advance(self, stream: Stream, at: Tensor | None, memory: Memory | None) -> Tensor:
        """The entries of `memory` are taken to start at position 0."""
        return self._forward_with_cache(stream, at, memory)

    def _forward_full_sequence(
        self, input_ids: Tensor, attention_mask: Tensor, output_indices: Tensor, embeddings: Tensor | None = None
    ) -> Tensor:
        """Run a bidirectional forward pass without a KV cache.

        Args:
            input_ids: Long [batch_size, sequence_length].
            attention_mask: Bool, of the same shape; False at padding.
            output_indices: Long [output_count]; flat positions.
            embeddings: [batch_size, sequence_length, embedding_size]; replace those of `input_ids`.

        Returns:
            Hidden states [output_count, hidden_size], or logits if the head is not separable.
        """
        if self.can_refresh and not torch.is_grad_enabled():
            return self._forward_with_cache(two_way(input_ids, attention_mask, 0), output_indices, None, embeddings)
        context = ForwardContext(embeddings)
        hidden_states = self._run_model(context, input_ids=input_ids, attention_mask=attention_mask.long())
        return hidden_states.flatten(0, 1).index_select(0, output_indices)

    def _forward_with_cache(
        self, stream: Stream, output_indices: Tensor | None, memory: Memory | None, embeddings: Tensor | None = None
    ) -> Tensor:
        view = View(memory.before(stream.sees), memory.past) if memory else View(stream.sees)
        query_positions = stream.positions.int()
        cached_positions = torch.arange(memory.seen.shape[1] if memory else 0, device=query_positions.device).int()
        key_positions = torch.cat([cached_positions.expand(len(query_positions), -1), query_positions], -1)
        view.distances = (query_positions[..., None] - key_positions[:, None]).abs()
        position_ids = stream.positions.expand_as(stream.tokens) + self._position_offset
        context = ForwardContext(embeddings, output_indices, skips_attention_mask=True)
        hidden_states = self._run_model(context, input_ids=stream.tokens, position_ids=position_ids, view=view)
        if memory:
            memory.start_with(view.own.values())
        if output_indices is None:
            return hidden_states
        return hidden_states.flatten(0, 1).index_select(0, output_indices)

    def _run_model(self, context: ForwardContext, **inputs: Any) -> Tensor:
        """Return the input of `head` at every position: [batch_size, sequence_length, size]."""
        with set_forward_context(context):
            logits: Tensor = self.model(**inputs).logits
        return logits if context.head_input is None else context.head_input

    @torch.no_grad()
    def prepare_to_sample(self, mask: int) -> None:
        """Enable the KV cache and skip unrequested positions in the last layer, if a probe shows both to be exact."""
        if not self._head_name or self.can_refresh:
            return
        input_ids = torch.tensor([[5, mask, 6, 7, 8, 9, 5]])
        attention_mask = torch.arange(7)[None] < 6
        output_indices = torch.tensor([4, 1])
        expected = self(input_ids, attention_mask, output_indices)
        tolerance = PROBE_TOLERANCE * float(expected.abs().max())
        stream = two_way(input_ids, attention_mask, 0)
        memory = Memory(attention_mask[:, :0])
        config = self.model.config
        # An architecture that implements its own attention can raise any exception.
        with suppress(Exception), ExitStack() as rollback:
            rollback.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = register_masked_lm_attention()
            for layer in find_layers_after_last_attention(self.model, lambda: self.advance(stream, None, None)):
                if layer is not self.head:
                    rollback.enter_context(layer.register_forward_pre_hook(gather_output_positions))
                    rollback.enter_context(layer.register_forward_hook(scatter_output_positions))
            full_output = self.advance(stream, output_indices, memory)
            memory.keep(attention_mask.index_fill(1, output_indices, False))
            partial_stream = stream.narrowed(output_indices[None], attention_mask[:, :2])
            cached_output = self.advance(partial_stream, torch.arange(2), memory)
            if all(torch.allclose(output, expected, atol=tolerance) for output in (full_output, cached_output)):
                self.can_refresh = True
                rollback.pop_all()

    @torch.no_grad()
    def _find_separable_head(self) -> str | None:
        """Return the vocabulary projection's module name, or None if its output is not exactly the model's logits."""
        projection = self.model.get_output_embeddings()
        head_name: str | None = next((name for name, child in self.model.named_modules() if child is projection), None)
        if not head_name:
            return None
        input_ids = torch.arange(5, 9)[None]
        outputs: list[Tensor] = []
        with projection.register_forward_hook(lambda module, inputs, output: outputs.append(output.clone())):
            logits = self.model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids)).logits
        return head_name if len(outputs) == 1 and torch.equal(outputs[0], logits) else None
