"""From `objective.name` to an objective."""

from treadle.training.objectives.base import Context, Objective

OBJECTIVES: dict[str, type[Objective]] = {"next_token": Objective}


def build_objective(context: Context) -> Objective:
    return OBJECTIVES[context.recipe.objective.name](context)
