"""The transformer behind every recipe that starts from scratch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unmask.data.canvas import Canvas
from unmask.networks.base import Network
from unmask.networks.config import TransformerConfig
from unmask.networks.hardware import lowered
from unmask.networks.layers import ROTARY_BASE, Block, Sight, frequencies, make_norm
from unmask.networks.linking import Linker
from unmask.networks.memory import KeyValues, Memory, joined
from unmask.networks.pretrained.encoder import FrozenEncoder
from unmask.networks.stream import Stream, neighbours

TIME_WAVES = 8


def time_waves(time: Tensor) -> Tensor:
    """Slow cosines of times whose last axis has one entry."""
    return (torch.pi * time * torch.arange(TIME_WAVES, device=time.device)).cos().float()


class Transformer(Network):
    head: nn.Linear
    turns: Tensor

    def __init__(self, config: TransformerConfig, vocabulary: int, classes: int, positions: int, mask: int) -> None:
        super().__init__()
        assert config.width and config.layers, "sizes are resolved before a network is built"
        self.config, self.mask, self.shifted, width = config, mask, config.shifted, config.width
        self.embedding = nn.Embedding(vocabulary, width)
        blocks = [Block(config, width) for _ in range(config.layers)]
        if config.head_start and len(blocks) > 1:
            blocks[-1].start_as_copier()
        self._blocks, self.layers = blocks, nn.ModuleList(blocks)
        self.embedding_norm = make_norm(config, width) if config.head_start else nn.Identity()
        self.final_norm = make_norm(config, width)
        self.gain = nn.Parameter(torch.full([width], 0.2 if config.head_start else 1.0))
        self.head = nn.Linear(width, classes)
        if config.tied_head and classes == vocabulary:
            self.head.weight = self.embedding.weight
        if config.positions == "learned":
            self.position_embedding = nn.Embedding(positions, width)
        if config.head_start:
            nn.init.normal_(self.embedding.weight, std=0.1)
            self.neighbour_gates = nn.Parameter(0.5 * torch.randn(2, width))
        if config.time in ("embedding", "token"):
            self.time_embedding = nn.Embedding(TIME_WAVES, width)
            nn.init.normal_(self.time_embedding.weight, std=0.02)
        if config.conditioning == "prefix":
            self.source_marker = nn.Parameter(self.embedding.weight.std().item() * torch.randn(width))
        if config.conditioning == "cross":
            plain = config.model_copy(update={"conditioning": None, "attention": "full"})
            self.encoder = nn.ModuleList(Block(plain, width) for _ in range(config.encoder_layers or config.layers))
            self.encoder_norm = make_norm(config, width)
        if config.linked:
            self.linked, self.linker = True, Linker(width)
        self.can_refresh = config.attention == "full" and config.time == "none" and not config.shifted
        settings = config.source_encoder_settings
        self.source_encoder = FrozenEncoder(settings, width) if settings else None
        angles = torch.arange(positions)[:, None] * frequencies(config.head_width // 2, ROTARY_BASE)
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()], -1), persistent=False)

    def start_from_counts(self, counts: Tensor) -> None:
        """Begin at the unigram distribution, where the recipe asks for a head start."""
        if self.config.head_start:
            self.head.bias.data = ((counts + 0.01) / counts.sum()).log().to(self.head.bias)

    def blocks(self) -> list[nn.Module]:
        return list(self.layers)

    def read(self, source: Canvas) -> Memory:
        if self.config.conditioning not in ("prefix", "cross"):
            return Memory.of(source)
        places = torch.arange(source.tokens.shape[1], device=source.tokens.device)
        tokens = self.thinned(source.tokens)
        x = self._embed(tokens, places, *neighbours(tokens, source.present, self.mask), is_source=True)
        return self.encode(x + self.source_encoder(tokens, source.present) if self.source_encoder else x, source)

    def encode(self, x: Tensor, source: Canvas) -> Memory:
        """As `read`, for a source that is already vectors."""
        places = torch.arange(x.shape[1], device=x.device)
        # Half the heads count the source's positions from its end, so that either end is found by position alone.
        heads = self._blocks[0].heads
        backwards = (source.present.sum(-1, keepdim=True) - 1 - places).clamp(min=0)
        is_mirrored = torch.arange(heads, device=places.device) >= (heads + 1) // 2
        turns = self.turns[torch.where(is_mirrored, backwards[..., None], places[:, None])][:, :, None]
        sight = Sight(source.present[:, None, None], turns)
        if self.config.conditioning == "cross":
            for block in self.encoder:
                x, _ = block(x, sight)
            x = self.encoder_norm(x)
            encoded = [block.cross.read(x, turns) for block in self._blocks if block.cross]
            return Memory(source.present[:, :0], source=source, encoded=encoded)
        past = []
        for block in self._blocks[:-1]:
            x, layer = block(x, sight)
            past.append(layer)
        return Memory(source.present, [*past, self._blocks[-1].project(x, turns)[1]])

    def forward(
        self, tokens: Tensor, present: Tensor, at: Tensor, time: Tensor | None = None, memory: Memory | None = None
    ) -> Tensor:
        if memory and memory.source and not memory.encoded:
            (tokens, present, at), memory = joined(memory.source, tokens, present, at), None
        width = tokens.shape[1]
        sees, (left, right) = present[:, None], neighbours(tokens, present, self.mask)
        if self.config.attention == "causal":
            sees, right = sees & sees.new_ones(width, width).tril(), None
        places = torch.arange(width, device=tokens.device).clamp(max=len(self.turns) - 1)
        x = self._embed(tokens, places, left, right, time)
        if self.config.time == "token" and time is not None:
            x = torch.cat([self.embedding_norm(self._time_vectors(time)), x], 1)
            sees, places, at = F.pad(sees, (1, 0), value=True), F.pad(places, (1, 0)), at + at // width + 1
        return self._hidden(x, sees, places, at - 1 if self.shifted else at, memory)

    def advance(self, stream: Stream, at: Tensor | None, memory: Memory | None) -> Tensor:
        places = stream.positions.clamp(max=len(self.turns) - 1)  # drafts may reach past the context
        x = self._embed(stream.tokens, places, stream.left, stream.right)
        return self._hidden(x, stream.sees, places, at, memory)

    def _hidden(self, x: Tensor, sees: Tensor, places: Tensor, at: Tensor | None, memory: Memory | None) -> Tensor:
        if memory:
            sees = memory.before(sees)
        source_visible = memory.source.present[:, None, None] if memory and memory.source else None
        sight = Sight(sees[:, None], self.turns[places].unsqueeze(-3).unsqueeze(-3), source_visible)
        past, encoded = (memory.past, memory.encoded) if memory else ([], [])
        written: list[KeyValues] = []
        for index, block in enumerate(self._blocks):
            wanted = at if block is self._blocks[-1] else None
            x, own = block(x, sight, wanted, past[index] if past else None, encoded[index] if encoded else None)
            written.append(own)
        if memory:
            memory.start_with(written)
        hidden: Tensor = self.final_norm(x) * self.gain
        return hidden

    def link(self, hidden: Tensor, tokens: Tensor, before: Tensor) -> Tensor:
        linked: Tensor = self.linker(hidden, self.embedding(tokens), before)
        return linked

    def thinned(self, tokens: Tensor) -> Tensor:
        """In training, with a few hidden at random, so that a row cannot be known by heart from a rare word in it."""
        if not (self.training and self.config.token_dropout):
            return tokens
        return tokens.masked_fill(torch.rand(tokens.shape, device=tokens.device) < self.config.token_dropout, self.mask)

    def _time_vectors(self, time: Tensor) -> Tensor:
        """(rows, 1, width): a learned mix of waves, so that near times are alike."""
        return (time_waves(time[:, None]) @ self.time_embedding.weight).float()[:, None]

    def _embed(
        self,
        tokens: Tensor,
        places: Tensor,
        left: Tensor,
        right: Tensor | None,
        time: Tensor | None = None,
        is_source: bool = False,
    ) -> Tensor:
        if self.config.head_start:
            # Each position is handed its visible neighbours, so word pairs are learned from the first step.
            near = torch.stack([tokens, left] if right is None else [tokens, left, right])
            x, *sides = self.embedding(near)
            for vectors, ids, gate in zip(sides, near[1:], self.neighbour_gates, strict=False):
                x = torch.addcmul(x, vectors * (ids != self.mask)[..., None], gate)
        else:
            x = self.embedding(tokens)
        if is_source and self.config.conditioning == "prefix":
            x = x + self.source_marker
        if self.config.positions == "learned":
            x = x + self.position_embedding(places)
        if self.config.time == "embedding" and time is not None:
            x = x + self._time_vectors(time)
        if self.config.time == "sinusoid" and time is not None:
            angles = 1000 * time[:, None] * frequencies(x.shape[-1] // 2, 10_000, x.device)
            x = x + torch.cat([angles.sin(), angles.cos()], -1)[:, None]
        return lowered(self.embedding_norm(x))
