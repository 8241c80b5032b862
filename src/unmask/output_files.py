"""Writing a single output file: atomically, and never over a file that unmask did not write.

Saved outputs look exactly like a data set, so a file cannot be recognized by its format. Each write therefore records
a digest of the path and the content in the user's cache. A file is replaced only if it is empty or has such a record.
"""

import hashlib
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path

from unmask.errors import UnmaskError


def _get_record_path(path: Path) -> Path:
    from huggingface_hub.constants import HF_ASSETS_CACHE

    return Path(HF_ASSETS_CACHE, "unmask", "outputs", hashlib.sha256(os.fsencode(path.resolve())).hexdigest())


def _compute_digest(path: Path) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def _is_replaceable(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file() and os.access(path, os.W_OK):
            return path.stat().st_size == 0 or _get_record_path(path).read_bytes() == _compute_digest(path)
    return False


def validate_output_path(path: Path) -> None:
    """Raise unless `write_output_file` may write `path`. Call it before the work that produces the content."""
    if path.is_dir() or not path.resolve().parent.is_dir() or not os.access(path.resolve().parent, os.W_OK):
        raise UnmaskError(f"Cannot write to {path}: it is a directory, or its directory is missing or read-only.")
    if path.exists() and not _is_replaceable(path):
        raise UnmaskError(
            f"{path} already exists, and is not an unchanged output of unmask. Choose another name, or delete it."
        )


def write_output_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`, which afterwards holds all of it or is unchanged."""
    validate_output_path(path)
    destination = path.resolve()
    temporary_path = destination.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if destination.exists():
            shutil.copymode(destination, temporary_path)
        temporary_path.replace(destination)
    except OSError as error:
        raise UnmaskError(f"Cannot write to {path}: {error.strerror}.") from None
    finally:
        temporary_path.unlink(missing_ok=True)
    with suppress(OSError):  # Without the record, the next write to this path is refused.
        record_path = _get_record_path(destination)
        record_path.parent.mkdir(parents=True, exist_ok=True)
        record_path.write_bytes(hashlib.sha256(content).digest())
