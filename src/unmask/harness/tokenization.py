"""Tokenization and chat templates for harness requests."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from unmask.data.messages import build_prompt, merge_messages, parse_messages
from unmask.data.tokenizer import load_stock
from unmask.errors import UnmaskError, first_line
from unmask.networks.pretrained.base import Pretrained
from unmask.networks.pretrained.remote import RemoteDenoiser
from unmask.recipes.calls import is_stock_decoder
from unmask.recipes.parts import Parts

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, str]]

# A Unicode noncharacter. It is inserted into text that spells a special token, and encoded as a token boundary.
TOKEN_BOUNDARY = "\ufdd0"


class RequestTokenizer:
    """For a model that unmask trained. Its input always begins with the start token, which `encode` omits."""

    hf_tokenizer: Any = None

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.prefix_token_id = parts.tokenizer.specials.start

    def encode(self, text: str, add_special_tokens: bool | None = None) -> list[int]:
        return self.parts.tokenizer.encode(text)

    def escape_special_tokens(self, text: str) -> str:
        """Return `text` in a form from which `encode` produces no special token."""
        return text

    def is_rendered_chat(self, text: str) -> bool:
        """Whether `text` is the output of a chat template, whose special tokens `encode` must recognize."""
        return False

    def apply_chat_template(self, messages: Messages, add_generation_prompt: bool) -> str:
        if not self.parts.recipe.chat:
            raise UnmaskError("This model has no chat template. Remove --apply_chat_template.")
        if not add_generation_prompt:
            raise UnmaskError("This model cannot continue an assistant message, which the task's gen_prefix requires.")
        turns = merge_messages(parse_messages(list(messages), "chat_history"))
        conversation = build_prompt(turns, "chat_history")
        if len(conversation.turns) < len(turns):
            log.warning("Truncated a chat of %d turns to %d.", len(turns), len(conversation.turns))
        return conversation


class StockRequestTokenizer(RequestTokenizer):
    """For an unmodified Hugging Face model. It follows the harness's `hf` backend, except that only the chat template
    can produce special tokens."""

    def __init__(self, parts: Parts, network: Pretrained) -> None:
        super().__init__(parts)
        class_name = network.family.tokenizer if isinstance(network, RemoteDenoiser) else "AutoTokenizer"
        self.hf_tokenizer = load_stock(network.model.name_or_path, class_name)
        if is_stock_decoder(parts) and self.hf_tokenizer.bos_token_id is None:
            self.prefix_token_id = parts.tokenizer.specials.end
        special_tokens = [token.content for token in self.hf_tokenizer.added_tokens_decoder.values() if token.special]
        self._special_token_start = re.compile(f"(?=(?:{'|'.join(map(re.escape, special_tokens)) or '(?!)'})).", re.S)

    def encode(self, text: str, add_special_tokens: bool | None = None) -> list[int]:
        if not self.is_rendered_chat(text):
            text = self.escape_special_tokens(text)
        if add_special_tokens is None:
            has_prefix_token = text.startswith(self.hf_tokenizer.decode(self.prefix_token_id))
            add_special_tokens = is_stock_decoder(self.parts) and not has_prefix_token
        first_segment, *other_segments = text.split(TOKEN_BOUNDARY)
        token_ids: list[int] = self.hf_tokenizer.encode(
            first_segment, add_special_tokens=add_special_tokens, verbose=False
        )
        for segment in other_segments:
            token_ids += self.hf_tokenizer.encode(segment, add_special_tokens=False, verbose=False)
        return token_ids

    def escape_special_tokens(self, text: str) -> str:
        return self._special_token_start.sub(rf"\g<0>{TOKEN_BOUNDARY}", text)

    def is_rendered_chat(self, text: str) -> bool:
        return text.startswith(self._template_prefixes)

    def apply_chat_template(self, messages: Messages, add_generation_prompt: bool) -> str:
        if not self.hf_tokenizer.chat_template:
            return super().apply_chat_template(messages, add_generation_prompt)
        escaped = [{**message, "content": self.escape_special_tokens(message["content"])} for message in messages]
        try:
            return self._render_chat(escaped, add_generation_prompt)
        except TemplateError as error:
            raise UnmaskError(f"The chat template rejects the task's messages: {first_line(error)}") from None

    def _render_chat(self, messages: Messages, add_generation_prompt: bool) -> str:
        text: str = self.hf_tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )
        return text

    @cached_property
    def _template_prefixes(self) -> tuple[str, ...]:
        """The text that the template puts before the first message, without and with a system message."""
        if not self.hf_tokenizer.chat_template:
            return ()
        prefixes = []
        for roles in (["user"], ["system", "user"]):
            with suppress(TemplateError):  # Some templates reject a system message.
                text = self._render_chat([{"role": role, "content": TOKEN_BOUNDARY} for role in roles], True)
                prefixes.append(text.partition(TOKEN_BOUNDARY)[0])
        return tuple(prefixes)


def build_request_tokenizer(parts: Parts) -> RequestTokenizer:
    if parts.is_stock and isinstance(parts.denoiser, Pretrained):
        return StockRequestTokenizer(parts, parts.denoiser)
    return RequestTokenizer(parts)
