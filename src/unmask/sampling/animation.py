"""A text's history as HTML that moves without scripts, or as a GIF."""

import io
import re
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from unmask.errors import UnmaskError
from unmask.output_files import validate_output_path, write_output_file
from unmask.sampling.film import Piece, Still, text_of

STILL_MILLISECONDS, LAST_MILLISECONDS = 120, 2000
# An animation holds at most about this many pieces in all, so a long text has fewer steps.
MOST_PIECES = 20_000
COLUMNS, MOST_LINES, FONT_SIZE, LINE_HEIGHT, MARGIN = 72, 60, 16, 24, 16
MASK, MASK_COLOUR = " ░░", (120, 130, 150)
STYLE = (
    "<style>.unmask{display:grid;margin:.4em 0;font-family:monospace;white-space:pre-wrap;overflow-wrap:anywhere}"
    ".unmask>*{grid-area:1/1}.unmask>.step{display:block!important;visibility:hidden;animation:unmask-on var(--time)"
    " var(--from)}.unmask>.last{animation:unmask-off var(--time)}@keyframes unmask-on{0%,to{visibility:visible}}"
    "@keyframes unmask-off{0%,to{visibility:hidden}}.unmask:active>*{animation:none}"
    "@media(prefers-reduced-motion){.unmask>*{animation:none!important}}</style>"
)


def tint(confidence: float) -> tuple[int, int, int]:
    """From orange, for doubt, to blue. Both are pale enough for black text."""
    return round(255 - 85 * confidence), round(200 + 15 * confidence), round(130 + 125 * confidence)


def _thinned(stills: Sequence[Still]) -> list[Still]:
    stride = sum(map(len, stills)) // MOST_PIECES + 1
    return list(stills[::-stride][::-1])


def _marked_up(piece: Piece) -> str:
    if piece.text is None:
        return f'<span style="color:rgb{MASK_COLOUR}">{MASK}</span>'
    # A notebook would set what lies between two dollar signs in one element as mathematics.
    text = escape(piece.text).replace("$", "<span>$</span>")
    if piece.confidence is None:
        return text
    return (
        f'<span style="color:#000;background:rgb{tint(piece.confidence)}" title="{piece.confidence:.0%}">{text}</span>'
    )


def as_html(stills: Sequence[Still]) -> str:
    """It plays once, and again on a click. Where styles are stripped, the last step shows."""
    *steps, last = ("".join(map(_marked_up, still)) for still in _thinned(stills))
    pace, opening = STILL_MILLISECONDS, '<div class="step" aria-hidden="true" style="display:none'
    layers = [f'{opening};--time:{pace}ms;--from:{number * pace}ms">{step}</div>' for number, step in enumerate(steps)]
    layers.append(f'<div class="last" style="--time:{len(steps) * pace}ms">{last}</div>')
    return f'{STYLE}<div class="unmask tex2jax_ignore mathjax_ignore">{"".join(layers)}</div>'


def validate_animation_path(path: Path, suffixes: Sequence[str] = (".gif", ".html")) -> None:
    if path.suffix.lower() not in suffixes:
        raise UnmaskError(f"Cannot save an animation as {path}. Name a {' or '.join(suffixes)} file.")
    validate_output_path(path)


def save(stills: Sequence[Still], path: Path) -> None:
    validate_animation_path(path)
    if path.suffix.lower() == ".html":
        document = f'<!doctype html><meta charset="utf-8"><title>unmask</title>{as_html(stills)}'
        write_output_file(path, document.encode())
    else:
        save_gif(_pictures(_thinned(stills)), path)


def save_gif(pictures: Sequence[Any], path: Path) -> None:
    durations = [STILL_MILLISECONDS] * (len(pictures) - 1) + [LAST_MILLISECONDS]
    buffer = io.BytesIO()
    pictures[0].save(buffer, "GIF", save_all=True, append_images=pictures[1:], duration=durations, loop=0)
    write_output_file(path, buffer.getvalue())


def _cells(still: Still) -> Iterator[tuple[int, int, str, Piece]]:
    """The line and column of each character, with lines broken between words."""
    characters = [(one, piece) for piece in still for one in (MASK if piece.text is None else piece.text.expandtabs(4))]
    line = column = 0
    for word in re.finditer(rf"\S{{1,{COLUMNS}}}|\s", "".join(one for one, _ in characters)):
        if word[0] == "\n" or column + len(word[0]) > COLUMNS + word[0].isspace():
            line, column = line + 1, 0
        for character, piece in characters[slice(*word.span())] if word[0] != "\n" else ():
            yield line, column, " " if character.isspace() else character, piece
            column += 1


def _pictures(stills: Sequence[Still]) -> list[Any]:
    import matplotlib
    from matplotlib.ft2font import FT2Font
    from PIL import Image, ImageDraw, ImageFont

    file = str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSansMono.ttf"))
    known, pages = FT2Font(file).get_charmap(), [list(_cells(still)) for still in stills]
    if unknown := [one for one in text_of(stills[-1]) if ord(one) not in known and not one.isspace()]:
        raise UnmaskError(f"The font of a GIF cannot draw {unknown[0]!r}. Save the animation as .html.")
    if (lines := 1 + max((line for page in pages for line, *_ in page), default=0)) > MOST_LINES:
        raise UnmaskError(f"A GIF holds {MOST_LINES} lines, and this text has {lines}. Save the animation as .html.")
    font, pictures = ImageFont.truetype(file, FONT_SIZE), []
    step = font.getlength("m")
    for page in pages:
        pictures.append(
            Image.new("RGB", (round(step * COLUMNS) + 2 * MARGIN, lines * LINE_HEIGHT + 2 * MARGIN), "white")
        )
        draw = ImageDraw.Draw(pictures[-1])
        for line, column, character, piece in page:
            x, y = MARGIN + column * step, MARGIN + line * LINE_HEIGHT
            if piece.confidence is not None:
                draw.rectangle((x, y, x + step, y + LINE_HEIGHT - 3), tint(piece.confidence))
            draw.text((x, y + 1), character, MASK_COLOUR if piece.text is None else "black", font)
    return pictures
