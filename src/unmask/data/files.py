"""Opening a file, compressed or not, as bytes, text or lines."""

import io
import json
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import BinaryIO, TextIO, cast

from fsspec.compression import compr
from fsspec.utils import infer_compression

from unmask.data.values import MAX_TEXT_CHARACTERS
from unmask.errors import UnmaskError, first_line

BLOCK_SIZE = 1 << 16
ENCODINGS_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")


def is_hidden(path: PurePath) -> bool:
    """Whether `path` is or lies in a dot file, macOS archive metadata or a Microsoft Office lock file."""
    return any(part.startswith((".", "__MACOSX", "~$")) for part in path.parts)


def list_archive_members(archive: zipfile.ZipFile) -> list[str]:
    return [name for name in archive.namelist() if not name.endswith("/") and not is_hidden(PurePath(name))]


def get_file_format(path: Path) -> str:
    """Return the extension under any compression: "csv" for `Reviews.CSV.gz`."""
    compression = infer_compression(path.name)
    if compression == "zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            path = Path(next(iter(list_archive_members(archive)), ""))
    elif compression:
        path = path.with_suffix("")
    return path.suffix.lower().removeprefix(".")


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for reading, and decompress it as its extension says."""
    compression = infer_compression(path.name)
    try:
        with path.open("rb") as file:
            if compression == "zip":
                yield _open_only_member(zipfile.ZipFile(file), path)
            else:
                yield compr[compression](file, mode="rb")
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UnmaskError(f"Cannot read {path}: {getattr(error, 'strerror', None) or first_line(error)}.") from None


def _open_only_member(archive: zipfile.ZipFile, path: Path) -> BinaryIO:
    members = list_archive_members(archive)
    if len(members) != 1:
        raise UnmaskError(f"{path} holds {len(members)} files, not one. Unpack it and pass a file or the directory.")
    try:
        return cast(BinaryIO, archive.open(members[0]))
    except RuntimeError as error:  # The member is encrypted, or its compression method is not supported.
        raise UnmaskError(f"Cannot read {path}: {first_line(error)}.") from None


@contextmanager
def open_text(path: Path, encoding: str | None = None, newline: str | None = None) -> Iterator[TextIO]:
    """Open `path` as text. A legacy encoding is never guessed, since a wrong guess corrupts text without an error.

    Args:
        path: The file.
        encoding: The encoding of a file with no byte-order mark. The default is Unicode.
        newline: As for the built-in `open`.
    """
    with open_bytes(path) as stream:
        head = stream.read(BLOCK_SIZE)
        stream.seek(0)
        unicode_encoding = json.detect_encoding(head)
        if encoding is None or unicode_encoding in ENCODINGS_WITH_BYTE_ORDER_MARK:
            encoding = unicode_encoding
        try:
            text_stream = io.TextIOWrapper(stream, encoding, newline=newline)
        except LookupError:
            raise UnmaskError(f"Unknown --encoding '{encoding[:40]}'. Try cp1252, latin2 or shift_jis.") from None
        try:
            # Scraped text may hold a stray NUL.
            if head.decode(encoding, "replace").count("\0") > max(1, len(head) / 1000):
                raise UnmaskError(f"{path} is a binary file, not text: it holds NUL bytes.")
            yield text_stream
        except UnicodeDecodeError as error:
            offset = stream.tell() - len(error.object) + error.start
            raise UnmaskError(
                f"{path} is binary or is not {encoding} text: byte 0x{error.object[error.start]:02X} at offset "
                f"{offset:,} is invalid. Correct it, or give the file's --encoding, such as cp1252 for Windows-1252."
            ) from None
        except UnicodeError as error:
            raise UnmaskError(f"{path} does not decode with --encoding {encoding}: {first_line(error)}.") from None


def read_text(path: Path, encoding: str | None = None, newline: str | None = None, *, max_length: int) -> str:
    """Return the whole of `path`, unless it has more than `max_length` characters."""
    blocks = []
    length = 0
    with open_text(path, encoding, newline) as stream:
        while block := stream.read(BLOCK_SIZE):
            blocks.append(block)
            length += len(block)
            if length > max_length:
                raise UnmaskError(f"{path} exceeds the limit of {max_length:,} characters for a file read as a whole.")
    return "".join(blocks)


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines of `path` without their terminators.

    A carriage return ends a line only in a file where most lines end with one. Elsewhere it becomes a space, so that
    line numbers agree with those of `wc -l` and of a parallel file.
    """
    with open_text(path, encoding, newline="") as stream:
        head = stream.read(BLOCK_SIZE)
    uses_carriage_returns = head.count("\r") - head.count("\r\n") > head.count("\n")
    with open_text(path, encoding, newline=None if uses_carriage_returns else "\n") as stream:
        for line_number, line in enumerate(iter(partial(stream.readline, MAX_TEXT_CHARACTERS + 2), ""), 1):
            line = line.rstrip("\r\n")
            if len(line) > MAX_TEXT_CHARACTERS:
                raise UnmaskError(
                    f"{path}, line {line_number}: the line exceeds the limit of {MAX_TEXT_CHARACTERS:,} characters. "
                    "Split it, or read plain text with --layout running."
                )
            # Concatenated files have a byte-order mark at the start of each part.
            yield line.replace("\r", " ").removeprefix("\ufeff")
