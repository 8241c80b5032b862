"""From a recipe to its process, and the tables that a process takes from the training text."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from unmask.data.tokenizer import Tokenizer
from unmask.diffusion import neighbours
from unmask.diffusion.categorical import CategoricalProcess
from unmask.diffusion.masked import MaskedProcess
from unmask.diffusion.process import CONTINUOUS, OwnGuessProcess, Process
from unmask.diffusion.schedules import SCHEDULES, Spindle, Tabulated, information_exponents, named_schedule
from unmask.diffusion.transitions import Absorbing, Nearest, Transition, Uniform
from unmask.errors import UnmaskError
from unmask.recipes.gaussian import pretrained_vectors
from unmask.recipes.glyphs import glyph_tables
from unmask.recipes.parts import Tables
from unmask.recipes.schema import Recipe
from unmask.recipes.sections import ProcessConfig

LEAST_INFORMATION = 0.05


def needs_tables(recipe: Recipe) -> bool:
    for_space = recipe.space.kind in ("glyphs", "states") or (recipe.space.kind == "frozen" and recipe.space.pretrained)
    return recipe.process.schedule == "mutual-information" or bool(recipe.process.spindle or for_space)


def fit_tables(recipe: Recipe, tokenizer: Tokenizer, counts: Tensor, text: Callable[[], Tensor]) -> Tables:
    """`counts` are those of the training tokens, and `text` gives a sample of them in order."""
    config, tables = recipe.process, {}
    if recipe.space.kind == "glyphs":
        return glyph_tables(recipe.space.font, tokenizer, counts)
    if recipe.space.kind == "frozen" and recipe.space.pretrained:
        tables["vectors"] = pretrained_vectors(recipe.space.pretrained, recipe.space.width, tokenizer)
    if config.kind == "nearest":
        if tokenizer.size > neighbours.MAX_VOCABULARY:
            raise UnmaskError(
                f"Nearest-neighbour noise takes at most {neighbours.MAX_VOCABULARY:,} tokens of vocabulary, and this "
                f"has {tokenizer.size:,}. Lower text.vocabulary, or use the recipe d3pm-uniform."
            )
        vectors = neighbours.context_vectors(text(), tokenizer.size)
        tables["neighbours"] = neighbours.nearest(vectors, config.neighbours)
    if config.schedule == "mutual-information":
        information = _transition(config, tokenizer, tables).information
        tables["exponents"] = information_exponents(partial(information, counts.double() / counts.sum()))
    if config.spindle:
        tables["information"] = -((counts + 1) / (counts + 1).sum()).log().clamp(max=-LEAST_INFORMATION)
        for word, nats in config.token_weights.items():
            spellings = tokenizer.encode(word) + tokenizer.encode(f" {word}")
            tables["information"][[token for token in spellings if tokenizer.pieces[token].strip()]] = nats
    return tables


def _transition(config: ProcessConfig, tokenizer: Tokenizer, tables: Tables) -> Transition:
    if config.kind == "masked":
        return Absorbing(tokenizer.size, tokenizer.specials.mask)
    return Nearest(tables["neighbours"]) if config.kind == "nearest" else Uniform(tokenizer.size)


def build_process(config: ProcessConfig, tokenizer: Tokenizer, tables: Tables) -> Process:
    is_solved = config.schedule == "mutual-information"
    schedule = Tabulated(tables["exponents"]) if is_solved else named_schedule(config.schedule, SCHEDULES)
    shared = schedule, tokenizer.specials.mask, config.levels or CONTINUOUS
    if config.kind == "masked":
        return MaskedProcess(*shared, Spindle(config.spindle, tables["information"]) if config.spindle else None)
    if config.kind == "own-guess":
        return OwnGuessProcess(*shared)
    return CategoricalProcess(*shared, transition=_transition(config, tokenizer, tables))
