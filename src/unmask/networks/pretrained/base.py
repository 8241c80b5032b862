"""What all pretrained networks share."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from unmask.networks.base import Network
from unmask.networks.config import TransformerConfig
from unmask.networks.pretrained.lora import merged_weights
from unmask.runtime import MODEL_IO_LOCK, preserve_log_level

POSITION_LIMITS = ("max_position_embeddings", "max_sequence_length")


class Pretrained(Network):
    """Wraps a stock model and leaves its weights where they are, so that what is saved opens in transformers."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config = model.eval(), TransformerConfig()

    @property
    def context(self) -> int:
        """How many tokens fit between the start and end tokens."""
        limits = (getattr(self.model.config, name, None) for name in POSITION_LIMITS)
        return int(min(filter(None, limits), default=512)) - 2

    def configure(self, config: TransformerConfig) -> None:
        self.config, self.shifted = config, config.shifted

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.train(mode and self.config.dropout != 0)
        return self

    def blocks(self) -> list[nn.Module]:
        stacks = (module for module in self.model.modules() if isinstance(module, nn.ModuleList) and len(module))
        return [layer for stack in stacks if type(stack[0]).__name__.endswith(("Layer", "Block")) for layer in stack]

    def save(self, folder: Path, variant: str | None = None, gathered: Mapping[str, Tensor] | None = None) -> None:
        with quiet_transformers():
            weights = merged_weights(self.model) | {**(gathered or {})}
            # One file can be replaced atomically.
            self.model.save_pretrained(folder, state_dict=weights, variant=variant, max_shard_size=1 << 60)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold `MODEL_IO_LOCK`, and disable transformers' progress bars and warnings.

    Its load report lists harmless extra weights, such as BERT's pooler. Callers raise on those that matter.
    """
    with MODEL_IO_LOCK:
        from transformers.utils import logging

        logging.get_logger()  # The first call sets the default level, which is then the one to restore.
        with preserve_log_level("transformers"):
            logging.set_verbosity_error()
            previous_hook = logging.set_tqdm_hook(
                lambda factory, arguments, options: factory(*arguments, **{**options, "disable": True})
            )
            try:
                yield
            finally:
                logging.set_tqdm_hook(previous_hook)
