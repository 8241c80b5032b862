"""The parts of a recipe that encodes a whole text, and has a frozen pretrained model write it out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from unmask.data.canvas import Canvas
from unmask.data.tokenizer import Tokenizer
from unmask.diffusion.gaussian import GaussianNoise
from unmask.diffusion.process import CONTINUOUS
from unmask.diffusion.states import EncoderStates
from unmask.errors import UnmaskError, from_extra
from unmask.networks.base import Network
from unmask.networks.config import TransformerConfig
from unmask.networks.inference import ready_for_inference
from unmask.networks.perceptrons import Operators
from unmask.networks.pretrained.decoders import Decoder, EncoderDecoder
from unmask.networks.sentences import Bridge, SentenceAutoencoder, SentenceDecoder
from unmask.networks.states import StateDenoiser
from unmask.objectives.base import Objective
from unmask.objectives.next_token import NextToken
from unmask.objectives.sentences import Autoencoding, TellingAttributes
from unmask.objectives.states import StateDenoising
from unmask.recipes.gaussian import gaussian_schedule
from unmask.recipes.parts import Parts, positions
from unmask.recipes.schema import Recipe
from unmask.recipes.sections import BRIDGE, CLASSIFIER, DENOISER, FROZEN, Stage
from unmask.sampling.generation import Generation
from unmask.sampling.latents import SentenceSampler, StateSampler
from unmask.sampling.options import Request, Sampling
from unmask.sampling.sampler import Sampler
from unmask.text.attributes import Attributes


@dataclass(frozen=True, kw_only=True)
class StateParts(Parts):
    denoiser: StateDenoiser
    process: GaussianNoise
    space: EncoderStates

    def sampler(self, device: torch.device) -> StateSampler:
        shared: dict[str, Any] = {"tokenizer": self.tokenizer, "context": self.context, "device": device}
        return StateSampler(
            self.space.model,
            process=self.process,
            denoiser=self.denoiser,
            space=self.space,
            lengths=self.lengths,
            **shared,
        )

    def generation(self, sampler: Sampler, request: Request, options: Sampling) -> Generation:
        """The length that is drawn is the latent's. The text ends where the decoder ends it."""
        return Generation(sampler, None, self.room, request, options)

    def _objective(self, stage: Stage, chances: Tensor | None, sampler: Sampler) -> Objective:
        is_absolute = self.recipe.process.loss == "absolute"
        return StateDenoising(self.denoiser, self.space, self.process, self.times(), is_absolute)


@dataclass(frozen=True, kw_only=True)
class SentenceParts(Parts):
    denoiser: SentenceAutoencoder
    decoder: SentenceDecoder
    operators: Operators | None

    @cached_property
    def attributes(self) -> Attributes:
        return Attributes(self.recipe.labels)

    def label_tokens(self, label: object) -> list[int]:
        self.attributes.codes(str(label))
        return self.tokenizer.encode(str(label))

    def codes(self, labels: Canvas) -> Tensor:
        rows = [
            row[1 : 1 + size] for row, size in zip(labels.tokens.tolist(), labels.inner_lengths.tolist(), strict=True)
        ]
        return torch.tensor([self.attributes.codes(self.tokenizer.decode(row)) for row in rows])

    def sampler(self, device: torch.device) -> SentenceSampler:
        shared: dict[str, Any] = {"process": self.process, "tokenizer": self.tokenizer, "context": self.context}
        return SentenceSampler(
            network=self.decoder, device=device, operators=self.operators, codes=self.codes, **shared
        )

    def _objective(self, stage: Stage, chances: Tensor | None, sampler: Sampler) -> Objective:
        self.denoiser.requires_grad_(stage.network == DENOISER)
        if self.operators and stage.network == CLASSIFIER:
            return TellingAttributes(self.operators, self.denoiser, self.codes)
        decoder = (
            self.decoder if stage.network == BRIDGE else SentenceDecoder(self.denoiser, self.decoder.pretrained, None)
        )
        writing = NextToken(decoder, self.process.mask, self.room.end if self.room else None, chances)
        return Autoencoding(decoder, writing, self.recipe.gaussian.divergence)


def frozen_model(recipe: Recipe, network: Network | None) -> Decoder:
    wants_encoder = recipe.space.kind == "states"
    if not isinstance(network, Decoder) or isinstance(network, EncoderDecoder) != wants_encoder:
        kind = "an encoder-decoder such as BART" if wants_encoder else "a decoder such as GPT-2"
        raise UnmaskError(f"'{recipe.name}' starts from {kind}. To train one of its models further, use --resume.")
    network.configure(TransformerConfig(shifted=True, dropout=0))
    ready_for_inference(network.requires_grad_(False))
    return network


def latent_parts(pretrained: Network | None, recipe: Recipe, tokenizer: Tokenizer, **shared: Any) -> Parts:
    frozen, networks, size, mask = (
        frozen_model(recipe, pretrained),
        recipe.networks,
        recipe.space.width,
        tokenizer.specials.mask,
    )
    table = frozen.model.get_input_embeddings()
    process = GaussianNoise(
        gaussian_schedule(recipe), mask, recipe.process.levels or CONTINUOUS, method=recipe.gaussian
    )
    helpers: dict[str, nn.Module] = {FROZEN: frozen}
    shared |= {"recipe": recipe, "tokenizer": tokenizer, "process": process, "helpers": helpers}
    shape = networks[DENOISER], lambda: table.weight, positions(recipe, DENOISER), mask
    if isinstance(frozen, EncoderDecoder):
        space = EncoderStates(frozen, **shared["tables"])
        return StateParts(denoiser=StateDenoiser(*shape, space.size), space=space, **shared)
    autoencoder, operators = SentenceAutoencoder(*shape, size), None
    bridge = helpers[BRIDGE] = Bridge(autoencoder.head.in_features, table.embedding_dim, size, networks[BRIDGE])
    if CLASSIFIER in networks:
        from_extra("torchdiffeq", "ode", "The ODE sampler")  # its absence should not wait for the training to end
        values = [max(2, len(own)) for own in Attributes(recipe.labels).values]
        operators = helpers[CLASSIFIER] = Operators(size, values, networks[CLASSIFIER])
    decoder = SentenceDecoder(autoencoder, frozen, bridge)
    return SentenceParts(denoiser=autoencoder, decoder=decoder, operators=operators, **shared)
