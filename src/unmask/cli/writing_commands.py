"""The commands that write text."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import unmask
from unmask.cli import options as opt
from unmask.cli.inputs import Inputs, open_inputs
from unmask.cli.sampling_options import with_sampling
from unmask.cli.terminal import emit_results
from unmask.errors import UnmaskError

if TYPE_CHECKING:
    from unmask.sampling.arguments import SteeredOptions
    from unmask.sampling.results import Result
    from unmask.sampling.watching import Watcher

GENERATE_ONLY = ("select", "length_beam", "left_to_right", "draft", "projection")
Document = Annotated[str | None, Option(help="A file that is one text; - is standard input.")]
Animation = Annotated[Path | None, Option(help="Save how the one result emerged, as this .gif or .html file.")]
Source = Annotated[str | None, Option(help="For a model of pairs, the source that the text is a target of.")]


def _filmed(
    make: Callable[..., Iterator["Result"]], path: Path | None, total: int
) -> Callable[..., Iterator["Result"]]:
    from unmask.sampling.animation import validate_animation_path

    def results(watch: "Watcher | None") -> Iterator["Result"]:
        for result in make(watch=watch):
            yield result
            if path:
                result.save_animation(path)

    if path:
        validate_animation_path(path)
    if path and total > 1:
        raise UnmaskError("An animation is of one text.")
    return results


@with_sampling()
def generate(
    options: "SteeredOptions",
    text: Annotated[str | None, Argument(help="A prompt to continue, or the source for a model of pairs.")] = None,
    model: opt.ModelName = None,
    input_: opt.Input = None,
    label: opt.Label = None,
    animation: Animation = None,
    column: opt.Columns = None,
    encoding: opt.Encoding = None,
    as_json: opt.Json = False,
    int8: opt.Int8 = False,
    trust: opt.Trust = False,
    device: opt.Device = None,
) -> None:
    """Write new text, continue a prompt, or turn a source into its target."""
    # Only a folder can hold a model of pairs. A hub model may have to be downloaded, so the input is checked first.
    early = opt.load(model, device, trust, int8) if model and Path(model).is_dir() else None
    is_pairs = early is not None and early.recipe.task == "pairs"
    with open_inputs(text, input_, None, column, encoding, is_pairs) as inputs:
        if is_pairs and not inputs:
            raise UnmaskError(
                "This model turns a source into a target. Give the source as TEXT, or a file with --input."
            )
        loaded = early or opt.load(model, device, trust, int8)
        results_per_input = options.get("n") or 1
        row_count = inputs.row_count if inputs else 1

        def generate_results(watch: "Watcher | None") -> Iterator["Result"]:
            prompts = inputs or [""]
            if animation:
                prompt = next(iter(prompts)) if row_count == 1 else prompts
                results = iter([loaded.animate(animation, prompt, label=label, **options)])  # type: ignore[arg-type]
            else:
                results = loaded.iter_generate(prompts, label=label, watch=watch, **options)
            if not inputs:
                yield from results
                return
            for prompt, result in inputs.align_results(results, unmask.Result(0, "", 0), results_per_input):
                yield result if as_json or is_pairs else replace(result, text=prompt + result.text)

        emit_results(generate_results, as_json, total=row_count * results_per_input, single_line=input_ is not None)


def _emit_edits(
    make_results: Callable[..., Iterator["Result"]],
    inputs: Inputs,
    empty_result: "Result",
    results_per_input: int,
    animation: Path | None,
    as_json: bool,
    is_document: bool,
    show_differences: bool = False,
) -> None:
    """Print the results of `fill` or `rewrite`, one for each row of `inputs` and each of `-n`."""
    total = inputs.row_count * results_per_input
    make_results = _filmed(make_results, animation, total)

    def align_results(watch: "Watcher | None") -> Iterator["Result"]:
        results = inputs.align_results(make_results(watch=watch), empty_result, results_per_input)
        return (result for _, result in results)

    emit_results(
        align_results,
        as_json,
        exact=is_document and results_per_input == 1,
        total=total,
        originals=list(inputs.iterate_rows()) if show_differences else (),
        single_line=inputs.is_line_based,
    )


@with_sampling(without=GENERATE_ONLY)
def fill(
    options: "SteeredOptions",
    text: Annotated[str | None, Argument(help="A text with blanks: ___, ___{3,12}, ___{5 words} or [MASK].")] = None,
    model: opt.ModelName = None,
    input_: opt.Input = None,
    document: Document = None,
    label: opt.Label = None,
    source: Source = None,
    animation: Animation = None,
    column: opt.Columns = None,
    encoding: opt.Encoding = None,
    as_json: opt.Json = False,
    int8: opt.Int8 = False,
    trust: opt.Trust = False,
    device: opt.Device = None,
) -> None:
    """Fill the blanks in a text."""
    from unmask.text.template import parse_template

    with open_inputs(text, input_, document, column, encoding) as inputs:
        if not inputs:
            raise UnmaskError('Give a text with a blank, as in: unmask fill "The ___ sat on the mat."')
        texts = list(inputs)
        for template in texts:
            parse_template(template)
        results = partial(opt.load(model, device, trust, int8).iter_fill, texts, label=label, source=source, **options)
        empty_result = unmask.Filled(0, "", 0, [], [])
        _emit_edits(results, inputs, empty_result, options.get("n") or 1, animation, as_json, document is not None)


@with_sampling(without=(*GENERATE_ONLY, "length", "include", "pattern", "schema"))
def rewrite(
    options: "SteeredOptions",
    text: Annotated[str | None, Argument(help="The text to rewrite.")] = None,
    model: opt.ModelName = None,
    input_: opt.Input = None,
    document: Document = None,
    strength: Annotated[
        float | None,
        Option(min=0, max=1, help="The share of the words that may change.", show_default="0.3, or 0.5 toward a label"),
    ] = None,
    keep: Annotated[list[str] | None, Option(help="A phrase that must stay as it is. May be repeated.")] = None,
    label: Annotated[str | None, Option(help="Move the text toward this label, with as few edits as will do.")] = None,
    source: Source = None,
    animation: Animation = None,
    column: opt.Columns = None,
    encoding: opt.Encoding = None,
    as_json: opt.Json = False,
    int8: opt.Int8 = False,
    trust: opt.Trust = False,
    device: opt.Device = None,
) -> None:
    """Rewrite a text: proofread it, vary it, or move it toward a label."""
    with open_inputs(text, input_, document, column, encoding) as inputs:
        if not inputs:
            raise UnmaskError('Give a text, as in: unmask rewrite "She has went home." --strength 0.1')
        loaded = opt.load(model, device, trust, int8)
        results = partial(
            loaded.iter_rewrite, list(inputs), strength=strength, keep=keep, label=label, source=source, **options
        )
        empty_result = unmask.Result(0, "", 0)
        is_document = document is not None
        _emit_edits(
            results, inputs, empty_result, options.get("n") or 1, animation, as_json, is_document, show_differences=True
        )
