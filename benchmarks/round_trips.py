"""How much of a clean text comes back from a model's space: a latent, or a page of glyphs."""

import argparse
from difflib import SequenceMatcher
from pathlib import Path

import torch
from common import describe_machine, header, row

import unmask
from unmask.data.canvas import Canvas
from unmask.data.sources import open_source
from unmask.diffusion.estimating import Estimator
from unmask.diffusion.pages import reader_states
from unmask.recipes.glyphs import GlyphParts


@torch.no_grad()
def read_back(parts: GlyphParts, text: str) -> str:
    specials, table = parts.tokenizer.specials, parts.reading.space.table()
    tokens = torch.tensor([[specials.start, *parts.tokenizer.encode(text), specials.end]])
    page = Canvas(tokens, tokens >= 0, tokens != specials.start)
    hidden = reader_states(Estimator(parts.reader, parts.reading, page, table), table[tokens[page.free]])
    return parts.tokenizer.decode(parts.reader.head(hidden).argmax(-1)[:-1].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--count", type=int, default=500)
    arguments = parser.parse_args()
    model, texts = (
        unmask.load(arguments.model, "cpu"),
        [example.texts[0] for example in open_source(arguments.data).iterate_examples()],
    )
    texts = texts[:: max(1, len(texts) // arguments.count)][: arguments.count]
    if isinstance(model.parts, GlyphParts):
        returned = [read_back(model.parts, text) for text in texts]
    else:
        returned = [result.text for result in model.rewrite(texts, strength=0)]

    def share(units: type[list[str]] | None) -> str:
        pairs = zip(*(map(units or model.parts.tokenizer.encode, side) for side in (texts, returned)), strict=True)
        matchers = [SequenceMatcher(None, old, new, autojunk=False) for old, new in pairs]
        same = sum(block.size for matcher in matchers for block in matcher.get_matching_blocks())
        return f"{same / sum(max(len(matcher.a), len(matcher.b)) for matcher in matchers):.1%}"

    describe_machine()
    header("Recipe", "Tokens", "Characters", "Whole texts")
    row(model.recipe.name, share(None), share(list), f"{sum(map(str.__eq__, texts, returned)) / len(texts):.1%}")


if __name__ == "__main__":
    main()
