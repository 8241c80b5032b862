"""The shapes of answers: OpenAI's two, our own, and errors."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from starlette.responses import Response

from unmask.server.bodies import NativeBody
from unmask.server.jobs import Choice, Drafted, Job, Settled
from unmask.server.openai_bodies import ChatBody, CompletionBody, OpenAIBody
from unmask.text.inputs import Gap

Json = dict[str, Any]

ERROR_KINDS = {401: "invalid_api_key", 404: "not_found", 413: "request_too_large", 429: "rate_limit_exceeded"}


def as_json(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, so that no text can fail to encode, or drive the terminal that shows it."""
    return Response(json.dumps(value), status, headers, "application/json")


def error_body(status: int, message: str, param: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": ERROR_KINDS.get(status)}}


def refusal(status: int, message: str, param: str | None = None) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return as_json(error_body(status, message, param), status, headers)


class Reply(ABC):
    def __init__(self, model: str, prompt_tokens: int) -> None:
        self.model, self.prompt_tokens = model, prompt_tokens

    def usage(self, choices: Sequence[Choice]) -> Json:
        given, written = self.prompt_tokens, sum(choice.tokens for choice in choices)
        return {"prompt_tokens": given, "completion_tokens": written, "total_tokens": given + written}

    @abstractmethod
    def whole(self, choices: Sequence[Choice]) -> Json: ...

    @abstractmethod
    def chunks(self, event: Settled | Drafted | list[Choice]) -> Iterator[Json]: ...


class NativeReply(Reply):
    def __init__(self, body: NativeBody, model: str, prompt_tokens: int) -> None:
        super().__init__(model, prompt_tokens)
        self.frames = body.frames

    def whole(self, choices: Sequence[Choice]) -> Json:
        results = [
            asdict(result) | ({"history": result.history} if self.frames else {})
            for choice in choices
            if (result := choice.result)
        ]
        return {"object": "results", "model": self.model, "results": results, "usage": self.usage(choices)}

    def chunks(self, event: Settled | Drafted | list[Choice]) -> Iterator[Json]:
        if isinstance(event, Drafted):
            yield {"object": "frame", "index": event.index, "pieces": event.still}
        elif isinstance(event, list):
            yield self.whole(event)


class _OpenAIReply(Reply):
    prefix: str
    kinds: tuple[str, str]
    """Of a whole answer, and of a chunk."""

    def __init__(self, body: OpenAIBody, model: str, prompt_tokens: int) -> None:
        super().__init__(model, prompt_tokens)
        self.head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        if body.service_tier:
            self.head["service_tier"] = "default"
        self.ends_with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.sent: dict[int, int] = {}

    @abstractmethod
    def content(self, index: int, text: str, is_first: bool, is_chunk: bool) -> Json: ...

    def _choice(self, index: int, text: str, finish_reason: str | None, is_chunk: bool) -> Json:
        content = self.content(index, text[self.sent.get(index, 0) :], index not in self.sent, is_chunk)
        self.sent[index] = len(text)
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def whole(self, choices: Sequence[Choice]) -> Json:
        shaped = [self._choice(index, one.text, one.finish_reason, False) for index, one in enumerate(choices)]
        return {**self.head, "object": self.kinds[0], "choices": shaped, "usage": self.usage(choices)}

    def chunks(self, event: Settled | Drafted | list[Choice]) -> Iterator[Json]:
        head = {**self.head, "object": self.kinds[1], **({"usage": None} if self.ends_with_usage else {})}
        if isinstance(event, Settled):
            yield {**head, "choices": [self._choice(event.choice, event.text, None, True)]}
        elif isinstance(event, list):
            for index, one in enumerate(event):
                if self.sent.get(index) != len(one.text):
                    yield {**head, "choices": [self._choice(index, one.text, None, True)]}
                yield {**head, "choices": [self._choice(index, one.text, one.finish_reason, True)]}
            if self.ends_with_usage:
                yield {**head, "choices": [], "usage": self.usage(event)}


class CompletionReply(_OpenAIReply):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, body: CompletionBody, job: Job, model: str, prompt_tokens: int) -> None:
        super().__init__(body, model, prompt_tokens)
        self.body = body
        self.prompts = [prompt.prefix if isinstance(prompt, Gap) else prompt for prompt in job.inputs]

    def content(self, index: int, text: str, is_first: bool, is_chunk: bool) -> Json:
        echo = self.prompts[index // (self.body.n or 1)] if self.body.echo and is_first else ""
        return {"text": echo + text}


class ChatReply(_OpenAIReply):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def content(self, index: int, text: str, is_first: bool, is_chunk: bool) -> Json:
        message = {"role": "assistant", "content": text} if is_first else {"content": text} if text else {}
        return {"delta": message} if is_chunk else {"message": message | {"refusal": None}}


def build_reply(body: NativeBody | CompletionBody | ChatBody, job: Job, model: str, prompt_tokens: int) -> Reply:
    if isinstance(body, NativeBody):
        return NativeReply(body, model, prompt_tokens)
    if isinstance(body, CompletionBody):
        return CompletionReply(body, job, model, prompt_tokens)
    return ChatReply(body, model, prompt_tokens)
