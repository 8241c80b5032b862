"""A U-Net from diffusers, as a denoiser of a page that has one token on each line."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unmask.data.canvas import Canvas, flat_positions
from unmask.errors import from_extra
from unmask.networks.base import VectorNetwork
from unmask.networks.config import TransformerConfig
from unmask.networks.hardware import attention
from unmask.networks.memory import Memory
from unmask.networks.transformer import Transformer
from unmask.networks.vectors import ENTRY_EXPANSION, Entry

LEVELS, GROUPS = 2, 8


def _attend(
    layer: Any, x: Tensor, encoder_hidden_states: Tensor | None = None, attention_mask: Tensor | None = None
) -> Tensor:
    """An attention processor for diffusers that takes our choice of precision."""
    read = x if encoder_hidden_states is None else encoder_hidden_states
    parts = (layer.to_q(x), layer.to_k(read), layer.to_v(read))
    query, keys, values = (part.unflatten(-1, (layer.heads, -1)).transpose(1, 2) for part in parts)
    seen = attention(query, keys, values, None if attention_mask is None else attention_mask[:, None] == 0)
    mixed: Tensor = layer.to_out[0](seen.transpose(1, 2).flatten(2))
    return mixed


class _Processor:
    __call__ = staticmethod(_attend)


class PageUNet(VectorNetwork):
    """A line's pixels are one patch, so the U-Net sees a page as a single row of patches. Every page has the same
    number of `lines`, since its norms would otherwise let a row's batch mates change it."""

    head: nn.Linear

    def __init__(
        self,
        config: TransformerConfig,
        vocabulary: int,
        pixels: int,
        lines: int,
        sources: int,
        mask: int,
        channels: int,
    ) -> None:
        super().__init__()
        assert config.width and config.layers, "sizes are resolved before a network is built"
        self.config, width = config, config.width
        self.entry, self.position_embedding = Entry(channels, width), nn.Embedding(lines + lines % 2, width)
        self.unet = from_extra("diffusers", "glyphs", "A U-Net").UNet2DConditionModel(
            in_channels=width, out_channels=width, block_out_channels=[width] * LEVELS, layers_per_block=config.layers,
            down_block_types=["CrossAttnDownBlock2D"] * LEVELS, up_block_types=["UpBlock2D"] * LEVELS,
            mid_block_type=None, cross_attention_dim=width, attention_head_dim=width // config.head_width,
            norm_num_groups=GROUPS, use_linear_projection=True, conv_in_kernel=1, conv_out_kernel=1,
            time_embedding_dim=width, dropout=config.dropout or 0,
        )  # fmt: skip
        self.unet.set_attn_processor(_Processor())
        for module in self.unet.modules():
            if isinstance(module, nn.Conv2d) and module.kernel_size == (3, 3):  # its other rows would meet only padding
                module.weight = nn.Parameter(3**0.5 * module.weight.data[:, :, 1:2])
                module.kernel_size, module.padding = (1, 3), (0, 1)
        self.widen, self.head = nn.Linear(width, ENTRY_EXPANSION * width), nn.Linear(ENTRY_EXPANSION * width, pixels)
        self.gist = nn.Linear(width, width)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.gist.weight)
        reading = {"conditioning": None, "positions": "learned", "layers": config.encoder_layers or config.layers}
        self.source = (
            Transformer(config.model_copy(update=reading), vocabulary, 1, sources, mask) if vocabulary else None
        )

    def forward(
        self, tokens: Tensor, present: Tensor, at: Tensor, time: Tensor | None = None, memory: Memory | None = None
    ) -> Tensor:
        raise NotImplementedError("it reads pictures only")

    def read(self, source: Canvas) -> Memory:
        assert self.source, "a model of plain text is given no source"
        everywhere = flat_positions(torch.ones_like(source.present))
        states = self.source(source.tokens, source.present, everywhere).unflatten(0, source.present.shape)
        return Memory(source.present[:, :0], source=source, states=F.layer_norm(states, states.shape[-1:]))

    def denoise(
        self, features: Tensor, present: Tensor, at: Tensor, memory: Memory | None, source: Tensor | None = None
    ) -> Tensor:
        lines, places = present.shape[1], self.position_embedding.weight
        x = F.pad(self.entry(features, present) * present[..., None], (0, 0, 0, len(places) - lines)) + places
        states, visible = x.new_zeros(len(x), 1, x.shape[-1]), None
        if memory and memory.source and memory.states is not None:
            states, visible = memory.states, memory.source.present
            # As in Imagen. It tells what to write long before attention has learned where to look.
            x = x + self.gist((states * visible[..., None]).sum(1) / visible.sum(-1, True).sqrt())[:, None]
        time = 1000 * (1 - features[..., -1].masked_fill(~present, 1).amin(-1))
        page = self.unet(x.mT[:, :, None], time, states, encoder_attention_mask=visible).sample[:, :, 0, :lines].mT
        return F.gelu(self.widen(page.flatten(0, 1).index_select(0, at)))
