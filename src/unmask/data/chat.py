"""Conversations, and their encoding as tokens under a chat template."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from unmask.data.tokenizer import Tokenizer

Turn = tuple[str, str]


class Conversation(str):
    """The turns before an answer. Wherever a plain source is expected, it is their transcript."""

    turns: tuple[Turn, ...]
    is_truncated = False
    """Whether earlier turns were dropped at `MAX_HISTORY_TURNS`."""

    def __new__(cls, turns: Sequence[Turn]) -> "Conversation":
        transcript = super().__new__(cls, "\n".join(f"{role.capitalize()}: {text}" for role, text in turns))
        transcript.turns = tuple(turns)
        return transcript

    def __getnewargs__(self) -> tuple[Any]:
        return (self.turns,)

    def strip(self, chars: str | None = None, /) -> str:
        return self


class ChatFormat(BaseModel, extra="forbid", frozen=True):
    """The tokens between the messages. Messages are tokenized apart from them, so they cannot forge a turn."""

    before_system: list[int]
    before_first_user: list[int]
    """Where there is no system message."""
    after: dict[str, list[int]]
    """Each role's message, up to the content of the next."""
    ending: list[int]
    """After the last message."""
    cue: int | None = None
    """A template's last token before the answer. It is not in `ending`, but stands where the start token would."""

    @classmethod
    def plain(cls, tokenizer: Tokenizer) -> "ChatFormat":
        system, user, again, answer = tokenizer.encode_batch(["System:\n", "User:\n", "\nUser:\n", "\nAssistant:\n"])
        after = {"system": again, "user": answer, "assistant": again}
        return cls(before_system=system, before_first_user=user, after=after, ending=answer)

    @classmethod
    def of_template(cls, hf_tokenizer: Any) -> "ChatFormat | None":
        """Read off a Hugging Face tokenizer's chat template, by seeing what it puts around marked messages."""

        def joins(*roles: str) -> list[list[int]]:
            messages = [{"role": role, "content": "\uf8ff"} for role in roles]
            text = hf_tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            return [hf_tokenizer.encode(part, add_special_tokens=False) for part in text.split("\uf8ff")]

        try:
            first, to_answer, to_user, cue = joins("user", "assistant", "user")
        except Exception:  # it has no template, or one that wants more than turns of text
            return None
        system, after_system = first, hf_tokenizer.encode("\n\n", add_special_tokens=False)
        with suppress(Exception):  # some templates refuse a system message
            system, after_system, _ = joins("system", "user")
        after = {"system": after_system, "user": to_answer, "assistant": to_user}
        ending, last = cue[:-1], cue[-1] if cue else None
        return cls(before_system=system, before_first_user=first, after=after, ending=ending, cue=last)

    def encode(self, sources: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
        """A plain source is one message from the user."""
        talks = [source.turns if isinstance(source, Conversation) else [("user", source)] for source in sources]
        contents = iter(tokenizer.encode_batch([text for turns in talks for _, text in turns]))
        rows = []
        for turns in talks:
            row = list(self.before_system if turns[0][0] == "system" else self.before_first_user)
            for role, _ in turns[:-1]:
                row += next(contents) + self.after[role]
            rows.append(row + next(contents) + self.ending)
        return rows
