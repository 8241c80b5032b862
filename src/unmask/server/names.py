"""Public names for the model and the classifier. Clients never see the server's paths."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def get_public_name(location: str | os.PathLike[str]) -> str:
    """Return a hub id unchanged, and the last component of a path."""
    if isinstance(location, str) and HUB_ID.fullmatch(location) and not Path(location).exists():
        return location
    return Path(location).resolve().name


class PathRedactor:
    """Replaces the given locations with their public names in error messages."""

    def __init__(self, locations: Iterable[str | os.PathLike[str] | None]) -> None:
        self.names: dict[str, str] = {}
        for location in filter(None, locations):
            name = get_public_name(location)
            if name != os.fspath(location):
                spellings = (os.fspath(location), str(Path(location)), str(Path(location).resolve()))
                self.names |= {spelling: name for spelling in spellings if len(Path(spelling).parts) > 1}

    def redact(self, message: str) -> str:
        paths = sorted((path for path in self.names if path in message), key=len, reverse=True)
        if not paths:
            return message
        # A colon after a path introduces a library's error, which may hold other paths or a truncated one.
        detail_start = message.find(": ", min(message.index(path) + len(path) for path in paths))
        if detail_start >= 0:
            message = message[:detail_start] + "."
        for path in paths:
            message = message.replace(path, self.names[path])
        return message
