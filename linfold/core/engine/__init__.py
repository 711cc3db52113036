"""The few ways to execute over partitions. Nothing else in the core imports Dask."""

from linfold.core.engine.cache import cache, keep
from linfold.core.engine.execute import each, fold, fold_in_waves, stream
from linfold.core.engine.meter import Meter
from linfold.core.engine.partition import Partition
from linfold.core.engine.resources import (
    cluster,
    limits,
    local_threads,
    memory_limit,
    one_blas_thread,
    parallelism,
    summary_budget,
)

__all__ = [
    "Meter",
    "Partition",
    "cache",
    "cluster",
    "each",
    "fold",
    "fold_in_waves",
    "keep",
    "limits",
    "local_threads",
    "memory_limit",
    "one_blas_thread",
    "parallelism",
    "stream",
    "summary_budget",
]
