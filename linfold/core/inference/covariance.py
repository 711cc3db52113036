"""The covariance of the coefficients: the inverse of the information, or the sandwich.

It is held as a square root, about the columns' centre. The intercept comes first.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from linfold.core.inference.clusters import small_sample_factor
from linfold.core.inference.fit_statistics import FittedModel
from linfold.core.linalg.factor import Factor, Hessian
from linfold.core.linalg.tile import Grams, symmetric
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.triangle import TSQR_ABOVE, can_take_root
from linfold.core.types import Floats, Ints, Mask


@dataclass(frozen=True, eq=False)
class Covariance:
    """root · middle · rootᵀ. The product is formed last, since it loses digits."""

    root: Floats
    """(1 + width, rank): that of the inverse information, which is the sandwich's bread."""
    middle: Floats
    """The dispersion, with no axes; or (rank, rank), the meat in the root's coordinates."""
    flat: Floats
    """(1 + width, aliased): the null space of the design."""
    centre: Floats
    has_error: Mask
    """False where a coefficient is fixed, aliased or separated."""
    rank: int
    degrees: int | None
    """Of Student's t; None for the normal distribution."""

    def root_of(self, slots: Ints) -> Floats:
        """For these coefficients in raw units, which moves only the intercept."""
        root = self.root[slots]
        root[slots == 0] -= self.centre @ self.root[1:]
        return root

    @cached_property
    def variances(self) -> Floats:
        """NaN where there is no error. Two-way clustering can make one negative; rounding does not."""
        root = self.root_of(np.arange(len(self.root)))
        variances = np.sum(np.dot(root, self.middle) * root, axis=1)
        rounding = 1e-12 * np.abs(self.middle).max(initial=0) * np.sum(root**2, axis=1)
        return np.where(self.has_error, np.where(variances < -rounding, variances, np.maximum(variances, 0)), np.nan)

    def among(self, slots: Ints) -> Floats:
        root, has_error = self.root_of(slots), self.has_error[slots]
        return np.where(np.outer(has_error, has_error), symmetric(np.dot(root, self.middle) @ root.T), np.nan)

    def positive_root(self) -> Floats:
        """W with W Wᵀ the covariance about the centre, less any negative part that two-way clustering gave it."""
        if not self.middle.ndim:
            return np.asarray(self.root * np.sqrt(self.middle))
        values, vectors = np.linalg.eigh(self.middle)
        return np.asarray(self.root @ (vectors[:, values > 0] * np.sqrt(values[values > 0])))


def covariance_of(model: FittedModel) -> Covariance:
    solution, centre, intercept = model.fit.solution, model.centre, model.fit.recipe.intercept
    free = np.r_[intercept, model.columns.free(model.design, intercept, penalised=False)]
    if (absorption := model.absorption) is None:
        root, flat = _whole_root(model, free)
        rank, meat_root = root.shape[1] if solution.rank is None else solution.rank + intercept, root
    else:
        kept, rank, meat_root = absorption.terms.kept, absorption.rank, np.eye(absorption.whitened.kept.shape[1])
        root, flat = np.zeros((len(free), len(meat_root))), np.zeros((len(free), absorption.aliases.shape[1]))
        root[kept], flat[kept] = absorption.whitened.kept, absorption.aliases
        free &= absorption.terms.kept_places >= 0
    degrees: int | None = None
    if model.has_correction:
        rows, coefficients = model.count, rank
        if absorption is not None and (levels := model.sums.levels) is not None:
            rows = int(levels.rows[absorption.terms.levels[0]].sum())
            coefficients = len(meat_root) + levels.rank(absorption)
        counts = model.cluster_counts or (rows,)  # HC1 takes each row as a cluster
        middle = _whitened(model.sums.meat, meat_root) * small_sample_factor(counts, rows, coefficients)
        degrees = min(counts) - 1 if model.clusters else rows - coefficients
    elif model.robust:
        middle = _whitened(model.sums.meat, meat_root)
    else:
        middle, degrees = np.array(model.dispersion(rank)), model.count - rank
    has_error = free & ~_is_aliased(flat, centre) & (True if solution.separated is None else ~solution.separated)
    degrees = degrees if model.fit.plan.spec.is_least_squares else None
    return Covariance(root, middle, flat, centre, has_error, rank, degrees)


def _whole_root(model: FittedModel, free: Mask) -> tuple[Floats, Floats]:
    """That of the inverse information of all the coefficients, and its null space."""
    if (factor := model.fit.solution.factor) is not None:
        if model.robust and factor.condition > TSQR_ABOVE and can_take_root(model.design):
            model.sums = model.read_sums(with_roots=True)
        return _least_squares_root(factor, model.columns, model.centre, model.fit.recipe.intercept)
    factor = _information_factor(model.sums.information, free, model.centre)
    if not (factor.is_full_rank and factor.condition < TSQR_ABOVE) and can_take_root(model.design):
        model.sums = model.read_sums(with_roots=True)
        factor = _information_factor(model.sums.information, free, model.centre)
    return factor.inverse_root(), factor.null_space()


def _whitened(meat: Grams, root: Floats) -> Floats:
    """rootᵀ · meat · root. Of three meats the last is subtracted, being that of the clusters' intersection."""
    signs = np.array([1.0, 1.0, -1.0])[: len(meat.columns)]
    if meat.roots is None:
        return np.asarray(root.T @ symmetric(np.tensordot(signs, meat.columns, 1)) @ root)
    halves = meat.roots @ root
    return np.tensordot(signs, halves.mT @ halves, 1)


def _information_factor(information: Grams, free: Mask, centre: Floats) -> Factor:
    """From the positive and the negative curvature of the rows. Only the first alone has a root."""
    positive, negative = information.columns
    root = None if information.roots is None or negative.any() else information.roots[0]
    hessian = Hessian(symmetric(positive - negative), np.zeros(len(free)), root)
    return hessian.factor(free, positive[0, 0] * np.r_[0, centre] ** 2)


def _least_squares_root(factor: Factor, columns: ColumnStats, centre: Floats, intercept: bool) -> tuple[Floats, Floats]:
    """The solver's own inverse root and null space, which TSQR may have sharpened, with the intercept added."""
    shift = centre - columns.mean * intercept
    root, flat = (np.vstack([shift @ slopes, slopes]) for slopes in (factor.inverse_root(), factor.null_space()))
    if intercept:
        root = np.column_stack([np.eye(len(root), 1) / np.sqrt(columns.weight), root])
    return root, flat


def _is_aliased(flat: Floats, centre: Floats) -> Mask:
    """The intercept is too, where the aliased columns add up to a constant other than zero."""
    constants, sizes = flat[0] - centre @ flat[1:], np.abs(flat[0]) + np.abs(centre) @ np.abs(flat[1:])
    return np.r_[np.any(np.abs(constants) > 1e-6 * sizes), flat[1:].any(axis=1)]  # type: ignore[no-any-return]
