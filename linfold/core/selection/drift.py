"""The columns of new rows, to set beside those of training."""

import numpy as np

from linfold.core.problems import Problems
from linfold.core.rows import Rows
from linfold.core.solvers.solution import require_rows
from linfold.core.summaries.pools import Pools
from linfold.core.types import Floats


def feature_moments(rows: Rows) -> tuple[Floats, Floats]:
    """The weighted mean and variance of every slot, over all parts. One pass."""
    everything = Problems.single(np.ones(rows.counts.shape))
    pools = Pools(everything, rows.layout, diagonal=True)
    (totals,) = require_rows([pools.totals(rows.fold(pools.summarize, "drift"), 0)], everything, rows.layout)
    return totals.columns.mean, totals.columns.variance
