"""One table of all the built-in recipes, from their files."""

from unmask.recipes.faults import foreign_options
from unmask.recipes.schema import Recipe, read_recipe, recipe_names

HEADER = ["Recipe", "Space", "Schedule", "Tasks", "Predicts", "Pretrained", "Clamps", "Paper", "Ours departs in"]


def _row(recipe: Recipe) -> list[str]:
    process, method, is_gaussian = recipe.process, recipe.gaussian, recipe.process.kind == "gaussian"
    noise = f"tokens, {process.kind}" if recipe.denoises else "tokens"
    schedule = process.schedule + ", warped" * (method.warp != "none") + ", clipped" * method.clipping
    return [
        f"`{recipe.name}`",
        recipe.space.kind if is_gaussian else noise,
        schedule if recipe.denoises else "",
        ", ".join(recipe.tasks),
        "nothing" if recipe.space.kind == "sentence" else method.prediction if is_gaussian else "tokens",
        recipe.pretrained or recipe.space.pretrained or "",
        recipe.sampling.clamp if "clamp" not in foreign_options(recipe) else "",
        recipe.paper.partition(",")[0],
        recipe.departs,
    ]


def recipe_table() -> list[list[str]]:
    """The header, the discrete recipes, and then the Gaussian ones."""
    recipes = sorted(map(read_recipe, recipe_names()), key=lambda recipe: recipe.process.kind == "gaussian")
    return [HEADER, *map(_row, recipes)]
