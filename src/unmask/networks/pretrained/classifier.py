"""A Hugging Face text classifier."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from unmask.data.text_encoder import HuggingFaceTextEncoder
from unmask.networks.hardware import mixed_precision
from unmask.networks.pretrained.loading import load_for_inference
from unmask.networks.pretrained.truncation import TruncationReporter

BATCH_SIZE = 32
MAX_LENGTH = 512


class TextClassifier:
    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.model, self.tokenizer = load_for_inference(
            name, "AutoModelForSequenceClassification", "classifier", device
        )
        self.model.requires_grad_(False)
        self._text_encoder = HuggingFaceTextEncoder(self.tokenizer)
        config = self.model.config
        self.labels: list[str] = [label for _, label in sorted(config.id2label.items())]
        self.is_multi_label: bool = config.problem_type == "multi_label_classification" or len(self.labels) == 1
        self.max_length: int = min(MAX_LENGTH, self.tokenizer.model_max_length)

    def create_truncation_reporter(self) -> TruncationReporter:
        return TruncationReporter("classifier", self.max_length)

    @torch.no_grad()
    def compute_logits(
        self, texts: Sequence[str], truncation_reporter: TruncationReporter, use_mixed_precision: bool = True
    ) -> Tensor:
        """Return float32 logits [text_count, label_count] on the CPU. Texts are truncated to `max_length` tokens."""
        device = self.model.device
        sorted_indices = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        batch_size = BATCH_SIZE if self.tokenizer.pad_token else 1
        logits = torch.zeros(len(texts), len(self.labels))
        for start in reversed(range(0, len(texts), batch_size)):  # The warning then names the longest text.
            indices = sorted_indices[start : start + batch_size]
            batch_texts = [texts[index] or " " for index in indices]
            inputs = self._text_encoder.build_model_inputs(batch_texts, self.max_length)
            if inputs["input_ids"].shape[1] == self.max_length:
                truncation_reporter.check_lengths(self._count_tokens(batch_texts))
            with mixed_precision(device) if use_mixed_precision else nullcontext():
                logits[indices] = self.model(**inputs.to(device)).logits.float().cpu()
        return logits

    def _count_tokens(self, texts: Sequence[str]) -> list[int]:
        special_token_count = self.tokenizer.num_special_tokens_to_add()
        return [len(token_ids) + special_token_count for token_ids in self._text_encoder.encode_batch(texts)]


def load_classifier(name: str, device: torch.device) -> TextClassifier:
    """The last one is kept for the next call, unless its folder has changed."""
    return _kept(name, device, max((file.stat().st_mtime_ns for file in Path(name).glob("*")), default=0))


@lru_cache(maxsize=1)
def _kept(name: str, device: torch.device, changed: int) -> TextClassifier:
    return TextClassifier(name, device)
