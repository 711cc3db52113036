"""The few ways to execute over partitions. Nothing else in the core imports Dask."""

from linfold.core.engine.cache import cache
from linfold.core.engine.execute import each, fold, stream
from linfold.core.engine.meter import Meter
from linfold.core.engine.partition import Partition
from linfold.core.engine.resources import cluster, limits, memory_limit, parallelism

__all__ = [
    "Meter",
    "Partition",
    "cache",
    "cluster",
    "each",
    "fold",
    "limits",
    "memory_limit",
    "parallelism",
    "stream",
]
