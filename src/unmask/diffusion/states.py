"""A frozen encoder's states as a space: normalised, narrowed, and read by the model's own decoder."""

import tempfile
from dataclasses import dataclass, field
from typing import IO

import torch
from torch import Tensor

from unmask.data.canvas import Canvas
from unmask.networks.memory import Memory
from unmask.networks.pretrained.decoders import EncoderDecoder


@dataclass
class EncoderStates:
    """Latents here are those of a canvas's present positions alone, in order."""

    model: EncoderDecoder
    mean: Tensor
    narrow: Tensor
    widen: Tensor
    _offsets: dict[bytes, int] = field(default_factory=dict)
    _file: IO[bytes] | None = None

    @property
    def size(self) -> int:
        return len(self.widen)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @torch.no_grad()
    def encoded(self, texts: Canvas) -> Tensor:
        texts = texts.to(self.device)
        states = self.model.encode(texts)[texts.present] - self.mean.to(self.device)
        return (states @ self.narrow.to(self.device)).float()

    def stored(self, texts: Canvas) -> Tensor:
        """As `encoded`, for training: each text is encoded once, and then read from a nameless temporary file."""
        self._file = file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the space
        sizes = texts.present.sum(-1).tolist()
        keys = [row[:size].tobytes() for row, size in zip(texts.tokens.numpy(), sizes, strict=True)]
        if new := {key: row for row, key in enumerate(keys) if key not in self._offsets}:
            fresh = self.encoded(texts.select(torch.tensor(list(new.values())))).half().cpu()
            for key, states in zip(new, fresh.split([sizes[row] for row in new.values()]), strict=True):
                self._offsets[key] = file.seek(0, 2)
                file.write(states.numpy().data)
        table = torch.empty(sum(sizes), self.size, dtype=torch.float16)
        for key, states in zip(keys, table.split(sizes), strict=True):
            file.seek(self._offsets[key])
            file.readinto(states.numpy().data)  # type: ignore[attr-defined]
        return table.to(self.device).float()

    def memory(self, latents: Tensor, present: Tensor) -> Memory:
        """What the decoder writes the texts from."""
        states = latents @ self.widen.to(self.device) + self.mean.to(self.device)
        laid = states.new_zeros(*present.shape, len(self.mean)).masked_scatter(present[..., None], states)
        return self.model.remember(laid, Canvas(present.long(), present, present))
