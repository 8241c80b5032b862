"""Left-to-right decoders and encoder-decoders, converted so that they attend in any pattern."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unmask.data.canvas import Canvas
from unmask.networks.memory import Memory
from unmask.networks.pretrained.attention import View, take_over_attention
from unmask.networks.pretrained.base import Pretrained
from unmask.networks.pretrained.forward_context import ForwardContext, replace_embeddings, set_forward_context
from unmask.networks.stream import Stream


class Decoder(Pretrained):
    """A model such as GPT-2. A source comes before the target and is read left to right, as in pre-training."""

    shifted = True
    cue: tuple[int, int] | None = None
    """Under a chat template: the start token, and the template's last token, which takes its place."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._check_conversion()

    @property
    def head(self) -> nn.Module:  # type: ignore[override]
        projection: nn.Module = self.model.get_output_embeddings()
        return projection

    @property
    def context(self) -> int:
        """Our masks know nothing of a sliding window, so a row must fit inside it."""
        return min(super().context, (getattr(self.model.config, "sliding_window", None) or 1 << 30) - 2)

    def make_room(self, vocabulary: int) -> None:
        """Give added tokens, such as the mask, the mean embedding. They then take next to no probability."""
        known = self.model.get_input_embeddings().num_embeddings
        if vocabulary > known:
            self.model.resize_token_embeddings(vocabulary, mean_resizing=False)
            for table in (self.model.get_input_embeddings().weight, self.model.get_output_embeddings().weight):
                table.data[known:] = table.data[:known].mean(0)

    def read(self, source: Canvas) -> Memory:
        tokens, present = source.tokens, source.present
        places = torch.arange(tokens.shape[1], device=tokens.device)
        if self.cue:  # the template has its own marks
            tokens, present, places = tokens[:, 1:], places[:-1] < source.inner_lengths[:, None], places[:-1]
        view = View(None)
        self._states(tokens, places[None], view, None)
        return Memory(present, list(view.own.values()), offset=present.sum(-1))

    def forward(
        self, tokens: Tensor, present: Tensor, at: Tensor, time: Tensor | None = None, memory: Memory | None = None
    ) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return self.advance(Stream(tokens, places[None], tokens, present[:, None]), at - int(self.shifted), memory)

    def advance(
        self, stream: Stream, at: Tensor | None, memory: Memory | None, embedding_offsets: Tensor | None = None
    ) -> Tensor:
        """`embedding_offsets`, [batch_size, sequence_length, embedding_size], are added to a causal LM's embeddings."""
        tokens, positions, view = stream.tokens, stream.positions, View(stream.sees)
        if self.cue:
            tokens = tokens.masked_fill((positions == 0) & (tokens == self.cue[0]), self.cue[1])
        if memory:
            view = View(memory.before(stream.sees), memory.past, encoded=memory.encoded)
            positions = positions if memory.offset is None else positions + memory.offset[:, None]
        position_ids = positions.clamp(max=self.context + 1)
        if embedding_offsets is None:
            states = self._states(tokens, position_ids, view, memory.source if memory else None)
        else:
            embeddings = self.model.get_input_embeddings()(tokens) + embedding_offsets
            states = self._run_base_model(position_ids, view, inputs_embeds=embeddings)
        if memory:
            memory.start_with(view.own.values())
        return states if at is None else states.flatten(0, 1).index_select(0, at)

    def _states(self, tokens: Tensor, places: Tensor, view: View, source: Canvas | None) -> Tensor:
        return self._run_base_model(places, view, input_ids=tokens)

    def _run_base_model(self, position_ids: Tensor, view: View, **inputs: Tensor) -> Tensor:
        output = self.model.base_model(**inputs, position_ids=position_ids, use_cache=False, view=view)
        states: Tensor = output.last_hidden_state
        return states

    def _probe(self, tokens: Tensor) -> tuple[Tensor, Canvas | None]:
        """The stock model's logits for a row, and the source that goes with them."""
        return self.model(input_ids=tokens, use_cache=False).logits, None

    @torch.no_grad()
    def _check_conversion(self) -> None:
        """Take over the attention, and prove that nothing was lost and that later tokens can now be seen."""
        tokens = torch.arange(5, 11)[None]
        expected, source = self._probe(tokens)
        take_over_attention(self.model)
        places = torch.arange(6)

        def logits(order: Tensor, sees: Tensor) -> Tensor:
            laid = Stream(tokens[:, order], places[None, order], tokens, sees[order][:, order][None])
            output: Tensor = self.head(self.advance(laid, order.argsort(), self.read(source) if source else None))
            return output

        causal = places[:, None] >= places
        tolerance = 1e-3 * float(expected.abs().max())
        # Backwards, a row comes out the same only if the masks and positions that we give are all that counts.
        if not torch.allclose(logits(places.flip(0), causal), expected[0], atol=tolerance):
            raise TypeError("its predictions change when its attention is converted")
        if torch.equal(logits(places, causal | True)[0], logits(places, causal)[0]):
            raise TypeError("it cannot be made to see to the right")


class EncoderDecoder(Decoder):
    """A model of BART's family. Without a source, its decoder works alone."""

    def __init__(self, model: Any) -> None:
        if not isinstance(getattr(model.get_decoder(), "embed_positions", None), nn.Embedding):
            raise TypeError(f"a {model.config.model_type} model is not an encoder-decoder of BART's family")
        self._cross_layers = frozenset(layer.encoder_attn for layer in model.get_decoder().layers)
        model.get_decoder().embed_positions.register_forward_hook(replace_embeddings)
        super().__init__(model)

    def read(self, source: Canvas) -> Memory:
        return self.remember(self.encode(source), source)

    def encode(self, source: Canvas) -> Tensor:
        view = View(source.present[:, None])
        states: Tensor = self.model.get_encoder()(input_ids=source.tokens, view=view).last_hidden_state
        return states

    def remember(self, encoded: Tensor, source: Canvas) -> Memory:
        """The decoder reads the token that opens all its texts, which yields its keys for the `encoded` states."""
        visible = source.present[:, None]
        opening = torch.full_like(source.tokens[:, :1], self.model.config.decoder_start_token_id)
        view = View(visible[..., :1], source_visible=visible)
        self._decoded(opening, 0 * opening, view, encoded)
        past, keys = list(view.own.values()), list(view.own_encoded.values())
        return Memory(source.present[:, :1], past, source, keys, offset=torch.ones_like(opening[:, 0]))

    def _states(self, tokens: Tensor, places: Tensor, view: View, source: Canvas | None) -> Tensor:
        if not source:
            return self._decoded(tokens, places, view, None)
        view.source_visible = source.present[:, None]
        # The source's keys are in the view, so one blank state is enough to make cross-attention run.
        blank = torch.zeros(len(tokens), 1, self.model.config.d_model, device=tokens.device)
        return self._decoded(tokens, places, view, blank)

    def _decoded(self, tokens: Tensor, places: Tensor, view: View, encoded: Tensor | None) -> Tensor:
        decoder, view.cross_layers = self.model.get_decoder(), self._cross_layers
        table = decoder.embed_positions
        # These decoders take no positions as an argument.
        position_embeddings = F.embedding(places + getattr(table, "offset", 0), table.weight)
        with set_forward_context(ForwardContext(position_embeddings)):
            output = decoder(input_ids=tokens, encoder_hidden_states=encoded, use_cache=False, view=view)
        states: Tensor = output.last_hidden_state
        return states

    def _probe(self, tokens: Tensor) -> tuple[Tensor, Canvas | None]:
        opened = F.pad(tokens, (1, 0), value=self.model.config.decoder_start_token_id)
        logits = self.model(input_ids=tokens, decoder_input_ids=opened, use_cache=False).logits
        return logits[:, 1:], Canvas(tokens, tokens > 0, tokens > 0)
