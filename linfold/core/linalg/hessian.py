"""A dense Hessian, held as a Gram matrix or, where that has lost too many digits, as its square root."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from linfold.core.linalg.factor import GRAM_RANK_TOLERANCE, Factor
from linfold.core.linalg.tile import stacked_root
from linfold.core.types import Floats, Ints, Mask

ROOT_DAMPING = 1e-27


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
