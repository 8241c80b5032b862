"""Prompts that are arrays of token ids."""

from collections.abc import Sequence

from unmask.model import Model
from unmask.networks.pretrained.base import Pretrained
from unmask.server.errors import FieldError
from unmask.server.limits import MAX_PROMPT_TOKEN_IDS


def validate_token_ids(rows: Sequence[Sequence[int]], model: Model) -> None:
    """An id outside the embedding table would trigger a device-side assert on a GPU, which disables the device."""
    if sum(map(len, rows)) > MAX_PROMPT_TOKEN_IDS:
        raise FieldError("prompt", f"A request holds {MAX_PROMPT_TOKEN_IDS:,} token ids at most.")
    tokenizer = model.parts.tokenizer
    specials = tokenizer.specials
    vocabulary_size = tokenizer.size
    if isinstance(network := model.parts.denoiser, Pretrained):
        vocabulary_size = min(vocabulary_size, network.model.get_input_embeddings().num_embeddings)
    reserved_ids = {specials.mask, specials.pad} - {specials.start, specials.end}
    for token_id in sorted({token_id for row in rows for token_id in row}):
        if not 0 <= token_id < vocabulary_size:
            raise FieldError("prompt", f"Token id {token_id} is outside the vocabulary, 0 to {vocabulary_size - 1}.")
        if token_id in reserved_ids:
            raise FieldError("prompt", f"Token id {token_id} is the mask or pad token, which a prompt cannot contain.")


def decode_losslessly(token_ids: list[int], model: Model) -> str:
    """Decode a prompt for a call that takes only text, and verify that the model will receive the same ids."""
    tokenizer = model.parts.tokenizer
    text = tokenizer.decode(token_ids)
    if tokenizer.encode(text) != token_ids:
        raise FieldError("prompt", "As a source or with a suffix, token ids must be the tokenization of their text.")
    return text
