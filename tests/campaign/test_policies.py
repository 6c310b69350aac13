import math
import random
import runpy
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.paths import ROOT
from treadle.campaign.grid.definition import Race
from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.progress import Progress
from treadle.campaign.grid.ranking import find_winner, rank
from treadle.campaign.grid.retention import expendable
from treadle.campaign.grid.simulation import simulate
from treadle.campaign.grid.space import Cell, Point, Space
from treadle.campaign.report.summary import summarise

RACE = Policy("race", Race(keep_at_least=2))


def make_space(rates, seeds=(1, 2), horizons=(10, 20, 40)):
    cells = [Cell(str(h), h, 1, h - 2, h - 2, 0, 0) for h in horizons]
    grid = {"optimizer.lr": list(rates)}
    return Space(grid, list(seeds), "steps", list(horizons), [cells] * len(rates))


def by_setting(space, rows):
    """Losses at the first horizon: a row for each setting, and a column for each seed."""
    return {
        Point(setting, seed, 0): loss
        for setting, row in enumerate(rows)
        for seed, loss in zip(space.seeds, row, strict=True)
    }


@given(
    seed=st.integers(0, 10**6),
    name=st.sampled_from(["full", "lr_ceiling", "race"]),
    retention=st.sampled_from(["latest", "contenders"]),
)
def test_neither_the_order_of_endings_nor_retention_changes_a_campaign(seed, name, retention):
    rng = random.Random(seed)
    space, policy = make_space([1, 2, 3, 4, 5]), Policy(name, RACE.race)
    losses = {p: rng.gauss(3, 0.01) if rng.random() > 0.1 else math.inf for p in space.points()}
    progress = Progress(space)
    while startable := list(progress.startable(policy.decide(space, progress.losses))):
        point = rng.choice(startable)
        _, start = progress.parent(point) or (None, 0)
        cell = space.cell(point)
        progress.add(point, losses[point], cell.steps - start, {cell.branch_step, cell.steps})
        decision = policy.decide(space, progress.losses)
        for doomed, step, _ in expendable(progress, decision, retention):
            progress.checkpoints[doomed].remove(step)

    undisturbed = simulate(space, policy, losses.__getitem__)
    assert progress.tokens == undisturbed.tokens
    for winner in summarise(progress, policy).winners:
        setting, horizon = (
            space.settings.index(winner.settings),
            space.horizons.index(winner.horizon),
        )
        for point in space.replicas(setting, horizon):
            assert progress.checkpoints[point] == undisturbed.checkpoints[point]
    beyond = len(space.horizons)
    survivors = policy.decide(space, progress.losses).contenders[beyond]
    for setting in range(5) if retention == "latest" else survivors:
        for point in space.replicas(setting, beyond):
            assert progress.parent(point) == undisturbed.parent(point)


def test_full_does_not_wait_for_a_horizon_to_end():
    space = make_space([1, 2], seeds=[1])
    progress = Progress(space)
    progress.add(Point(0, 1, 0), 3.0, 10, {8, 10})
    startable = progress.startable(Policy("full", Race()).decide(space, progress.losses))
    assert list(startable) == [Point(1, 1, 0), Point(0, 1, 1)]


def test_a_tie_goes_to_the_lower_rate():
    space = make_space([4, 1, 2])
    decision = Policy("lr_ceiling", Race()).decide(space, by_setting(space, [(3, 3)] * 3))
    assert decision.contenders[1] == [1]


def test_race_replicates_only_contenders():
    space = make_space([1, 2, 3], horizons=[10])
    losses = by_setting(space, [(3.0, 3.001), (3.005, 2.99), (3.2, 1.0)])
    progress = simulate(space, RACE, losses.__getitem__)
    assert losses.keys() - progress.losses.keys() == {Point(2, 2, 0)}
    assert summarise(progress, RACE).winners[0].settings == {"optimizer.lr": 2}


def test_race_widens_its_margin_to_the_noise_that_it_meets():
    space = make_space([1, 2, 3], horizons=[10])
    losses = by_setting(space, [(3.0, 3.2), (3.05, 3.0), (4.0, 4.0)])
    [winner] = summarise(simulate(space, RACE, losses.__getitem__), RACE).winners
    assert winner.settings == {"optimizer.lr": 2}


def test_race_does_not_widen_for_a_seed_that_shifts_every_setting():
    space = make_space([1, 2, 3], horizons=[10])
    losses = by_setting(space, [(3.0, 3.2), (3.05, 3.25), (3.1, 3.3)])
    progress = simulate(space, RACE, losses.__getitem__)
    assert losses.keys() - progress.losses.keys() == {Point(2, 2, 0)}


def test_race_looks_further_when_its_leader_diverges_on_another_seed():
    space = make_space([1, 2], horizons=[10])
    losses = by_setting(space, [(3.5, 3.5), (3.0, math.inf)])
    [winner] = summarise(simulate(space, RACE, losses.__getitem__), RACE).winners
    assert winner.settings == {"optimizer.lr": 1}


@pytest.mark.parametrize(
    ("rows", "caveats"),
    [
        ([(3.2, 3.21), (3.0, 3.01), (3.3, 3.31)], []),
        ([(3.0, 3.04), (2.99, 3.03), (3.3, 3.31)], ["within seed noise"]),
        ([(3.2, 3.21), (3.1, 3.11), (3.0, 3.01)], ["edge of the grid: highest lr"]),
        ([(3.2, 3.21), (3.1, 3.11), (3.0, math.inf)], []),
    ],
)
def test_a_winner_comes_with_its_caveats(rows, caveats):
    space = make_space([1, 2, 3])
    assert find_winner(space, rank(space, by_setting(space, rows), 0), 0).caveats() == caveats


def test_race_has_little_regret_on_landscapes_that_did_not_shape_it():
    benchmark = runpy.run_path(ROOT / "benchmarks/race_regret.py")
    noise = 0.004

    def measure(name, drift):
        regrets, tokens = benchmark["measure"](benchmark["POLICIES"][name], drift, noise, 30)
        return statistics.fmean(regrets), tokens

    (_, full_tokens), (regret, tokens) = measure("full", -0.3), measure("race", -0.3)
    assert regret < noise
    assert tokens < 0.25 * full_tokens
    # A best rate that rises is what the ceiling cannot follow.
    assert measure("race, no ceiling", 0.3)[0] < measure("race", 0.3)[0] / 2
