import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.paths import reference
from treadle.errors import InputError
from treadle.mixture.definition import Search
from treadle.mixture.preparation import read_candidates
from treadle.mixture.proposals import choose_mixture, effect_curves, propose_round, sample_mixtures
from treadle.mixture.verdict import MixtureVerdict
from treadle.mixture.weights import apportion, limit_shares, normalise, token_limits, within_caps

SOURCES = st.lists(st.tuples(st.floats(0, 1), st.integers(1, 10**12)), min_size=2, max_size=30)


@given(SOURCES, st.floats(0.01, 1))
def test_tokens_sum_exactly_and_respect_the_cap(sources, part_of_the_most):
    sizes = {str(at): size for at, (_, size) in enumerate(sources)}
    budget = max(1, int(4 * sum(sizes.values()) * part_of_the_most))
    limits = token_limits(sizes, budget, 4)
    wanted = np.array([weight for weight, _ in sources])
    shares = within_caps(wanted, limit_shares(limits, budget))
    tokens = apportion(dict(zip(sizes, shares.tolist(), strict=True)), budget, limits)
    assert sum(tokens.values()) == budget
    assert all(tokens[name] <= 4 * size for name, size in sizes.items())
    np.testing.assert_allclose(list(tokens.values()), shares * budget, atol=2)


def test_the_excess_goes_to_the_others_in_proportion():
    capped = within_caps(np.array([0.7, 0.2, 0.1, 0.0]), np.array([0.4, 1, 1, 1]))
    np.testing.assert_allclose(capped, [0.4, 0.4, 0.2, 0.0])


def test_a_budget_beyond_the_pool_is_refused():
    with pytest.raises(InputError, match="needs 5 epochs, and max_epochs is 4"):
        token_limits({"a": 100, "b": 100}, 1000, 4)


def test_the_recorded_candidates_load_and_give_the_recorded_tokens():
    records = json.loads(reference("jobs/mixture-search/candidates.json").read_text())
    listed = [{"name": r["candidate_id"], "weights": r["mixture_ratio"]} for r in records]
    values = {"recipe": "proxy.yaml", "targets": {"t": "t"}, "budget": "100B", "candidates": listed}
    search = Search.from_dict(values)
    candidates = read_candidates(search.candidates, [str(number) for number in range(1, 21)])
    assert len(candidates) == 64
    for candidate, record in zip(candidates, records, strict=True):
        tokens, recorded = (
            apportion(candidate.weights, search.budget),
            record["tokens_at_target_100b"],
        )
        assert sum(tokens.values()) == 10**11
        assert max(abs(tokens[name] - recorded[name]) for name in recorded) <= 1


def test_samples_centre_on_the_root_of_the_shares_and_keep_tiny_sources():
    shares = np.array([0.8, 0.15, 0.049999, 0.000001])
    draws = sample_mixtures(shares, 20_000, np.random.default_rng(0))
    np.testing.assert_allclose(draws.sum(axis=1), 1)
    np.testing.assert_allclose(draws.mean(axis=0), normalise(np.sqrt(shares)), atol=0.01)
    assert (draws[:, 3] > 0).sum() > 100


def cross_entropy(mixtures):
    """Least at (0.6, 0.3, 0.1)."""
    return -np.log(mixtures + 1e-9) @ np.array([0.6, 0.3, 0.1])


@pytest.mark.parametrize(
    ("caps", "optimum"), [((1, 1, 1), (0.6, 0.3, 0.1)), ((0.2, 1, 1), (0.2, 0.6, 0.2))]
)
def test_the_known_optimum_is_found(caps, optimum):
    rng, caps = np.random.default_rng(0), np.array(caps, float)
    tried = sample_mixtures(np.ones(3), 64, rng)
    np.testing.assert_allclose(choose_mixture(cross_entropy, tried, caps, rng), optimum, atol=0.01)
    proposed = propose_round(cross_entropy, np.ones(3), caps, 16, rng)
    assert (proposed <= caps).all()
    assert len(np.unique(proposed, axis=0)) == 16
    assert np.abs(proposed - optimum).max() < 0.1


def test_the_choice_goes_no_further_than_the_runs():
    tried = np.array([[0.1, 0.9], [0.4, 0.6], [0.2, 0.8]])
    best = choose_mixture(lambda w: -w[:, 0], tried, np.ones(2), np.random.default_rng(0))
    np.testing.assert_allclose(best, [0.4, 0.6])


def test_an_effect_keeps_the_other_proportions():
    curves = effect_curves(lambda w: w[:, 1], np.array([0.5, 0.4, 0.1]), np.tile([0, 0.5], (3, 1)))
    np.testing.assert_allclose(curves, [[0.8, 0.4], [0, 0.5], [4 / 9, 2 / 9]])


@pytest.mark.parametrize(
    ("natural", "outcome"),
    [((2.3, 2.4), "better"), ((2.1, 2.15), "no better"), ((1.5, 1.6), "worse"), ((3,), "unknown")],
)
def test_a_gain_counts_only_beyond_the_seed_spread(natural, outcome):
    scores = {"chosen": {1: 2.0, 2: 2.1}, "natural": dict(enumerate(natural)), "uniform": {}}
    assert MixtureVerdict(scores).against("natural")["outcome"] == outcome


def test_a_lead_between_seeds_that_all_agree_is_not_called_real():
    verdict = MixtureVerdict({"chosen": {1: 1.0, 2: 1.0}, "natural": {1: 1.001, 2: 1.001}})
    assert verdict.against("natural")["outcome"] == "unknown"
