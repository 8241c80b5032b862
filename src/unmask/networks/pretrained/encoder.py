"""The first layers of a pretrained encoder, frozen, as the way in for a source."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from unmask.errors import UnmaskError
from unmask.networks.pretrained.base import quiet_transformers
from unmask.networks.pretrained.loading import load_network
from unmask.networks.pretrained.masked import MaskedLanguageModel

LAYERS = 6


def stock_encoder(name: str) -> MaskedLanguageModel:
    if not isinstance(network := load_network(name), MaskedLanguageModel):
        raise UnmaskError(f"A source_encoder is a masked language model such as BERT, and '{name}' is not.")
    return network


class FrozenEncoder(nn.Module):
    """Made from a Hugging Face model's `settings` alone, so that a model folder opens without the original."""

    def __init__(self, settings: dict[str, Any], width: int) -> None:
        import transformers

        super().__init__()
        auto: Any = transformers.AutoModel
        with quiet_transformers():
            self.model = auto.from_config(transformers.AutoConfig.for_model(**settings), dtype=torch.float32)
        self.model.requires_grad_(False).eval()
        self.narrow = nn.Linear(self.model.config.hidden_size, width)

    @staticmethod
    def settings_of(stock: MaskedLanguageModel) -> dict[str, Any]:
        settings: dict[str, Any] = stock.model.config.to_diff_dict()
        layers = min(LAYERS, stock.model.config.num_hidden_layers)
        settings[stock.model.config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = layers
        return settings | ({"layer_types": settings["layer_types"][:layers]} if "layer_types" in settings else {})

    def start_from(self, stock: MaskedLanguageModel) -> None:
        # The stock model has more layers, and no pooler.
        self.model.load_state_dict(stock.model.base_model.state_dict(), strict=False)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        with torch.no_grad():
            states = self.model(input_ids=tokens, attention_mask=present.long()).last_hidden_state
        narrowed: Tensor = self.narrow(states)
        return narrowed
