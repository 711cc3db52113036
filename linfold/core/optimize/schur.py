"""Solves with the levels' block of a Hessian, by conjugate gradients on a Schur complement.

The widest term's own block is diagonal, so it is eliminated exactly. The complement on the other levels is never
formed. It is multiplied from the cross table, or where that has outgrown its budget, by two passes over the rows.
Without a penalty it is singular, which does no harm, since every right side lies in its range.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
from scipy.sparse import coo_array, csr_array

from linfold.core import engine
from linfold.core.design.absorbed import AbsorbedTerms
from linfold.core.engine import Partition
from linfold.core.jit import add_lanes, kernel
from linfold.core.linalg.laplacian import ApproximateCholesky
from linfold.core.summaries.levels import CrossTable
from linfold.core.types import Floats, Ints, Mask

LANES = 8
"""So many right sides share a sweep of the cross table, or a pass."""
DIAGONAL_ITERATIONS = 40
"""Well connected levels need fewer. After so many, the preconditioner is factorised."""
MOST_ITERATIONS = 5000
NESTED = 1e-11
"""A level is determined by the widest term if that leaves it less than this share of its weight."""
CELLS_PER_THREAD = 100_000
BUFFERED_CELLS = 2048


class Unsolved(Exception):
    """Conjugate gradients did not reach their tolerance."""


@dataclass(eq=False)
class PairFactors:
    """Approximate factorisations for pairs of terms. They outlast a Newton step, since weights change slowly."""

    factors: list[tuple[Ints, ApproximateCholesky]] = field(default_factory=list)
    """Each with its levels."""


class _SortedTable:
    """The cross table by level of the widest term."""

    def __init__(self, table: CrossTable, terms: AbsorbedTerms) -> None:
        assert table.pieces is not None
        self.terms, first = terms, int(terms.starts[-2])
        counts = np.zeros(terms.size - first, np.int64)
        for codes, _ in table.pieces:
            _count_last(codes, first, counts)
        self.starts = np.cumulative_sum(counts, include_initial=True)
        cells, filled = int(self.starts[-1]), self.starts[:-1].copy()
        self.codes, self.weights = np.empty((cells, len(terms.spans) - 1), np.uint32), np.empty(cells)
        for codes, weights in table.pieces:
            _place(codes, weights, first, filled, self.codes, self.weights)
        threads = min(engine.local_threads(), cells // CELLS_PER_THREAD + 1)
        ends = [*np.searchsorted(self.starts, np.arange(threads) * cells // threads).tolist(), len(counts)]
        self.shares = [Partition.of(share) for share in pairwise(ends)]

    def sweep(self, inverse: Floats, vectors: Floats, right: Floats | None) -> tuple[Floats, Floats | None]:
        count = vectors.shape[1]
        lanes = 1 if count == 1 else LANES
        widest = np.empty((0, lanes)) if right is None else _padded(right, lanes)
        sweep = partial(self._sweep, inverse, _padded(vectors, lanes), widest)
        product = engine.fold(self.shares, sweep, None, local=True)
        return product[:, :count], None if right is None else widest[:, :count]

    def _sweep(self, inverse: Floats, vectors: Floats, widest: Floats, share: tuple[int, int]) -> Floats:
        lanes = (0,) * vectors.shape[1]
        return _sweep(*share, self.starts, self.codes, self.weights, inverse, vectors, widest, lanes)

    def explained(self, inverse: Floats) -> Floats:
        """What the elimination takes off the diagonal."""
        return _explained(self.starts, self.codes, self.weights, inverse, int(self.terms.starts[-2]))

    def pair(self, narrow: int, wide: int) -> coo_array:
        """The weight of each pair of levels of two terms, with a row for each of the wider."""
        starts, sizes = self.terms.starts.tolist(), np.diff(self.terms.starts)
        columns, shape = (self.codes[:, narrow] - starts[narrow]).view(np.int32), (sizes[wide], sizes[narrow])
        if wide == self.codes.shape[1]:
            counts = csr_array((self.weights.copy(), columns, self.starts.copy()), shape)
            counts.sum_duplicates()
            return counts.tocoo()
        rows = (self.codes[:, wide] - starts[wide]).view(np.int32)
        return csr_array((self.weights, (rows, columns)), shape).tocoo()


class LevelSystem:
    """C + diag(ridge), on the levels that are `free`. `times` multiplies by C in a pass over the rows."""

    def __init__(
        self,
        terms: AbsorbedTerms,
        diagonal: Floats,
        ridge: Floats,
        free: Mask,
        table: CrossTable,
        times: Callable[[Floats], Floats],
        pairs: PairFactors,
    ) -> None:
        self.terms, self.ridge, self.times, self.pairs = terms, ridge, times, pairs
        self.first = first = int(terms.starts[-2])
        self.inverse = _inverse(diagonal + ridge, free)
        self.table = None if table.pieces is None or not first else _SortedTable(table, terms)
        left = diagonal[:first] - (0 if self.table is None else self.table.explained(self.inverse[first:]))
        left = left * (left > NESTED * diagonal[:first]) + ridge[:first]
        self.jacobi = _inverse(left, free[:first])[:, None]
        self.may_factorise = self.table is not None

    @property
    def reads_rows(self) -> bool:
        """Whether a solve takes passes. A single term needs no cross table."""
        return self.table is None and self.first > 0

    def solve(self, right: Floats, start: Floats, allowed: Floats, reduction: Floats) -> tuple[Floats, Floats]:
        """The (levels, m) solutions, and the residuals of all but the widest term's levels, which have none.

        The preconditioned square of each residual falls to `allowed`, or by the square of `reduction`.
        """
        solution, residual, first = np.empty(right.shape), np.empty((self.first, right.shape[1])), self.first
        for lanes in (slice(at, at + LANES) for at in range(0, right.shape[1], LANES)):
            others, top, rest = start[:first, lanes].copy(), right[:first, lanes], right[first:, lanes]
            product, widest = self._sweep(others, rest)
            if (correction := self._iterate(top - product, allowed[lanes], reduction[lanes])).any():
                others += correction
                product, widest = self._sweep(others, rest)
            solution[:first, lanes], solution[first:, lanes], residual[:, lanes] = others, widest, top - product
        return solution, residual

    def _sweep(self, vectors: Floats, right: Floats | None = None) -> tuple[Floats, Floats | None]:
        """Solve for the widest term's levels given the others', and multiply all by the others' rows of the matrix."""
        first, inverse = self.first, self.inverse[self.first :]
        if self.table is not None:
            product, widest = self.table.sweep(inverse, vectors, right)
            return product + self.ridge[:first, None] * vectors, widest
        whole = np.pad(vectors, ((0, len(inverse)), (0, 0)))
        pull = self.times(whole)[first:] if vectors.any() else 0
        whole[first:] = inverse[:, None] * ((0 if right is None else right) - pull)
        return (self.times(whole)[:first] if first else 0) + self.ridge[:first, None] * vectors, whole[first:]

    def _iterate(self, residual: Floats, allowed: Floats, reduction: Floats | float) -> Floats:
        solution = np.zeros(residual.shape)
        direction = self._precondition(residual)
        squares = _dots(residual, direction)
        allowed = np.maximum(allowed, reduction**2 * squares)
        for iteration in range(MOST_ITERATIONS):
            if not (is_active := squares > allowed).any():
                return solution
            if iteration == DIAGONAL_ITERATIONS and self.may_factorise:
                self._factorise()
                return solution + self._iterate(residual, allowed, 0)
            product, _ = self._sweep(direction)
            curvature = _dots(direction, product)
            if not np.all(curvature[is_active] > 0):
                break
            length = squares * _inverse(curvature, is_active)
            solution += length * direction
            residual -= length * product
            preconditioned = self._precondition(residual)
            before, squares = squares, _dots(residual, preconditioned)
            direction = preconditioned + squares * _inverse(before, is_active) * direction
        raise Unsolved

    def _precondition(self, residual: Floats) -> Floats:
        """The sum of the inverses of parts of the matrix (additive Schwarz)."""
        result, first = self.jacobi * residual, self.first
        if self.terms.spans[0].start == 0:
            # Only the penalty resists moving a constant from a term to the intercept, which no diagonal shows.
            for levels in self.terms.levels[1:-1]:
                if (is_free := self.jacobi[levels, 0] > 0).any():
                    shift = (residual[0] - is_free @ residual[levels]) / (is_free @ self.ridge[levels])
                    result[0] += shift
                    result[levels] -= is_free[:, None] * shift
        for both, factor in self.pairs.factors:
            right, is_other = np.zeros((len(both), residual.shape[1])), both < first
            others = both[is_other]
            is_free = self.jacobi[others] > 0
            right[is_other] = residual[others] * is_free
            result[others] += factor.solve(right)[is_other] * is_free
        return result

    def _factorise(self) -> None:
        """Each term with the wider one that explains most of it, by their mean squared canonical correlation."""
        assert self.table is not None
        self.may_factorise, self.pairs.factors, levels = False, [], self.terms.levels
        for narrow in range(self.terms.spans[0].start == 0, len(levels) - 1):

            def explained(wide: int, counts: coo_array, narrow: int = narrow) -> float:
                inverses = self.inverse[levels[wide]][counts.row] * self.inverse[levels[narrow]][counts.col]
                return float(counts.data**2 @ inverses)

            partners = ((wide, self.table.pair(narrow, wide)) for wide in range(narrow + 1, len(levels)))
            wide, counts = max(partners, key=lambda partner: explained(*partner))
            both = np.r_[levels[wide], levels[narrow]]
            self.pairs.factors.append((both, ApproximateCholesky.of(counts, self.ridge[both])))


def _inverse(values: Floats, where: Mask) -> Floats:
    return np.divide(1, values, out=np.zeros(len(values)), where=where & (values > 1e-300))


def _dots(first: Floats, second: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", first, second))


def _padded(vectors: Floats, lanes: int) -> Floats:
    padded = np.zeros((len(vectors), lanes))
    padded[:, : vectors.shape[1]] = vectors
    return padded


@kernel
def _count_last(codes: Ints, first: int, counts: Ints) -> None:
    for cell in range(len(codes)):
        counts[codes[cell, -1] - first] += 1


@kernel
def _place(codes: Ints, weights: Floats, first: int, filled: Ints, all_codes: Ints, all_weights: Floats) -> None:
    for cell in range(len(codes)):
        level = codes[cell, -1] - first
        at = filled[level]
        filled[level], all_weights[at] = at + 1, weights[cell]
        for term in range(all_codes.shape[1]):
            all_codes[at, term] = codes[cell, term]


@kernel
def _explained(starts: Ints, codes: Ints, weights: Floats, inverse: Floats, size: int) -> Floats:
    explained, shared = np.zeros(size), np.zeros(size)
    for group in range(len(inverse)):
        for cell in range(starts[group], starts[group + 1]):
            for term in range(codes.shape[1]):
                level, weight = codes[cell, term], weights[cell]
                explained[level] += weight * (2 * shared[level] + weight) * inverse[group]
                shared[level] += weight
        for cell in range(starts[group], starts[group + 1]):
            for term in range(codes.shape[1]):
                shared[codes[cell, term]] = 0
    return explained


@kernel
def _sweep(
    begin: int,
    end: int,
    starts: Ints,
    codes: Ints,
    weights: Floats,
    inverse: Floats,
    vectors: Floats,
    widest: Floats,
    lanes: tuple[int, ...],
) -> Floats:
    """`widest` holds the widest term's right sides, if it has any, and receives its solutions.

    The length of `lanes` is part of its type, so each row of `vectors` is handled as one vector.
    """
    m, terms = np.uint64(len(lanes)), np.uint64(codes.shape[1])
    product, flat, pull = np.zeros(vectors.size), vectors.ravel(), np.empty(len(lanes))
    sums = np.empty(BUFFERED_CELLS * len(lanes))
    for group in range(begin, end):
        first, last = np.uint64(starts[group]), np.uint64(starts[group + 1])
        for j in range(m):
            pull[j] = widest[group, j] if len(widest) else 0.0
        for cell in range(first, last):
            at = cell % np.uint64(BUFFERED_CELLS) * m
            for j in range(m):
                sums[at + j] = 0.0
            for term in range(terms):
                add_lanes(sums, at, flat, codes[cell, term] * m, 1.0, lanes)
            add_lanes(pull, 0, sums, at, -weights[cell], lanes)
        for j in range(m):
            pull[j] *= inverse[group]
        for j in range(m if len(widest) else np.uint64(0)):
            widest[group, j] = pull[j]
        for cell in range(first, last):
            at = cell % np.uint64(BUFFERED_CELLS) * m
            if last - first > BUFFERED_CELLS:
                for j in range(m):
                    sums[at + j] = 0.0
                for term in range(terms):
                    add_lanes(sums, at, flat, codes[cell, term] * m, 1.0, lanes)
            add_lanes(sums, at, pull, 0, 1.0, lanes)
            for term in range(terms):
                add_lanes(product, codes[cell, term] * m, sums, at, weights[cell], lanes)
    return product.reshape(vectors.shape)
