"""What a model is made of, and the sampler and objectives that follow from that. This is the discrete case."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from unmask.data.tokenizer import Tokenizer
from unmask.data.values import resolve_label
from unmask.diffusion.categorical import CategoricalProcess
from unmask.diffusion.masked import MaskedProcess
from unmask.diffusion.process import Process
from unmask.diffusion.times import ImportanceTimes, Times
from unmask.networks.base import Network
from unmask.networks.cross_entropy import inclusion_chances
from unmask.networks.pretrained.decoders import Decoder
from unmask.networks.transformer import Transformer
from unmask.objectives.base import Objective
from unmask.objectives.blocks import BlockDenoising
from unmask.objectives.categorical import CategoricalDenoising
from unmask.objectives.denoising import Denoising
from unmask.objectives.distilling import Distilling
from unmask.objectives.length import LengthPrediction
from unmask.objectives.next_token import NextToken
from unmask.objectives.noising import Method, Noising
from unmask.objectives.refining import Refining
from unmask.objectives.resizing import Resizing
from unmask.objectives.teaching import BothWays
from unmask.recipes.schema import Recipe
from unmask.recipes.sections import CLASSIFIER, DENOISER, LENGTH, Stage
from unmask.sampling.generation import Generation
from unmask.sampling.lengths import LengthModel, Room
from unmask.sampling.options import Request, Sampling
from unmask.sampling.sampler import Sampler
from unmask.sampling.stock_decoder import StockDecoderGeneration, get_eos_token_ids

Tables = Mapping[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class Parts:
    """Everything that a model folder holds."""

    recipe: Recipe
    tokenizer: Tokenizer
    denoiser: Network
    lengths: LengthModel | None
    """None for a model that has not learned where texts end."""
    process: Process
    tables: Tables
    """What the process took from the training text."""
    helpers: Mapping[str, nn.Module] = field(default_factory=dict)
    """The other networks, by name."""
    card: bytes = b""
    is_stock: bool = False
    """Whether this is a Hugging Face model as it was, and not from one of our folders."""

    @property
    def context(self) -> int:
        return context_of(self.recipe)

    @property
    def networks(self) -> dict[str, nn.Module]:
        return {DENOISER: self.denoiser, **({LENGTH: self.lengths} if self.lengths else {}), **self.helpers}

    @property
    def room(self) -> Room | None:
        """None for a model that writes no end token."""
        line = self.recipe.text.room
        return Room(*line, self.context, self.tokenizer.specials.end) if line else None

    @property
    def awaits_classifier(self) -> bool:
        """A classifier's head begins with a bias of zero."""
        weights = self.helpers[CLASSIFIER].named_parameters() if CLASSIFIER in self.helpers else ()
        biases = [bias for name, bias in weights if name.endswith("head.bias")]
        return bool(biases) and not any(bias.any() for bias in biases)

    @property
    def generation_config(self) -> Any:
        """The `GenerationConfig` of an unmodified Hugging Face decoder. None for any other model."""
        if self.is_stock and isinstance(self.denoiser, Decoder):
            return self.denoiser.model.generation_config
        return None

    def label_tokens(self, label: object) -> list[int]:
        return self.tokenizer.encode(resolve_label(label, self.recipe.labels))

    def sampler(self, device: torch.device) -> Sampler:
        config = self.recipe.process
        shared = self.denoiser, self.process, self.tokenizer, self.context, device
        eos_token_ids = None
        if self.generation_config is not None:
            eos_token_ids = get_eos_token_ids(self.generation_config, self.tokenizer.size)
        return Sampler(*shared, config.draft, config.block, resizes=bool(config.resizing), eos_token_ids=eos_token_ids)

    def generation(self, sampler: Sampler, request: Request, options: Sampling) -> Generation:
        arguments = (sampler, self.lengths, self.room, request, options)
        if self.generation_config is not None:
            return StockDecoderGeneration(*arguments, self.generation_config.bos_token_id)
        return Generation(*arguments)

    def next_token(self, chances: Tensor | None = None, ends: bool = True, drafting: float = 0) -> NextToken:
        end = self.room.end if self.room and ends else None
        return NextToken(self.denoiser, self.process.mask, end, chances, self.recipe.process.draft, drafting)

    def times(self) -> Times:
        config = self.recipe.process
        if config.times == "importance":
            return ImportanceTimes()
        return Times(config.times == "stratified", config.time_power, config.earliest)

    def noising(self, chances: Tensor | None = None, ends: bool = True) -> Noising:
        config = self.recipe.process
        return self._noising(
            times=self.times(),
            chances=chances,
            room=self.room if ends and self.recipe.text.length == "end-token" else None,
            method=Method(config.loss, config.cross_entropy, config.glancing, config.self_prompting),
        )

    def _noising(self, **settings: Any) -> Noising:
        if isinstance(self.process, CategoricalProcess):
            return CategoricalDenoising(self.denoiser, self.process, **settings)
        if not isinstance(self.process, MaskedProcess):
            return Refining(self.denoiser, self.process, **settings)
        if block := self.recipe.process.block:
            return BlockDenoising(self.denoiser, self.process, block, **settings)
        if share := self.recipe.process.resizing:
            return Resizing(self.denoiser, self.process, self.tokenizer.specials, share, **settings)
        return Denoising(self.denoiser, self.process, **settings)

    def objective(self, stage: Stage, counts: Tensor, sampler: Sampler) -> Objective:
        """`counts` are those of the tokens in the training text."""
        sample, specials = self.recipe.training_for(stage).vocabulary_sample, self.tokenizer.specials
        chances = inclusion_chances(counts, sample) if sample and 2 * sample <= len(counts) else None
        if self.lengths and stage.objective == "length":
            objective: Objective = LengthPrediction(self.lengths, specials.start, specials.end)
        else:
            objective = self._objective(stage, chances, sampler)
        for part in objective.modules():
            if isinstance(part, Objective):
                part.condition_dropout = self.recipe.process.condition_dropout
        return objective

    def _objective(self, stage: Stage, chances: Tensor | None, sampler: Sampler) -> Objective:
        if stage.objective == "left-to-right":
            return self.next_token(chances, drafting=stage.drafting)
        noising = self.noising(chances)
        if stage.distilled and isinstance(self.process, MaskedProcess):
            return Distilling(self.denoiser, self.process, self.recipe.sampling, stage.distilled, room=noising.room)
        if stage.checking and isinstance(noising, Denoising):
            next_token = self.next_token(chances, drafting=stage.drafting)
            return BothWays(noising, next_token, sampler, stage.checking, stage.taught)
        return noising


def context_of(recipe: Recipe) -> int:
    assert recipe.text.context, "the context is resolved before parts are built"
    return recipe.text.context


def positions(recipe: Recipe, network: str) -> int:
    """The width of the widest row that a network is given."""
    context, reads_itself = context_of(recipe), recipe.process.self_prompting or recipe.gaussian.paragraph
    read = (recipe.text.source_context or 0) + (context + 2 if reads_itself else 0)
    return context + read + 4 if recipe.networks[network].conditioning == "joint" else max(context, read) + 2


def transformer(recipe: Recipe, tokenizer: Tokenizer, network: str, classes: int) -> Transformer:
    config = recipe.networks[network]
    return Transformer(config, tokenizer.size, classes, positions(recipe, network), tokenizer.specials.mask)
