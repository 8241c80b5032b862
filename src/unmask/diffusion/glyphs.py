"""Drawing tokens as pictures, and pictures as a page."""

import os
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from unmask.data.tokenizer import Tokenizer
from unmask.errors import UnmaskError, first_line

DEFAULT_FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
HEIGHT, WIDTH, FONT_SIZE, BASELINE = 12, 48, 10, 9
# The value of full ink. Blank is 0.
INK = 2.0
# Only the end of a text is blank, so white space is given marks.
MARKS = str.maketrans({" ": "▁", "\n": "↵", "\t": "→", "\r": "←"})
PAGE_LINES, ZOOM = 12, 3


def _font(file: str | None) -> ImageFont.FreeTypeFont:
    try:
        with Path(file or DEFAULT_FONT).open("rb") as stream:
            return ImageFont.truetype(stream, FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)
    except OSError as error:
        raise UnmaskError(f"Cannot read the font {file}: {error.strerror or first_line(error)}.") from None


def draw_tokens(tokenizer: Tokenizer, font_file: str | None) -> Tensor:
    """(vocabulary, HEIGHT, WIDTH) pictures. A token that is too wide for its line is squeezed."""
    font, specials = _font(font_file), tokenizer.specials
    texts = [piece.translate(MARKS) or "░" for piece in tokenizer.pieces]
    texts[specials.start], texts[specials.end] = "▶", ""
    lines = []
    for text in texts:
        line = Image.new("L", (max(WIDTH, int(font.getlength(text)) + 1), HEIGHT))
        ImageDraw.Draw(line).text((0, BASELINE), text, 255, font, "ls")
        lines.append(np.asarray(line.resize((WIDTH, HEIGHT), Image.Resampling.BOX)))
    return torch.from_numpy(np.stack(lines)) * (INK / 255)


def missing_characters(tokenizer: Tokenizer, font_file: str | None) -> list[set[str]]:
    """For each token, those of its characters that the font lacks."""
    known = set(map(chr, FT2Font(os.fspath(font_file or DEFAULT_FONT)).get_charmap())) | set(map(chr, MARKS))
    return [set(piece) - known for piece in tokenizer.pieces]


def page_pictures(pages: Sequence[Tensor]) -> list[Image.Image]:
    """Each of the `pages` is (lines, height, width). Its lines are set in columns, as in a dictionary."""
    frames = []
    for page in pages:
        lines = torch.nn.functional.pad(page, (0, 0, 0, 0, 0, -len(page) % PAGE_LINES))
        grey = 1 - torch.cat([column.flatten(0, 1) for column in lines.split(PAGE_LINES)], 1) / INK
        size = (ZOOM * WIDTH * len(lines) // PAGE_LINES, ZOOM * HEIGHT * PAGE_LINES)
        frames.append(Image.fromarray((255 * grey.clamp(0, 1)).byte().numpy()).resize(size, Image.Resampling.NEAREST))
    return frames
