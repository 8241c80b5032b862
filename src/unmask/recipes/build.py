"""The one place that turns a resolved recipe into parts."""

from typing import Any

import torch
from torch import nn

from unmask.data.tokenizer import Tokenizer
from unmask.networks.base import Network
from unmask.networks.pretrained.base import Pretrained
from unmask.networks.pretrained.decoders import Decoder
from unmask.recipes.gaussian import gaussian_parts
from unmask.recipes.glyphs import glyph_parts
from unmask.recipes.latents import latent_parts
from unmask.recipes.parts import Parts, Tables, context_of, transformer
from unmask.recipes.processes import build_process
from unmask.recipes.schema import Recipe
from unmask.recipes.sections import DENOISER, LENGTH
from unmask.sampling.lengths import LengthModel


def _lengths(recipe: Recipe, tokenizer: Tokenizer) -> LengthModel:
    context, for_pairs = context_of(recipe), recipe.task == "pairs"
    reader = transformer(recipe, tokenizer, LENGTH, context + 2)
    # With nothing added, the lengths are those of the training texts.
    reader.head = nn.Linear(reader.head.in_features, (context + 2) * (1 + for_pairs))
    with torch.no_grad():
        reader.head.weight.zero_()
        reader.head.bias.zero_()
    return LengthModel(reader, context, for_pairs)


def build(
    recipe: Recipe, tokenizer: Tokenizer, pretrained: Network | None = None, tables: Tables | None = None
) -> Parts:
    """Make the recipe's networks, untrained. A `pretrained` one is the denoiser, or a latent space's frozen model."""
    lengths = _lengths(recipe, tokenizer) if LENGTH in recipe.networks else None
    shared: dict[str, Any] = {"recipe": recipe, "tokenizer": tokenizer, "lengths": lengths, "tables": tables or {}}
    if recipe.space.is_latent:
        return latent_parts(pretrained, **shared)
    if recipe.space.kind == "glyphs":
        return glyph_parts(**shared)
    if isinstance(pretrained, Pretrained):
        pretrained.configure(recipe.networks[DENOISER])
    if recipe.process.kind == "gaussian":
        return gaussian_parts(pretrained, **shared)
    if isinstance(pretrained, Decoder):
        cue = recipe.chat.cue if recipe.chat else None
        pretrained.cue = None if cue is None else (tokenizer.specials.start, cue)
    denoiser = pretrained or transformer(recipe, tokenizer, DENOISER, tokenizer.size)
    return Parts(denoiser=denoiser, process=build_process(recipe.process, tokenizer, tables or {}), **shared)
