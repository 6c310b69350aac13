"""From embeddings to groups: many small clusters, less the poor ones, merged into a few."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import pairwise_distances_argmin

from treadle.errors import InputError
from treadle.mixture.clustering.settings import ClusterSettings
from treadle.mixture.clustering.shards import load_scores, load_vectors

PRUNED = -1
_SAMPLE_PER_CENTRE = 256


@dataclass(frozen=True)
class Grouping:
    fine_centres: NDArray[np.float32]
    alive: NDArray[np.bool_]
    """Which of them were not pruned."""
    centres: NDArray[np.float32]
    """Of the groups, largest first."""

    def assign(self, shard: Path) -> NDArray[np.int64]:
        """The group of each of a shard's documents, or PRUNED."""
        vectors = load_vectors(shard)
        alive = self.alive[_nearest(vectors, self.fine_centres)]
        return np.where(alive, _nearest(vectors, self.centres), PRUNED)


def find_grouping(shards: Sequence[Path], documents: int, settings: ClusterSettings) -> Grouping:
    """The clusters. Memory holds one shard and a sample of the embeddings, however many."""
    clusters, min_score, seed = settings.clusters, settings.min_score, settings.seed
    fine = settings.fine or max(clusters, min(1000, documents // 10))
    if documents < fine:
        raise InputError(f"The input has {documents} documents, too few for {fine} clusters.")
    rng = np.random.default_rng(seed)
    kept = _SAMPLE_PER_CENTRE * fine / documents
    sample = np.concatenate([v[rng.random(len(v)) < kept] for v in map(load_vectors, shards)])
    small = _k_means(sample, fine, seed)
    centres = small.cluster_centers_

    sizes, totals = np.zeros(fine), np.zeros(fine)
    for shard in shards:
        nearest = _nearest(load_vectors(shard), centres)
        sizes += np.bincount(nearest, minlength=fine)
        totals += np.bincount(nearest, load_scores(shard), minlength=fine)
    alive = sizes > 0
    if min_score is not None:
        alive &= totals >= min_score * sizes - 1e-9
    if alive.sum() < clusters:
        remedy = "" if min_score is None else ", or lower --min-score"
        raise InputError(
            f"Only {alive.sum()} small cluster(s) are left to merge into {clusters}. "
            f"Ask for fewer --clusters{remedy}."
        )

    # This lowers the same sum of squares as Ward's linkage, without being bound to early merges.
    merged = _k_means(centres[alive], clusters, seed, sizes[alive], n_init=50)
    # Small clusters straddle the borders between groups, which single documents then settle.
    groups = _k_means(sample[alive[small.labels_]], clusters, seed, init=merged.cluster_centers_)
    by_size = np.argsort(-np.bincount(groups.labels_, minlength=clusters), kind="stable")
    return Grouping(centres, alive, groups.cluster_centers_[by_size])


def _nearest(vectors: NDArray[np.float32], centres: NDArray[np.float32]) -> NDArray[np.int64]:
    return np.asarray(pairwise_distances_argmin(vectors, centres))


def _k_means(
    points: NDArray[np.float32],
    count: int,
    seed: int,
    weights: NDArray[np.float64] | None = None,
    **start: object,
) -> KMeans:
    # Duplicate documents leave some centres empty, which the caller deals with.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        search = KMeans(count, max_iter=50, random_state=seed % 2**32, **start)
        return search.fit(points, sample_weight=weights)
