"""Two models' scores on the same rows, which neither trained on, and the noise in their difference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate
from operator import add

import numpy as np
from scipy.special import stdtrit

from linfold.core.block import Block
from linfold.core.data.rows import Rows
from linfold.core.engine.keyed import Keyed
from linfold.core.prediction.predictor import Predictor
from linfold.core.random import Keys, key_of, mix
from linfold.core.selection.block_scores import score_block
from linfold.core.selection.metrics import Scores
from linfold.core.selection.ranking import Ranking, ranking_for
from linfold.core.types import Floats, Mask

MOST_ROWS = 2_000_000
"""More test rows are sampled down to about this many, since the driver holds their ids."""
GROUPS = 40
CONFIDENCE = 0.975


@dataclass(frozen=True, eq=False)
class RowIds:
    """A set of rows, by a hash of file and record number."""

    keys: Keys | None
    """Sorted; None stands for all rows."""
    limit: int
    """Rows whose key, cut to 53 bits, is past this are sampled out."""

    @staticmethod
    def sampling(rows: Rows) -> RowIds:
        return RowIds(None, int(min(MOST_ROWS / max(rows.counts[rows.split.test].sum(), 1), 1) * 2**53))

    def __len__(self) -> int:
        return 0 if self.keys is None else len(self.keys)

    def among(self, rows: Rows, is_new: Callable[[Block], Mask] | None) -> RowIds:
        """Those in the test part of `rows` that have weight and are new."""
        found = rows.fold(partial(self._find, rows.split.test, is_new), "find rows for the promotion")
        return replace(self, keys=np.sort(np.concatenate(found)))

    def select(self, block: Block) -> Block:
        return block[self._holds(block)]

    def _find(self, part: int, is_new: Callable[[Block], Mask] | None, block: Block) -> list[Keys]:
        block = block[self._holds(block) & (block.part == part) & (block.weight is None or block.weight > 0)]
        return [_keys(block if is_new is None or not len(block) else block[is_new(block)])]

    def _holds(self, block: Block) -> Mask:
        keys = _keys(block)
        if self.keys is None:
            return keys >> np.uint64(11) < self.limit
        return np.searchsorted(self.keys, keys, "right") > np.searchsorted(self.keys, keys)


def _keys(block: Block) -> Keys:
    assert block.records is not None
    return mix(key_of(block.source), block.records)


@dataclass(frozen=True, eq=False)
class Jackknife:
    """A model's metrics on some rows, and with each of `GROUPS` random groups of them left out in turn.

    This serves metrics that are no mean over rows, such as F1 and the AUC. Two models get the same groups.
    """

    metrics: dict[str, float]
    replicates: list[dict[str, float]]

    @staticmethod
    def of(rows: Rows, ids: RowIds, predictor: Predictor) -> Jackknife:
        ranking = ranking_for(GROUPS * len(ids) * max(rows.design.strata, len(rows.design.targets)))
        found = rows.map(ids.select).fold(partial(_by_group, predictor, ranking), "scores for the promotion")
        groups = [found[group] for group in sorted(found)]
        before, after = list(accumulate(groups)), list(accumulate(groups[::-1]))[::-1]
        rests = (before[max(k - 1, 0) : k] + after[k + 1 : k + 2] for k in range(len(groups)))
        return Jackknife(before[-1].metrics(), [reduce(add, rest).metrics() for rest in rests if rest])

    def margin(self, metric: str, other: Jackknife | None = None) -> float:
        """How far chance may move the metric, or its difference from the `other` model's."""
        values = self._values(metric) - (other._values(metric) if other else 0)
        values = values[np.isfinite(values)]
        if len(values) < 2:
            return np.inf
        return float(stdtrit(len(values) - 1, CONFIDENCE) * np.sqrt((len(values) - 1) * values.var()))

    def _values(self, metric: str) -> Floats:
        return np.array([metrics.get(metric, np.nan) for metrics in self.replicates])


def _by_group(predictor: Predictor, ranking: type[Ranking], block: Block) -> Keyed[int, Scores]:
    groups = _keys(block) % np.uint64(GROUPS)
    return Keyed(
        {int(group): score_block(predictor, block[groups == group], ranking, True) for group in np.unique(groups)}
    )
