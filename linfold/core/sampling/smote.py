"""SMOTE: new rows on the lines from a class's rows to their nearest neighbours in that class.

Numbers and offsets are interpolated. A level is the commonest among the neighbours (SMOTE-NC). A weighted row
counts as its copies, as a seed and as a neighbour, its own included.
Rows are made only when they are read, and depend on the seed alone, not on the partitioning.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import diags_array

from linfold.core import engine
from linfold.core.block import BLOCK_BYTES, Block, copies_of
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.engine import Partition
from linfold.core.random import Keys, key_of, uniform
from linfold.core.recipe import Rebalance, Recipe
from linfold.core.sampling.comparison import Distance
from linfold.core.sampling.frequencies import Frequencies
from linfold.core.sampling.neighbours import Chunks, with_positions
from linfold.core.sampling.search import Search, announce, chunk_share, exact_seconds
from linfold.core.storage.cache import SummaryCache
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.pools import diagonal_totals
from linfold.core.types import Array, Floats, Ints, Mask
from linfold.errors import InputError

BORDER_NEIGHBOURS = 10
WIDEST_SPARSE = 4096


@dataclass(frozen=True, eq=False)
class Neighbourhood:
    """Some seed rows and their neighbours."""

    rows: Block
    seeds: Ints
    """Indices into `rows`."""
    neighbours: Ints
    """(seeds, k) indices into `rows`, nearest first."""

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.seeds.nbytes + self.neighbours.nbytes

    def in_pieces(self) -> Iterator[Neighbourhood]:
        """Of about a block each, since making any row loads its whole neighbourhood.

        Where most neighbours are seeds too, pieces would repeat them many times over.
        """
        if self.nbytes <= BLOCK_BYTES or len(self.rows) < 2 * len(self.seeds):
            yield self
            return
        table = np.column_stack([self.seeds, self.neighbours])
        step = max(BLOCK_BYTES * len(self.rows) // (self.rows.nbytes * table.shape[1]), 1)
        for start in range(0, len(table), step):
            used, places = np.unique(table[start : start + step], return_inverse=True)
            yield Neighbourhood(self.rows[used], places[:, 0].copy(), places[:, 1:].copy())

    @property
    def size(self) -> tuple[int, float]:
        """The copies and the weight of the seeds."""
        weight = len(self.seeds) if self.rows.weight is None else self.rows.weight[self.seeds].sum()
        return int(copies_of(self.rows)[self.seeds].sum()), weight


@dataclass(frozen=True)
class _Batch:
    """The synthetic rows `numbers` of the `wanted` of a class, whose seeds are spread evenly over all `seeds`."""

    numbers: range
    wanted: int
    seeds: int
    first_seed: int
    phase: int
    key: Keys
    part: int
    scale: float
    """A new row's weight over that of one copy of its seed."""

    def make(self, around: Neighbourhood) -> Block:
        numbers, rows = np.arange(self.numbers.start, self.numbers.stop), around.rows
        seed = (numbers * self.seeds + self.phase) // self.wanted - self.first_seed
        weight = None
        if rows.weight is not None:
            copies = copies_of(rows)[around.seeds]
            seed = np.searchsorted(np.cumsum(copies), seed, side="right")
            weight = (self.scale * rows.weight[around.seeds] / copies)[seed]
        choice = (uniform(self.key, numbers) * around.neighbours.shape[1]).astype(np.int64)
        start, end, gap = around.seeds[seed], around.neighbours[seed, choice], uniform(~self.key, numbers)

        def between(values: Array) -> Floats:
            first, result = (values.take(start, axis=0), values.take(end, axis=0).astype(np.float64, copy=False))
            result -= first
            result *= gap if values.ndim == 1 else gap[:, None]
            return np.add(result, first, out=result)  # type: ignore[no-any-return]

        sparse = None
        if rows.sparse is not None:
            sparse = rows.sparse[start] + diags_array(gap).tocsr() @ (rows.sparse[end] - rows.sparse[start])
            sparse.sort_indices()
        used = around.neighbours[seed[0] : seed[-1] + 1]
        assert rows.labels is not None
        return Block(
            between(rows.dense),
            codes=None if rows.codes is None else _commonest(rows.codes[used])[seed - seed[0]],
            sparse=sparse,
            labels=np.full(len(numbers), rows.labels[0], np.int32),
            weight=weight,
            offset=None if rows.offset is None else between(rows.offset),
            part=np.full(len(numbers), self.part, np.int32),
        )


def _commonest(codes: Ints) -> Ints:
    """The mode along axis 1 of (seeds, k, columns) codes; ties go to the nearest neighbour."""
    votes = sum(codes == codes[:, [j]] for j in range(codes.shape[1]))
    return np.take_along_axis(codes, np.argmax(votes, axis=1)[:, None], axis=1)[:, 0]


class Synthesized(NamedTuple):
    rows: Rows
    cautions: list[str]
    recalls: dict[int, float]
    """For each class whose search was approximate, the lowest share of a sample's true neighbours that it found."""
    columns: list[ColumnStats]
    """Of each set, as they were before."""


def synthesize(
    rows: Rows,
    found: Frequencies,
    sets: Mask,
    wanted: Ints,
    weights: Floats,
    recipe: Recipe,
    warn: Callable[[str], None],
) -> Synthesized:
    """Add `wanted[s, c]` rows of class c and mean weight `weights[s, c]` for each set s, as the part `parts + s`.

    `sets` is (sets, parts). Only a set's own rows are its seeds and neighbours.
    """
    design, parts, settings, seed = rows.design, sets.shape[1], recipe.rebalance, recipe.seed
    is_borderline, notes, recalls = settings.method == "borderline-smote", {}, dict[int, float]()
    if design.sparse > WIDEST_SPARSE:
        raise InputError(
            f"SMOTE measures distances in at most {WIDEST_SPARSE:,} sparse columns, and there are "
            f"{design.sparse:,}: use over-sampling or class weights."
        )
    cells = sets.T @ (wanted > 0)
    positioned = with_positions(found.rows.cached() if is_borderline else found.rows)
    minority = positioned.only(cells).cached()
    batches: list[tuple[Partition[Block], int, int, int]] = []
    metrics, columns = _metrics(rows, sets, wanted, settings)
    if settings.neighbor_search == "exact":
        own = sets @ positioned.counts
        searched = own + is_borderline * own.sum(axis=1, keepdims=True)
        announce(sum(exact_seconds(own[at], searched[at], metric) for at, metric in metrics.items()), settings, warn)

    def search_of(queries: Chunks, references: Chunks, label: int, metric: Distance, k: int) -> Search:
        search = Search.of(queries, references, metric, min(k, references.rows - 1), settings, seed)
        if search.index is not None:
            recalls[label] = min(search.recall, recalls.get(label, 1.0))
        elif settings.neighbor_search == "approximate":
            announce(exact_seconds(queries.rows, references.rows, metric), settings, warn)
        return search

    for (number, label), metric in metrics.items():
        class_cells = sets[number][:, None] & (np.arange(design.strata) == label)
        count, name = int(found.copies[class_cells].sum()), repr(design.classes[label])
        if count < 2:
            raise InputError(f"Class {name} has {count} training row, and SMOTE needs at least 2: use over-sampling.")
        k = min(settings.neighbors, count - 1)
        if k < settings.neighbors:
            notes[label] = f"Class {name} has only {count} training rows, so SMOTE uses k = {k} neighbours for it."
        share = chunk_share(settings, max(k, is_borderline * BORDER_NEIGHBOURS))
        chunks = Chunks.of(minority, class_cells, share).cached()
        sizes: list[tuple[int, float]] = []
        search = search_of(chunks, chunks, label, metric, k)
        nearest = partial(_nearest, rows.cache, (number, label, seed, rows.lineage), search)
        held = []
        if is_borderline:
            everyone = Chunks.of(positioned, sets[number][:, None] & np.ones_like(class_cells), share)
            judges = min(BORDER_NEIGHBOURS, int(found.copies[sets[number]].sum()) - 1)
            is_seed = partial(_on_border, search_of(chunks, everyone, label, metric, judges), judges)
            held = engine.keep(_neighbourhoods(chunks, nearest, k, sizes, is_seed))
            if not held:
                notes[-1 - label] = f"No row of class {name} is on a border, so SMOTE starts from all of them."
        held = held or engine.keep(_neighbourhoods(chunks, nearest, k, sizes))
        key, part = key_of("smote", seed, label), parts + number
        for at, batch in _batches(sizes, int(wanted[number, label]), weights[number, label], key, part, design):
            batches.append((held[at].map(batch.make), len(batch.numbers), part, label))
    extended = replace(_appended(rows, batches, len(sets)), files=(), lineage=(*rows.lineage, repr(settings)))
    return Synthesized(extended, list(notes.values()), recalls, columns)


def _metrics(
    rows: Rows, sets: Mask, wanted: Ints, settings: Rebalance
) -> tuple[dict[tuple[int, int], Distance], list[ColumnStats]]:
    """One pass gives every set's scales and every class's spread."""
    design = rows.design
    numbers = np.r_[: len(design.dense), design.level_starts[-1] : design.width]
    growing = [(int(number), int(label)) for number, label in np.argwhere(wanted > 0)]
    tables = [np.outer(parts, np.ones(design.strata)) for parts in sets]
    tables += [np.outer(sets[number], np.arange(design.strata) == label) for number, label in growing]
    found = diagonal_totals(rows, Problems.join([Problems.single(table) for table in tables]))
    if None in found:
        raise InputError("A class has no training row in one of the folds, so SMOTE cannot add to it.")

    def spread(columns: ColumnStats) -> Floats:
        # Rounded, so that the order of summing cannot move a tie between neighbours.
        return np.sqrt(columns.variance[numbers]).astype(np.float32).astype(np.float64)

    metrics, columns = {}, [totals.columns for totals in found if totals]
    for problem, (number, label) in enumerate(growing, len(sets)):
        overall, within = spread(columns[number]), spread(columns[problem])
        scale = np.where((overall > 0) & settings.standardize & design.is_numeric[numbers], overall, 1)
        typical = float(np.median(within / scale)) if len(numbers) else 0
        levels = tuple(len(column.levels) + 1 for column in design.categorical)
        metrics[number, label] = Distance(columns[problem].mean[numbers], scale, typical**2 or 1.0, levels)
    return metrics, columns[: len(sets)]


def _nearest(cache: SummaryCache, key: tuple[object, ...], search: Search, index: int, chunk: Block) -> Ints:
    """The search is the slowest step, so a run that is killed keeps what it has found."""
    assert chunk.ordinal is not None
    key = *key, search.k, search.index is None, search.metric.scale, chunk.ordinal[[0, -1]]
    found = cache.resume("neighbours", key, lambda: {"ids": search.nearest(chunk, index).rows})
    return np.asarray(found["ids"])


def _neighbourhoods(
    chunks: Chunks,
    nearest: Callable[[int, Block], Ints],
    k: int,
    sizes: list[tuple[int, float]],
    is_seed: Callable[[Block], Mask] | None = None,
) -> Iterator[Neighbourhood]:
    """Those of each chunk in turn, noting their `sizes`."""
    for index, chunk in enumerate(chunks):
        assert chunk.ordinal is not None
        seeds, neighbours = chunk.ordinal, nearest(index, chunk)
        if is_seed is not None:
            chosen = is_seed(chunk)
            seeds, neighbours = seeds[chosen], neighbours[chosen]
        for piece in _fetched(chunks, chunk, seeds, neighbours, k).in_pieces() if len(seeds) else ():
            sizes.append(piece.size)
            yield piece


def _fetched(chunks: Chunks, chunk: Block, seeds: Ints, neighbours: Ints, k: int) -> Neighbourhood:
    """From the ids of some of a chunk's rows, and of their neighbours."""
    ids, places = np.unique(np.column_stack([seeds, neighbours]), return_inverse=True)
    rows = chunks.fetch(ids, chunk)
    if rows.weight is None:
        return Neighbourhood(rows, places[:, 0].copy(), places[:, 1:].copy())
    counts = copies_of(rows)[places]
    counts[:, 0] -= 1  # a seed's other copies are its nearest neighbours
    return Neighbourhood(rows, places[:, 0].copy(), _first_copies(places, counts, k))


def _first_copies(values: Ints, counts: Ints, k: int) -> Ints:
    """The first k of each row's `values`, when each is repeated by its count."""
    taken = np.diff(np.minimum(np.cumsum(counts, axis=1), k), axis=1, prepend=0)
    return np.repeat(values.ravel(), taken.ravel()).reshape(len(values), k)


def _on_border(search: Search, k: int, chunk: Block) -> Mask:
    """Han, Wang and Mao's rows in danger: at least half of their neighbours, but not all, are of other classes."""
    nearest = search.nearest(chunk)
    ids, places = np.unique(nearest.rows, return_inverse=True)
    rows = search.references.fetch(ids, chunk)
    assert rows.labels is not None and chunk.labels is not None and chunk.ordinal is not None
    labels = rows.labels[places]
    if chunk.copies is not None:
        # A row's own copies come after those of an earlier row with the same features, since ties go to the earlier.
        order = np.lexsort([np.c_[chunk.ordinal, nearest.rows], np.c_[np.zeros(len(chunk)), nearest.distances]])
        labels, counts = np.c_[chunk.labels, labels], np.c_[copies_of(chunk) - 1, copies_of(rows)[places]]
        labels = _first_copies(np.take_along_axis(labels, order, 1), np.take_along_axis(counts, order, 1), k)
    strangers = np.sum(labels != chunk.labels[:, None], axis=1)
    return (strangers >= k / 2) & (strangers < k)


def _batches(
    sizes: list[tuple[int, float]], wanted: int, weight: float, key: Keys, part: int, design: DesignInfo
) -> Iterator[tuple[int, _Batch]]:
    """The `wanted` rows a block at a time, each with the place of its seeds' neighbourhood in `sizes`."""
    seeds, first, step = sum(size for size, _ in sizes), 0, _block_rows(design)
    phase, scale = int(key[0] % np.uint64(seeds)), weight * seeds / sum(seed_weight for _, seed_weight in sizes)
    for place, (size, _) in enumerate(sizes):
        start, end = (max(-((phase - seed * wanted) // seeds), 0) for seed in (first, first + size))
        for at in range(start, end, step):
            yield place, _Batch(range(at, min(at + step, end)), wanted, seeds, first, phase, key, part, scale)
        first += size


def _block_rows(design: DesignInfo) -> int:
    return BLOCK_BYTES // (8 * (len(design.dense) + len(design.categorical) + design.sparse + 4))


def _appended(rows: Rows, batches: list[tuple[Partition[Block], int, int, int]], sets: int) -> Rows:
    """The rows, then the batches; small batches are joined, since every partition costs a task in every pass."""
    cell_counts = list(np.pad(rows.cell_counts, ((0, 0), (0, sets), (0, 0))))
    groups: list[list[Partition[Block]]] = []
    for partition, size, part, label in batches:
        if not groups or cell_counts[-1].sum() + size > _block_rows(rows.design):
            groups.append([])
            cell_counts.append(np.zeros_like(cell_counts[0]))
        groups[-1].append(partition)
        cell_counts[-1][part, label] += size
    synthetic = (replace(Partition.joined(group).then(_stacked), in_memory=False) for group in groups)
    return replace(rows, partitions=(*rows.partitions, *synthetic), cell_counts=np.array(cell_counts))


def _stacked(blocks: Iterable[Block]) -> list[Block]:
    blocks = list(blocks)
    return blocks if len(blocks) == 1 else [Block.stack(blocks)]
