"""The messages of a chat completion, and the prompt that they become."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, field_validator

from unmask.data.messages import build_prompt, merge_messages, parse_messages
from unmask.model import Model
from unmask.recipes.calls import build_token_prompt, is_stock_decoder
from unmask.server.errors import FieldError


class TextPart(BaseModel, extra="forbid"):
    type: Literal["text"]
    text: str
    cache_control: dict[str, Any] | None = None
    prompt_cache_breakpoint: dict[str, Any] | None = None


class Message(BaseModel, extra="allow"):
    """Extra fields may be null or empty, as they are in a response's message that a client sends back."""

    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _wrap_text(cls, content: object) -> object:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content or ())


def validate_messages(messages: Sequence[Message]) -> None:
    for index, message in enumerate(messages):
        for name, value in (message.model_extra or {}).items():
            if value not in (None, []):
                raise FieldError(["messages", index, name], "This field is not supported.")
        if message.content is None:
            raise FieldError(["messages", index, "content"], "This field is required.")
    dialogue = [(index, message) for index, message in enumerate(messages) if message.role in ("user", "assistant")]
    if not dialogue:
        raise FieldError("messages", "The conversation has no message from the user.")
    last_index, last_message = dialogue[-1]
    if last_message.role == "assistant":
        raise FieldError(
            ["messages", last_index], "A trailing assistant message is not supported. End with a user message."
        )
    if not last_message.text.strip():
        raise FieldError(["messages", last_index, "content"], "The last user message is empty.")


def build_chat_prompt(messages: Sequence[Message], model: Model) -> tuple[str, bool]:
    """Return the model's input, and whether it omits any of `messages`."""
    validate_messages(messages)
    turns = merge_messages(
        parse_messages([{"role": message.role, "content": message.text} for message in messages], "messages")
    )
    conversation = build_prompt(turns, "messages")
    is_truncated = conversation.is_truncated
    if model.recipe.chat:
        return conversation, is_truncated
    if is_stock_decoder(model.parts) and (chat := model.recipe.text.chat):
        [token_ids] = chat.encode([conversation], model.parts.tokenizer)
        if chat.cue is not None:
            token_ids.append(chat.cue)
        return build_token_prompt(model.parts, token_ids), is_truncated
    last_user_text = turns[-1].content
    return last_user_text, len(turns) > 1
