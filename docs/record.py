"""Record the frames that `unmask generate` shows as docs/generate.gif: python docs/record.py MODEL"""

import sys
import textwrap
from pathlib import Path

from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

import unmask
from unmask.cli.terminal import MASK, render

COLUMNS, LINES, LINE_HEIGHT, MARGIN = 92, 11, 22, 16
FONT = ImageFont.truetype(font_manager.findfont("DejaVu Sans Mono"), 15)


def picture(command: str, texts: list[str]) -> Image.Image:
    step = FONT.getlength(" ")
    image = Image.new("RGB", (int(COLUMNS * step) + 2 * MARGIN, LINES * LINE_HEIGHT + 2 * MARGIN), "#14171c")
    pen = ImageDraw.Draw(image)
    lines = [command] + [line for text in texts for line in ["", *textwrap.wrap(text, COLUMNS)]]
    for row, line in enumerate(lines):
        for column, character in enumerate(line):
            colour = "#5b8fd6" if character == MASK else "#e6e6e6" if row else "#8fd18f"
            pen.text((MARGIN + column * step, MARGIN + row * LINE_HEIGHT), character, colour, FONT)
    return image.quantize(16)


def main() -> None:
    command, frames = f"$ unmask generate -m {sys.argv[1]} -n 2 --seed 0", []
    unmask.load(sys.argv[1]).generate(
        n=2, seed=0, watch=lambda drafts: frames.append(picture(command, [render(draft).plain for draft in drafts]))
    )
    durations = [110] * (len(frames) - 1) + [4000]
    frames[0].save(
        Path(__file__).with_name("generate.gif"), save_all=True, append_images=frames[1:], duration=durations, loop=0
    )


if __name__ == "__main__":
    main()
