"""The sections of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, PositiveFloat, model_validator

from unmask.data.chat import ChatFormat
from unmask.plugins import known
from unmask.sampling.options import MAX_CONTEXT, MAX_DRAFT, STEPPING_ORDERS, Sampling

DENOISER, LENGTH, EMBEDDER, CLASSIFIER = "denoiser", "length", "embedder", "classifier"
BRIDGE, READER, ENLARGER = "bridge", "reader", "enlarger"
# The network that each stage trains, where that is not the denoiser.
HELPERS = {
    "length": LENGTH, "embed": EMBEDDER, "classify": CLASSIFIER, "bridge": BRIDGE,
    "read": READER, "enlarge": ENLARGER,
}  # fmt: skip
# The pretrained model of a latent space, which no stage trains.
FROZEN = "frozen"
LATENT_SPACES = ("states", "sentence")
DISCRETE_SCHEDULE_NAMES = ("linear", "cosine", "root-cosine", "mutual-information")
GAUSSIAN_SCHEDULE_NAMES = ("linear", "cosine", "sqrt", "deviation", "exploding")
SPACE_NAMES = ("learned", "sphere", "layer-norm", "frozen", "bits", "simplex", "glyphs", *LATENT_SPACES)
LOSSES = {
    "masked": ("mean", "bound", "surrogate", "everywhere"),
    "uniform": ("bound", "surrogate"),
    "nearest": ("bound", "surrogate"),
    "own-guess": ("mean",),
    "gaussian": ("mean", "absolute"),
}


class Section(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """Anything left as None is chosen from the data, the hardware and the budget, and saved with the model."""


class TextConfig(Section):
    tokenizer: str = "bpe"
    """Either "bpe", "char", or a Hugging Face id or folder."""
    vocabulary: int | None = Field(None, ge=384, le=262_144)
    context: int | None = Field(None, ge=2, le=MAX_CONTEXT)
    source_context: int | None = Field(None, ge=1, le=MAX_CONTEXT)
    """The most tokens of a source that are read."""
    length: Literal["predicted", "end-token"] = "predicted"
    """How a text that is written in parallel finds its length."""
    room: tuple[float, float] | None = None
    """Positions for each token of the source, and extra ones, where the model writes end tokens."""
    chat: ChatFormat | None = None
    """How a source is laid out as a conversation. It comes from the data and the starting model."""


class ProcessConfig(Section):
    kind: Literal["masked", "uniform", "nearest", "own-guess", "gaussian"] = "masked"
    schedule: str = "linear"
    levels: int | None = Field(None, ge=1, le=100_000)
    """How many steps of time there are. None is continuous time."""
    loss: Literal["mean", "bound", "surrogate", "everywhere", "absolute"] = "mean"
    cross_entropy: float = Field(0.0, ge=0)
    """Added to the bound at every position, relative to the divergence of one level."""
    neighbours: int = Field(5, ge=1, le=64)
    spindle: float = Field(0.0, ge=0, le=1)
    token_weights: dict[str, PositiveFloat] = {}
    """For the spindle: the information of these words' tokens in nats, in place of what their frequencies say."""
    block: int | None = Field(None, ge=1, le=MAX_CONTEXT)
    self_prompting: float = Field(0.0, ge=0, le=1)
    """The share of batches whose sources begin with the network's own guess."""
    times: Literal["uniform", "stratified", "importance"] = "stratified"
    earliest: float = Field(0.0, ge=0, le=1)
    """The least time that training draws."""
    time_power: float = Field(1.0, gt=0, le=8)
    """Training raises its uniform times to this power: above 1, lightly masked rows come more often."""
    glancing: float = Field(0.0, ge=0, lt=1)
    """Training reveals this many masks for each that a first attempt gets wrong."""
    resizing: float = Field(0.0, ge=0, lt=1)
    """The share of batches that learn whether a blank is too short or too long."""
    condition_dropout: float = Field(0.1, ge=0, lt=1)
    """The share of rows that are trained without their source or label."""
    draft: int = Field(0, ge=0, le=MAX_DRAFT)
    """How many tokens a network that is trained both ways learns to draft ahead."""

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.loss not in LOSSES[self.kind]:
            raise ValueError(f"with {self.kind} noise, the loss is {' or '.join(map(repr, LOSSES[self.kind]))}")
        known(
            "schedule", self.schedule, GAUSSIAN_SCHEDULE_NAMES if self.kind == "gaussian" else DISCRETE_SCHEDULE_NAMES
        )
        if self.kind != "masked" and (self.spindle or self.self_prompting):
            raise ValueError("spindle and self_prompting are for masked noise")
        if self.resizing and (self.kind != "masked" or self.block or self.draft):
            raise ValueError("resizing is for masked noise, without blocks or drafts")
        if self.block and self.kind not in ("masked", "gaussian"):
            raise ValueError("blocks are for masked and Gaussian noise")
        if self.glancing and self.kind not in ("masked", "own-guess"):
            raise ValueError("glancing is for masked and own-guess noise")
        if self.block and (self.spindle or self.self_prompting or self.glancing or self.times == "importance"):
            raise ValueError("blocks go with neither spindle, self_prompting, glancing nor importance sampling")
        if self.cross_entropy and not (self.loss == "bound" and self.levels):
            raise ValueError("cross_entropy is relative to one level of the 'bound', so it needs both")
        is_weighable = self.loss == "bound" or self.kind == "gaussian"
        if self.times == "importance" and (not is_weighable or self.time_power != 1 or self.earliest):
            raise ValueError("importance sampling is for the 'bound' or Gaussian noise, without time_power or earliest")
        if self.token_weights and not self.spindle:
            raise ValueError("token_weights need a spindle")
        if self.kind == "nearest" and self.schedule != "mutual-information":
            raise ValueError("only the 'mutual-information' schedule takes noise on a graph all the way to its prior")
        if self.kind == "own-guess" and (self.schedule == "mutual-information" or not self.levels):
            raise ValueError("own-guess noise needs levels, and has no mutual information to solve for")
        return self

    def cannot_honour(self, sampling: Sampling) -> str | None:
        """Why a model of this discrete process cannot be sampled so, if it cannot."""
        steps_through_time = sampling.order in STEPPING_ORDERS
        if self.kind != "masked" and (not steps_through_time or sampling.revise or sampling.remask):
            return f"{self.kind} noise has no masks to reveal in order, to revise or to put back"
        if self.kind == "own-guess" and sampling.order != "ancestral":
            return "own-guess noise has no prior to route tokens back to"
        if self.block and (steps_through_time or sampling.revise):
            return "a finished block is final, so blocks take no ancestral or routing order, remask or revise"
        if sampling.remask and (sampling.order != "ancestral" or self.spindle):
            return "remask needs the ancestral order, and a process without a spindle"
        if sampling.entropy_bound is not None and steps_through_time:
            return f"the {sampling.order} order sets its own pace, so it takes no entropy bound"
        if sampling.self_prompts and not self.self_prompting:
            return "self-prompts need a model that was trained with some process.self_prompting"
        return None


class SpaceConfig(Section):
    kind: Annotated[str, AfterValidator(lambda name: known("space", name, SPACE_NAMES))] = "learned"
    width: int = Field(16, ge=2, le=4096)
    pretrained: str | None = None
    """The Hugging Face model whose embeddings a frozen space takes, in place of an 'embed' stage's. For a latent
    space, the one that writes the text, unless --from names another."""
    tokens: int | None = Field(None, ge=1000)
    """How much of the training text is encoded as states, and so trained on."""
    font: str | None = None
    """The file that glyphs are drawn from. None is DejaVu Sans."""
    cascade: bool = False
    """Whether glyphs are denoised at half their resolution, and then enlarged."""

    @property
    def is_latent(self) -> bool:
        """Whether a whole text is encoded at once, and written out by a decoder."""
        return self.kind in LATENT_SPACES


class TrainingConfig(Section):
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: float | None = Field(None, gt=0, le=1)
    embedding_rate_factor: float = Field(1.0, ge=0)
    embedding_decay: float | None = Field(None, ge=0, le=10)
    """The weight decay of embeddings."""
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(0.1, ge=0, le=10)
    clip: float | None = Field(None, gt=0)
    batch_tokens: int | None = Field(None, ge=16, le=1 << 20)
    accumulation: int = Field(1, ge=1, le=4096)
    """Batches whose gradients add up to one step."""
    checkpointing: bool = False
    """Run each layer again for the backward pass, to save memory."""
    lora: int | None = Field(None, ge=1, le=1024)
    """The rank of the adapters that are trained in place of a pretrained model's own weights."""
    held_out_tokens: int | None = Field(None, ge=1)
    """How many each validation scores."""
    vocabulary_sample: int = Field(0, ge=0)
    """Train the head against about this many other tokens a step. 0 takes the whole vocabulary."""
    compile: bool | None = None
    patience: int = Field(4, ge=1)
    """Training winds down after no fewer than this many validations without a new best."""


class Stage(Section):
    objective: Literal[
        "denoise", "left-to-right", "autoencode", "length", "embed", "classify", "bridge", "read", "enlarge"
    ]
    share: float = Field(gt=0, le=1)
    """Of the budget. What a stage leaves unspent goes to the next."""
    max_steps: int | None = Field(None, ge=1)
    checking: float = Field(0, ge=0, lt=1)
    """The share of a denoising stage's steps that train left to right."""
    drafting: float = Field(0, ge=0, le=16)
    """How many masks learn to draft, for each token that is trained left to right."""
    taught: bool = False
    """Whether a denoising stage learns the network's own left-to-right outputs in place of the real targets."""
    distilled: int = Field(0, ge=0, le=64)
    """If not 0, a denoising stage teaches each step of sampling to do what so many did before it."""
    training: TrainingConfig | None = None
    """In place of the recipe's, but for what it leaves open."""

    @property
    def network(self) -> str:
        return HELPERS.get(self.objective, DENOISER)
