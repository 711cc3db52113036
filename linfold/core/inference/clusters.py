"""The meat of the cluster-robust sandwich: the outer products of each cluster's summed scores."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy.sparse import csr_array, vstack

from linfold.core.engine.keyed import Keyed
from linfold.core.linalg.tile import Grams, Tile
from linfold.core.random import Keys, mix
from linfold.core.summaries.by_key import SumsByKey, merge_in_shards
from linfold.core.types import Floats

CLUSTERS_PER_TILE = 4096

type ClusterScores = Keyed[int, SumsByKey]
"""For each way of clustering, the sum of the scores in each cluster. After two ways comes their intersection."""


def add_outer_products(runs: Iterable[ClusterScores], most_bytes: int, meat: Grams) -> tuple[int, ...]:
    """Add each cluster's to the meat of its way, and count the clusters."""
    counts = [0] * len(meat.columns)
    for way, sums in merge_in_shards(runs, most_bytes):
        counts[way] += len(sums)
        for start in range(0, len(sums), CLUSTERS_PER_TILE):
            tile = _as_tile(sums, slice(start, start + CLUSTERS_PER_TILE))
            tile.add_grams(np.ones((len(tile.dense), 1)), meat[way : way + 1])
    return tuple(counts[:2])


def small_sample_factor(counts: Sequence[int], rows: int, coefficients: int) -> float:
    """G / (G − 1) × (N − 1) / (N − K), as in Stata and fixest, where G counts the way with fewer clusters."""
    if (clusters := min(counts)) < 2 or rows <= coefficients:
        return np.nan
    return clusters / (clusters - 1) * (rows - 1) / (rows - coefficients)


def row_scores(tile: Tile, gradient: Floats, width: int) -> tuple[Floats, csr_array | None]:
    """Each row's gradient in the coefficients. Levels stay sparse, so sums by cluster never outgrow the rows."""
    if tile.compressed is None:
        return tile.dense * gradient, None
    starts, slots, values = tile.compressed
    ends = starts.astype(np.int32)
    scaled = values * gradient[:, 0].repeat(np.diff(ends))
    return tile.dense * gradient, csr_array((scaled, slots.astype(np.int32), ends), (len(gradient), width))


def sum_by_cluster(clusters: Keys, scores: Sequence[tuple[Floats, csr_array | None]]) -> ClusterScores:
    """`clusters` is (rows, ways), and `scores` has those of the same rows, a tile at a time."""
    if not scores:
        return Keyed()
    dense, sparse = zip(*scores, strict=True)
    columns = np.concatenate(dense), None if sparse[0] is None else vstack(sparse, format="csr")
    ways = list(clusters.T)
    ways += [mix(mix(ways[0], 1), ways[1])] if len(ways) == 2 else []
    return Keyed({way: SumsByKey.of(keys, *columns) for way, keys in enumerate(ways)})


def _as_tile(sums: SumsByKey, rows: slice) -> Tile:
    if sums.sparse is None:
        return Tile(rows, sums.dense[rows], None)
    sparse = sums.sparse[rows].sorted_indices()
    return Tile(
        rows, sums.dense[rows], (sparse.indptr.astype(np.uint64), sparse.indices.astype(np.uint32), sparse.data)
    )
