"""From `objective.name` to an objective."""

from treadle.plugins.choosing import chosen_class
from treadle.training.objectives.base import Context, Objective
from treadle.training.objectives.distill import Distillation
from treadle.training.objectives.dpo import DPO
from treadle.training.objectives.grpo import GRPO

OBJECTIVES: dict[str, type[Objective]] = {
    "next_token": Objective,
    "dpo": DPO,
    "distill": Distillation,
    "grpo": GRPO,
}


def build_objective(context: Context) -> Objective:
    settings = context.recipe.objective
    chosen = OBJECTIVES.get(settings.name) or chosen_class("objective", settings)
    return chosen(context)
