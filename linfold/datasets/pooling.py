"""Finds the commonest levels of columns that have too many to count in memory."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from linfold.core import engine
from linfold.core.design.terms import MISSING_LEVEL
from linfold.core.design.terms.term import Commonest
from linfold.core.engine.keyed import Keyed
from linfold.core.random import hash_text
from linfold.core.summaries.by_key import SumsByKey, merge_in_shards, total_bytes
from linfold.datasets.cells.identifiers import MOST_LEVELS
from linfold.datasets.schema.parser import ParsedRows
from linfold.datasets.schema.roles import Roles
from linfold.datasets.splitting import SplitAssignment
from linfold.errors import InputError

PURPOSE = "count levels"
BYTES_PER_LEVEL = 64
"""A key, a count and a name as long as a UUID."""


def commonest_levels(
    assignments: Sequence[SplitAssignment], names: Sequence[str], roles: Roles
) -> dict[str, Commonest]:
    """One pass over the training rows. The counts are exact, and ties go by name, so partitions change nothing."""
    if not names:
        return {}
    assignments[0].profiled.cache.full_passes.append(PURPOSE)
    partitions = [part for each in assignments for part in each.assigned(each.profiled.values(frozenset()))]
    most_bytes = BYTES_PER_LEVEL * len(names) * sum(int(each.counts.sum()) for each in assignments)
    count = partial(_count, names, assignments[0].rule.split.test)
    runs = engine.fold_in_waves(partitions, count, PURPOSE, total_bytes, most_bytes)
    best = dict.fromkeys(names, pa.table({"level": pa.array([], pa.string()), "rows": pa.array([], pa.int64())}))
    levels, rows = Counter[str](), Counter[str]()
    for name, sums in merge_in_shards(runs, most_bytes):
        counts = sums.dense[:, 0].astype(np.int64)
        levels[name] += len(counts)
        rows[name] += int(counts.sum())
        shard = pa.table({"level": sums.names, "rows": counts}).filter(counts >= (roles.min_level_count or 0))
        kept = pa.concat_tables([best[name], shard])
        if min(len(kept), roles.max_levels or len(kept)) > MOST_LEVELS:
            raise InputError(
                f"Column {name!r} has over {MOST_LEVELS:,} levels after pooling, the limit. Raise --min-level-count, "
                "lower --max-levels, or use --hash."
            )
        if roles.max_levels and len(kept) > roles.max_levels:
            order = [("rows", "descending"), ("level", "ascending")]
            kept = kept.take(pc.select_k_unstable(kept, roles.max_levels, order))
        best[name] = kept
    counted = {name: Counter(dict(zip(*kept.to_pydict().values(), strict=True))) for name, kept in best.items()}
    return {n: Commonest(kept, levels[n] - len(kept), rows[n] - kept.total()) for n, kept in counted.items()}


def _count(names: Sequence[str], test_part: int, rows: ParsedRows) -> Keyed[str, SumsByKey]:
    assert rows.part is not None
    sums = Keyed[str, SumsByKey]()
    for name in names:
        cells = rows.levels[name][rows.part < test_part]
        used = np.flatnonzero(counts := cells.count_each())
        levels = pa.concat_arrays([cells.values, pa.array([MISSING_LEVEL])]).take(used)
        sums[name] = SumsByKey.of(hash_text(levels), counts[used, None].astype(np.float64), names=levels)
    return sums
