"""The request fields that all routes share, and the native routes' bodies. No field can name a file or a model."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from unmask.errors import UnmaskError
from unmask.model import Model
from unmask.recipes.calls import is_stock_decoder
from unmask.sampling.generation import TokenPrompt
from unmask.sampling.options import CONSTRAINTS, STEERING, Sampling, read_options, resolve_derived_options
from unmask.server import limits
from unmask.server.errors import FieldError
from unmask.server.jobs import Job, Verb
from unmask.text.inputs import Gap, templates_in

# Token counts that are assumed, for the limits, where a request gives none.
ASSUMED_LENGTH = 128
ASSUMED_BLANK_LENGTH = 16
NON_SAMPLING_OPTIONS = {*CONSTRAINTS, *STEERING, "label", "source", "strength", "keep"}


def wrap_string(value: object) -> object:
    return [value] if isinstance(value, str) else value


Texts = Annotated[list[str], BeforeValidator(wrap_string)]
Length = Annotated[int | None, Field(ge=1, le=limits.MAX_LENGTH)]
Candidates = Annotated[int | None, Field(ge=1, le=limits.MAX_CANDIDATES)]


class Settings(BaseModel, extra="allow"):
    """The options of the Python calls. The other sampling options are extra fields, which the library validates."""

    n: int | None = Field(None, ge=1, le=limits.MAX_RESULTS)
    length: Length = None
    steps: int | None = Field(None, ge=1, le=limits.MAX_STEPS)
    candidates: Candidates = None
    parallel: bool | None = None
    label: str | int | float | bool | None = None
    include: Texts | None = None
    ban: Texts | None = None
    pattern: str | None = None
    schema_: dict[str, Any] | None = Field(None, alias="schema")
    toward: str | None = None
    away: str | None = None


class Body(Settings):
    model: str | None = None
    """There is one model, and any name selects it."""
    seed: int | None = Field(None, ge=limits.MIN_INTEGER, le=limits.MAX_INTEGER)
    stream: bool | None = None

    @abstractmethod
    def build_job(self, model: Model, classifier: str | None) -> Job: ...

    def attribute_error(self, error: UnmaskError) -> UnmaskError:
        """The library's messages name its own options. Prefix the request field that set the first of them."""
        option_fields = self._get_option_fields()
        if isinstance(error, FieldError) or not option_fields:
            return error
        option_pattern = "|".join(option.replace("_", "[-_]") for option in option_fields)
        if match := re.search(rf"\b({option_pattern})(?![\w-])", str(error), re.IGNORECASE | re.ASCII):
            return FieldError(option_fields[match[1].lower().replace("-", "_")], str(error))
        return error

    def _get_option_fields(self) -> dict[str, str]:
        """Map the library's terms to the fields of this request that supply them."""
        extra_fields = self._get_extra_fields()
        option_fields: dict[str, str] = {name: name for name in ("temperature", "top_p") if name in extra_fields}
        if self.schema_ is not None:
            option_fields |= {"schema": "schema", "pattern": "schema"}
        return option_fields

    def _get_extra_fields(self) -> dict[str, Any]:
        return {name: value for name, value in (self.model_extra or {}).items() if value is not None}

    def _get_extra_options(self, model: Model) -> dict[str, Any]:
        return self._get_extra_fields()

    def _build_options(self, model: Model, classifier: str | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
        extra_options = self._get_extra_options(model)
        for name in extra_options:
            if name not in Sampling.model_fields:
                raise FieldError(name, "This field is not supported.")
        options = {name.rstrip("_"): getattr(self, name) for name in Settings.model_fields} | extra_options
        options |= {name: value for name, value in overrides.items() if value is not None}
        options = {name: value for name, value in sorted(resolve_derived_options(options).items()) if value is not None}
        if options.keys() & {"toward", "away"} or ("label" in options and classifier and not model.labels):
            if not classifier:
                raise UnmaskError("To steer, start the server with a --classifier.")
            options["classifier"] = classifier
        return options

    def _build_job(self, model: Model, classifier: str | None, verb: Verb, inputs: list[Any], **overrides: Any) -> Job:
        options = self._build_options(model, classifier, overrides)
        sampling_options = {name: value for name, value in options.items() if name not in NON_SAMPLING_OPTIONS}
        request, sampling = read_options(sampling_options, Sampling())
        # Validation coerces values such as "2", and the library must receive the coerced ones.
        options |= {name: getattr(sampling, name) for name in options if name in Sampling.model_fields}
        candidates_per_input = request.n * (request.candidates or 1) * sampling.length_beam
        if (
            not 0 < len(inputs) * request.n <= limits.MAX_RESULTS
            or len(inputs) * candidates_per_input > limits.MAX_TOTAL_CANDIDATES
        ):
            raise UnmaskError(
                f"A request is for 1 to {limits.MAX_RESULTS} texts, "
                f"and {limits.MAX_TOTAL_CANDIDATES:,} candidates in all."
            )
        character_count = sum(map(len, _flatten_inputs(inputs))) + len(options.get("source", ""))
        if request.n * character_count > limits.MAX_CHARACTERS:
            raise UnmaskError(f"A request holds {limits.MAX_CHARACTERS:,} characters of text at most, counted n times.")
        if candidates_per_input * _estimate_token_count(verb, inputs, request.length, model) > limits.MAX_TOTAL_TOKENS:
            raise UnmaskError(
                f"A request is for {limits.MAX_TOTAL_TOKENS:,} tokens at most, over all its texts and candidates."
            )
        seed = None if self.seed is None else self.seed % 2**64
        return Job(verb, inputs, options, seed, model.parts.tokenizer)


def _estimate_token_count(verb: Verb, inputs: list[Any], length: int | None, model: Model) -> int:
    """The approximate number of tokens in one candidate for every input."""
    if verb == "generate":
        return len(inputs) * (length or min(model.parts.context, ASSUMED_LENGTH))
    if verb == "rewrite":
        return sum(len(text.split()) for text in inputs)
    blanks = [blank for template in templates_in(inputs) for blank in template.blanks]
    return sum(min(blank.size[1], model.parts.context) if blank.size else ASSUMED_BLANK_LENGTH for blank in blanks)


def _flatten_inputs(inputs: Iterable[str | Gap]) -> list[str]:
    return [text for item in inputs for text in (item if isinstance(item, Gap) else [item])]


class NativeBody(Body):
    text: Texts
    frames: bool = False
    """Add each result's history and, to a stream, the text after each step."""

    def _build_native_job(self, model: Model, classifier: str | None, verb: Verb, **overrides: Any) -> Job:
        job = self._build_job(model, classifier, verb, self.text, **overrides)
        job.streams_frames = self.frames and bool(self.stream)
        return job


class GenerateBody(NativeBody):
    text: Texts = [""]

    def build_job(self, model: Model, classifier: str | None) -> Job:
        return self._build_native_job(model, classifier, "generate")


class FillBody(NativeBody):
    source: str | None = None

    def build_job(self, model: Model, classifier: str | None) -> Job:
        return self._build_native_job(model, classifier, "fill", source=self.source)


class RewriteBody(NativeBody):
    source: str | None = None
    strength: float | None = Field(None, ge=0, le=1)
    keep: Annotated[list[str | tuple[int, int]], BeforeValidator(wrap_string), Field(max_length=1000)] | None = None

    def build_job(self, model: Model, classifier: str | None) -> Job:
        return self._build_native_job(
            model, classifier, "rewrite", source=self.source, strength=self.strength, keep=self.keep
        )


def count_prompt_tokens(job: Job, model: Model) -> int:
    if model.recipe.task == "pairs" and job.verb == "generate":
        return _count_source_tokens(job.inputs, model)
    token_count = _count_source_tokens([job.options["source"]], model) if job.options.get("source") else 0
    for text in _flatten_inputs(job.inputs):
        if not isinstance(text, TokenPrompt):
            token_count += len(model.parts.tokenizer.encode(text))
        elif is_stock_decoder(model.parts):  # Its first token is part of the prompt, not an added start token.
            token_count += 1 + len(text.token_ids)
        else:
            token_count += len(text.token_ids)
    return token_count


def _count_source_tokens(sources: Sequence[str], model: Model) -> int:
    """A source that the model would truncate is rejected, since the client would not see the warning."""
    recipe = model.recipe
    tokenizer = model.parts.tokenizer
    sources = [source.strip() for source in sources]
    rows = recipe.chat.encode(sources, tokenizer) if recipe.chat else tokenizer.encode_batch(sources)
    source_length = max(map(len, rows))
    if source_length > (max_source_length := recipe.text.source_context or source_length):
        raise UnmaskError(
            f"The source has {source_length:,} tokens, and the model reads {max_source_length:,}. Shorten it."
        )
    return sum(map(len, rows))
