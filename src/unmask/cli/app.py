"""The commands. Each imports what it needs when it runs, so that help and early mistakes need no PyTorch."""

import io
import logging
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from unmask.cli import options as opt
from unmask.cli.scoring_commands import evaluate, score
from unmask.cli.sharing_commands import push, serve
from unmask.cli.terminal import Notes, emit, emit_json, emit_table, note
from unmask.cli.training_commands import compare, demo, distill, train
from unmask.cli.writing_commands import fill, generate, rewrite
from unmask.errors import UnmaskError
from unmask.runtime import configure_process

app = typer.Typer(
    help="Text diffusion: models that write by refining a whole text in parallel.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo, train, generate, fill, rewrite, score):
    app.command()(command)
app.command("eval")(evaluate)
for other in (compare, distill, serve, push):
    app.command()(other)


@app.command()
def recipes(
    name: Annotated[str | None, Argument(help="Show this one in full.")] = None,
    as_json: opt.Json = False,
    table: Annotated[bool, Option("--table", help="Set their parts side by side, as Markdown.")] = False,
) -> None:
    """List the recipes."""
    from unmask.recipes.schema import read_recipe, recipe_names, recipe_path
    from unmask.recipes.table import recipe_table

    if table and (name or as_json):
        raise UnmaskError("--table shows every recipe, so it takes neither a name nor --json.")
    if table:
        emit_table(recipe_table())
        return
    for recipe in map(read_recipe, [name] if name else recipe_names()):
        if as_json:
            emit_json(recipe.model_dump(include=None if name else {"name", "tasks", "paper", "summary"}))
        else:
            emit(recipe_path(name).read_text("utf-8").rstrip() if name else f"{recipe.name:16}{recipe.summary}")


def main() -> None:
    configure_process()
    log = logging.getLogger("unmask")
    log.handlers, log.propagate = [Notes()], False
    log.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    try:
        app(prog_name="unmask")
    except (UnmaskError, OSError) as error:
        note(f"Error: {error}", "red")
        sys.exit(2)
