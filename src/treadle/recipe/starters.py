"""Short, commented recipes to start from."""

from importlib import resources

from treadle.errors import InputError


def starter_recipes() -> dict[str, str]:
    files = (resources.files("treadle.recipe") / "templates").iterdir()
    return {file.name.removesuffix(".yaml"): file.read_text("utf-8") for file in files}


def starter_recipe(name: str) -> str:
    recipes = starter_recipes()
    if name not in recipes:
        raise InputError(
            f"There is no template '{name}'. Choose from {', '.join(sorted(recipes))}."
        )
    return recipes[name]
