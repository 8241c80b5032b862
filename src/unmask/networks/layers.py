"""The layers of the transformer."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unmask.networks.config import TransformerConfig
from unmask.networks.hardware import attention
from unmask.networks.memory import KeyValues

ROTARY_BASE = 1000
NEIGHBOUR_PAIRS = 10
NEIGHBOUR_STRENGTH = 2.0
COPY_STRENGTH = 2.0


def frequencies(count: int, base: float, device: torch.device | None = None) -> Tensor:
    return torch.full((), base, device=device) ** (-torch.arange(count, device=device) / count)


def neighbour_bias(heads: int, head_width: int, causal: bool) -> Tensor:
    """A (2, heads, head_width) bias for queries and keys under which heads start out looking at nearby tokens.

    A masked model learns only word frequencies until its attention finds the neighbours. With the query's bias
    turned by d·ω on each fast rotary pair, the score has a term Σ cos(ω(i + d - j)), which peaks at j = i + d.
    """
    sides = -torch.ones(heads) if causal else (-1.0) ** torch.arange(heads)
    turn = 1.5 * sides[:, None] * frequencies(head_width // 2, ROTARY_BASE)
    angles = torch.stack([turn, torch.zeros_like(turn)])
    length = NEIGHBOUR_STRENGTH * (torch.arange(head_width // 2) < NEIGHBOUR_PAIRS)
    return torch.stack([length * angles.cos(), length * angles.sin()], -1).flatten(-2)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each adjacent pair of `x` by the angle whose cosine and sine are in the last axis of `turns`."""
    if torch.compiler.is_compiling():  # the compiler has no complex numbers, which are much faster without it
        cosines, sines = (torch.stack([part, part], -1).flatten(-2) for part in turns.unbind(-1))
        return (x * cosines + _quarter_turned(x) * sines).type_as(x)
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(turns)).flatten(-2).type_as(x)


def _quarter_turned(x: Tensor) -> Tensor:
    """Compiled for a CPU, swapping within pairs is not vectorised and takes a quarter of a step. A product is quick."""
    pairs = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device) if x.is_cpu else x
    signs = 2 * torch.arange(2, device=x.device) - 1
    turned: Tensor = (pairs.unflatten(-1, (-1, 2)).flip(-1) * signs).flatten(-2)
    return x @ turned if x.is_cpu else turned


class _SquaredRelu(torch.autograd.Function):
    """Left to autograd, the backward pass goes over the activations five times."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(positive := x.relu())
        return positive * positive

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.addcmul(grad.new_zeros(()), grad, ctx.saved_tensors[0], value=2)


_trained_squared_relu: Callable[[Tensor], Tensor] = _SquaredRelu.apply


def squared_relu(x: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return x.relu().square().type_as(x)
    return _trained_squared_relu(x) if x.requires_grad else x.relu().square_()


def dropout(x: Tensor, share: float) -> Tensor:
    """On a CPU, drawing every mask afresh takes a tenth of a step. A random stretch of one long mask does as well."""
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, share)
    mask = _long_mask(share, 2 << x.numel().bit_length(), x.dtype)
    start = int(torch.randint(len(mask) - x.numel(), ()))
    return x * mask[start : start + x.numel()].view(x.shape)


@lru_cache(maxsize=16)
def _long_mask(share: float, size: int, dtype: torch.dtype) -> Tensor:
    return ((torch.rand(size, generator=torch.Generator().manual_seed(0)) >= share) / (1 - share)).to(dtype)


def make_norm(config: TransformerConfig, width: int) -> nn.Module:
    return nn.LayerNorm(width, elementwise_affine=config.affine)  # RMSNorm has no fused CPU kernel


@torch.no_grad()
def _start_as_copier(value: nn.Linear, mix: nn.Linear) -> None:
    nn.init.eye_(value.weight)
    nn.init.eye_(mix.weight).mul_(COPY_STRENGTH)


class Sight(NamedTuple):
    """What the tokens of a pass attend to, the same in every layer."""

    visible: Tensor
    """Over the kept keys and then the pass's own."""
    turns: Tensor
    source_visible: Tensor | None = None


class CrossAttention(nn.Module):
    def __init__(self, config: TransformerConfig, width: int) -> None:
        super().__init__()
        self.is_rotary, self.heads = config.positions == "rotary", width // config.head_width
        self.norm = make_norm(config, width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width, config.affine) for _ in range(4))
        if self.is_rotary:
            # Each head starts with a mild leaning toward the same place in the source.
            start = neighbour_bias(self.heads, config.head_width, causal=True)[1] * config.head_start / 2
            self.query_key_bias = nn.Parameter(start.repeat(2, 1, 1))
        if config.head_start:
            nn.init.zeros_(self.mix.weight)

    def _placed(self, x: Tensor, side: int, turns: Tensor) -> Tensor:
        split = x.unflatten(-1, (1, self.heads, -1))
        placed = rotate(split + self.query_key_bias[side].type_as(x), turns) if self.is_rotary else split
        return placed[:, :, 0].transpose(1, 2)

    def read(self, encoded: Tensor, turns: Tensor) -> KeyValues:
        values = self.value(encoded).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        return KeyValues(self._placed(self.key(encoded), 1, turns), values)

    def forward(self, x: Tensor, sight: Sight, source: KeyValues) -> Tensor:
        query = self._placed(self.query(self.norm(x)), 0, sight.turns)
        seen = attention(query, source.keys, source.values, sight.source_visible)
        mixed: Tensor = self.mix(seen.transpose(1, 2).flatten(2))
        return mixed


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, width: int) -> None:
        super().__init__()
        self.config, self.heads = config, width // config.head_width
        bias = config.affine
        self.attention_norm, self.feed_norm = make_norm(config, width), make_norm(config, width)
        self.query_key = nn.Linear(width, 2 * width, bias)
        self.value, self.mix = nn.Linear(width, width, bias), nn.Linear(width, width, bias)
        self.up = nn.Linear(width, config.expansion * width, bias)
        self.down = nn.Linear(config.expansion * width, width, bias)
        self.cross = CrossAttention(config, width) if config.conditioning == "cross" else None
        if config.positions == "rotary":
            start = neighbour_bias(self.heads, config.head_width, config.attention == "causal")
            self.query_key_bias = nn.Parameter(start * config.head_start)
        if config.head_start:
            nn.init.zeros_(self.mix.weight)
            nn.init.zeros_(self.down.weight)

    @torch.no_grad()
    def start_as_copier(self) -> None:
        """Look everywhere, and pass on what is seen unchanged. Under a tied head that proposes the tokens already in
        the text or its source, so repeating a name from far back needs only attention to be learned."""
        if self.cross:
            return _start_as_copier(self.cross.value, self.cross.mix)
        _start_as_copier(self.value, self.mix)
        if self.config.positions == "rotary":
            self.query_key_bias.zero_()
        return None

    def project(self, x: Tensor, turns: Tensor) -> tuple[Tensor, KeyValues]:
        """The queries, keys and values."""
        normed = self.attention_norm(x)
        query_key = self.query_key(normed).unflatten(-1, (2, self.heads, -1))
        value = self.value(normed).unflatten(-1, (self.heads, -1))
        if self.config.positions == "rotary":
            query_key = rotate(query_key + self.query_key_bias.type_as(value), turns)
        query, key = query_key.permute(2, 0, 3, 1, 4).unbind()
        return query, KeyValues(key, value.transpose(1, 2))

    def forward(
        self,
        x: Tensor,
        sight: Sight,
        at: Tensor | None = None,
        past: KeyValues | None = None,
        source: KeyValues | None = None,
    ) -> tuple[Tensor, KeyValues]:
        """The new states, at the flat positions `at` alone if given, and these tokens' keys and values."""
        query, own = self.project(x, sight.turns)
        keys, values = own.keys, own.values
        if past:
            keys, values = past.followed_by(keys, values, sight.visible.shape[-1] - x.shape[1])
        seen = attention(query, keys, values, sight.visible).transpose(1, 2).flatten(2)
        if self.cross and source:
            x = x + self._dropped(self.mix(seen))
            x = _only(at, x + self._dropped(self.cross(x, sight, source)))
        else:
            x = _only(at, x) + self._dropped(self.mix(_only(at, seen)))
        inner = self.up(self.feed_norm(x))
        inner = F.gelu(inner) if self.config.activation == "gelu" else squared_relu(inner)
        return x + self._dropped(self.down(inner)), own

    def _dropped(self, x: Tensor) -> Tensor:
        return dropout(x, self.config.dropout) if self.training and self.config.dropout else x


def _only(at: Tensor | None, x: Tensor) -> Tensor:
    return x if at is None else x.flatten(0, 1).index_select(0, at)
