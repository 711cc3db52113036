"""A model's scores and drift for each combination of some columns' values, which need not be its features."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from linfold.core import engine
from linfold.core.block import Block
from linfold.core.design.terms import MISSING_LEVEL
from linfold.core.engine.keyed import Keyed
from linfold.core.prediction.model import Model
from linfold.core.selection.metrics import Scores
from linfold.core.selection.ranking import BinnedRanking, ExactRanking, Ranking
from linfold.core.selection.scoring import score_block
from linfold.core.selection.stability import Monitor
from linfold.core.types import Floats, Ints
from linfold.datasets.cells.levels import to_levels
from linfold.datasets.cells.text import MARKERS
from linfold.datasets.encode import label_indices, to_block
from linfold.datasets.io.source import Batch, batch_rows
from linfold.datasets.io.table import Table
from linfold.datasets.schema.parser import Parser
from linfold.errors import InputError
from linfold.wording import listed

MOST_SEGMENTS = 1_000
EXACT_VALUES = 100_000
"""A segment's probabilities are kept as they are up to this many, which take about as much room as their histogram."""

type Key = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Segment:
    rows: int
    bin_counts: Floats
    scores: Scores | None
    """Of those rows that have labels, if any do."""


@dataclass(frozen=True)
class _Sizes:
    rows: Counter[Key]

    def __post_init__(self) -> None:
        _limit(len(self.rows))

    def __add__(self, other: _Sizes) -> _Sizes:
        return _Sizes(self.rows + other.rows)


def _limit(count: int) -> None:
    if count > MOST_SEGMENTS:
        raise InputError(f"--by gives over {MOST_SEGMENTS:,} groups, which is the limit. Name coarser columns.")


def segment_sizes(table: Table, by: Sequence[str]) -> Counter[Key]:
    """From a pass over just these columns."""
    return engine.fold([piece.batches for piece in table.scan(by)], partial(_sizes, by), "groups").rows


def _sizes(by: Sequence[str], batch: Batch) -> _Sizes:
    keys, places = _segments(by, batch)
    return _Sizes(Counter(dict(zip(keys, np.bincount(places).tolist(), strict=True))))


def _segments(by: Sequence[str], batch: Batch) -> tuple[list[Key], Ints]:
    """The batch's keys, and each row's place among them."""
    keys: list[Key] = [()]
    places = np.zeros(len(batch), np.int64)
    for name in by:
        try:
            markers = () if batch.notation is None else MARKERS
            cells = to_levels(batch[name], markers, times=pa.types.is_timestamp(batch[name].type))
        except pa.ArrowNotImplementedError, pa.ArrowInvalid:
            raise InputError(f"--by cannot group by the {batch[name].type} values of {name!r}.") from None
        levels, codes = np.unique(np.array([*cells.values.to_pylist(), MISSING_LEVEL], object), return_inverse=True)
        found, places = np.unique(places * len(levels) + codes[cells.codes], return_inverse=True)
        _limit(len(found))
        keys = [(*keys[cell // len(levels)], levels[cell % len(levels)]) for cell in found.tolist()]
    return keys, places


def score_segments(
    table: Table, by: Sequence[str], sizes: Mapping[Key, int], model: Model, watched: Parser, scored: Parser | None
) -> dict[Key, Segment]:
    """In order. `watched` reads the rows whose drift is measured, and `scored` those with labels."""
    columns = max(len(model.predictor.intercept), model.design.strata if model.design.strata > 2 else 1)
    held = 17 * sum(min(size * columns, EXACT_VALUES * min(columns, 4)) for size in sizes.values())
    if scored is not None and held > engine.memory_limit():
        raise InputError(f"The scores of --by {listed(by)} need {held >> 20:,} MB. Raise --memory-limit.")
    rankings = {key: ExactRanking if size * columns <= EXACT_VALUES else BinnedRanking for key, size in sizes.items()}
    pieces = table.scan([*by, *watched.columns, *(scored.columns if scored else ())])
    summarize = partial(_summarize, by, rankings, Monitor(model), watched, scored)
    found = engine.fold([piece.batches for piece in pieces], summarize, "scores by group")
    keys = sorted((key for key in sizes if (key, "rows") in found), key=lambda key: list(map(_natural, key)))
    return {key: Segment(found[key, "rows"], found[key, "bins"], found.get((key, "scores"))) for key in keys}


def _natural(value: str) -> tuple[bool, float, str]:
    """9 comes before 10, and a missing value last."""
    is_number = value.removeprefix("-").replace(".", "", 1).isdecimal()
    return value == MISSING_LEVEL, float(value) if is_number else np.inf, value


def _summarize(
    by: Sequence[str],
    rankings: Mapping[Key, type[Ranking]],
    monitor: Monitor,
    watched: Parser,
    scored: Parser | None,
    batch: Batch,
) -> Keyed[tuple[Key, str], Any]:
    keys, places = _segments(by, batch)
    total: Keyed[tuple[Key, str], Any] = Keyed()
    for parser in [watched] if scored is None or scored is watched else [watched, scored]:
        for place, block in _blocks(monitor.model, parser, batch, places):
            key, found = keys[place], Keyed[tuple[Key, str], Any]()
            if parser is watched:
                found |= {(key, "rows"): len(block), (key, "bins"): monitor(block)}
            if parser is scored:
                found[key, "scores"] = score_block(monitor.model.predictor, block, rankings[key], True)
            for name, summary in found.items():
                total[name] = total[name] + summary if name in total else summary
    return total


def _blocks(model: Model, parser: Parser, batch: Batch, places: Ints) -> Iterator[tuple[int, Block]]:
    """The rows that have weight, a segment at a time."""
    values, targets = parser(batch), parser.encoder.targets
    if targets and model.design.classes:
        values = replace(values, labels=label_indices(targets[0], values.targets[0]))
    step = batch_rows(len(model.design.dense) + len(model.predictor.intercept))
    for start in range(0, len(values), step):
        part = values[start : start + step]
        block = to_block(model.design, targets, part, batch.location, batch.start)
        rows = np.arange(len(block)) if block.weight is None else np.flatnonzero(block.weight > 0)
        own = places[np.searchsorted(batch.rows, part.records - batch.skipped)]
        rows = rows[np.argsort(own[rows], kind="stable")]
        for run in np.split(rows, np.flatnonzero(np.diff(own[rows])) + 1) if len(rows) else ():
            yield int(own[run[0]]), block[run]
