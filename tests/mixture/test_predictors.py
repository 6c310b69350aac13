import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

from support.paths import reference
from treadle.mixture.fit import join_tables
from treadle.mixture.gaussian_process import negative_log_posterior
from treadle.mixture.predictors import cross_validate, fit_predictor, spearman

PILE_CC = "metric/the_pile_pile_cc_val_loss"


def regmix(part, size, targets=()):
    files = (
        reference(f"data/regmix/{part}_{kind}_{size}.csv") for kind in ("mixture", "pile_loss")
    )
    return join_tables(*files, targets)


def test_the_posterior_is_scikit_learns_likelihood_with_a_prior():
    rng = np.random.default_rng(0)
    points, targets, logs = rng.normal(size=(20, 4)), rng.normal(size=20), rng.normal(size=6)
    lengths, (signal, noise) = np.exp(logs[:4]), np.exp(logs[4:])
    kernel = ConstantKernel(signal) * RBF(lengths) + WhiteKernel(noise)
    theirs = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(points, targets)
    prior = ((logs[:4] - np.log(6)) ** 2).sum() / 2
    value, gradient = negative_log_posterior(logs, points, targets)
    assert value == pytest.approx(prior - theirs.log_marginal_likelihood() - 10 * np.log(2 * np.pi))
    numeric = approx_fprime(logs, lambda at: negative_log_posterior(at, points, targets)[0])
    np.testing.assert_allclose(gradient, numeric, atol=1e-4)


def test_regmix_with_all_512_runs():
    predictor = regmix("train", "1m", [PILE_CC]).fit("gp")
    for size, least in (("1m", 0.990), ("60m", 0.986), ("1B", 0.960)):
        test = regmix("test", size, [PILE_CC])
        correlation = spearman(predictor(test.mixtures), test.objective)
        print(f"Pile-CC, 512 runs, {size}: {correlation:.4f}")
        assert correlation >= least


def test_regmix_with_64_runs():
    train, test = regmix("train", "1m"), regmix("test", "1m")
    column, correlations = train.targets.index(PILE_CC), []
    for seed in range(10):
        some = np.random.default_rng(seed).choice(512, 64, replace=False)
        predictor = fit_predictor("gp", train.mixtures[some], train.scores[some], train.importance)
        pile_cc = spearman(predictor.scores(test.mixtures)[:, column], test.scores[:, column])
        correlations.append((pile_cc, spearman(predictor(test.mixtures), test.objective)))
    print(f"Pile-CC and the mean loss, 64 runs, 1m: {np.mean(correlations, axis=0).round(4)}")
    assert np.mean(correlations, axis=0).min() >= 0.97


@pytest.mark.parametrize("name", ["gp", "lightgbm", "ridge"])
def test_cross_validation_finds_signal_and_none_in_repeated_noise(name):
    rng = np.random.default_rng(0)
    mixtures = np.tile(rng.dirichlet(np.ones(4), 50), (2, 1))
    scores = np.column_stack([mixtures[:, 0] ** -0.1, np.tile(rng.normal(size=50), 2)])
    predicted = cross_validate(name, mixtures, scores)
    assert spearman(predicted[:, 0], scores[:, 0]) > 0.95
    assert spearman(predicted[:, 1], scores[:, 1]) < 0.3
