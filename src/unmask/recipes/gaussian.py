"""The parts of a recipe that adds Gaussian noise to a vector for each token."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from unmask.data.tokenizer import Tokenizer, from_stock, load_stock
from unmask.diffusion.estimating import channels
from unmask.diffusion.gaussian import GaussianProcess
from unmask.diffusion.gaussian_schedules import GAUSSIAN_SCHEDULES, Warp
from unmask.diffusion.masked import MaskedProcess
from unmask.diffusion.process import CONTINUOUS
from unmask.diffusion.schedules import Linear, Schedule, named_schedule
from unmask.diffusion.spaces import Bits, Frozen, Learned, Simplex, Space, layer_normed, on_sphere
from unmask.errors import UnmaskError
from unmask.networks.base import Network, VectorNetwork
from unmask.networks.pretrained.loading import load_network
from unmask.networks.pretrained.masked import MaskedLanguageModel
from unmask.networks.transformer import Transformer
from unmask.networks.vectors import VectorTransformer
from unmask.objectives.base import Objective
from unmask.objectives.classifying import Classifying
from unmask.objectives.denoising import Embedding
from unmask.objectives.gaussian import GaussianDenoising
from unmask.plugins import find
from unmask.recipes.parts import Parts, positions, transformer
from unmask.recipes.schema import Recipe
from unmask.recipes.sections import CLASSIFIER, DENOISER, EMBEDDER, Stage
from unmask.sampling.gaussian import GaussianSampler
from unmask.sampling.sampler import Sampler
from unmask.sampling.simplex import SimplexSampler

# A pretrained tokenizer may spell two of our tokens alike. This much of a random direction parts their vectors.
PARTING = 0.5
NORMALISED = {"learned": None, "sphere": on_sphere, "layer-norm": layer_normed}


def pretrained_vectors(name: str, width: int, tokenizer: Tokenizer) -> Tensor:
    """For each token, the mean of a model's embeddings of its text, cut to their main axes."""
    embeddings = load_network(name).model.get_input_embeddings().weight.detach()
    if width > embeddings.shape[1]:
        raise UnmaskError(f"The embeddings of '{name}' have {embeddings.shape[1]} entries. Lower space.width.")
    spellings = from_stock(load_stock(name)).encode_batch(tokenizer.pieces)
    vectors = torch.stack([embeddings[ids].mean(0) if ids else embeddings.mean(0) for ids in spellings])
    axes, _, _ = torch.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    return PARTING * torch.randn(len(vectors), width) + on_sphere(axes[:, :width].contiguous())


@dataclass(frozen=True, kw_only=True)
class GaussianParts(Parts):
    denoiser: VectorNetwork
    process: GaussianProcess

    def sampler(self, device: torch.device) -> Sampler:
        kind = SimplexSampler if isinstance(self.process.space, Simplex) else GaussianSampler
        shared = self.denoiser, self.process, self.tokenizer, self.context, device, 0, self.recipe.process.block
        classifier = self.helpers.get(CLASSIFIER)
        return kind(*shared, classifier if isinstance(classifier, VectorTransformer) else None)

    def _noising(self, **settings: Any) -> GaussianDenoising:
        block = self.recipe.process.block
        return GaussianDenoising(self.denoiser, self.process, self.tokenizer.specials, block, **settings)

    def _objective(self, stage: Stage, chances: Tensor | None, sampler: Sampler) -> Objective:
        network, denoising = self.networks[stage.network], self.noising(chances)
        assert isinstance(network, Network) and isinstance(denoising, GaussianDenoising)
        return denoising if stage.network == DENOISER else self._helping(stage.network, network, denoising)

    def _helping(self, name: str, network: Network, denoising: GaussianDenoising) -> Objective:
        """The objective of another network than the denoiser."""
        if isinstance(network, VectorTransformer):
            return Classifying(network, denoising)
        return Embedding(network, MaskedProcess(Linear(), self.process.mask), chances=denoising.chances)


def gaussian_schedule(recipe: Recipe) -> Schedule:
    return named_schedule(recipe.process.schedule, GAUSSIAN_SCHEDULES)


def gaussian_process(recipe: Recipe, tokenizer: Tokenizer, space: Space) -> GaussianProcess:
    method, schedule = recipe.gaussian, gaussian_schedule(recipe)
    curves = {"none": 0, "shared": 1, "positions": (recipe.text.context or 0) + 2}[method.warp]
    warp, levels = Warp(schedule, curves) if curves else None, recipe.process.levels or CONTINUOUS
    return GaussianProcess(schedule, tokenizer.specials.mask, levels, space=space, warp=warp, method=method)


def vector_transformer(recipe: Recipe, tokenizer: Tokenizer, name: str, process: GaussianProcess) -> VectorTransformer:
    config, gives_tokens = recipe.networks[name], name != DENOISER or process.method.gives_logits
    vocabulary = tokenizer.size if gives_tokens or config.conditioning in ("prefix", "joint", "cross") else 0
    classes = tokenizer.size if gives_tokens else process.space.width
    return VectorTransformer(config, vocabulary, classes, positions(recipe, name), process.mask, channels(process))


def _space(recipe: Recipe, vocabulary: int, vectors: Tensor | None, embedder: Transformer | None) -> Space:
    kind, width = recipe.space.kind, recipe.space.width
    if embedder:
        return Frozen(lambda: embedder.embedding.weight)
    if vectors is not None:
        return Frozen(lambda: vectors)
    if kind == "bits":
        return Bits(vocabulary)
    if kind in NORMALISED:
        return Learned(vocabulary, width, NORMALISED[kind])
    outside: Space = find("space", kind)(vocabulary, width)
    return outside


def _pretrained_simplex(network: Network, recipe: Recipe, tokenizer: Tokenizer, **shared: Any) -> GaussianParts:
    head = network.head
    if not (isinstance(network, MaskedLanguageModel) and isinstance(head, nn.Linear) and head.bias is not None):
        raise UnmaskError("The simplex starts from a masked language model with a plain head, such as RoBERTa.")
    network.mask, table = tokenizer.specials.mask, network.model.get_input_embeddings()
    process = gaussian_process(recipe, tokenizer, Simplex(tokenizer.size, table.embedding_dim, lambda: table.weight))
    return GaussianParts(recipe=recipe, tokenizer=tokenizer, denoiser=network, process=process, **shared)


def gaussian_parts(pretrained: Network | None, recipe: Recipe, tokenizer: Tokenizer, **shared: Any) -> GaussianParts:
    if pretrained:
        return _pretrained_simplex(pretrained, recipe, tokenizer, **shared)
    embedder = transformer(recipe, tokenizer, EMBEDDER, tokenizer.size) if EMBEDDER in recipe.networks else None
    if recipe.space.kind == "simplex":
        width = recipe.networks[DENOISER].width or 0
        space: Space = Simplex(tokenizer.size, width, lambda: layer_normed(denoiser.embedding.weight))
    else:
        space = _space(recipe, tokenizer.size, shared["tables"].get("vectors"), embedder)
    process, helpers = gaussian_process(recipe, tokenizer, space), {EMBEDDER: embedder} if embedder else {}
    denoiser = vector_transformer(recipe, tokenizer, DENOISER, process)
    # The space and the warp are trained and saved with the denoiser.
    denoiser.add_module("space", space)
    denoiser.add_module("warp", process.warp)
    if CLASSIFIER in recipe.networks:
        helpers[CLASSIFIER] = vector_transformer(recipe, tokenizer, CLASSIFIER, process)
        nn.init.zeros_(helpers[CLASSIFIER].head.bias)
    return GaussianParts(
        recipe=recipe, tokenizer=tokenizer, denoiser=denoiser, process=process, helpers=helpers, **shared
    )
