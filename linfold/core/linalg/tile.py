"""A cache-sized piece of the design matrix, and the three products that every algorithm is made of."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array

from linfold.core.block import Block, pick
from linfold.core.design.design_info import DesignInfo
from linfold.core.linalg import loops
from linfold.core.types import Array, Floats, Ints

TILE_VALUES = 1 << 17
MOST_TILE_ROWS = 32768
SEVERAL_GRAMS, MANY_GRAMS = 4, 100
"""A symmetric update for each Gram is quickest for few, dot products for several, and one matrix product for many."""
DOT_BYTES = 3072
"""Of each column in a dot product, so that seven of them stay in the nearest cache."""
OUTER_VALUES = 1 << 19


@dataclass(frozen=True, eq=False)
class Tile:
    """The columns [lead | dense − shift | levels | sparse − shift] of some rows.

    The caller fills the lead columns: with ones for an intercept, or with targets. Level codes and the
    sparse part are held together as compressed rows, and never expanded.
    """

    rows: Ints | slice
    dense: Floats
    compressed: loops.Compressed | None

    def pick(self, values: Array) -> Array:
        """This tile's rows of one of the block's arrays."""
        return pick(values, self.rows)  # type: ignore[no-any-return]

    def times(self, coef: Floats) -> Floats:
        """X · coef, for coef of shape (columns, m)."""
        product = self.dense @ coef[: self.dense.shape[1]]
        if self.compressed is not None:
            loops.add_times(*self.compressed, coef, product)
        return product

    def add_transposed_times(self, values: Floats, out: Floats) -> None:
        """out += Xᵀ · values, for values of shape (rows, m)."""
        out[: self.dense.shape[1]] += self.dense.T @ values
        if self.compressed is not None:
            loops.add_transposed_times(*self.compressed, values, out)

    def add_grams(self, weights: Floats | None, out: Grams, dtype: type = np.float64) -> None:
        """out[j] += Xᵀ · diag(weights[:, j]) · X, for weights ≥ 0; the dense corner is formed in `dtype`."""
        dense, size = self.dense, self.dense.shape[1]
        if out.roots is not None:
            assert weights is not None
            rows = self.expanded(out.head)
            for root, weight in zip(out.roots, weights.T, strict=True):
                root[:] = stacked_root(root, rows[weight > 0] * np.sqrt(weight[weight > 0, None]))
        if weights is None and self.compressed is None and out.head:
            out.columns[0] += dense.T @ dense
            return
        filled = np.ones((len(dense), 1)) if weights is None else np.ascontiguousarray(weights)
        if not out.head:
            loops.add_squares(dense, filled, out.tail)
        elif len(out.columns) >= MANY_GRAMS and size * size <= OUTER_VALUES // 32:
            loops.add_triangles(_packed_grams(dense, filled, dtype), size, out.columns)
        elif len(out.columns) >= SEVERAL_GRAMS and size * size <= OUTER_VALUES // 32:
            out.columns[:, :size, :size] += _dotted_grams(dense, filled, dtype)
        else:
            scaled: Array = np.empty(dense.shape, dtype)
            for columns, root in zip(out.columns, np.sqrt(filled.T, order="C"), strict=True):
                loops.scale_rows(dense, root, scaled)
                columns[:size, :size] += scaled.T @ scaled
        if self.compressed is not None:
            loops.add_grams(*self.compressed, dense, filled, out.columns, out.tail)

    def among(self, places: Ints) -> Tile:
        """With each compressed column moved to its place, or left out where that is −1."""
        assert self.compressed is not None
        starts, slots, values = self.compressed
        is_kept = (moved := places[slots]) >= 0
        ends = np.cumulative_sum(is_kept, dtype=np.uint64, include_initial=True)[starts]
        return replace(self, compressed=(ends, moved[is_kept].astype(np.uint32), values[is_kept]))

    def expanded(self, width: int) -> Floats:
        """All `width` columns as one dense matrix."""
        if self.compressed is None:
            return self.dense
        matrix = np.zeros((len(self.dense), width))
        matrix[:, : self.dense.shape[1]] = self.dense
        starts, slots, values = self.compressed
        matrix[np.repeat(np.arange(len(matrix)), np.diff(starts).astype(np.int64)), slots] = values
        return matrix


@dataclass(frozen=True, eq=False)
class Grams:
    """Symmetric matrices, of which the first `head` columns are kept whole and the rest by their diagonal.

    `head` is 0 or covers the dense columns. Only the lower triangle is sure to be filled.
    """

    columns: Floats
    """(m, width, head)"""
    tail: Floats
    """(m, width − head)"""
    roots: Floats | None = None
    """(m, width, width): R with RᵀR the matrix. They come from QR of the rows, so they resolve twice the digits."""

    @staticmethod
    def zeros(count: int, width: int, head: int, with_roots: bool = False) -> Grams:
        roots = np.zeros((count, width, width)) if with_roots else None
        return Grams(np.zeros((count, width, head)), np.zeros((count, width - head)), roots)

    @property
    def head(self) -> int:
        return int(self.columns.shape[2])

    @property
    def diagonal(self) -> Floats:
        """(m, width)"""
        return np.hstack([self.columns.diagonal(axis1=1, axis2=2), self.tail])

    def __add__(self, other: Grams) -> Grams:
        roots = None if self.roots is None or other.roots is None else stacked_root(self.roots, other.roots)
        return Grams(self.columns + other.columns, self.tail + other.tail, roots)

    def __mul__(self, factor: float) -> Grams:
        """A negative multiple has no root."""
        roots = None if self.roots is None or factor < 0 else self.roots * np.sqrt(factor)
        return Grams(self.columns * factor, self.tail * factor, roots)

    def __getitem__(self, which: slice) -> Grams:
        return Grams(self.columns[which], self.tail[which], None if self.roots is None else self.roots[which])

    def add_at(self, places: Ints, other: Grams) -> None:
        self.columns[places] += other.columns
        self.tail[places] += other.tail
        if self.roots is not None and other.roots is not None:
            self.roots[places] = stacked_root(self.roots[places], other.roots)


def stacked_root(*parts: Floats) -> Floats:
    """The triangular R whose RᵀR is the sum of the parts' AᵀA."""
    return np.asarray(np.linalg.qr(np.concatenate(parts, axis=-2), mode="r"))


def symmetric(lower: Floats) -> Floats:
    """The symmetric matrices that have these lower triangles."""
    return np.where(np.tri(lower.shape[-1], dtype=bool), lower, lower.swapaxes(-1, -2))


def tiles(
    block: Block,
    design: DesignInfo,
    rows: Ints,
    lead: int = 0,
    shifts: Floats | None = None,
    groups: Ints | None = None,
    outputs: int = 1,
) -> Iterator[Tile]:
    """Cut the chosen `rows`, which rise, into tiles. Each tile may overwrite the one before it.

    Row `i` of the block is shifted by `shifts[groups[i]]`, or by `shifts[0]` where there are no groups. Shifts
    cover the dense columns or all; those of levels are 0, and a sparse column is filled in by one that is not.
    `outputs` is the width of the widest array that the caller makes per tile. Without lead columns or
    shifts, a tile is a view of the block wherever it can be, and must not be written to.
    """
    size = lead + block.dense.shape[1]
    is_run = len(rows) > 0 and rows[-1] - rows[0] == len(rows) - 1
    is_view = is_run and not lead and shifts is None and block.dense.dtype == np.float64
    step = max(min(TILE_VALUES * (1 + is_view) // max(size, outputs, 1), MOST_TILE_ROWS), 256, min(2 * size, 4096))
    step = min(step, _most_rows(len(design.categorical)))
    buffer = np.empty((0 if is_view else min(step, len(rows)), size))
    shifts = np.zeros((1, size - lead)) if shifts is None else shifts
    sparse_shifts = csr_array(sparse_part) if (sparse_part := shifts[:, design.level_starts[-1] :]).any() else None
    shifts = np.ascontiguousarray(shifts[:, : size - lead])
    no_groups = np.zeros(len(buffer), np.int32)
    for start in range(0, len(rows), step):
        chosen = rows[start : start + step]
        where = slice(chosen[0], chosen[-1] + 1) if is_run else chosen
        dense = block.dense[where] if is_view else buffer[: len(chosen)]
        group = no_groups[: len(chosen)] if groups is None else groups[where]
        if not is_view:
            loops.gather(block.dense, chosen, shifts, group, dense)
        if sparse_shifts is None:
            yield Tile(where, dense, _compress(block, design, chosen, where, lead))
        else:
            piece = block[where]
            shifted = replace(piece, sparse=piece.sparse - sparse_shifts[group])
            yield Tile(where, dense, _compress(shifted, design, np.arange(len(chosen)), slice(None), lead))


def _compress(block: Block, design: DesignInfo, rows: Ints, where: Ints | slice, lead: int) -> loops.Compressed | None:
    first_slots, sparse = design.level_starts + lead, block.sparse
    if sparse is not None:
        codes = np.empty((0, 0), np.int32) if block.codes is None else block.codes
        return loops.compress(rows, codes, first_slots, sparse.indptr, sparse.indices, sparse.data)
    if block.codes is None:
        return None
    starts, firsts, ones = _levels_alone(*first_slots[:-1].tolist())
    flat = pick(block.codes, where).ravel()
    return starts[: len(rows) + 1], (flat + firsts[: len(flat)]).view(np.uint32), ones[: len(flat)]


@lru_cache(4)
def _levels_alone(*first_slots: int) -> loops.Compressed:
    """Compressed rows whose codes are all 0. Every tile of a design without a sparse part starts from them."""
    rows, entries = _most_rows(len(first_slots)), len(first_slots)
    starts = np.arange(rows + 1, dtype=np.uint64) * entries
    return starts, np.tile(np.array(first_slots, np.int32), rows), np.ones(rows * entries)


def _most_rows(level_columns: int) -> int:
    return max(min(2 * TILE_VALUES // max(level_columns, 1), MOST_TILE_ROWS), 256)


def _packed_grams(dense: Floats, weights: Floats, dtype: type) -> Array:
    entries = dense.shape[1] * (dense.shape[1] + 1) // 2
    step = min(OUTER_VALUES // entries, len(dense))
    narrow: Array = dense.astype(dtype, copy=False)
    factors: Array = weights.astype(dtype, copy=False)
    outer = np.empty((step, entries), dtype)
    total = np.zeros((weights.shape[1], entries), dtype)
    for start in range(0, len(dense), step):
        piece = narrow[start : start + step]
        loops.outer_products(piece, outer)
        total += factors[start : start + step].T @ outer[: len(piece)]
    return total


def _dotted_grams(dense: Floats, weights: Floats, dtype: type) -> Floats:
    (rows, size), count = dense.shape, weights.shape[1]
    step = DOT_BYTES // np.dtype(dtype).itemsize
    lines = _aligned_zeros(size + 2 + count + 4, step, dtype)
    columns, factors, weighted = lines[: size + 2], lines[size + 2 : -4], lines[-4:]
    total = np.zeros((size + 2, size * count + 3))
    for start in range(0, rows, step):
        loops.transpose(dense[start : start + step], columns)
        loops.transpose(weights[start : start + step], factors)
        loops.add_weighted_dots(columns, factors, min(step, rows - start), weighted, total)
    return total[:size, :-3].reshape(size, size, count).T


def _aligned_zeros(rows: int, columns: int, dtype: type) -> Array:
    """A vector load that straddles two cache lines costs twice as much."""
    spare: Array = np.zeros(rows * columns + loops.LINE_BYTES, dtype)
    return spare[-spare.ctypes.data % loops.LINE_BYTES // spare.itemsize :][: rows * columns].reshape(rows, columns)
