"""`treadle ladder fit`, against a published fit, scipy, and laws that are known."""

import numpy as np
import pytest

from support.paths import reference
from support.questions import write_csv
from treadle.ladder.forecast import Forecaster, _student
from treadle.ladder.law import HUBER_DELTA, Law, Runs, fit_law
from treadle.ladder.table import read_runs

COLUMNS = ("parameters", "tokens", "loss")
KNOWN = Law(E=1.7, A=400, B=1500, alpha=0.33, beta=0.36)


def grid(law=KNOWN, sizes=(1e7, 2e7, 4e7, 8e7, 16e7), ratios=(5, 10, 20, 40)):
    return [(int(n), int(n * r), float(law.loss(n, n * r))) for n in sizes for r in ratios]


def noisy(rows, deviation, rng):
    return [(n, d, loss * float(np.exp(rng.normal(0, deviation)))) for n, d, loss in rows]


@pytest.fixture
def fit(cli, tmp_path):
    def run(rows, predict=None, *flags):
        write_csv(tmp_path / "runs.csv", rows, header=COLUMNS)
        if predict:
            write_csv(tmp_path / "big.csv", predict, header=COLUMNS[:2])
            flags += ("--predict", tmp_path / "big.csv")
        return cli("ladder", "fit", tmp_path / "runs.csv", "--json", *flags)

    return run


def test_chinchilla_agrees_with_the_published_replication(cli):
    """Besiroglu et al. 2024."""
    law = cli("ladder", "fit", reference("data/scaling/chinchilla.csv"), "--json").json["law"]
    assert [law["A"], law["B"]] == pytest.approx([477.8, 2143.9], rel=0.002)
    assert [law["E"], law["alpha"], law["beta"]] == pytest.approx([1.817, 0.347, 0.367], abs=5e-4)


@pytest.mark.parametrize(
    ("limit", "forecast", "mean", "worst", "inside"),
    [(1e21, 23, 1.05, 2.78, 20), (1e20, 104, 0.89, 4.09, 98), (1e19, 192, 2.48, 14.17, 167)],
)
def test_chinchillas_largest_runs_are_forecast_as_the_docs_say(
    fit, limit, forecast, mean, worst, inside
):
    runs = read_runs(reference("data/scaling/chinchilla.csv"))
    rows = np.column_stack([runs.parameters, runs.tokens, runs.losses])
    small, large = rows[runs.compute <= limit], rows[runs.compute > limit]
    result = fit(small.tolist(), large[:, :2].tolist()).json
    errors = 100 * np.abs(result["predictions"] / large[:, 2] - 1)
    low, high = np.transpose(result["intervals"])
    assert len(errors) == forecast
    assert [errors.mean(), errors.max()] == pytest.approx([mean, worst], abs=0.02)
    assert ((low <= large[:, 2]) & (large[:, 2] <= high)).sum() == pytest.approx(inside, abs=1)


@pytest.mark.parametrize("seed", range(5))
def test_a_drawn_law_is_recovered_from_its_own_losses(seed):
    rng = np.random.default_rng(seed)
    alpha, beta = rng.uniform(0.15, 0.8, 2)
    terms = rng.uniform(0.2, 2, 3)
    law = Law(terms[0], terms[1] * 4e7**alpha, terms[2] * 6e8**beta, alpha, beta)
    assert vars(fit_law(Runs.of(grid(law)))) == pytest.approx(vars(law), rel=1e-3)


@pytest.mark.filterwarnings("ignore:overflow")  # Some of scipy's trial steps are wild.
@pytest.mark.parametrize("seed", range(3))
def test_scipy_finds_no_better_law(seed):
    from scipy.optimize import least_squares
    from scipy.special import huber

    runs = Runs.of(noisy(grid(), 0.01, np.random.default_rng(seed)))

    def errors(law):
        return np.log(law.loss(runs.parameters, runs.tokens) / runs.losses)

    start = np.log(list(vars(KNOWN).values()))
    theirs = least_squares(
        lambda logs: errors(Law(*np.exp(logs))), start, loss="huber", f_scale=HUBER_DELTA
    )
    assert huber(HUBER_DELTA, errors(fit_law(runs))).sum() <= theirs.cost * 1.001


def test_students_t_is_that_of_the_tables():
    tabled = {1: 6.314, 2: 2.920, 3: 2.353, 5: 2.015, 30: 1.697}
    assert {freedom: _student(freedom) for freedom in tabled} == pytest.approx(tabled, rel=0.02)


def test_intervals_hold_most_further_runs_and_widen_with_the_distance():
    rng, inside = np.random.default_rng(0), 0
    for _ in range(20):
        forecaster = Forecaster(Runs.of(noisy(grid(), 0.003, rng)), 0.01)
        near, far = forecaster.forecast(2e8, 4e9), forecaster.forecast(1e9, 2e10)
        assert near.high / near.low < far.high / far.low < 1.2
        inside += far.low <= KNOWN.loss(1e9, 2e10) * np.exp(rng.normal(0, 0.003)) <= far.high
    assert inside >= 16


def test_predictions_follow_the_rows_and_one_bad_run_moves_nothing(fit):
    rows = grid()
    rows[5] = (*rows[5][:2], 9.0)
    result = fit(rows, [("7B", "1.4T"), ("1e9", "20,000,000,000")]).json
    assert result["predictions"] == pytest.approx(KNOWN.loss([7e9, 1e9], [1.4e12, 2e10]), rel=0.005)
    assert result["self_test"]["passed"]
    assert result["cautions"] == []


def test_a_largest_size_that_leaves_the_law_fails_the_self_test(fit):
    rows = [(n, d, loss * (1.05 if n > 1e8 else 1)) for n, d, loss in grid()]
    outcome = fit(rows)
    test = outcome.json["self_test"]
    assert (test["passed"], {run["parameters"] for run in test["runs"]}) == (False, {16e7})
    assert test["error"] == pytest.approx(1 - 1 / 1.05, rel=1e-3)
    assert "failed its self-test" in outcome.err
    for tolerance in (0.05, "5%"):
        assert fit(rows, None, "--tolerance", tolerance).json["self_test"]["passed"]


def test_a_law_without_a_floor_is_named(fit):
    assert "no floor" in fit(grid(Law(0, 400, 1500, 0.33, 0.36))).err


def test_seeds_are_averaged_and_widen_the_interval(fit):
    seeds = [(n, d, loss * factor) for n, d, loss in grid() for factor in (0.99, 1.01)]
    result = fit(seeds, [(4e7, 8e8)]).json
    [loss], [(low, high)] = result["predictions"], result["intervals"]
    assert (result["runs"], loss) == (20, pytest.approx(KNOWN.loss(4e7, 8e8)))
    assert low < 0.99 * loss < 1.01 * loss < high


@pytest.mark.parametrize(
    ("rows", "known", "message"),
    [
        (grid(sizes=1e7 * 2 ** np.arange(8), ratios=[20]), (4e9, 8e10), "follow from their sizes"),
        (grid(sizes=[1e7, 4e7]), (1e7, 8e8), "fewer than three sizes"),
        (
            [(2**n, 1e9, float(KNOWN.loss(2**n, 1e9))) for n in range(20, 28)],
            (1e9, 1e9),
            "fewer than three lengths",
        ),
    ],
)
def test_runs_forecast_only_along_what_they_vary(fit, rows, known, message):
    outcome = fit(rows, [known])
    assert outcome.json["predictions"] == pytest.approx([float(KNOWN.loss(*known))], rel=0.005)
    assert "do not determine the coefficients" in outcome.err
    refused = fit(rows, [(1e9, 1e12)])
    assert (refused.code, message in refused.err) == (2, True)


def test_too_few_runs_for_a_self_test_are_called_untested(fit):
    outcome = fit(grid(sizes=[1e7, 2e7, 4e7]))
    assert outcome.json["self_test"] is None
    assert "untested" in outcome.err


def test_a_spreadsheets_table_reads_as_the_plain_one(cli, fit, tmp_path):
    def spelled(n, d, loss):
        return f"run;{n / 1e6:g}M;{d:,};".replace(",", ".") + str(loss).replace(".", ",")

    lines = ["My runs", "Name;Params;Tokens;Val Loss", *(spelled(*row) for row in grid())]
    (tmp_path / "sheet.csv").write_text("\r\n".join([*lines, "lost;1B;20B;diverged"]), "utf-16")
    outcome = cli("ladder", "fit", tmp_path / "sheet.csv", "--json")
    assert outcome.json == fit(grid()).json
    assert "without a loss are left out: 23" in outcome.err


def test_points_separate_thousands_where_another_count_shows_it(tmp_path):
    write_csv(tmp_path / "runs.csv", [("33.192", "1.085.056", "3.125")], header=COLUMNS)
    runs = read_runs(tmp_path / "runs.csv")
    assert (*runs.parameters, *runs.tokens, *runs.losses) == (33_192, 1_085_056, 3.125)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (grid()[:5], "at least 6"),
        ([], "a row for each run"),
        ([*grid(), (0, 1e9, 3)], "row 22: 'parameters' holds '0'"),
        ([*grid(), ("33.192", 1e9, 3)], "'parameters' holds '33.192'"),
        ([*grid(), (1e9, "many", 3)], "'tokens' holds 'many'"),
        ([*grid(), (1e9, 1e9, -3)], "'loss' holds '-3'"),
    ],
)
def test_bad_tables_are_refused(fit, rows, message):
    outcome = fit(rows)
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err
