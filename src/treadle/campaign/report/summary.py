"""What a campaign has found and spent."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.ranking import Winner, find_winner, rank_all
from treadle.campaign.grid.space import Space, is_number, setting_cells, value_label
from treadle.console import short_count

Table = tuple[list[str], list[list[Any]]]


@dataclass(frozen=True)
class Summary:
    policy: str
    metric: str
    unit: str
    runs: int
    """That have ended."""
    tokens: int
    """That they trained."""
    full_tokens: int
    """That the whole grid would train from scratch."""
    horizons: list[dict[str, Any]]
    """Each with its `horizon`, `steps`, `runs`, `tokens`, and whether it is `decided`."""
    winners: list[Winner]
    """Of each size's decided horizons, smallest size first."""
    no_winner: list[dict[str, Any]]
    """Each `size` and `horizon` that is decided, and at which every setting diverged."""

    def to_dict(self) -> dict[str, Any]:
        """A winner's score stands under the metric's name."""
        values = asdict(self)
        for winner in values["winners"]:
            winner[self.metric] = winner.pop("score")
        return values


def winners_table(
    space: Space, winners: Sequence[Winner], *, exact: bool = False, with_cost: bool = False
) -> Table:
    """A row for each winner, with its caveats last. Sizes always come with their cost."""
    keys, cells_of = setting_columns(space, exact=exact)
    with_cost = with_cost or space.has_sizes
    rows = [
        [
            *([winner.size] if winner.size else []),
            *(winner.horizon, *cells_of(winner.settings), winner.score),
            *(gap if exact else rough(gap) for gap in (winner.spread, winner.lead)),
            *(cost_cells(winner.parameters, winner.flops, exact=exact) if with_cost else []),
            "; ".join(winner.caveats()),
        ]
        for winner in winners
    ]
    size, cost = ["size"] * space.has_sizes, ["parameters", "flops"] * with_cost
    return [*size, "horizon", *keys, space.metric.name, "spread", "lead", *cost, "caveats"], rows


def setting_columns(
    space: Space, *, exact: bool
) -> tuple[list[str], Callable[[Mapping[str, Any]], list[Any]]]:
    """The keys to show, and a setting's cells. For a reader, the size stands for its keys."""
    if exact:
        return list(space.grid), setting_cells
    keys = space.tuned_keys if space.has_sizes else list(space.grid)

    def cells(settings: Mapping[str, Any]) -> list[Any]:
        values = ((settings[key], space.grid[key]) for key in keys)
        return [value if is_number(value) else value_label(value, among) for value, among in values]

    return keys, cells


def cost_cells(parameters: int | None, flops: int | None, *, exact: bool) -> list[Any]:
    if exact or parameters is None or flops is None:
        return [parameters, flops]
    return [short_count(parameters), f"{flops:.2e}".replace("e+", "e")]


def rough(gap: float | None) -> float | None:
    """A number with two digits, which is all that a few seeds can support."""
    return None if gap is None else float(f"{gap:.2g}")


def summarise(progress: Progress, policy: Policy) -> Summary:
    space = progress.space
    decision = policy.decide(space, progress.losses)
    horizons, winners, no_winner = [], [], []
    for horizon in range(len(space.horizons)):
        tokens = [count for point, count in progress.tokens.items() if point.horizon == horizon]
        steps = {cells[horizon].steps for cells in space.cells}
        horizons.append(
            {
                "horizon": space.horizons[horizon],
                "steps": steps.pop() if len(steps) == 1 else None,
                "runs": len(tokens),
                "tokens": sum(tokens),
                "decided": horizon in decision.decided,
            }
        )
    for (size, horizon), ranking in rank_all(space, progress.losses).items():
        if horizon in decision.decided_by_size[size]:
            if winner := find_winner(space, ranking, horizon, size):
                winners.append(winner)
            else:
                no_winner.append({"size": size, "horizon": space.horizons[horizon]})
    tokens_trained = sum(progress.tokens.values())
    runs, full_tokens = len(progress.losses), space.full_tokens()
    return Summary(
        policy.name,
        space.metric.name,
        space.unit,
        runs,
        tokens_trained,
        full_tokens,
        horizons,
        winners,
        no_winner,
    )


def ranking_record(progress: Progress) -> list[dict[str, Any]]:
    """The rankings as the driver stores them and `audit` expects them. A diverged mean is null."""
    space = progress.space
    return [
        {
            **({"size": size} if size else {}),
            "horizon": space.horizons[horizon],
            "rank": place,
            "settings": space.settings[standing.setting],
            "seeds": list(standing.losses),
            space.metric.name: space.metric.value(standing.mean)
            if standing.mean < math.inf
            else None,
        }
        for (size, horizon), ranking in rank_all(space, progress.losses).items()
        for place, standing in enumerate(ranking, 1)
    ]
