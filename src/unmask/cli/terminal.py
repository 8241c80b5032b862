"""Everything that is shown: results on standard output; notes, progress and animation on standard error."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text

if TYPE_CHECKING:
    from unmask.sampling.results import Result
    from unmask.sampling.watching import Draft

console = Console(stderr=True, markup=False, highlight=False, emoji=False)

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
MASK = "░"
FRAME_SECONDS = 1 / 30
MOST_ANIMATED = 64


def inert(text: str) -> str:
    """Spell out control characters, so that text from data or a model cannot drive the terminal."""
    return CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def note(text: str, style: str = "") -> None:
    console.print(Text(inert(text), style), soft_wrap=True)


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record), "yellow" if record.levelno >= logging.WARNING else "")


def emit(text: str, end: str = "\n") -> None:
    print(inert(text) if sys.stdout.isatty() else text, end=end, flush=True)


def emit_json(values: dict[str, Any]) -> None:
    emit(json.dumps(values, ensure_ascii=sys.stdout.isatty()))


def emit_table(table: list[list[str]]) -> None:
    """As Markdown, with the columns lined up. The first row is the header."""
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    for row in [table[0], ["-" * width for width in widths], *table[1:]]:
        emit("| " + " | ".join(map(str.ljust, row, widths)) + " |")


def emit_results(
    make: Callable[..., Iterable["Result"]],
    as_json: bool = False,
    *,
    pause: float = 0,
    exact: bool = False,
    total: int = 1,
    originals: Sequence[str] = (),
    single_line: bool = False,
) -> None:
    """Print the `total` results of `make(watch=...)` as they come. Until then a terminal shows the sampling, or for
    many results, or those that go to a file, a progress bar.

    `pause` slows the sampling to be seen. `exact` adds no line end to a document that goes to a file or pipe.
    A terminal shows how each result differs from its input among the `originals`. `single_line` prints line breaks
    as spaces, so that output line n belongs to input n.
    """
    animated = console.is_terminal and sys.stdout.isatty() and total <= MOST_ANIMATED
    live, shown, apart = Live(console=console, transient=True, auto_refresh=False), 0.0, False

    joined_count = 0

    def watch(drafts: list["Draft"]) -> None:
        nonlocal shown
        time.sleep(pause)
        if time.monotonic() - shown >= FRAME_SECONDS:
            live.start()
            live.update(Group(*map(render, drafts)), refresh=True)
            shown = time.monotonic()

    with progress_bar("Writing", hidden=animated or total == 1) as bar:
        try:
            bar(0, f"0 of {total:,}")
            for count, result in enumerate(make(watch=watch if animated else None), 1):
                live.stop()
                if as_json:
                    emit_json(asdict(result))
                elif originals and sys.stdout.isatty():
                    Console(highlight=False).print(difference(originals[result.index], result.text), soft_wrap=True)
                elif single_line:
                    lines = result.text.splitlines()
                    if len(lines) > 1:
                        joined_count += 1
                    emit(" ".join(lines))
                else:
                    emit("\n" * apart + result.text, end="" if exact and not sys.stdout.isatty() else "\n")
                    apart = apart or "\n" in result.text  # texts of several lines need a gap between them
                bar(count / total, f"{count:,} of {total:,}")
        finally:
            live.stop()
    if joined_count:
        note(f"{joined_count:,} results have line breaks, which were printed as spaces. --json keeps them.", "yellow")


def difference(old: str, new: str) -> Text:
    """Removed words are red and added ones green, or without colours [-removed-]{+added+}."""
    before, after = (re.findall(r"\w+|\W", inert(text)) for text in (old, new))
    text, has_colour = Text(), Console().color_system is not None and not Console().no_color
    for kind, start, stop, first, last in SequenceMatcher(str.isspace, before, after).get_opcodes():
        removed, added = "".join(before[start:stop]), "".join(after[first:last])
        if kind == "equal":
            text.append(added)
        else:
            text.append(removed if has_colour or not removed else f"[-{removed}-]", "red strike")
            text.append(added if has_colour or not added else f"{{+{added}+}}", "green")
    return text


def render(draft: "Draft") -> Text:
    text = Text()
    for piece in draft:
        if piece is None:
            text.append(" " + MASK * 2 if text else MASK * 2, "dim blue")
        else:
            text.append(inert(piece if text else piece.lstrip(" ")))
    return text


@contextmanager
def progress_bar(title: str, hidden: bool = False) -> Iterator[Callable[..., None]]:
    """Yields `update(share, detail="")`. The bar shows on a terminal only."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}"),
    )
    # Results that share the terminal are printed above the bar. Those that go to a file must not pass through it.
    bar = Progress(
        *columns, console=console, transient=True, refresh_per_second=4, redirect_stdout=sys.stdout.isatty(),
        disable=hidden or not console.is_terminal,
    )  # fmt: skip
    task = bar.add_task(inert(title), total=1, detail="")

    def update(share: float, detail: str = "") -> None:
        bar.update(task, completed=share, detail=detail)
        bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
