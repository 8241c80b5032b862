"""The combinations of Gaussian parts that cannot work, and the options that a recipe cannot honour."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from unmask.recipes.sections import CLASSIFIER, DENOISER, EMBEDDER
from unmask.sampling.options import FILTERS, GAUSSIAN, REVEALING, Sampling, flag

if TYPE_CHECKING:
    from unmask.recipes.schema import Recipe


# For the spaces that take only a few of the settings: those of [space], of [gaussian], and their own stages.
OWN_SETTINGS: dict[str, tuple[set[str], set[str], set[str]]] = {
    "states": ({"width", "pretrained", "tokens"}, {"self_conditioning"}, set()),
    "sentence": ({"width", "pretrained"}, {"divergence"}, {"autoencode", "bridge"}),
    "glyphs": ({"font", "cascade"}, {"prediction", "head", "self_conditioning"}, {"read", "enlarge"}),
}


def _space_faults(recipe: "Recipe") -> Iterator[str]:
    space, method, denoiser = recipe.space, recipe.gaussian, recipe.networks[DENOISER]
    usual = ({"width", "pretrained"}, {*type(method).model_fields} - {"divergence"}, set[str]())
    of_space, of_method, stages = OWN_SETTINGS.get(space.kind, usual)
    for section, values, own in [("space", space, {"kind", *of_space}), ("gaussian", method, of_method)]:
        for name in values.model_dump(exclude_defaults=True, exclude=own):
            yield f"{section}.{name} does not apply to the {space.kind} space"
    objectives = {stage.objective for stage in recipe.stages}
    for name in sorted(objectives & {name for *_, own in OWN_SETTINGS.values() for name in own} - stages):
        yield f"the {space.kind} space has no '{name}' stage"
    for name in sorted(stages - objectives):
        if name != "enlarge" or space.cascade:
            yield f"the {space.kind} space needs a '{name}' stage"
    if space.kind not in OWN_SETTINGS:
        return
    conditioning = "classifier" if space.kind == "sentence" else "cross"
    if recipe.task != "text" and denoiser.conditioning != conditioning:
        yield f"the {space.kind} space needs conditioning='{conditioning}'"
    if recipe.process.block or denoiser.source_encoder or recipe.pretrained or "embed" in objectives:
        yield f"the {space.kind} space takes no blocks, source_encoder, pretrained denoiser or 'embed' stage"
    if space.is_latent and not space.pretrained:
        yield f"the {space.kind} space needs a space.pretrained model to write its text"
    if space.is_latent and (recipe.process.times == "importance" or method.self_conditioning == "two-pass"):
        yield f"the {space.kind} space takes neither importance sampling nor two-pass self-conditioning"
    if space.kind == "states" and (recipe.text.length != "predicted" or "classify" in objectives):
        yield "states are denoised at a predicted length, and take no 'classify' stage"
    if space.kind == "sentence" and (
        recipe.task == "pairs" or denoiser.attention != "causal" or objectives & {"denoise", "length"}
    ):
        yield "a sentence's latent is written out by 'causal' layers, and has no source, length or 'denoise' stage"
    if space.kind == "glyphs" and (method.gives_logits or denoiser.positions != "rotary"):
        yield "glyphs are predicted as pixels and not as tokens, by a U-Net that has positions of its own"


def gaussian_faults(recipe: "Recipe") -> Iterator[str]:
    process, space, method, networks = recipe.process, recipe.space, recipe.gaussian, recipe.networks
    denoiser, embedder, classifier = networks[DENOISER], networks.get(EMBEDDER), networks.get(CLASSIFIER)
    if process.kind != "gaussian":
        is_changed = space.model_dump(exclude_defaults=True) or method.model_dump(exclude_defaults=True)
        objectives = {stage.objective for stage in recipe.stages}
        if is_changed or objectives - {"denoise", "left-to-right", "length"} or denoiser.conditioning == "classifier":
            yield "[space], [gaussian], classifiers and the stages of a space are for process.kind='gaussian'"
        return
    yield from _space_faults(recipe)
    if space.is_latent:
        return
    if denoiser.shifted or denoiser.time != "none":
        yield "a Gaussian denoiser is not shifted, and has a time input of its own"
    if recipe.pretrained and space.kind != "simplex":
        yield "a pretrained model reads tokens, so the only space that can start from one is the simplex"
    if (space.kind == "frozen") != (bool(embedder) + bool(space.pretrained) == 1) or (embedder and space.pretrained):
        yield "a frozen space, and no other, takes its vectors from either an 'embed' stage or space.pretrained"
    if embedder and embedder.width != space.width:
        yield "the embedder's width must be the space's"
    if space.kind in ("learned", "sphere", "layer-norm") and not (
        method.rounding or method.anchor or method.prediction == "tokens"
    ):
        yield "learned embeddings collapse to one point without a rounding or anchor loss, or predicting tokens"
    if space.kind == "bits" and (method.rounding or "width" in space.model_dump(exclude_defaults=True)):
        yield "bits are fixed by the vocabulary, so they take no rounding loss and no space.width"
    if method.prior and space.kind in ("frozen", "bits"):
        yield "the prior loss shrinks learned vectors, and these are fixed. Set gaussian.prior=0"
    if method.prediction == "tokens" and (process.loss == "absolute" or method.anchor):
        yield "predicted tokens are scored by their cross-entropy, so they take no absolute or anchor loss"
    if method.head == "mixture" and method.prediction not in ("clean", "tokens"):
        yield f"a mixture is a clean vector, so predicting the {method.prediction} needs gaussian.head='linear'"
    if method.prediction == "mean" and (not process.levels or method.warp != "none"):
        yield "the posterior mean is that of one fixed step, so it needs process.levels and no warp"
    if process.schedule == "exploding" and method.warp == "none":
        yield "nearly all of the exploding schedule is pure noise, so it needs a warp"
    if method.warp != "none" and (method.clipping or process.times == "importance" or method.paragraph):
        yield "a warp chooses the times itself, so it goes with neither clipping, importance sampling nor paragraphs"
    if method.preserving and method.noise_factor == 1:
        yield "gaussian.preserving needs a noise_factor above 1"
    if method.paragraph and (method.given != "none" or recipe.task != "text" or recipe.text.length == "end-token"):
        yield "paragraphs are cut from plain text of a predicted length, with no other part given"
    if method.paragraph and denoiser.conditioning not in ("prefix", "joint", "cross"):
        yield "a paragraph is the target of the text around it, so the denoiser needs conditioning"
    if bool(classifier) != (denoiser.conditioning == "classifier"):
        yield "conditioning='classifier' and a 'classify' stage go together"
    if classifier and (classifier.conditioning, classifier.attention, classifier.shifted) != ("cross", "causal", True):
        yield "the classifier writes the condition, so it must be 'causal' and shifted, with 'cross' conditioning"
    if process.block and space.kind != "simplex":
        yield "under Gaussian noise, blocks are for the simplex"
    if space.kind == "simplex":
        own = method.model_dump(exclude_defaults=True)
        if own != {"prediction": "tokens"} or "width" in space.model_dump(exclude_defaults=True):
            yield "the simplex has an entry for each token, and takes gaussian.prediction='tokens' and no other setting"
        if classifier:
            yield "the simplex is steered by --classifier, and trains none of its own"
        if not process.block:
            yield "the simplex is as wide as the vocabulary, so it needs a process.block to keep it small"


def cannot_honour(recipe: "Recipe", sampling: Sampling, asked: Collection[str] = ()) -> str | None:
    """Why a model of this recipe cannot be sampled so, if it cannot. `asked` are the options that a user named."""
    changed = {*asked, *sampling.model_dump(exclude_defaults=True)}
    places = {"simplex": "noise on the simplex", "states": "an encoder's states", "sentence": "a sentence's latent"}
    noise = (places | {"glyphs": "glyphs"}).get(recipe.space.kind, f"{recipe.process.kind} noise")
    if foreign := [name for name in foreign_options(recipe) if name in changed]:
        return f"{flag(foreign[0])} does not apply to {noise}"
    if recipe.process.kind != "gaussian":
        return recipe.process.cannot_honour(sampling)
    if not (sampling.solver and sampling.steps) and recipe.space.kind != "sentence":
        return "Gaussian noise needs a sampling.solver and sampling.steps"
    if "score_temperature" in changed and sampling.solver != "euler":
        return "--score-temperature is for the euler solver"
    if sampling.projection == "multi-hot" and not (sampling.top_k or sampling.top_p < 1):
        return "the multi-hot projection takes the tokens within --top-p or --top-k, so it needs one of them"
    if sampling.projection == "multi-hot" and "temperature" in asked:
        return "the multi-hot projection draws no tokens, so it takes no --temperature"
    if sampling.projection == "greedy" and (drawn := [name for name in (*FILTERS, "temperature") if name in asked]):
        return f"the greedy projection draws no tokens, so it takes no {flag(drawn[0])}"
    return None


def foreign_options(recipe: "Recipe") -> tuple[str, ...]:
    """The sampling options that are for other kinds of noise."""
    if recipe.process.kind != "gaussian":
        return GAUSSIAN
    if recipe.space.kind == "simplex":
        return *REVEALING, "clamp"
    more = {"glyphs": ("clamp",), "states": ("clamp", "length_beam"), "sentence": ("steps", "length_beam", *GAUSSIAN)}
    return *REVEALING, *FILTERS, "projection", *more.get(recipe.space.kind, ())
