"""Errors of the other terms where levels are absorbed: the partialled rows, and what clusters make of fixed effects."""

from dataclasses import dataclass, replace

import numpy as np

from linfold.core.jit import kernel
from linfold.core.optimize.absorption import Absorption
from linfold.core.random import Keys
from linfold.core.summaries.levels import prefetch_level
from linfold.core.types import Ints, Mask

MOST_SINGLETON_PASSES = 10
_MIXED = np.uint64(2**64 - 1)


@dataclass(frozen=True, eq=False)
class LevelClusters:
    """The rows of each absorbed level that count towards a sandwich's small-sample correction."""

    rows: Ints
    cluster: Keys
    """(levels, ways): the one that holds them all, or `_MIXED`."""

    @staticmethod
    def of(codes: Ints, clusters: Keys, size: int) -> LevelClusters:
        found = LevelClusters(np.zeros(size, np.int64), np.zeros((size, clusters.shape[1]), np.uint64))
        _add_rows(codes, clusters, found.rows, found.cluster)
        return found

    def __add__(self, other: LevelClusters) -> LevelClusters:
        mine = np.where(self.rows[:, None] > 0, self.cluster, other.cluster)
        agree = (mine == other.cluster) | (other.rows[:, None] == 0)
        return replace(self, rows=self.rows + other.rows, cluster=np.where(agree, mine, _MIXED))

    def rank(self, absorption: Absorption) -> int:
        """As fixest counts it: a fixed effect that is nested in the clusters takes no degree of freedom."""
        terms = absorption.terms
        is_nested = [(self.cluster[levels] != _MIXED).all(axis=0).any() for levels in terms.levels]
        counted = np.flatnonzero(~(np.array(is_nested) & terms.is_fixed_effect)).tolist()
        return max(absorption.profile.rank(terms, self.rows > 0, counted), 1)


def singletons(absorption: Absorption, rows: Ints) -> Mask:
    """A fixed effect with one row fits it exactly. Such rows would only distort the small-sample correction."""
    terms = absorption.terms
    return np.asarray((rows == 1) & np.repeat(terms.is_fixed_effect, np.diff(terms.starts)))


@kernel
def _add_rows(codes: Ints, clusters: Keys, rows: Ints, cluster: Keys) -> None:
    for row in range(len(codes)):
        prefetch_level(codes, row, cluster)
        for term in range(codes.shape[1]):
            level = codes[row, term]
            for way in range(clusters.shape[1]):
                is_same = rows[level] == 0 or cluster[level, way] == clusters[row, way]
                cluster[level, way] = clusters[row, way] if is_same else _MIXED
            rows[level] += 1
