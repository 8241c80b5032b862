"""Parallel files: one source on each line of a file, and its references on the same line of others."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from unmask.data.context import Rows
from unmask.data.files import get_file_format, read_lines
from unmask.data.tables import READERS
from unmask.errors import UnmaskError

FilePath = str | os.PathLike[str]
TargetFiles = FilePath | Sequence[FilePath] | None

# The part of a file name that tells the sides apart: a language code, or a word for a side, with a reference's number.
SIDE_MARKER = re.compile(
    r"(?<![^._-])(?:(?!gz|xz|md|aa)[a-z]{2}|(?<=\.)(?!txt|rst|zip|pos|neg)[a-z]{3}"
    r"|src|tgt|trg|source|target|orig|simp|complex|simple|input|output|refs?|article|title|summary)(?:[._-]?\d+)?(?![^._-])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ParallelFiles:
    source: Path
    targets: tuple[Path, ...]

    def __str__(self) -> str:
        return str(self.source)


def attach_target_files(data: Any, target_file: TargetFiles) -> Any:
    """Return `data` and its `--target-file` options as one value for `open_source`."""
    if not target_file:
        return data
    if not isinstance(data, str | os.PathLike):
        raise UnmaskError("With --target-file, DATA is a file with one source on each line.")
    targets = [target_file] if isinstance(target_file, str | os.PathLike) else target_file
    return ParallelFiles(Path(data), tuple(map(Path, targets)))


def parse_parallel_files(data: Any) -> Any:
    """Return `SOURCE,TARGET[,TARGET...]` or a tuple of paths as `ParallelFiles`, and anything else unchanged."""
    if isinstance(data, str) and "," in data and not os.path.exists(data):  # noqa: PTH110 - Path raises on long names
        names: Sequence[Any] = data.split(",")
    elif isinstance(data, tuple) and len(data) > 1 and all(isinstance(name, str | os.PathLike) for name in data):
        names = data
    else:
        return data
    if not os.path.isfile(names[0]):  # noqa: PTH113 - Path raises on long names
        return data
    return attach_target_files(names[0], names[1:])


def list_paths(data: Any) -> list[Path]:
    """Return the files or directories that `data` names."""
    data = parse_parallel_files(data)
    if isinstance(data, ParallelFiles):
        return [data.source, *data.targets]
    return [Path(data)] if isinstance(data, str | os.PathLike) else []


def count_lines(path: Path, encoding: str | None) -> int:
    """Return the number of the last line that is not empty."""
    return max((number for number, line in enumerate(read_lines(path, encoding), 1) if line.strip()), default=0)


def read_parallel_files(files: ParallelFiles, encoding: str | None) -> Rows:
    paths = list_paths(files)
    for path in paths:
        if get_file_format(path) in READERS:
            raise UnmaskError(f"{path} is a table. Parallel files, as for --target-file, have one text on each line.")
    all_lines = zip_longest(*(read_lines(path, encoding) for path in paths))
    for line_number, lines in enumerate(all_lines, 1):
        if None in lines and any(line and line.strip() for line in lines):
            short_path = paths[lines.index(None)]
            long_path = next(path for path, line in zip(paths, lines, strict=True) if line and line.strip())
            raise UnmaskError(
                f"{long_path} has {count_lines(long_path, encoding):,} lines and {short_path} has "
                f"{line_number - 1:,}. Parallel files need the same number of lines."
            )
        location = f"{files.source}, line {line_number}"
        if len(files.targets) == 1:
            yield location, {"source": lines[0], "target": lines[1]}
        else:
            yield location, {"source": lines[0], "references": lines[1:]}


def find_parallel_files(paths: Sequence[Path], encoding: str | None) -> list[Path]:
    """Return one set of parallel files if `paths` consist of such sets, or else an empty list.

    The files of a set have the same number of lines, and names that differ only in `SIDE_MARKER`.
    """
    groups = defaultdict(list)
    for path in paths:
        groups[path.parent, SIDE_MARKER.sub("", path.name)].append(path)
    if not groups or any(len(group) < 2 for group in groups.values()):
        return []
    first_group = next(iter(groups.values()))
    if len({re.sub(r"\d", "", path.name) for path in first_group}) == 1:  # Numbered shards.
        return []
    line_counts = {count_lines(path, encoding) for path in first_group}
    return first_group if len(line_counts) == 1 and min(line_counts) > 1 else []
