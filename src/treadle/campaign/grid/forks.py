"""The steps that settings have in common before their stages part."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from treadle.campaign.grid.space import Cell
from treadle.data.order.stages import Stages
from treadle.files import json_sha256
from treadle.recipe.schema import Recipe


def with_forks(
    recipes: Sequence[Recipe], identities: Sequence[str], cells: list[list[Cell]]
) -> list[list[Cell]]:
    """All by setting. `identities` say what decides a setting's result apart from its stages."""
    families = defaultdict(list)
    for setting, recipe in enumerate(recipes):
        # The best model may lie before a fork, and a recorded stage is not compared on resume.
        if recipe.train.final_model == "last" and not any(s.recorded for s in recipe.stages):
            families[identities[setting]].append(setting)
    forked = [list(row) for row in cells]
    for identity, settings in families.items():
        places = [(s, horizon) for s in settings for horizon in range(len(cells[s]))]
        steps = {first - 1 for s, h in places for first, _ in cells[s][h].stages}
        steps |= {cells[s][h].branch_step for s, h in places}
        forks = {(s, h): _forks(identity, recipes[s], cells[s][h], steps) for s, h in places}
        sharing = defaultdict(set)
        for (setting, _), own in forks.items():
            for fork in own:
                sharing[fork].add(setting)
        for (setting, horizon), own in forks.items():
            shared = {fork: step for fork, step in own.items() if len(sharing[fork]) > 1}
            forked[setting][horizon] = replace(cells[setting][horizon], forks=shared)
    return forked


def _forks(identity: str, recipe: Recipe, cell: Cell, steps: set[int]) -> dict[str, int]:
    stages, forks = Stages(recipe, cell.steps), {}
    for step in sorted(step for step in steps if cell.carried_steps < step < cell.steps):
        begun = [[first, stage.changes] for first, stage in stages.stated_until(step)]
        length = cell.steps if step > cell.shared_steps else None
        forks[json_sha256([identity, step, begun, length])] = step
    return forks
