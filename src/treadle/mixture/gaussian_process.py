"""Gaussian-process regression with one length scale per input.

scikit-learn's has no prior on the lengths, which 64 runs over 20 sources need, and builds an
n x n x d array for each gradient.
"""

from typing import Self

import numpy as np
from scipy.linalg import cho_solve, cholesky, lapack
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from treadle.mixture.weights import Array

_ROWS_AT_ONCE = 4096
_LOG_LENGTH_RANGE = (-4.0, 8.0)
_LOG_SIGNAL_RANGE = (-5.0, 8.0)
_LOG_NOISE_RANGE = (-12.0, 1.0)


class GaussianProcess:
    """An RBF kernel whose lengths, signal variance and noise variance are a MAP fit."""

    def fit(self, inputs: Array, values: Array) -> Self:
        self._centre = inputs.mean(axis=0)
        spread = float((inputs - self._centre).std()) or 1.0
        self._mean, self._deviation = float(values.mean()), float(values.std()) or 1.0
        points = (inputs - self._centre) / spread
        targets = (values - self._mean) / self._deviation
        width = inputs.shape[1]
        logs = minimize(
            negative_log_posterior,
            np.array([_prior_log_length(width)] * width + [0.0, -3.0]),
            args=(points, targets),
            jac=True,
            method="L-BFGS-B",
            bounds=[_LOG_LENGTH_RANGE] * width + [_LOG_SIGNAL_RANGE, _LOG_NOISE_RANGE],
            options={"ftol": 1e-6},
        ).x
        self._lengths = spread * np.exp(logs[:-2])
        self._points = (inputs - self._centre) / self._lengths
        signal, noise = np.exp(logs[-2:])
        covariance = signal * _kernel(self._points, self._points) + noise * np.eye(len(points))
        self._coefficients = signal * np.linalg.solve(covariance, targets)
        return self

    def predict(self, inputs: Array) -> Array:
        points = (inputs - self._centre) / self._lengths
        parts = np.array_split(points, 1 + len(points) // _ROWS_AT_ONCE)
        means = [_kernel(part, self._points) @ self._coefficients for part in parts]
        return np.asarray(self._mean + self._deviation * np.concatenate(means))


def negative_log_posterior(logs: Array, points: Array, targets: Array) -> tuple[float, Array]:
    """Its value and gradient, at the logarithms of the lengths, the signal and the noise."""
    scaled = points / np.exp(logs[:-2])
    signal, noise = np.exp(logs[-2:])
    kernel = signal * _kernel(scaled, scaled)
    factor = cholesky(kernel + noise * np.eye(len(points)), lower=True, check_finite=False)
    solved = cho_solve((factor, True), targets, check_finite=False)
    lower_inverse = lapack.dpotri(factor, lower=True)[0]
    # Each derivative is half the sum of this matrix times the covariance's own derivative.
    slope = lower_inverse + np.tril(lower_inverse, -1).T - np.outer(solved, solved)
    weighted = slope * kernel
    by_length = weighted.sum(axis=1) @ scaled**2 - (scaled * (weighted @ scaled)).sum(axis=0)
    from_prior = logs[:-2] - _prior_log_length(points.shape[1])
    value = targets @ solved / 2 + np.log(np.diag(factor)).sum() + from_prior @ from_prior / 2
    by_variance = [weighted.sum() / 2, noise * np.trace(slope) / 2]
    return float(value), np.concatenate([by_length + from_prior, by_variance])


def _prior_log_length(width: int) -> float:
    """The expected log length scale. Distances grow with the root of the number of inputs."""
    return float(np.log(3 * np.sqrt(width)))


def _kernel(first: Array, second: Array) -> Array:
    similarity: Array = np.exp(-cdist(first, second, "sqeuclidean") / 2)
    return similarity
