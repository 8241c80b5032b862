"""Errors that identify a field of the request."""

from collections.abc import Sequence

from unmask.errors import UnmaskError

FieldPath = Sequence[str | int]

MAX_KEY_LENGTH = 40
MAX_PATH_DEPTH = 6


class FieldError(UnmaskError):
    """`field` is the top-level field, which the response gives as `param`."""

    def __init__(self, path: str | FieldPath, reason: str) -> None:
        if isinstance(path, str):
            path = [path]
        # A key can hold lone surrogates, which strict JSON parsers reject even when escaped.
        keys = [str(key)[:MAX_KEY_LENGTH].encode(errors="backslashreplace").decode() for key in path[:MAX_PATH_DEPTH]]
        super().__init__(f"{'.'.join(keys)}: {reason}" if keys else reason)
        self.field = keys[0] if keys else None
