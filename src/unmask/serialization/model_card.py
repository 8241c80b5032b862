"""Reading a model card: its base model, and the checksum that shows whether a user has edited it."""

import hashlib
import re
from pathlib import Path

from unmask.serialization.model_directory import CARD
from unmask.serialization.transaction import resolve_file

CHECKSUM_PREFIX = "<!-- Training rewrites this card unless it has been edited. "
BASE_MODEL_LINE = re.compile(rb'^base_model: "?([\w./-]+)', re.MULTILINE)


def append_checksum(body: str) -> bytes:
    checksum = hashlib.sha256(body.encode()).hexdigest()[:12]
    return f"{body}{CHECKSUM_PREFIX}{checksum} -->\n".encode()


def is_generated_card(card: bytes) -> bool:
    body = card.decode(errors="replace").rpartition(CHECKSUM_PREFIX)[0]
    return card == append_checksum(body)


def has_edited_card(directory: Path) -> bool:
    file = resolve_file(directory, CARD)
    return file.exists() and not is_generated_card(file.read_bytes())


def get_base_model(card: bytes) -> str | None:
    match = BASE_MODEL_LINE.search(card)
    return match[1].decode() if match else None
