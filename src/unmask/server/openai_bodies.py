"""The bodies of OpenAI's routes. Each field is honoured, rejected by name, or reported as ignored."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, field_validator

from unmask.model import Model
from unmask.recipes.calls import build_token_prompt, require_blanks
from unmask.server import limits
from unmask.server.bodies import Body, Candidates, Length, wrap_string
from unmask.server.errors import FieldError
from unmask.server.jobs import Job
from unmask.server.messages import Message, build_chat_prompt
from unmask.server.token_prompts import decode_losslessly, validate_token_ids
from unmask.text.inputs import Gap

# Fields for accounting and caching, which cannot affect the output.
IGNORED_FIELDS = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "user",
}
# Fields of unimplemented features, and the values that request nothing from those features.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "presence_penalty": (0,),
    "reasoning_effort": ("none",),
    "store": (False,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
}
# Each list of tools, and the field whose value "none" disables it.
TOOL_SELECTORS = {"tools": "tool_choice", "functions": "function_call"}

StopSequences = Annotated[
    list[Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]],
    BeforeValidator(wrap_string),
    Field(max_length=limits.MAX_STOP_COUNT),
]


class StreamOptions(BaseModel, extra="forbid"):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None
    continuous_usage_stats: bool | None = None
    """An extension of vLLM's that load generators send."""


class OpenAIBody(Body):
    max_tokens: Length = None
    stop: StopSequences | None = None
    stream_options: StreamOptions | None = None
    service_tier: str | None = None
    """There is one tier, which the response reports as "default"."""

    def _get_option_fields(self) -> dict[str, str]:
        option_fields = super()._get_option_fields()
        if self.max_tokens:
            option_fields["length"] = "max_tokens"
        return option_fields

    def _get_extra_options(self, model: Model) -> dict[str, Any]:
        options = self._get_extra_fields()
        for name in self._get_ignored_fields():
            del options[name]
        for name, neutral_values in NEUTRAL_VALUES.items():
            if name in options and options.pop(name) not in neutral_values:
                raise FieldError(name, f"This field is supported only as {' or '.join(map(repr, neutral_values))}.")
        if options.get("logprobs") is False:  # 0 is not neutral: it requests the sampled token's log probability.
            del options["logprobs"]
        if options.get("top_p") == 1 == model.recipe.sampling.top_p:  # Clients send it to models that take no top_p.
            del options["top_p"]
        return options

    def _get_ignored_fields(self) -> list[str]:
        fields = self._get_extra_fields()
        disabled_tools = {name for name, selector in TOOL_SELECTORS.items() if fields.get(selector) == "none"}
        return sorted(fields.keys() & (IGNORED_FIELDS | disabled_tools))

    def _configure_job(self, job: Job) -> Job:
        job.stops = [stop for stop in self.stop or () if stop]
        job.streams_text = bool(self.stream)
        job.ignored_fields = self._get_ignored_fields()
        if self.stream_options and self.stream_options.continuous_usage_stats:
            job.ignored_fields.append("stream_options.continuous_usage_stats")
        return job


def resolve_aliases(values: Mapping[str, Any]) -> Any:
    """Return the value of fields that set the same option, or None. They must not conflict."""
    provided = [(name, value) for name, value in values.items() if value is not None]
    if not provided:
        return None
    first_name, first_value = provided[0]
    for name, value in provided[1:]:
        if value != first_value:
            raise FieldError(first_name, f"It conflicts with {name}. Send only one of them.")
    return first_value


class CompletionBody(OpenAIBody):
    prompt: list[str] | list[list[int]] = Field(default=[""])
    suffix: str | None = None
    source: str | None = None
    echo: bool | None = None
    best_of: Candidates = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _normalize_prompt(cls, prompt: object) -> object:
        """Return a list of strings or of token arrays."""
        if prompt is None or isinstance(prompt, str):
            return [prompt or ""]
        if isinstance(prompt, list) and all(isinstance(item, str) for item in prompt):
            return prompt
        for rows in (prompt, [prompt]):
            if isinstance(rows, list) and all(map(_is_token_array, rows)):
                return rows
        raise ValueError("Expected a string, an array of strings, an array of token ids or an array of token arrays.")

    def build_job(self, model: Model, classifier: str | None) -> Job:
        prompts = self._build_prompts(model)
        overrides = {"length": resolve_aliases({"max_tokens": self.max_tokens, "length": self.length})}
        overrides |= self._get_best_of_options()
        if self.suffix:
            require_blanks(model.recipe, "take a suffix")
            gaps = [Gap(prompt, self.suffix) for prompt in prompts]
            job = self._build_job(model, classifier, "fill", gaps, source=self.source, **overrides)
        elif self.source is not None:
            raise FieldError("source", "A source goes with a suffix. Without one, the prompt is the source.")
        else:
            job = self._build_job(model, classifier, "generate", prompts, **overrides)
        if job.n > (self.n or 1):
            job.selected_count = self.n
        return self._configure_job(job)

    def _build_prompts(self, model: Model) -> list[str]:
        token_rows = [row for row in self.prompt if isinstance(row, list)]
        if not token_rows:
            return [text for text in self.prompt if isinstance(text, str)]
        validate_token_ids(token_rows, model)
        if self.suffix or model.recipe.task == "pairs":
            return [decode_losslessly(row, model) for row in token_rows]
        return [build_token_prompt(model.parts, row) for row in token_rows]

    def _get_best_of_options(self) -> dict[str, Any]:
        """The library selects the best of `candidates`. To select several, the job ranks `best_of` results itself."""
        if self.best_of in (None, 1):
            return {}
        if self.best_of < (self.n or 1):
            raise FieldError("best_of", f"best_of={self.best_of} must be at least n={self.n}.")
        if (self.n or 1) > 1:
            return {"n": self.best_of}
        options = {"candidates": resolve_aliases({"best_of": self.best_of, "candidates": self.candidates})}
        # Infilling, constraints and steering always select by score, and take no `select`.
        controls = (self.suffix, self.include, self.ban, self.pattern, self.toward, self.away, self.label)
        if not any(controls) and self.schema_ is None and "select" not in self._get_extra_fields():
            options["select"] = "score"
        return options

    def _get_option_fields(self) -> dict[str, str]:
        option_fields = super()._get_option_fields() | {"prompt": "prompt", "suffix": "suffix"}
        if self.best_of:
            option_fields["candidates"] = "best_of"
        if self.source is None and not self.suffix:
            option_fields["source"] = "prompt"
        return option_fields


def _is_token_array(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


class JsonSchema(BaseModel, extra="forbid"):
    schema_: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    """The schema is always enforced."""


class ResponseFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def get_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise FieldError("response_format", "json_schema is required with type='json_schema', and only with it.")
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class ChatBody(OpenAIBody):
    messages: list[Message]
    max_completion_tokens: Length = None
    response_format: ResponseFormat = ResponseFormat(type="text")

    @field_validator("response_format", mode="before")
    @classmethod
    def _replace_null_format(cls, response_format: object) -> object:
        return {"type": "text"} if response_format is None else response_format

    def build_job(self, model: Model, classifier: str | None) -> Job:
        prompt, omits_messages = build_chat_prompt(self.messages, model)
        length = resolve_aliases(
            {"max_completion_tokens": self.max_completion_tokens, "max_tokens": self.max_tokens, "length": self.length}
        )
        schema = resolve_aliases({"response_format": self.response_format.get_schema(), "schema": self.schema_})
        job = self._configure_job(
            self._build_job(model, classifier, "generate", [prompt], length=length, schema=schema)
        )
        if omits_messages:
            job.ignored_fields.append("messages")
        if any(part.cache_control for message in self.messages for part in message.content or ()):
            job.ignored_fields.append("messages.content.cache_control")
        if self.response_format.json_schema and self.response_format.json_schema.description:
            job.ignored_fields.append("response_format.json_schema.description")
        return job

    def _get_option_fields(self) -> dict[str, str]:
        option_fields = super()._get_option_fields() | {"prompt": "messages", "source": "messages"}
        if self.max_completion_tokens:
            option_fields["length"] = "max_completion_tokens"
        if self.response_format.type != "text":
            option_fields |= {"schema": "response_format", "pattern": "response_format"}
        return option_fields
