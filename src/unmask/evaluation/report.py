"""A report as one page that loads nothing, and its plot."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from itertools import groupby

from unmask.evaluation.curve import Point
from unmask.evaluation.suite import Figures
from unmask.evaluation.tables import TITLES, Table, curve_table, figure_table, notes

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; color: #1b1b1b }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { border-bottom: 1px solid #ddd; padding: .3rem .8rem; text-align: left; vertical-align: top }
td { white-space: pre-wrap; overflow-wrap: break-word }
img { max-width: 100% }
small { color: #555; overflow-wrap: anywhere }
"""
MARKERS = {"parallel": "o-", "left to right": "s", "drafted and checked": "D"}


def plot(curves: Mapping[str, list[Point]], headline: str) -> bytes:
    """A PNG of quality against passes, and against latency."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, cost in zip(figure.subplots(1, 2, sharey=True), ("calls", "milliseconds"), strict=True):
        for number, (system, points) in enumerate(curves.items()):
            for way, line in groupby(points, lambda point: point.way):
                costs, values = zip(*((getattr(point, cost), point.figures[headline]) for point in line), strict=True)
                axes.plot(costs, values, MARKERS[way], color=f"C{number}", label=f"{system}: {way}".replace("$", r"\$"))
        axes.set(xscale="log", xlabel=TITLES[cost], yscale="log" if "perplexity" in headline else "linear")
        axes.xaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=ScalarFormatter(), minor_formatter=NullFormatter()
        )
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel(TITLES[headline])
    figure.axes[0].legend()
    figure.savefig(image := io.BytesIO(), format="png", dpi=110)
    return image.getvalue()


def page(
    title: str,
    systems: Mapping[str, Figures],
    curves: Mapping[str, list[Point]],
    headline: str,
    samples: Mapping[str, Sequence[Mapping[str, str]]],
    remarks: Sequence[str] = (),
) -> str:
    lines = dict.fromkeys([*remarks, *(line for figures in systems.values() for line in notes(figures))])
    body = [_tag("h1", title), _table(figure_table(systems)), *(f"<div>{_tag('small', line)}</div>" for line in lines)]
    if any(curves.values()):
        image = base64.b64encode(plot(curves, headline)).decode()
        body += [
            _tag("h2", "Quality against steps and time"),
            _tag("p", "On a sample of the rows, as without -n. Passes and time are for one request alone."),
            f'<img alt="The table below, plotted" src="data:image/png;base64,{image}">',
            _table(curve_table(curves)),
        ]
    for system, rows in samples.items():
        body += [_tag("h2", f"Samples: {system}"), _table([list(rows[0]), *(list(row.values()) for row in rows)])]
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f'<meta name="viewport" content="width=device-width">{_tag("title", title)}<style>{STYLE}</style>'
    )
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n' + "\n".join(body) + "\n</body></html>\n"


def _tag(name: str, text: str) -> str:
    """All text enters the page through here."""
    return f'<{name} dir="auto">{escape(text)}</{name}>' if name != "title" else f"<title>{escape(text)}</title>"


def _table(table: Table) -> str:
    rows = ("".join(_tag("td" if number else "th", cell) for cell in row) for number, row in enumerate(table))
    return "<table>" + "\n".join(f"<tr>{row}</tr>" for row in rows) + "</table>"
