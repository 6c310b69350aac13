"""What the narrowing policies lose on synthetic landscapes whose true losses are known.

    python benchmarks/race_regret.py [--landscapes 200]

Regret is the true loss of the setting that a policy names, less that of the best in the grid.
"""

import argparse
import math
import random
import statistics

from treadle.campaign.grid.definition import Race
from treadle.campaign.grid.policies import Policy
from treadle.campaign.grid.ranking import leader, rank
from treadle.campaign.grid.simulation import simulate
from treadle.campaign.grid.space import Cell, Space, combinations
from treadle.reports.tables import text_table

GRID = {
    "optimizer.lr": [0.001, 0.0014, 0.002, 0.0028, 0.004, 0.0056, 0.008],
    "optimizer.beta1": [0.9, 0.95],
    "optimizer.beta2": [0.9, 0.98, 0.999],
}
HORIZONS = [20, 40, 80, 120, 160]
POLICIES = {
    "full": Policy("full", Race()),
    "lr_ceiling": Policy("lr_ceiling", Race()),
    "race": Policy("race", Race()),
    "race, no ceiling": Policy("race", Race(lr_ceiling=False)),
}


def make_space():
    cells = [Cell(str(h), 100 * h, 1, 90 * h, 90 * h, 0, 0) for h in HORIZONS]
    return Space(GRID, [1, 2, 3], "steps", HORIZONS, [cells] * len(combinations(GRID)))


def landscape(space, rng, drift):
    """True losses by (setting, horizon). The best rate goes as the horizon to the power `drift`."""
    middle_rate = 0.0028 * 2 ** rng.uniform(-0.5, 0.5)
    curvature = rng.uniform(0.01, 0.03)  # The cost of half the best rate; double costs twice that.
    betas = {
        key: (rng.uniform(0, len(values) - 1), rng.uniform(-0.3, 0.3), rng.uniform(0.002, 0.01))
        for key, values in GRID.items()
        if key != "optimizer.lr"
    }
    truth = {}
    for horizon, length in enumerate(HORIZONS):
        doublings = math.log2(length / math.sqrt(HORIZONS[0] * HORIZONS[-1]))
        for setting, values in enumerate(space.settings):
            off = math.log2(values["optimizer.lr"] / middle_rate) - drift * doublings
            loss = 3.1 + 1.5 * length**-0.4 + curvature * off**2 * (2 if off > 0 else 1)
            for key, (best, its_drift, weight) in betas.items():
                loss += weight * (GRID[key].index(values[key]) - best - its_drift * doublings) ** 2
            truth[setting, horizon] = loss
    return truth


def measure(policy, drift, noise, landscapes):
    """The regret at the longest horizon on each landscape, and the mean tokens."""
    space, regrets, tokens = make_space(), [], []
    last = len(HORIZONS) - 1
    for seed in range(landscapes):
        rng = random.Random(seed)
        truth = landscape(space, rng, drift)
        seen = {p: truth[p.setting, p.horizon] + rng.gauss(0, noise) for p in space.points()}
        progress = simulate(space, policy, seen.__getitem__)
        best = min(truth[setting, last] for setting in range(len(space.settings)))
        regrets.append(
            truth[leader(rank(progress.space, progress.losses, last)).setting, last] - best
        )
        tokens.append(sum(progress.tokens.values()))
    return regrets, statistics.fmean(tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--landscapes", type=int, default=200)
    count = parser.parse_args().landscapes
    rows = []
    for drift, noise in ((-0.3, 0.004), (-0.3, 0.016), (0.0, 0.004), (0.3, 0.004)):
        results = {name: measure(p, drift, noise, count) for name, p in POLICIES.items()}
        for name, (regrets, tokens) in results.items():
            mean, high = statistics.fmean(regrets), statistics.quantiles(regrets, n=20)[-1]
            share = tokens / results["full"][1]
            rows.append([drift, noise, name, f"{mean:.4f}", f"{high:.4f}", f"{share:.0%}"])
    print(
        text_table(["drift", "noise", "policy", "mean regret", "95th percentile", "tokens"], rows)
    )


if __name__ == "__main__":
    main()
