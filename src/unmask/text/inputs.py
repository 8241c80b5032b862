"""The texts and conversations that a program hands to a model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from unmask.data.messages import build_prompt, parse_messages
from unmask.data.values import validate_text
from unmask.errors import UnmaskError
from unmask.text.template import Blank, Template, parse_template

# Texts; or for a model of pairs also a conversation, as a list of messages, or several.
Inputs = str | Iterable[str] | Iterable[Mapping[str, Any]] | Iterable[Sequence[Mapping[str, Any]]]


class Gap(NamedTuple):
    """One blank between two texts that are taken literally."""

    prefix: str
    suffix: str


def templates_in(inputs: object) -> list[Template]:
    many = list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    texts = texts_in(["" if isinstance(one, Gap) else one for one in many])
    return [
        Template(tuple(texts_in(one)), (Blank(),)) if isinstance(one, Gap) else parse_template(text)
        for one, text in zip(many, texts, strict=True)
    ]


def questions_in(inputs: Inputs) -> Iterator[str]:
    is_one = isinstance(inputs, list) and bool(inputs) and isinstance(inputs[0], Mapping)
    many = [inputs] if is_one or isinstance(inputs, str) or not isinstance(inputs, Iterable) else inputs
    return texts_in(
        build_prompt(parse_messages(one, f"Input {number}"), f"Input {number}") if isinstance(one, list) else one
        for number, one in enumerate(many, 1)
    )


def texts_in(text: object) -> Iterator[str]:
    for number, one in enumerate(text if isinstance(text, Iterable) and not isinstance(text, str) else [text], 1):
        if not isinstance(one, str):
            raise UnmaskError(f"Input {number} is {type(one).__name__}, not text.")
        yield validate_text(one, f"Input {number}")
