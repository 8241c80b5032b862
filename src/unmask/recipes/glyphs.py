"""The parts of a recipe that denoises a picture of the text."""

import logging
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from unmask.data.tokenizer import Tokenizer
from unmask.diffusion.estimating import channels
from unmask.diffusion.gaussian import GaussianProcess
from unmask.diffusion.method import GaussianMethod
from unmask.diffusion.pages import Enlarging
from unmask.diffusion.spaces import Pictures
from unmask.errors import UnmaskError
from unmask.networks.base import Network, VectorNetwork
from unmask.networks.unet import PageUNet
from unmask.objectives.base import Objective
from unmask.objectives.gaussian import GaussianDenoising
from unmask.objectives.pictures import Reading, SuperResolution
from unmask.recipes.gaussian import GaussianParts, gaussian_process, vector_transformer
from unmask.recipes.parts import Tables, context_of, positions
from unmask.recipes.schema import Recipe
from unmask.recipes.sections import DENOISER, ENLARGER, READER
from unmask.sampling.pictures import PictureSampler

log = logging.getLogger(__name__)

RUINOUS_MISSING_SHARE, NAMED_CHARACTERS = 0.1, 12


@dataclass(frozen=True, kw_only=True)
class GlyphParts(GaussianParts):
    reader: VectorNetwork
    reading: GaussianProcess
    enlarging: Enlarging | None

    def sampler(self, device: torch.device) -> PictureSampler:
        shared = self.denoiser, self.process, self.tokenizer, self.context, device
        return PictureSampler(*shared, reader=self.reader, reading=self.reading, enlarging=self.enlarging)

    def _helping(self, name: str, network: Network, denoising: GaussianDenoising) -> Objective:
        if self.enlarging and name == ENLARGER:
            return SuperResolution(self.enlarging, denoising)
        return Reading(self.reader, self.reading, denoising)


def glyph_tables(font: str | None, tokenizer: Tokenizer, counts: Tensor) -> Tables:
    """The pictures of the tokens, after reporting the characters of the training text that the font lacks."""
    from unmask.diffusion.glyphs import draw_tokens, missing_characters

    pictures, missing, tokens = draw_tokens(tokenizer, font), Counter[str](), 0
    for characters, count in zip(missing_characters(tokenizer, font), counts.tolist(), strict=True):
        missing.update(dict.fromkeys(characters if count else (), count))
        tokens += count * bool(characters)
    if missing:
        named = " ".join(f"{one} (U+{ord(one):04X})" for one, _ in missing.most_common(NAMED_CHARACTERS))
        report = (
            f"The font cannot draw {len(missing):,} of the text's characters, in {tokens / counts.sum():.2%} of its "
            f"tokens, so they will all look alike: {named}. Give another with --set space.font=FILE."
        )
        if tokens > RUINOUS_MISSING_SHARE * counts.sum():
            raise UnmaskError(report)
        log.warning(report)
    return {"pictures": pictures}


def glyph_parts(recipe: Recipe, tokenizer: Tokenizer, **shared: Any) -> GlyphParts:
    def unet(name: str, process: GaussianProcess) -> PageUNet:
        config, sizes = recipe.networks[name], (process.space.width, context_of(recipe) + 2, positions(recipe, name))
        return PageUNet(config, tokenizer.size * bool(config.conditioning), *sizes, process.mask, channels(process))

    fine = Pictures(shared["tables"]["pictures"])
    space = fine.coarse() if recipe.space.cascade else fine
    process, enlarging = gaussian_process(recipe, tokenizer, space), None
    reading = replace(process, space=fine, method=GaussianMethod())
    denoiser, reader = unet(DENOISER, process), vector_transformer(recipe, tokenizer, READER, reading)
    # So that the pictures go to the networks' device.
    denoiser.add_module("space", space)
    reader.add_module("space", fine)
    helpers: dict[str, Network] = {READER: reader}
    if recipe.space.cascade:
        second = replace(process, space=fine, method=process.method.model_copy(update={"self_conditioning": "coin"}))
        enlarging = Enlarging(unet(ENLARGER, second), second, space)
        helpers[ENLARGER] = enlarging.network
    return GlyphParts(
        recipe=recipe, tokenizer=tokenizer, denoiser=denoiser, process=process, helpers=helpers, reader=reader,
        reading=reading, enlarging=enlarging, **shared,
    )  # fmt: skip
