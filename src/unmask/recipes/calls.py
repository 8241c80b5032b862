"""From the options of a call to what carries it out. Whatever a model cannot honour is refused here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unmask.errors import UnmaskError
from unmask.networks.pretrained.remote import RemoteDenoiser
from unmask.recipes.faults import cannot_honour
from unmask.recipes.parts import Parts
from unmask.recipes.schema import Recipe
from unmask.recipes.sections import CLASSIFIER
from unmask.sampling.constraints import Constraints, read_constraints
from unmask.sampling.drafting import Drafter
from unmask.sampling.generation import TokenPrompt
from unmask.sampling.options import (
    CONSTRAINTS,
    PARALLEL,
    STEERING,
    STEPPING_ORDERS,
    Request,
    Sampling,
    flag,
    read_options,
    resolve_derived_options,
)
from unmask.sampling.rewards import Reward, Verdict, read_reward
from unmask.sampling.sampler import Sampler
from unmask.sampling.simplex import SimplexSampler, pushed_by
from unmask.sampling.watching import Watcher

# Blanks are short, and each pass serves several drafts.
FILL_STEPS = 16


@dataclass(frozen=True)
class Call:
    sampler: Sampler
    request: Request
    sampling: Sampling
    constraints: Constraints
    reward: Reward | None
    label: object
    """One of the model's own, if any."""

    @property
    def is_controlled(self) -> bool:
        return bool(self.constraints or self.reward)

    def drafter(self, watch: Watcher | None) -> Drafter:
        return Drafter(self.sampler, self.request, self.sampling, self.reward, watch)


def require_blanks(recipe: Recipe, purpose: str) -> None:
    """Refuse a model that cannot write into the middle of a text."""
    if recipe.space.is_latent:
        reason = "writes whole texts from a latent"
    elif recipe.process.block:
        reason = "writes in blocks and sees none of those to the right"
    elif not recipe.denoises:
        reason = "sees only to the left"
    else:
        return
    raise UnmaskError(
        f"A model of '{recipe.name}' {reason}, so it cannot {purpose}. The recipe 'masked' trains one that can."
    )


def is_stock_decoder(parts: Parts) -> bool:
    """Whether the model is an unmodified Hugging Face causal model, which was not trained with unmask's start token."""
    return parts.generation_config is not None


def build_token_prompt(parts: Parts, token_ids: Sequence[int]) -> TokenPrompt:
    """Build a prompt from `token_ids`, and prepend the start token if the model requires one and they lack it."""
    start_token_id = parts.tokenizer.specials.start
    if is_stock_decoder(parts) and token_ids:
        return TokenPrompt.from_token_ids(parts.tokenizer.decode(token_ids), token_ids[0], token_ids[1:])
    if token_ids and token_ids[0] == start_token_id:
        token_ids = token_ids[1:]
    return TokenPrompt.from_token_ids(parts.tokenizer.decode(token_ids), start_token_id, token_ids)


def _is_nothing(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)


def read_call(parts: Parts, sampler: Sampler, options: Mapping[str, Any], label: object, fills: bool = False) -> Call:
    """A call that `fills` writes into blanks."""
    recipe = parts.recipe
    provided = {name: value for name, value in resolve_derived_options(options).items() if not _is_nothing(value)}
    if "classifier" in provided and not recipe.labels and not provided.keys() & {"toward", "away"}:
        provided["toward"], label = label, None
    controls = [name for name in (*CONSTRAINTS, *STEERING) if name in provided]
    is_pushed = isinstance(sampler, SimplexSampler) and "reward" not in provided
    if drafted := [name for name in controls if not (is_pushed and name in STEERING)]:
        require_blanks(recipe, f"take {flag(drafted[0])}")
    exact = [name for name in drafted if name not in ("include", "ban")]
    if exact and recipe.process.kind != "masked":
        raise UnmaskError(f"This model's noise is {recipe.process.kind}, and {flag(exact[0])} needs masked noise.")
    defaults: dict[str, object] = {}
    if fills or drafted:
        for name in ("left_to_right", "draft", "length_beam", "select"):
            if provided.get(name, False) is not False:
                raise UnmaskError(f"{flag(name)} applies to generate only, without constraints or steering.")
        defaults["left_to_right"] = False
    if fills:
        defaults["steps"] = min(FILL_STEPS, recipe.process.levels or FILL_STEPS)
    if exact and recipe.sampling.order in STEPPING_ORDERS:
        defaults |= {"order": "random", "remask": 0.0}
    weight = provided.pop("guidance", None) if provided.keys() & STEERING else None
    request, sampling = settings(parts, provided, label, **defaults)
    if exact and sampling.order in STEPPING_ORDERS:
        raise UnmaskError(
            f"The {sampling.order} order may change a written token, so it cannot go with {flag(exact[0])}."
        )
    _check_shortcuts(recipe, sampler, sampling)
    constraints = read_constraints(parts.tokenizer, **{name: provided.get(name) for name in CONSTRAINTS})
    reward = read_reward(sampler.device, weight, **{name: provided.get(name) for name in STEERING})
    if reward and isinstance(sampler, SimplexSampler) and isinstance(reward.function, Verdict):
        sampler, reward = pushed_by(sampler, reward.function, reward.weight), None
    if reward and request.candidates == 1:
        raise UnmaskError("Steering chooses among --candidates. Ask for two or more.")
    if reward and sampling.revise:
        raise UnmaskError("--revise would undo the steering, so the two cannot go together.")
    return Call(sampler, request, sampling, constraints, reward, label)


def _check_shortcuts(recipe: Recipe, sampler: Sampler, sampling: Sampling) -> None:
    is_cached = (sampling.refresh or 1) > 1
    if not (is_cached or sampling.graphs):
        return
    name = "--refresh" if is_cached else "--graphs"
    if recipe.task != "text":
        raise UnmaskError(f"{name} is for models of plain text, not of labels or pairs.")
    if recipe.process.block or sampling.left_to_right or sampling.order in STEPPING_ORDERS:
        raise UnmaskError(f"{name} is for writing in parallel, without blocks or an order that steps through time.")
    if is_cached and sampling.graphs:
        raise UnmaskError("--graphs replays whole passes, so it cannot go with --refresh.")
    if is_cached and not sampler.network.can_refresh:
        raise UnmaskError("This network cannot keep a cache of a two-way pass, so it takes no --refresh.")
    if sampling.graphs and isinstance(sampler.network, RemoteDenoiser):
        raise UnmaskError("A model with its own code cannot be recorded, so it takes no --graphs.")
    if sampling.graphs and sampler.device.type != "cuda":
        raise UnmaskError("--graphs needs a CUDA device.")


def settings(
    parts: Parts, options: Mapping[str, Any], label: object = None, **defaults: object
) -> tuple[Request, Sampling]:
    """The options with this model's defaults filled in. One that it cannot honour is refused."""
    recipe, is_conditioned = parts.recipe, parts.recipe.task == "pairs" or label is not None
    if label is not None and not recipe.labels:
        raise UnmaskError("This model was trained without labels, so it takes no --label.")
    has_given_parts = recipe.gaussian.given != "none"
    defaults |= {} if is_conditioned or (has_given_parts and recipe.task == "text") else {"guidance": 1.0}
    options = {name: value for name, value in options.items() if name not in (*CONSTRAINTS, *STEERING)}
    request, sampling = read_options(options, recipe.sampling.model_copy(update=defaults))
    if sampling.guidance != 1 and not (is_conditioned or has_given_parts):
        raise UnmaskError("--guidance needs a --label, or a model of pairs.")
    if sampling.guidance != 1 and not (recipe.process.condition_dropout or CLASSIFIER in recipe.networks):
        raise UnmaskError("--guidance needs a model that was trained with some process.condition_dropout.")
    if is_conditioned and sampling.guidance and parts.awaits_classifier:
        raise UnmaskError("This model's training stopped before its classifier's. Finish it with --resume.")
    if sampling.left_to_right and not recipe.reads_left_to_right:
        raise UnmaskError("This model writes in parallel only, so it takes neither --left-to-right nor --draft.")
    if not sampling.left_to_right and not recipe.denoises:
        asked = next((flag(name) for name in PARALLEL if options.get(name) is not None), "--parallel")
        raise UnmaskError(f"This model writes left to right only, a token in each pass, so it takes no {asked}.")
    if reason := cannot_honour(recipe, sampling, [name for name in options if options.get(name) is not None]):
        raise UnmaskError(f"This model cannot write that way: {reason}.")
    if (sampling.draft or 0) > recipe.process.draft:
        raise UnmaskError(f"This model has learned to draft {recipe.process.draft} tokens at most.")
    if options.get("length_beam") and not (parts.lengths and recipe.task == "pairs"):
        raise UnmaskError("--length-beam needs a model of pairs that predicts its lengths.")
    if options.get("select") and (request.candidates or 1) == 1:
        raise UnmaskError("--select chooses among --candidates. Ask for two or more.")
    return request, sampling
