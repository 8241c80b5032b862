"""The shape of the project's transformer."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter, model_validator


class TransformerConfig(BaseModel, extra="forbid", frozen=True):
    """A size left as None is chosen from the data, the hardware and the budget."""

    width: int | None = Field(None, ge=16, le=16384)
    layers: int | None = Field(None, ge=1, le=256)
    head_width: int = Field(32, ge=8, le=256, multiple_of=2)
    expansion: int = Field(4, ge=1, le=16)
    dropout: float | None = Field(None, ge=0, lt=1)
    token_dropout: float | None = Field(None, ge=0, lt=1)
    """The share of the tokens of a source, or of a left-to-right pass, that training hides."""
    attention: Literal["full", "causal"] = "full"
    conditioning: Literal["prefix", "joint", "cross", "classifier"] | None = None
    """How a source or label enters. As a prefix it shares the layers and does not see the target, so it is read once.
    Joint, it sees the target too. Cross, it has an encoder of its own. Or it never enters, and a classifier steers."""
    encoder_layers: int | None = Field(None, ge=1, le=256)
    """For cross-attention. None is as many as `layers`."""
    source_encoder: str | None = None
    """A masked language model whose first layers read the source before the network's own do."""
    source_encoder_settings: dict[str, Any] | None = None
    """Its architecture, which training fills in."""
    shifted: bool = False
    """Whether a token is predicted from the position before it, as it must be to write left to right."""
    linked: bool = False
    """Whether one more small layer tells each drafted token of those drafted before it."""
    positions: Literal["rotary", "learned"] = "rotary"
    affine: bool = False
    """Whether norms have gains, and norms and layers have biases."""
    activation: Literal["squared-relu", "gelu"] = "squared-relu"
    time: Literal["none", "sinusoid", "embedding", "token"] = "none"
    """How the network is told the time: a fixed or a learned vector added to every token, or a token of its own."""
    tied_head: bool = True
    head_start: bool = True
    """Begin as a unigram model that already sees its neighbours and can copy, not from random weights."""

    @model_validator(mode="before")
    @classmethod
    def _time_embedding_is_a_sinusoid(cls, values: Any) -> Any:
        """Folders of formats 1 and 2 have this key."""
        if isinstance(values, dict) and "time_embedding" in values:
            values = dict(values)
            values["time"] = "sinusoid" if TypeAdapter(bool).validate_python(values.pop("time_embedding")) else "none"
        return values

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width and self.width % self.head_width:
            raise ValueError(f"width {self.width} is not a multiple of head_width {self.head_width}")
        if self.source_encoder and self.conditioning not in ("prefix", "cross"):
            raise ValueError("a source_encoder needs a source that is read once: 'prefix' or 'cross' conditioning")
        return self
