"""What one pass gathers about many levels: each level's sums, the cross table, and which levels are connected."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from linfold.core.block import Block, pick
from linfold.core.data.problems import Problems
from linfold.core.design.absorbed import AbsorbedTerms
from linfold.core.design.design_info import DesignInfo
from linfold.core.jit import inlined, kernel, prefetch
from linfold.core.linalg.tile import Tile, tiles
from linfold.core.losses.glm import GLMLoss
from linfold.core.losses.loss import Loss, RowDerivatives
from linfold.core.types import Array, Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class CrossTable:
    """The combinations of levels that occur, each with its weight. A combination may be listed more than once."""

    pieces: tuple[tuple[Ints, Floats], ...] | None
    """(cells, terms) levels and their weights. None once they have outgrown the budget."""
    budget: int
    """In bytes."""

    def __add__(self, other: CrossTable) -> CrossTable:
        if self.pieces is None or other.pieces is None:
            return CrossTable(None, self.budget)
        table = CrossTable(self.pieces + other.pieces, self.budget)
        return table.compacted() if table.nbytes > self.budget else table

    @property
    def nbytes(self) -> int:
        return sum(codes.nbytes + weights.nbytes for codes, weights in self.pieces or ())

    def compacted(self) -> CrossTable:
        """With each combination once. It must leave room to grow, or every merge would compact it again."""
        assert self.pieces is not None
        table = CrossTable((_distinct(*map(np.concatenate, zip(*self.pieces, strict=True))),), self.budget)
        return table if table.nbytes <= 0.75 * self.budget else CrossTable(None, self.budget)


@dataclass(frozen=True, eq=False)
class LevelProfile:
    """All that does not depend on the coefficients."""

    counts: Ints
    """(levels, 3): rows, those of them with a target above 0, and those with a target below 1."""
    forests: tuple[Ints, ...]
    """For each pair of terms, a union-find forest of both their levels, in which a row joins its two."""

    @property
    def rows(self) -> Ints:
        return self.counts[:, 0]

    def __add__(self, other: LevelProfile) -> LevelProfile:
        forests = tuple(forest.copy() for forest in self.forests)
        for forest, more in zip(forests, other.forests, strict=True):
            _join(forest, np.arange(len(more), dtype=np.uint32), more)
        return LevelProfile(self.counts + other.counts, forests)

    def components(self, terms: AbsorbedTerms) -> Iterator[tuple[int, int, Ints, Ints]]:
        """For each pair of terms: the two, and the connected component of each level of each."""
        for (narrow, wide), forest in zip(terms.pairs(), self.forests, strict=True):
            roots, size = _roots(forest), terms.starts[narrow + 1] - terms.starts[narrow]
            yield narrow, wide, roots[:size], roots[size:]

    def component_counts(self, terms: AbsorbedTerms, has_rows: Mask) -> dict[tuple[int, int], int]:
        """For each pair of terms, into how many groups their levels fall that share no row."""
        levels, found = terms.levels, self.components(terms)
        return {(narrow, wide): len(np.unique(roots[has_rows[levels[narrow]]])) for narrow, wide, roots, _ in found}

    def rank(self, terms: AbsorbedTerms, has_rows: Mask, among: Sequence[int]) -> int:
        """Of some terms' levels. A term loses a degree of freedom for each component that it forms with a wider one.

        That is exact for two terms. Among more it may miss a relation of three, which overstates the errors a little.
        """
        components = self.component_counts(terms, has_rows)
        lost = (max((components[at, wide] for wide in among if wide > at), default=0) for at in among)
        return sum(int(has_rows[terms.levels[at]].sum()) for at in among) - sum(lost)


@dataclass(frozen=True, eq=False)
class LevelSums:
    """The loss, its gradient, and if asked for the Hessian [[gram, crossᵀ], [cross, C]] of [kept columns | levels]."""

    loss: float
    gradient: Floats
    gram: Floats | None = None
    by_level: Floats | None = None
    """(levels, 1 + kept): the diagonal of C, then `cross`."""
    table: CrossTable | None = None
    """The rest of C."""
    profile: LevelProfile | None = None

    def __add__(self, other: LevelSums) -> LevelSums:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        with np.errstate(over="ignore", invalid="ignore"):  # the line search rejects such points
            return LevelSums(*(None if mine is None else mine + theirs for mine, theirs in pairs))  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Combinations:
    """New columns: each a combination of the kept columns, less one of the levels."""

    terms: AbsorbedTerms
    kept: Floats
    """(kept, m)"""
    levels: Floats
    """(levels, m)"""

    def __matmul__(self, matrix: Floats) -> Combinations:
        return Combinations(self.terms, self.kept @ matrix, self.levels @ matrix)

    def of(self, tile: Tile, codes: Ints) -> Floats:
        """(rows, m), from a tile of [1 | columns − centre] and its rows' `terms.codes`."""
        return _kept_columns(tile, self.terms)[:, 1:] @ self.kept - _sum_by_row(codes, self.levels)

    def as_coefficients(self, factors: Floats) -> Floats:
        return self.terms.by_coefficient(-self.levels @ factors, self.kept @ factors)


class _Piece(NamedTuple):
    tile: Tile
    codes: Ints
    target: Floats
    derivatives: RowDerivatives


@dataclass(frozen=True, eq=False)
class LevelSummarizer:
    """Summarises blocks for one problem, at coefficients `theta` of [1 | columns − centre]."""

    design: DesignInfo
    terms: AbsorbedTerms
    problem: Problems
    loss: Loss
    centre: Floats
    theta: Floats
    separated: Mask | None = None
    """The levels whose rows are left out."""
    mean_target: float | None = None
    """Expand the loss about a mean halfway between this and each row's target, as IRLS does for its first step."""
    basis: Combinations | None = None
    """What stands for the kept columns in the Hessian, where they themselves would lose too many digits."""

    def gradient(self, block: Block) -> LevelSums:
        loss, gradient = 0.0, np.zeros((len(self.theta), 1))
        for tile, _, _, derivatives in self._pieces(block):
            loss += derivatives.loss.sum()
            tile.add_transposed_times(derivatives.gradient, gradient)
        return LevelSums(loss, gradient[:, 0])

    @np.errstate(over="ignore", invalid="ignore")  # the line search rejects such points
    def hessian(self, budget: int, compacts: bool, with_profile: bool, block: Block) -> LevelSums:
        """`budget` is that of the cross table, or 0 for none."""
        terms, size = self.terms, 1 + (len(self.terms.kept) if self.basis is None else self.basis.kept.shape[1])
        loss, gradient, pieces = 0.0, np.zeros((len(self.theta), 1)), []
        gram, by_level = np.zeros((size, size)), np.zeros((terms.size, size))
        profile = _empty_profile(terms) if with_profile else None
        for tile, codes, target, derivatives in self._pieces(block):
            loss += derivatives.loss.sum()
            tile.add_transposed_times(derivatives.gradient, gradient)
            if self.basis is None:
                columns = _kept_columns(tile, terms)
            else:
                columns = np.column_stack([tile.dense[:, 0], self.basis.of(tile, codes)])
            weighted = columns * derivatives.hessian
            gram += weighted.T @ columns
            _add_by_level(codes, weighted, by_level)
            if budget:
                pieces.append((codes, derivatives.hessian[:, 0].copy()))
            if profile is not None:
                _add_to_profile(terms, codes, target[:, 0], profile)
        table = CrossTable(tuple(pieces) if budget else None, budget)
        table = table.compacted() if compacts and pieces else table
        return LevelSums(loss, gradient[:, 0], gram[1:, 1:], by_level, table, profile)

    def product(self, vectors: Floats, block: Block) -> Floats:
        """C · vectors, for (levels, m) vectors."""
        product = np.zeros(vectors.shape)
        if self.loss == GLMLoss("gaussian", "identity"):  # whose curvature is the weight
            codes, weights = self.terms.codes(block), self.problem.row_weights(0, block)
            _add_product(codes, weights, vectors, product)
            return product
        for _, codes, _, derivatives in self._pieces(block):
            _add_product(codes, derivatives.hessian[:, 0].copy(), vectors, product)
        return product

    def _pieces(self, block: Block) -> Iterator[_Piece]:
        problem, codes = self.problem, self.terms.codes(block)
        weights = problem.row_weights(0, block)
        if self.separated is not None:
            weights = weights * has_none(codes, self.separated)
        targets = problem.outcomes[0][block.labels] if block.target is None else block.target[:, problem.targets[0]]
        rows, size = np.flatnonzero(weights), 1 + len(self.terms.kept)
        for tile in tiles(block, self.design, rows, 1, self.centre[None], outputs=size):
            tile.dense[:, 0] = 1
            weight, target = (np.ascontiguousarray(tile.pick(v), np.float64)[:, None] for v in (weights, targets))
            predictor = tile.times(self.theta[:, None])
            if block.offset is not None:
                predictor += tile.pick(block.offset)[:, None]
            if self.mean_target is None:
                derivatives = self.loss.derivatives(predictor, target, weight)
            else:
                guess = self.loss.fit_intercept_only((target + self.mean_target) / 2)
                gap, (_, gradient, hessian) = predictor - guess, self.loss.derivatives(guess, target, weight)
                loss = self.loss.derivatives(predictor, target, weight).loss
                derivatives = RowDerivatives(loss, gradient + hessian * gap, hessian)
            yield _Piece(tile, pick(codes, tile.rows), target, derivatives)


def _kept_columns(tile: Tile, terms: AbsorbedTerms) -> Floats:
    """[1 | kept columns] as one dense matrix."""
    size = 1 + len(terms.kept)
    return tile.dense if tile.dense.shape[1] == size else tile.among(terms.kept_places).expanded(size)


def _empty_profile(terms: AbsorbedTerms) -> LevelProfile:
    sizes = np.diff(terms.starts)
    forests = (np.arange(sizes[narrow] + sizes[wide], dtype=np.uint32) for narrow, wide in terms.pairs())
    return LevelProfile(np.zeros((terms.size, 3), np.int64), tuple(forests))


def _add_to_profile(terms: AbsorbedTerms, codes: Ints, target: Floats, profile: LevelProfile) -> None:
    _count(codes, target, profile.counts)
    starts = terms.starts.tolist()
    for (narrow, wide), forest in zip(terms.pairs(), profile.forests, strict=True):
        gap = starts[wide] - (starts[narrow + 1] - starts[narrow])
        _join(forest, codes[:, narrow] - starts[narrow], codes[:, wide] - gap)


@inlined
def prefetch_level(codes: Ints, row: int, by_level: Array) -> None:
    """That of a later row in the widest term, whose levels outgrow the processor's cache."""
    level = codes[min(row + 24, len(codes) - 1), -1]
    prefetch(by_level.ctypes.data + level * by_level.strides[0])
    prefetch(by_level.ctypes.data + (level + 1) * by_level.strides[0] - 1)


@kernel
def has_none(codes: Ints, levels: Mask) -> Mask:
    """The rows that have none of some levels."""
    found = np.ones(len(codes), np.bool_)
    for row in range(len(codes)):
        for term in range(codes.shape[1]):
            found[row] &= not levels[codes[row, term]]
    return found


@kernel
def _sum_by_row(codes: Ints, by_level: Floats) -> Floats:
    """(rows, m): the sum of the (levels, m) values over each row's levels."""
    sums = np.zeros((len(codes), by_level.shape[1]))
    for row in range(len(codes)):
        prefetch_level(codes, row, by_level)
        for term in range(codes.shape[1]):
            level = codes[row, term]
            for j in range(by_level.shape[1]):
                sums[row, j] += by_level[level, j]
    return sums


@kernel
def _add_by_level(codes: Ints, values: Floats, sums: Floats) -> None:
    for row in range(len(codes)):
        prefetch_level(codes, row, sums)
        for term in range(codes.shape[1]):
            level = codes[row, term]
            for j in range(values.shape[1]):
                sums[level, j] += values[row, j]


@kernel
def _add_product(codes: Ints, weights: Floats, vectors: Floats, product: Floats) -> None:
    for row in range(len(codes)):
        prefetch_level(codes, row, vectors)
        prefetch_level(codes, row, product)
        for j in range(vectors.shape[1]):
            total = 0.0
            for term in range(codes.shape[1]):
                total += vectors[codes[row, term], j]
            for term in range(codes.shape[1]):
                product[codes[row, term], j] += weights[row] * total


@kernel
def _count(codes: Ints, target: Floats, counts: Ints) -> None:
    for row in range(len(codes)):
        prefetch_level(codes, row, counts)
        for term in range(codes.shape[1]):
            level = codes[row, term]
            counts[level, 0] += 1
            counts[level, 1] += target[row] > 0
            counts[level, 2] += target[row] < 1


@kernel
def _join(forest: Ints, firsts: Ints, seconds: Ints) -> None:
    """Rem's union with splicing. A parent is never greater than its child."""
    for i in range(len(firsts)):
        one, other = firsts[i], seconds[i]
        while forest[one] != forest[other]:
            if forest[one] < forest[other]:
                one, other = other, one
            parent = forest[one]
            forest[one] = forest[other]
            one = parent


@kernel
def _roots(forest: Ints) -> Ints:
    roots = np.empty(len(forest), np.int64)
    for node in range(len(forest)):
        roots[node] = node if forest[node] == node else roots[forest[node]]
    return roots


@kernel
def _distinct(codes: Ints, weights: Floats) -> tuple[Ints, Floats]:
    """By a hash table with linear probing. Overwrites its arguments."""
    bits = 1
    while 1 << bits < 2 * len(codes):
        bits += 1
    cells, count = np.full(1 << bits, -1, np.int32), 0
    for row in range(len(codes)):
        key = np.uint64(0)
        for term in range(codes.shape[1]):
            key = (key ^ (key >> np.uint64(32)) ^ np.uint64(codes[row, term])) * np.uint64(0x9E3779B97F4A7C15)
        at = np.int64(key >> np.uint64(64 - bits))
        while cells[at] >= 0:
            differences = 0
            for term in range(codes.shape[1]):
                differences += codes[cells[at], term] != codes[row, term]
            if not differences:
                break
            at = (at + 1) & (len(cells) - 1)
        if cells[at] >= 0:
            weights[cells[at]] += weights[row]
            continue
        for term in range(codes.shape[1]):
            codes[count, term] = codes[row, term]
        cells[at], weights[count] = count, weights[row]
        count += 1
    return codes[:count].copy(), weights[:count].copy()
