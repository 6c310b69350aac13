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
    centres: NDArray[np.float32]
    groups: NDArray[np.int64]
    """The group of each centre, largest first, or PRUNED."""

    def assign(self, shard: Path) -> NDArray[np.int64]:
        """The group of each of a shard's documents."""
        return self.groups[_nearest(shard, self.centres)]


def find_grouping(shards: Sequence[Path], documents: int, settings: ClusterSettings) -> Grouping:
    """Memory holds one shard and a sample of the embeddings, however many there are."""
    clusters, min_score, seed = settings.clusters, settings.min_score, settings.seed
    fine = settings.fine or max(clusters, min(1000, documents // 10))
    if documents < fine:
        raise InputError(f"The input has {documents} documents, too few for {fine} clusters.")
    rng = np.random.default_rng(seed)
    kept = _SAMPLE_PER_CENTRE * fine / documents
    sample = [vectors[rng.random(len(vectors)) < kept] for vectors in map(load_vectors, shards)]
    # One start serves for many centres, whose faults the merging hides.
    starts = 1 if fine >= 5 * clusters else 10
    centres = _k_means(np.concatenate(sample), fine, starts, seed).cluster_centers_

    sizes, totals = np.zeros(fine), np.zeros(fine)
    for shard in shards:
        nearest = _nearest(shard, centres)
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
    merged = _k_means(centres[alive], clusters, 50, seed, weights=sizes[alive]).labels_
    by_size = np.argsort(-np.bincount(merged, sizes[alive]), kind="stable")
    groups = np.full(fine, PRUNED, dtype=np.int64)
    groups[alive] = np.argsort(by_size)[merged]
    return Grouping(centres, groups)


def _nearest(shard: Path, centres: NDArray[np.float32]) -> NDArray[np.int64]:
    return np.asarray(pairwise_distances_argmin(load_vectors(shard), centres))


def _k_means(
    points: NDArray[np.float32],
    count: int,
    starts: int,
    seed: int,
    weights: NDArray[np.float64] | None = None,
) -> KMeans:
    # Duplicate documents leave some centres empty, which the caller deals with.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        search = KMeans(count, n_init=starts, max_iter=50, random_state=seed % 2**32)
        return search.fit(points, sample_weight=weights)
