"""What a user holds: a model that generates, fills and scores."""

import logging
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np
import torch

from unmask.data.chat import Conversation
from unmask.data.column_layouts import get_task_layouts
from unmask.data.corpus import Corpus, cut_source, warn_of_cut_sources
from unmask.data.messages import TRUNCATED_CHATS
from unmask.data.parallel import TargetFiles, attach_target_files
from unmask.data.plain_text import Layout
from unmask.data.sources import Data, ReadOptions, open_source
from unmask.errors import UnmaskError
from unmask.networks.hardware import choose_device
from unmask.networks.inference import ready_for_inference, use_int8
from unmask.networks.pretrained.decoders import EncoderDecoder
from unmask.objectives.likelihood import Score, score_corpus
from unmask.recipes.calls import Call, read_call, require_blanks
from unmask.recipes.parts import Parts
from unmask.recipes.schema import Recipe
from unmask.sampling import animation
from unmask.sampling.arguments import Options, SteeredOptions
from unmask.sampling.composing import Composition
from unmask.sampling.filling import Filled, Filler
from unmask.sampling.latents import LatentSampler
from unmask.sampling.options import CONSTRAINTS, Request, Sampling, flag
from unmask.sampling.pictures import PictureSampler
from unmask.sampling.results import Result, Results, with_first_traces
from unmask.sampling.rewriting import originals, refuse_kept_bans, rewritten
from unmask.sampling.runner import GROUP_ROWS, groups
from unmask.sampling.transfer import transferred
from unmask.sampling.watching import Watcher
from unmask.serialization import model_directory
from unmask.serialization.hub import push_model
from unmask.text.inputs import Gap, Inputs, questions_in, templates_in, texts_in
from unmask.text.passages import passages

log = logging.getLogger(__name__)

DEFAULT_MODEL = "answerdotai/ModernBERT-base"


class Model:
    def __init__(self, parts: Parts, device: torch.device) -> None:
        self.parts, self.device = parts, device
        for network in parts.networks.values():
            network.to(device).eval()
        self.sampler = parts.sampler(device)

    def __repr__(self) -> str:
        return f"<unmask.Model {self.recipe.pretrained or self.recipe.name}, {self.parts.denoiser.size:,} parameters>"

    @property
    def recipe(self) -> Recipe:
        return self.parts.recipe

    @property
    def labels(self) -> list[str]:
        return list(self.recipe.labels)

    def generate(
        self,
        text: Inputs = "",
        *,
        label: object = None,
        watch: Watcher | None = None,
        **options: Unpack[SteeredOptions],
    ) -> list[Result]:
        """Write `n` texts for each prompt, or for each source of a model of pairs.

        `watch` is called with the drafts after every pass.
        """
        return Results(self.iter_generate(text, label=label, watch=watch, **options))

    def iter_generate(
        self,
        text: Inputs = "",
        *,
        label: object = None,
        watch: Watcher | None = None,
        **options: Unpack[SteeredOptions],
    ) -> Iterator[Result]:
        """As `generate`, yielding results in input order. An iterator of inputs is read only as far as needed."""
        call = read_call(self.parts, self.sampler, options, label)
        job = self.parts.generation(call.sampler, call.request, call.sampling)
        if self.recipe.task == "pairs":
            inputs = (job.input(i, "", source) for i, source in enumerate(self._sources(questions_in(text))))
        else:
            condition = self._label_tokens(call.label)
            if not isinstance(text, Iterator):  # it can be read twice, so a bad prompt is refused before any work
                deque((job.input(i, prompt, condition) for i, prompt in enumerate(texts_in(text))), maxlen=0)
            inputs = (job.input(i, prompt, condition) for i, prompt in enumerate(texts_in(text)))
        if call.is_controlled:
            return with_first_traces(Composition(job, call.drafter(watch), call.constraints).results(inputs))
        return with_first_traces(job.results(inputs, watch))

    def fill(
        self,
        text: str | Iterable[str | Gap] | None = None,
        *,
        prefix: str | None = None,
        suffix: str | None = None,
        source: str | None = None,
        label: object = None,
        watch: Watcher | None = None,
        **options: Unpack[SteeredOptions],
    ) -> list[Filled]:
        """Fill the blanks in each text, or the gap between `prefix` and `suffix`, which are taken literally.

        For a model of pairs, the texts are targets of `source`.
        """
        return Results(
            self.iter_fill(text, prefix=prefix, suffix=suffix, source=source, label=label, watch=watch, **options)
        )

    def iter_fill(
        self,
        text: str | Iterable[str | Gap] | None = None,
        *,
        prefix: str | None = None,
        suffix: str | None = None,
        source: str | None = None,
        label: object = None,
        watch: Watcher | None = None,
        **options: Unpack[SteeredOptions],
    ) -> Iterator[Filled]:
        """As `fill`, yielding results in input order as their batches finish."""
        if (text is None) == (prefix is None and suffix is None):
            raise UnmaskError("Give either a text with blanks, or a prefix and a suffix.")
        require_blanks(self.recipe, "fill")
        templates = templates_in([Gap(prefix or "", suffix or "")] if text is None else text)
        call = read_call(self.parts, self.sampler, options, label, fills=True)
        filler = self._filler(call, source, watch)
        filler = replace(filler, drafter=replace(filler.drafter, requires_distinct=True))
        return with_first_traces(filler.results(templates))

    def rewrite(
        self,
        text: str | Iterable[str],
        *,
        strength: float | None = None,
        keep: str | Iterable[str | tuple[int, int]] | None = None,
        source: str | None = None,
        label: object = None,
        watch: Watcher | None = None,
        **options: Unpack[SteeredOptions],
    ) -> list[Result]:
        """Write the share `strength` of each text's words anew, the least likely first. With a `label`, a classifier
        or a reward, edit at most that share, and only as many as it takes to get there.

        `keep` holds phrases that must stay, or the (start, stop) of characters.
        """
        return Results(
            self.iter_rewrite(text, strength=strength, keep=keep, source=source, label=label, watch=watch, **options)
        )

    def iter_rewrite(
        self,
        text: str | Iterable[str],
        *,
        strength: float | None = None,
        keep: str | Iterable[str | tuple[int, int]] | None = None,
        source: str | None = None,
        label: object = None,
        watch: Watcher | None = None,
        **options: Unpack[SteeredOptions],
    ) -> Iterator[Result]:
        """As `rewrite`, yielding results in input order as their batches finish."""
        if strength is not None and not (isinstance(strength, int | float) and 0 <= strength <= 1):
            raise UnmaskError("--strength is a number from 0 to 1.")
        if refused := [name for name in ("length", "include", "pattern", "schema") if options.get(name) is not None]:
            raise UnmaskError(f"{flag(refused[0])} is for generate and fill. A rewrite takes --keep and --ban.")
        texts = passages(list(texts_in(text)), [keep] if isinstance(keep, str) else keep or ())
        if isinstance(self.sampler, LatentSampler):
            call = read_call(self.parts, self.sampler.setting_out_from(strength), options, label)
            job = self.parts.generation(call.sampler, call.request, call.sampling)
            return with_first_traces(job.results(originals(job, texts, self._condition(call, source)), watch))
        require_blanks(self.recipe, "rewrite")
        call = read_call(self.parts, self.sampler, options, label, fills=True)
        filler = self._filler(call, source, watch)
        refuse_kept_bans(texts, call.constraints.banned)
        if call.label is None and not call.reward:
            return with_first_traces(rewritten(filler, texts, strength))
        labels = list(map(self.parts.label_tokens, self.labels))
        return with_first_traces(transferred(filler, texts, strength, labels, options.get("steps")))

    def animate(
        self, path: str | os.PathLike[str], text: str = "", *, label: object = None, **options: Unpack[SteeredOptions]
    ) -> Result:
        """Generate one text, and save how it emerged. For a model of glyphs, that is a GIF of its page."""
        is_page = isinstance(self.sampler, PictureSampler)
        animation.validate_animation_path(Path(path), (".gif",) if is_page else (".gif", ".html"))
        single = ("n", "candidates", "length_beam", "ban_file", *CONSTRAINTS) if is_page else ("n",)
        if not isinstance(text, str) or any(options.get(name) not in (None, 1) for name in single):
            raise UnmaskError(
                f"An animation is of {'one draft of one text, without constraints' if is_page else 'one text'}."
            )
        if not isinstance(self.sampler, PictureSampler):
            [result] = self.generate(text, label=label, **options)
            result.save_animation(path)
            return result
        from unmask.diffusion.glyphs import page_pictures

        filming, film = copy(self), list[torch.Tensor]()
        filming.sampler = replace(self.sampler, film=film)
        [result] = filming.generate(text, label=label, **options)
        animation.save_gif(page_pictures(film), Path(path))
        return result

    def score(
        self,
        data: Data,
        *,
        per_row: bool = False,
        seed: int = 0,
        draws: int | None = None,
        column: Mapping[str, str] | None = None,
        layout: Layout | None = None,
        target_file: TargetFiles = None,
        encoding: str | None = None,
        progress: Callable[[float], None] = lambda share: None,
    ) -> Score:
        """The negative log-likelihood, or an upper bound on it, of a list of texts or anything else that `train` reads.

        Targets are scored given their sources, and texts given their labels.
        """
        parts, is_exact = self.parts, self.recipe.reads_left_to_right
        if seed < 0 or (draws is not None and not 4 <= draws <= 4096):
            raise UnmaskError("The seed must not be negative, and draws must be from 4 to 4096.")
        if not self.recipe.has_likelihood:
            reason = "diffuses a latent" if self.recipe.space.is_latent else "takes its own guess for noise"
            raise UnmaskError(f"This model {reason}, so it has no likelihood bound. Use eval.")
        if draws and is_exact:
            raise UnmaskError("This model's likelihood is exact, so it takes no --draws.")
        is_file = isinstance(data, str | os.PathLike) and Path(data).is_file()
        source = open_source(
            attach_target_files(data, target_file),
            ReadOptions(column, layout, encoding),
            get_task_layouts(self.recipe.task),
            split="test",
            default_layout="lines" if per_row and is_file else None,
        )
        corpus = Corpus(source, self.labels, parts.tokenizer)
        log.info("Scoring %s.", corpus.summary)
        tokens = corpus.tokenize(parts.tokenizer, self.recipe.chat)
        tokens = tokens.with_sources_within(self.recipe.text.source_context, corpus.name).conditioned(
            self.recipe.task != "text"
        )
        ending = parts.room if is_exact else parts.lengths or parts.room
        objective = (parts.next_token if is_exact else parts.noising)(ends=not tokens.running)
        return score_corpus(
            self.sampler, ending, objective, corpus, tokens, per_row=per_row, seed=seed, draws=draws, progress=progress
        )

    def settings(self, options: Options, label: object = None) -> tuple[Request, Sampling]:
        """The options with this model's defaults filled in. One that it cannot honour is refused."""
        call = read_call(self.parts, self.sampler, options, label)
        return call.request, call.sampling

    def _filler(self, call: Call, source: str | None, watch: Watcher | None) -> Filler:
        return Filler(call.drafter(watch), call.constraints, self._condition(call, source))

    def _condition(self, call: Call, source: str | None) -> list[int] | None:
        if (source is None) == (self.recipe.task == "pairs"):
            raise UnmaskError("To fill or rewrite, a model of pairs needs --source, and no other model takes one.")
        return self._label_tokens(call.label) if source is None else next(self._sources(texts_in([source])))

    def _label_tokens(self, label: object) -> list[int] | None:
        if self.recipe.task != "label":
            return None
        return [] if label is None else self.parts.label_tokens(label)

    def _sources(self, texts: Iterable[str]) -> Iterator[list[int]]:
        limit, count = self.recipe.text.source_context or 0, 0
        chat, tokenizer = self.recipe.chat, self.parts.tokenizer
        for group in groups(texts, GROUP_ROWS):
            if not all(stripped := [text.strip() for text in group]):
                raise UnmaskError(
                    f"This model turns a source into a target, and input {count + stripped.index('') + 1} is empty."
                )
            rows = chat.encode(stripped, tokenizer) if chat else tokenizer.encode_batch(stripped)
            name = (
                "the input"
                if len(rows) < GROUP_ROWS and not count
                else f"inputs {count + 1:,} to {count + len(rows):,}"
            )
            if truncated_count := sum(isinstance(text, Conversation) and text.is_truncated for text in group):
                log.warning("Truncated %d %s, in %s.", truncated_count, TRUNCATED_CHATS, name)
            warn_of_cut_sources(np.array([len(row) for row in rows]), limit, name, bool(chat))
            count += len(rows)
            yield from (cut_source(row, limit, bool(chat)) for row in rows)

    def save(self, out: str | os.PathLike[str]) -> None:
        """Write a model directory atomically. `out` must be new or empty."""
        model_directory.save_parts(self.parts, Path(out))

    def push_to_hub(
        self, repository: str, *, private: bool | None = None, public: bool | None = None, token: str | None = None
    ) -> str:
        """Upload the model and its card as `USER/NAME`, and return the address. `load` opens it by that name.

        The repository is private unless `public=True` or `private=False`.
        """
        if private is None:
            private = public is not True
        elif private == public:
            raise UnmaskError(f"public={public} conflicts with private={private}. Pass only one of them.")
        with tempfile.TemporaryDirectory() as model_path:
            self.save(model_path)
            return push_model(model_path, repository, private=private, token=token)


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    device: str | torch.device | None = None,
    *,
    trust_remote_code: bool = False,
    int8: bool = False,
) -> Model:
    """Open a folder that `train` wrote, or a Hugging Face model by id or folder.

    With `int8`, a large network writes faster on a CPU, and its odds change a little.
    """
    chosen = choose_device(device)
    parts = model_directory.open_parts(model, trust_remote_code)
    if isinstance(parts.denoiser, EncoderDecoder) and parts.is_stock:
        raise UnmaskError(f"'{model}' is an encoder-decoder, which has to be fine-tuned first: train --from it.")
    parts.denoiser.prepare_to_sample(parts.process.mask)
    ready_for_inference(parts.denoiser)
    if int8:
        use_int8(parts.denoiser.blocks(), chosen)
    return Model(parts, chosen)
