"""Chooses between the exact and the approximate search for neighbours, and foresees how long the exact one takes."""

from collections.abc import Callable
from dataclasses import dataclass

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.recipe import Rebalance
from linfold.core.sampling.comparison import Distance, Nearest
from linfold.core.sampling.inverted_file import InvertedFile
from linfold.core.sampling.neighbours import CHUNK_SHARE, Chunks

MOST_EXACT_PAIRS = 30_000**2
"""Up to here, the exact search is as quick as building and tuning an index."""
SECONDS_PER_VALUE = 2e-11
"""For one coordinate of one pair, on one core."""
LONG_SECONDS = 90


@dataclass(frozen=True, eq=False)
class Search:
    references: Chunks
    metric: Distance
    k: int
    index: InvertedFile | None = None
    recall: float = 1.0
    """The share of a sample's true neighbours that it finds."""

    @staticmethod
    def of(queries: Chunks, references: Chunks, metric: Distance, k: int, settings: Rebalance, seed: int) -> Search:
        if settings.neighbor_search == "approximate" and queries.rows * references.rows > MOST_EXACT_PAIRS:
            index, recall, compared = InvertedFile.of(references, metric, seed).tuned(queries, k, seed)
            if compared < references.rows / 2:  # many independent columns leave an index little to skip
                return Search(references, metric, k, index, recall)
        return Search(references, metric, k)

    def nearest(self, queries: Block, query_chunk: int | None = None) -> Nearest:
        if self.index is None:
            return self.references.nearest(queries, self.metric, self.k, query_chunk)
        return self.index.nearest(queries, self.k)


def chunk_share(settings: Rebalance, k: int) -> float:
    """An index is read whole for each chunk of queries, so those are as large as leaves room for their neighbours."""
    return CHUNK_SHARE if settings.neighbor_search == "exact" else 1 / (4 * max(k + 1, 6))


def exact_seconds(queries: int, references: int, metric: Distance) -> float:
    """In few dimensions the k-d tree spares most pairs."""
    compared = min(references, 1000 << metric.dimensions)
    return queries * compared * (metric.dimensions + 10) * SECONDS_PER_VALUE / engine.parallelism()


def announce(seconds: float, settings: Rebalance, warn: Callable[[str], None]) -> None:
    """Before an exact search, if it will be long."""
    duration = f"{seconds / 60:,.0f} minutes" if seconds < 7200 else f"{seconds / 3600:,.0f} hours"
    advice = {
        "exact": "With --neighbor-search approximate it finds over 95% of them, usually many times faster.",
        "approximate": "The approximate search would be no quicker, since the columns are too many and too unrelated.",
    }[settings.neighbor_search]
    if seconds > LONG_SECONDS:
        warn(f"SMOTE's exact search for neighbours may take about {duration}. {advice}")
