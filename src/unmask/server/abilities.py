"""What the playground may offer for a model. The library is asked, so the two cannot disagree."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from unmask.errors import UnmaskError
from unmask.model import Model
from unmask.networks.inference import is_rounded
from unmask.networks.pretrained.classifier import load_classifier
from unmask.sampling.options import Order
from unmask.server.names import get_public_name

TRIALS: dict[str, Any] = {"length": 4, "steps": 4, "temperature": 0.5, "top_p": 0.5, "candidates": 2, "guidance": 2}
TRIALS |= {"include": "a", "ban": "a", "pattern": "a", "strength": 0.5, "keep": "a"}
TEXTS = {"generate": "", "fill": "___", "rewrite": "a"}


def _takes(call: Callable[..., object], **options: Any) -> bool:
    """The calls check their options at once, and write nothing until they are iterated."""
    try:
        call(**options)
    except UnmaskError:
        return False
    return True


def abilities(model: Model, name: str, classifier: str | None) -> dict[str, Any]:
    is_pairs, verbs = model.recipe.task == "pairs", {}
    for verb, text in TEXTS.items():
        given: dict[str, Any] = {"source": "a"} if is_pairs and verb != "generate" else {}
        given |= {"label": model.labels[0]} if model.labels else {}
        if _takes(call := partial(getattr(model, f"iter_{verb}"), text, **given)):
            verbs[verb] = {
                "options": [option for option, value in TRIALS.items() if _takes(call, **{option: value})],
                "orders": [order for order in get_args(Order) if _takes(call, order=order)],
            }
            if classifier and _takes(
                call, classifier=classifier, toward=load_classifier(classifier, model.device).labels[0]
            ):
                verbs[verb]["options"].append("steer")
    steering = load_classifier(classifier, model.device).labels if classifier else []
    return {
        "name": name,
        "int8": is_rounded(model.parts.denoiser),
        "recipe": model.recipe.name,
        "task": model.recipe.task,
        "context": model.parts.context,
        "labels": model.labels,
        "classifier": classifier and {"name": get_public_name(classifier), "labels": steering},
        "verbs": verbs,
    }
