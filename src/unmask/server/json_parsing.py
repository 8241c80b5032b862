"""Parsing request bodies. Python's parser accepts values that later code cannot handle, so they are rejected here."""

import json
import math
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from unmask.server.errors import FieldError
from unmask.server.limits import MAX_INTEGER, MAX_JSON_DEPTH, MIN_INTEGER

NOT_AN_OBJECT = "The body must be a JSON object, sent with Content-Type: application/json."
TOO_DEEP = f"JSON nesting exceeds the limit of {MAX_JSON_DEPTH} levels."
MAX_INTEGER_CHARACTERS = len(str(MAX_INTEGER))


def parse_json_body(body: bytes) -> Any:
    try:
        value = json.loads(body, parse_int=_parse_integer)
    except RecursionError:
        raise FieldError([], TOO_DEEP) from None
    except ValueError:
        raise FieldError([], NOT_AN_OBJECT) from None
    _validate_value(value, [])
    return value


def _parse_integer(digits: str) -> int:
    """Converting a long literal is slow or raises, so any out-of-range value stands in for it."""
    return int(digits) if len(digits) <= MAX_INTEGER_CHARACTERS else MAX_INTEGER + 1


def _validate_value(value: object, path: list[str | int]) -> None:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise FieldError(path, "Strings must be valid Unicode, without lone surrogates.") from None
    elif isinstance(value, int) and not MIN_INTEGER <= value <= MAX_INTEGER:
        raise FieldError(path, "Integers must fit in 64 bits.")
    elif isinstance(value, float) and not math.isfinite(value):
        raise FieldError(path, "Numbers must be finite.")
    elif isinstance(value, dict | list):
        if len(path) >= MAX_JSON_DEPTH:
            raise FieldError(path[:1], TOO_DEEP)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            path.append(key)
            if isinstance(key, str):
                _validate_value(key, path)
            _validate_value(item, path)
            path.pop()


class InvalidJsonError(HTTPException):
    """FastAPI replaces any other exception from the body parser with a generic message."""

    def __init__(self, error: FieldError) -> None:
        super().__init__(400, str(error))
        self.field = error.field


class _StrictJsonRequest(Request):
    async def json(self) -> Any:
        try:
            return parse_json_body(await self.body())
        except FieldError as error:
            raise InvalidJsonError(error) from None


class StrictJsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            return await handler(_StrictJsonRequest(request.scope, request.receive))

        return handle_request
