"""Conversations in the OpenAI, ShareGPT and TRL formats, as alternating turns of text."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from unmask.data.chat import Conversation
from unmask.data.report import ReadReport
from unmask.data.values import (
    SEQUENCE_TYPES,
    NumberLiteral,
    convert_to_text,
    is_false,
    normalize_name,
    parse_list,
    validate_text,
)
from unmask.errors import UnmaskError

ROLE_ALIASES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "chatgpt", "bard", "bing", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "user"),
}
# The tags around the content of these roles, as in the Hermes and Qwen chat templates.
ROLE_TAGS = {
    "function_call": "tool_call",
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool_response"),
}
CONTENT_KEYS = ("content", "value")
TOOL_CALL_KEYS = ("tool_calls", "function_call")
# A message with 0 or false under one of these keys is context only.
WEIGHT_KEYS = ("weight", "loss", "train", "training")
KNOWN_KEYS = {"role", "from", "tool_call_id", *CONTENT_KEYS, *TOOL_CALL_KEYS, *WEIGHT_KEYS}
# The turns that precede an answer, besides the system message. The limit keeps the cost of a conversation linear.
MAX_HISTORY_TURNS = 31
TRUNCATED_CHATS = f"conversations to the system message and the last {MAX_HISTORY_TURNS} turns before the answer"


class Message(NamedTuple):
    role: str
    content: str
    is_target: bool = True
    """False for an answer that is context only."""


def is_message_list(value: Any) -> bool:
    """Whether a cell holds a message or a list of messages, and not plain text."""
    if isinstance(value, str) and not value.startswith(("[{", "[ {", "[\n")):
        return False
    items = [value] if isinstance(value, dict) else parse_list(value)
    if not items or not isinstance(items[0], Mapping):
        return False
    return not {"role", "from"}.isdisjoint(map(normalize_name, items[0]))


def parse_messages(value: Any, location: str, report: ReadReport | None = None) -> list[Message]:
    """Return the non-empty messages in a cell. `report` receives the message fields that are not used."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return []
    items = [value] if isinstance(value, dict) else parse_list(value)
    if items is None:
        raise UnmaskError(
            f"{location}: expected a list of messages, each with a role and content, and found {str(value)[:30]!r}. "
            "A column of plain text is read with --column text=NAME."
        )
    messages = (_parse_message(item, location, report) for item in items)
    return [message for message in messages if message.content]


def _parse_message(item: Any, location: str, report: ReadReport | None) -> Message:
    fields = item
    if not (isinstance(item, dict) and KNOWN_KEYS.issuperset(item)):
        fields = {normalize_name(key): value for key, value in item.items()} if isinstance(item, Mapping) else {}
        if report:
            report.add_unused_columns(f"{key} (in messages)" for key in fields if key not in KNOWN_KEYS)
    role_name = normalize_name(fields.get("role") or fields.get("from") or "")
    if not role_name or fields.keys().isdisjoint(CONTENT_KEYS + TOOL_CALL_KEYS):
        raise UnmaskError(f"{location}: each message needs a role and content.")
    if role_name not in ROLE_ALIASES:
        raise UnmaskError(f"{location}: unknown role '{role_name[:30]}'. Use system, user, assistant or tool.")
    content = _extract_content(_get_first_value(fields, CONTENT_KEYS), location).strip()
    if role_name in ROLE_TAGS and not content.startswith(f"<{ROLE_TAGS[role_name]}>"):
        content = _wrap_in_tag(ROLE_TAGS[role_name], content)
    tool_calls = _get_first_value(fields, TOOL_CALL_KEYS)
    if tool_calls is not None:
        calls = tool_calls if isinstance(tool_calls, SEQUENCE_TYPES) else [tool_calls]
        content = "\n".join([content, *(_format_tool_call(call, location) for call in calls)]).strip()
    weight = _get_first_value(fields, WEIGHT_KEYS)
    is_target = weight is None or not is_false(weight)
    return Message(ROLE_ALIASES[role_name], validate_text(content, location), is_target)


def _get_first_value(fields: Mapping[str, Any], keys: Iterable[str]) -> Any:
    for key in keys:
        if fields.get(key) is not None:
            return fields[key]
    return None


def _extract_content(content: Any, location: str) -> str:
    if isinstance(content, dict):  # A tool's result.
        return _format_json(content, location)
    if not isinstance(content, SEQUENCE_TYPES):
        return convert_to_text(content, location)
    texts = []
    for part in content:
        if isinstance(part, Mapping) and part.get("type") in (None, "text", "input_text", "output_text"):
            part = _get_first_value(part, ("text", *CONTENT_KEYS))
        if not isinstance(part, str):
            raise UnmaskError(f"{location}: the content of a message must be text, or a list of text parts.")
        texts.append(part)
    return "".join(texts)


def _wrap_in_tag(tag: str, content: str) -> str:
    return f"<{tag}>\n{content}\n</{tag}>"


def _restore_json_types(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _restore_json_types(item) for key, item in value.items()}
    if isinstance(value, SEQUENCE_TYPES):
        return [_restore_json_types(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return json.loads(value) if isinstance(value, NumberLiteral) else value


def _format_json(value: Any, location: str) -> str:
    try:
        return json.dumps(_restore_json_types(value), ensure_ascii=False, default=str)
    except (RecursionError, TypeError, ValueError):
        raise UnmaskError(f"{location}: a tool, its call or its result is not valid JSON, or is too deep.") from None


def _format_tool_call(call: Any, location: str) -> str:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise UnmaskError(f"{location}: each tool call needs the name of a function.")
    arguments = function.get("arguments")
    if isinstance(arguments, str):  # OpenAI encodes the arguments as a JSON string, and TRL as an object.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return _wrap_in_tag("tool_call", _format_json({"name": function["name"], "arguments": arguments}, location))


def format_tools(value: Any, location: str) -> str:
    """Return the part of the system message that lists the tools in a cell. It is empty if there are none."""
    tools = parse_list(value)
    if tools is None:
        content = convert_to_text(value, location).strip()
    else:
        content = "\n".join(_format_json(tool, location) for tool in tools)
    return _wrap_in_tag("tools", validate_text(content, location)) if content else ""


def merge_messages(messages: Sequence[Message]) -> list[Message]:
    """Return at most one system message, and then the user and the assistant in turn."""
    turns: list[Message] = []
    for message in messages:
        has_dialogue = bool(turns) and turns[-1].role != "system"
        if message.role == "system" and has_dialogue:
            message = message._replace(role="user")
        elif message.role == "assistant" and not has_dialogue:
            turns.append(Message("user", ""))
        turns.append(message)
    merged_messages = []
    for role, group in groupby(turns, attrgetter("role")):
        message, *following = group
        if following:
            _, contents, target_flags = zip(message, *following, strict=True)
            message = Message(role, "\n\n".join(contents), all(target_flags))
        merged_messages.append(message)
    return merged_messages


def iterate_answers(messages: Sequence[Message]) -> Iterator[tuple[Conversation, Message]]:
    """Yield each message of the assistant in merged `messages`, with the conversation before it."""
    for index, message in enumerate(messages):
        if message.role == "assistant":
            yield _slice_conversation(messages, index), message


def build_prompt(messages: Sequence[Message], location: str) -> Conversation:
    """Return the conversation to answer: `messages` up to the last one of the user."""
    messages = merge_messages(messages)
    user_indices = [index for index, message in enumerate(messages) if message.role == "user"]
    if not user_indices:
        raise UnmaskError(f"{location}: the conversation has no message from the user.")
    return _slice_conversation(messages, user_indices[-1] + 1)


def _slice_conversation(messages: Sequence[Message], stop: int) -> Conversation:
    system_count = 1 if messages[0].role == "system" else 0
    start = max(system_count, stop - MAX_HISTORY_TURNS)
    conversation = Conversation(
        [(message.role, message.content) for message in [*messages[:system_count], *messages[start:stop]]]
    )
    conversation.is_truncated = start > system_count
    return conversation
