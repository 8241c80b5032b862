"""The record of the files, columns and rows that a reader did not use."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice

log = logging.getLogger(__name__)

MAX_LISTED_NAMES = 12
MAX_RECORDED_COLUMNS = 1000


def format_names(names: Collection[object]) -> str:
    """Join the first `MAX_LISTED_NAMES` names with commas, and count the rest."""
    listed = ", ".join(str(name)[:80] for name in islice(names, MAX_LISTED_NAMES))
    if len(names) > MAX_LISTED_NAMES:
        return f"{listed} and {len(names) - MAX_LISTED_NAMES:,} more"
    return listed


@dataclass
class ReadReport:
    """Filled in while a source is read, and complete when its rows are exhausted.

    Attributes:
        unused_files: For each reason, the files, sheets or splits that were not read.
        unused_columns: The columns that have no role, in order of appearance.
        skipped_rows: For each reason, the number of rows or answers that gave no example.
        truncated_rows: For each limit, the number of examples that were truncated to it.
        notes: Other facts about how the data was interpreted.
    """

    unused_files: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    unused_columns: list[str] = field(default_factory=list)
    skipped_rows: Counter[str] = field(default_factory=Counter)
    truncated_rows: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def add_unused_columns(self, names: Iterable[str]) -> None:
        for name in names:
            if len(self.unused_columns) < MAX_RECORDED_COLUMNS and name not in self.unused_columns:
                self.unused_columns.append(name)

    def format_lines(self) -> list[str]:
        lines = [f"Not used, {reason}: {format_names(names)}." for reason, names in self.unused_files.items()]
        if self.unused_columns:
            lines.append(f"Unused columns: {format_names(self.unused_columns)}.")
        lines += [f"Skipped {count:,} {reason}." for reason, count in self.skipped_rows.items()]
        lines += [f"Truncated {count:,} {limit}." for limit, count in self.truncated_rows.items()]
        return lines + self.notes

    def log_warnings(self, source_name: str) -> None:
        for line in self.format_lines():
            log.warning("%s: %s", source_name, line)
