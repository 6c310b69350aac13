"""What a campaign has found and spent."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.ranking import Standing, Winner, find_winner, rank
from treadle.campaign.grid.space import setting_cells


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
    """Of the decided horizons."""

    def to_dict(self) -> dict[str, Any]:
        """A winner's score stands under the metric's name."""
        values = asdict(self)
        for winner in values["winners"]:
            winner[self.metric] = winner.pop("score")
        return values

    def winners_table(self, *, exact: bool = False) -> tuple[list[str], list[list[Any]]]:
        keys = self.winners[0].settings if self.winners else ()
        rows = [
            [
                *(winner.horizon, *setting_cells(winner.settings), winner.score),
                *(gap if exact else rough(gap) for gap in (winner.spread, winner.lead)),
                "; ".join(winner.caveats()),
            ]
            for winner in self.winners
        ]
        return ["horizon", *keys, self.metric, "spread", "lead", "caveats"], rows


def rough(gap: float | None) -> float | None:
    """A number with two digits, which is all that a few seeds can support."""
    return None if gap is None else float(f"{gap:.2g}")


def rankings(progress: Progress) -> list[list[Standing]]:
    space = progress.space
    return [rank(space, progress.losses, horizon) for horizon in range(len(space.horizons))]


def summarise(progress: Progress, policy: Policy) -> Summary:
    space = progress.space
    decided = policy.decide(space, progress.losses).decided
    horizons, winners = [], []
    for horizon, ranking in enumerate(rankings(progress)):
        tokens = [count for point, count in progress.tokens.items() if point.horizon == horizon]
        steps = {cells[horizon].steps for cells in space.cells}
        horizons.append(
            {
                "horizon": space.horizons[horizon],
                "steps": steps.pop() if len(steps) == 1 else None,
                "runs": len(tokens),
                "tokens": sum(tokens),
                "decided": horizon in decided,
            }
        )
        if horizon in decided and (winner := find_winner(space, ranking, horizon)):
            winners.append(winner)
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
    )


def ranking_record(progress: Progress) -> list[dict[str, Any]]:
    """The rankings as the driver stores them and `audit` expects them. A diverged mean is null."""
    space = progress.space
    return [
        {
            "horizon": space.horizons[horizon],
            "rank": place,
            "settings": space.settings[standing.setting],
            "seeds": list(standing.losses),
            space.metric.name: space.metric.value(standing.mean)
            if standing.mean < math.inf
            else None,
        }
        for horizon, ranking in enumerate(rankings(progress))
        for place, standing in enumerate(ranking, 1)
    ]
