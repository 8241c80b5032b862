"""Atomic changes to several files of one directory.

Files are written to `.partial`. Renaming that to `.committed` is the commit point. The files are then moved into the
directory itself, which is never renamed, so it can be a mount point or the working directory. If the process dies
after the commit point, `resolve_file` gives readers the committed files without writing anything, and the next writer
completes the move.
"""

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from unmask.errors import UnmaskError, first_line

STAGING_DIRECTORY = ".partial"
COMMITTED_DIRECTORY = ".committed"
DELETION_LIST = ".deleted.json"
TEMPORARY_COPY = ".copy"
LOCK_FILE = ".lock"

Result = TypeVar("Result")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and exclude other writers."""
    lock = FileLock(directory / LOCK_FILE, timeout=0)
    with _report_write_errors(directory):
        try:
            lock.acquire()
        except Timeout:
            raise UnmaskError(f"Another run is writing to {directory}.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def write_files(directory: Path, deleted_names: Collection[str] = ()) -> Iterator[Path]:
    """Yield a staging directory, and commit its files to `directory` unless the block raises.

    Args:
        directory: The destination. Files that are neither staged nor in `deleted_names` are unchanged.
        deleted_names: Files to delete in the same commit. A staged file of the same name is still written.
    """
    staging_directory = directory / STAGING_DIRECTORY
    complete_commit(directory)
    try:
        with _report_write_errors(directory):
            staging_directory.mkdir(parents=True)
            yield staging_directory
        commit_files(staging_directory, directory, deleted_names)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def commit_files(source_directory: Path, directory: Path, deleted_names: Collection[str]) -> None:
    """Atomically move the files of `source_directory`, a subdirectory of `directory`, into `directory`.

    Neither may have an incomplete commit.
    """
    with _report_write_errors(directory):
        (source_directory / DELETION_LIST).write_text(json.dumps(sorted(deleted_names)), "utf-8")
        file_mode = source_directory.stat().st_mode & 0o666
        for file in source_directory.iterdir():
            file.chmod(file_mode)  # safetensors ignores the umask and writes mode 0600
            _sync_file(file)
        _sync_directory(source_directory)
        source_directory.replace(directory / COMMITTED_DIRECTORY)
        _sync_directory(directory)
    complete_commit(directory)


def has_incomplete_commit(directory: Path) -> bool:
    return (directory / COMMITTED_DIRECTORY).is_dir()


def complete_commit(directory: Path) -> None:
    """Move any committed files into `directory`, and delete uncommitted ones. Idempotent at every step."""
    shutil.rmtree(directory / STAGING_DIRECTORY, ignore_errors=True)
    if not has_incomplete_commit(directory):
        return
    committed_directory = directory / COMMITTED_DIRECTORY
    with _report_write_errors(directory):
        for name in _read_deleted_names(directory):
            (directory / name).unlink(missing_ok=True)
        _sync_directory(directory)
        (committed_directory / DELETION_LIST).unlink(missing_ok=True)
        _sync_directory(committed_directory)
        files = sorted(committed_directory.glob("[!.]*"))
        tensor_files = [file for file in files if file.suffix == ".safetensors"]
        # transformers reads config.json and model code from the directory of the weights. Small files are therefore
        # copied before the weights are moved, so that they are next to the weights in either location.
        for file in files:
            if file not in tensor_files:
                _copy_file(file, directory / file.name)
        for file in tensor_files:
            file.replace(directory / file.name)
        _sync_directory(directory)
        shutil.rmtree(committed_directory)


def delete_subdirectory(subdirectory: Path) -> None:
    """Delete `subdirectory`, if it exists, so that it is never visible with only some of its files."""
    directory = subdirectory.parent
    complete_commit(directory)
    if subdirectory.exists():
        with _report_write_errors(directory):
            subdirectory.replace(directory / STAGING_DIRECTORY)
            shutil.rmtree(directory / STAGING_DIRECTORY)


def resolve_file(directory: Path, name: str) -> Path:
    """Return the path of file `name` as of the last commit. The path does not exist if there is no such file."""
    committed_file = directory / COMMITTED_DIRECTORY / name
    if committed_file.exists() or name in _read_deleted_names(directory):
        return committed_file
    return directory / name


def read_snapshot(directory: Path, names: Collection[str], read: Callable[[], Result]) -> Result:
    """Call `read`, and repeat the call if a concurrent writer changed any of the files `names` meanwhile."""
    while True:
        versions = _get_file_versions(directory, names)
        try:
            result = read()
        except UnmaskError:
            if _get_file_versions(directory, names) == versions:
                raise
        else:
            if _get_file_versions(directory, names) == versions:
                return result
            del result  # it can be a large model


def _get_file_versions(directory: Path, names: Collection[str]) -> dict[Path, tuple[int, int] | None]:
    versions: dict[Path, tuple[int, int] | None] = {}
    for name in names:
        file = resolve_file(directory, name)
        try:
            status = file.stat()
            versions[file] = (status.st_size, status.st_mtime_ns)
        except FileNotFoundError:
            versions[file] = None
    return versions


def _read_deleted_names(directory: Path) -> list[str]:
    try:
        names = json.loads((directory / COMMITTED_DIRECTORY / DELETION_LIST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [Path(name).name for name in names]  # a downloaded directory must not name files outside itself


def _copy_file(source: Path, destination: Path) -> None:
    temporary_file = source.with_name(TEMPORARY_COPY)
    shutil.copyfile(source, temporary_file)
    _sync_file(temporary_file)
    temporary_file.replace(destination)


def _sync_file(file: Path) -> None:
    with file.open("r+b") as stream:
        os.fsync(stream.fileno())


def _sync_directory(directory: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot fsync a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _report_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise UnmaskError(f"Cannot write to {directory}: {reason}. The last completed save is intact.") from None
