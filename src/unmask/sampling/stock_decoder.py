"""Generation with an unmodified Hugging Face decoder, which starts and stops as in transformers' `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from unmask.sampling.generation import Generation, Input, TokenPrompt
from unmask.sampling.slots import Slot


def get_eos_token_ids(generation_config: Any, vocabulary_size: int) -> tuple[int, ...]:
    """Return the ids in the vocabulary from `eos_token_id`, which is an id, a list of ids or None."""
    token_ids = generation_config.eos_token_id
    if isinstance(token_ids, int):
        token_ids = [token_ids]
    return tuple(token_id for token_id in token_ids or () if 0 <= token_id < vocabulary_size)


@dataclass(frozen=True)
class StockDecoderGeneration(Generation):
    bos_token_id: int | None
    """From the generation config. It stands for an empty prompt."""

    @property
    def _inner(self) -> Slot:
        return Slot.ANY_OR_END

    def _get_first_slot(self, prompt_input: Input) -> Slot | None:
        return None

    @cached_property
    def _prefix_token_ids(self) -> list[int]:
        """The special tokens that the tokenizer's post-processor prepends to a text."""
        encoding = self.sampler.tokenizer.backend.encode("a", add_special_tokens=True)
        return list(encoding.ids[: encoding.special_tokens_mask.index(0)])

    def input(self, index: int, prompt: str, source: Sequence[int] | None) -> Input:
        if not isinstance(prompt, TokenPrompt):
            token_ids = self._prefix_token_ids + self.sampler.tokenizer.encode(prompt)
            first_token_id, *other_token_ids = token_ids or [self._get_start_token_id()]
            prompt = TokenPrompt.from_token_ids(prompt, first_token_id, other_token_ids)
        return super().input(index, prompt, source)

    def _get_start_token_id(self) -> int:
        tokenizer = self.sampler.tokenizer
        if self.bos_token_id is not None and 0 <= self.bos_token_id < tokenizer.size:
            return self.bos_token_id
        return tokenizer.specials.start

    def _tokenize_prompt(self, prompt: str) -> tuple[list[int], Slot]:
        assert isinstance(prompt, TokenPrompt)
        # SentencePiece decoders remove the leading space of a text's first token.
        removes_leading_space = not prompt and self.sampler.tokenizer.drops_spaces
        return prompt.token_ids, Slot.SOLID if removes_leading_space else Slot.ANY
