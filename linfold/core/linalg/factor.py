"""Rank-revealing factorisations of a Gram matrix. Rank is decided here and nowhere else."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import blas, lapack, qr, solve_triangular

from linfold.core.linalg.tile import stacked_root
from linfold.core.types import Floats, Ints, Mask

EPSILON = float(np.finfo(np.float64).eps)
GRAM_RANK_TOLERANCE = 1e-12
"""A unit-variance column is aliased when the others leave less than this of its variance unexplained."""
ALIAS_TOLERANCE = 1e-7
ROOT_DAMPING = 1e-27


@dataclass(frozen=True, eq=False)
class Factor:
    """A = (R D)ᵀ (R D) on the columns `order`, with R upper trapezoidal and D the columns' norms.

    The first `rank` columns of `order` are independent. Columns that it omits are zero or held at zero.
    """

    upper: Floats
    order: Ints
    norms: Floats
    size: int

    @staticmethod
    def of_gram(gram: Floats, free: Mask, diagonal: Floats | None = None) -> Factor:
        """Pivoted Cholesky of the `free` part of a symmetric matrix, of which the lower triangle is read.

        Where the matrix is a Schur complement, `diagonal` is what its diagonal was before.
        """
        diagonal = gram.diagonal() if diagonal is None else diagonal
        kept = np.flatnonzero(free & (diagonal > 0))
        norms = np.sqrt(diagonal[kept])
        if not len(kept):
            return Factor(np.empty((0, 0)), kept, norms, len(gram))
        scaled = (gram if len(kept) == len(gram) else gram[np.ix_(kept, kept)]) / norms
        scaled /= norms[:, None]
        if scaled.diagonal().max() <= GRAM_RANK_TOLERANCE:  # LAPACK would accept any first pivot
            return Factor(np.empty((0, len(kept))), kept, norms, len(gram))
        upper, pivots, rank, _ = lapack.dpstrf(scaled.T, tol=GRAM_RANK_TOLERANCE, overwrite_a=True)
        return Factor(upper[:rank], kept[pivots - 1], norms[pivots - 1], len(gram))

    @staticmethod
    def of_root(root: Floats, free: Mask, magnitudes: Floats) -> Factor:
        """Pivoted QR of the `free` columns of a matrix whose Gram is A; resolves twice as many digits.

        A column is aliased when what the others leave of it is within the rounding of the stored values,
        whose norms before centring are `magnitudes`.
        """
        norms = np.linalg.norm(root, axis=0)
        kept = np.flatnonzero(free & (norms > 0))
        upper, pivots = qr(root[:, kept] / magnitudes[kept], mode="r", pivoting=True)
        rank = int(np.sum(np.abs(upper.diagonal()) > 32 * EPSILON * np.sqrt(len(kept))))
        order = kept[pivots]
        return Factor(upper[:rank] * (magnitudes / np.where(norms, norms, 1))[order], order, norms[order], len(free))

    @property
    def rank(self) -> int:
        return len(self.upper)

    @property
    def is_full_rank(self) -> bool:
        return self.rank == len(self.order)

    @cached_property
    def _triangle(self) -> Floats:
        return np.asfortranarray(self.upper[:, : self.rank])

    @cached_property
    def condition(self) -> float:
        """An estimate of the condition of the scaled Gram matrix of the independent columns."""
        if not self.rank:
            return 1.0
        sizes = np.abs(self._triangle)
        norm = blas.dtrmv(sizes, blas.dtrmv(sizes, np.ones(self.rank)), trans=True).max()
        return 1 / max(float(lapack.dpocon(self._triangle, norm)[0]), EPSILON**4)

    def solve(self, right: Floats) -> Floats:
        """The solution of A x = right that is zero on the dependent columns; `right` is a vector or matrix."""
        solution = np.zeros(right.shape)
        if self.rank:
            basis, norms = self.order[: self.rank], self.norms[: self.rank]
            scaled, _ = lapack.dpotrs(self._triangle, (right[basis].T / norms).T)
            solution[basis] = (scaled.T / norms).T
        return solution

    def inverse_root(self) -> Floats:
        """W of shape (size, rank) with Wᵀ A W = I, so that W Wᵀ inverts A."""
        root = np.zeros((self.size, self.rank))
        if self.rank:
            inverse = np.triu(lapack.dtrtri(self._triangle)[0])
            root[self.order[: self.rank]] = inverse / self.norms[: self.rank, None]
        return root

    def null_space(self) -> Floats:
        """(size, dependent columns): combinations of columns that vanish."""
        dependent = len(self.order) - self.rank
        space = np.zeros((self.size, dependent))
        if dependent:
            combination = solve_triangular(self._triangle, self.upper[:, self.rank :])
            combination[np.abs(combination) < ALIAS_TOLERANCE] = 0  # rounding, which raw units could magnify
            if self.condition > 1 / GRAM_RANK_TOLERANCE:  # what was zeroed had its counterpart in what was kept
                for multiples, column in zip(combination.T, self.upper[:, self.rank :].T, strict=True):
                    if not (kept := multiples != 0).all():
                        multiples[kept] = np.linalg.lstsq(self._triangle[:, kept], column, rcond=0)[0]
            space[self.order] = np.vstack([-combination, np.eye(dependent)]) / self.norms[:, None]
        return space


def shortest(solution: Floats, null_space: Floats, counted: Mask | slice = slice(None)) -> Floats:
    """The equivalent solution whose `counted` entries have the smallest norm."""
    if not null_space.shape[1]:
        return solution
    basis, triangle = np.linalg.qr(null_space[counted])
    return solution - null_space @ solve_triangular(triangle, basis.T @ solution[counted])  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Hessian:
    """gram + diag(ridge), where gram is symmetric and is rootᵀ root."""

    gram: Floats
    ridge: Floats
    root: Floats | None = None

    @cached_property
    def matrix(self) -> Floats:
        return self.gram + np.diag(self.ridge) if self.ridge.any() else np.ascontiguousarray(self.gram)

    def times(self, vector: Floats) -> Floats:
        return self.matrix @ vector if self.root is None else (self.root @ vector) @ self.root + self.ridge * vector

    def factor(self, free: Mask, uncentred: Floats | float = 0.0) -> Factor:
        """`uncentred` is what centring took off the diagonal: the stored values were rounded at their full size."""
        if self.root is None:
            return Factor.of_gram(self.matrix, free)
        root = np.vstack([self.root, np.diag(np.sqrt(self.ridge))[self.ridge > 0]])
        return Factor.of_root(root, free, np.sqrt(self.matrix.diagonal() + uncentred))

    def cholesky(self, columns: Ints) -> Floats:
        """The upper triangular factor on some columns, made definite by damping at the level of rounding."""
        diagonal = self.matrix.diagonal()[columns]
        if self.root is not None:
            ridge = np.diag(np.sqrt(self.ridge[columns] + ROOT_DAMPING * diagonal))
            return np.ascontiguousarray(stacked_root(self.root[:, columns], ridge))
        for damping in np.geomspace(GRAM_RANK_TOLERANCE, 1, 7):
            part = self.matrix.take(columns, axis=0).take(columns, axis=1)
            part.flat[:: len(part) + 1] += damping * diagonal
            lower, failed = lapack.dpotrf(part.T, lower=True, overwrite_a=True)
            if not failed:
                break
        return np.ascontiguousarray(lower.T)
