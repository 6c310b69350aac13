"""The optimizer's settings that depend on the model: its defaults, and which groups exist."""

import math
from typing import Any

from treadle.architecture.shape import Shape
from treadle.errors import RecipeError
from treadle.recipe.schema import Recipe


def optimizer_defaults(recipe: Recipe, shape: Shape) -> dict[str, Any]:
    """The overrides that settle what the recipe's `optimizer` leaves open."""
    from_model = recipe.model.from_ is not None
    name = recipe.optimizer.name_for(from_model=from_model)
    changes: dict[str, Any] = {"optimizer.name": name}
    if name == "muon" and recipe.optimizer.momentum is None:
        changes["optimizer.momentum"] = 0.9
        if recipe.defaults > 2 and not (from_model or recipe.optimizer.momentum_warmup_steps):
            changes["optimizer.momentum_warmup_steps"] = 1000
    if recipe.optimizer.lr is None:
        from_scratch = float(f"{0.1 / math.sqrt(shape.width):.2g}")
        of_lora, of_model = (3e-5, 5e-6) if recipe.objective.name == "grpo" else (3e-4, 5e-5)
        changes["optimizer.lr"] = (
            of_lora if recipe.lora else of_model if from_model else from_scratch
        )
    return changes


def refuse_idle_groups(recipe: Recipe, shape: Shape) -> None:
    """Refuse settings for a kind of parameter of which the run trains none."""
    kinds = {spec.kind for spec in shape.table().values()}
    if recipe.lora:
        kinds = {"matrices", "embedding"} if recipe.lora.rows else {"matrices"}
    for kind in sorted(recipe.optimizer.groups.keys() - kinds):
        reason = f"the model has no {kind}"
        if recipe.lora:
            reason = "LoRA trains its factors as `matrices`, and any lora.rows as `embedding`"
        elif kind == "head":
            reason = "a tied head counts as the embedding"
        raise RecipeError(f"optimizer.groups.{kind} has no effect: {reason}. Leave it out.")
