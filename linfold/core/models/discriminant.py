"""Linear discriminant analysis, from class means and pooled scatter.

The covariance is the maximum-likelihood one: scatter over total weight. One pass; memory is width² per pool.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.linalg.factor import Factor
from linfold.core.models.shrinkage import shrunk_covariances
from linfold.core.models.spec import ModelSpec
from linfold.core.optimize.solution import Request, Solution, name_terms
from linfold.core.recipe import Recipe
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.moments import Moments
from linfold.core.summaries.pools import Scoring, Totals
from linfold.core.types import Floats, Mask
from linfold.errors import InputError

VARIANCE_FLOOR = 1e-6
"""Of each column's total variance, added where some direction has none within the classes."""
NEGLIGIBLE_DIRECTION = 1e-4


@dataclass(frozen=True, eq=False)
class Discriminant:
    moments: Moments
    covariance: Floats
    whitening: Floats
    """W with W Wᵀ the pseudo-inverse of the covariance."""
    priors: Floats
    separating: Mask
    """The columns that made the floor necessary."""
    between: Floats | None = None
    """The covariance between classes that `directions` take, if not that of their means."""

    @staticmethod
    def of(moments: Moments, covariance: Floats, free: Mask, rows: int, priors: Floats | None) -> Discriminant:
        priors = moments.weight / moments.total if priors is None else priors
        factor = Factor.of_gram(covariance, free)
        separating = np.zeros(len(free), bool)
        # With too few rows the scatter is singular whatever the data; otherwise a flat direction means something.
        if factor.rank < free.sum() and rows - len(priors) >= free.sum():
            total = moments.pooled().variance
            constant = np.setdiff1d(np.flatnonzero(free), factor.order)
            flat = np.hstack([factor.null_space(), np.eye(len(free))[:, constant]])
            gaps = np.abs(_deviations(moments, priors) @ flat).max(axis=0)
            separating[:] = flat[:, gaps > 1e-6 * (np.sqrt(total) @ np.abs(flat))].any(axis=1)
            if separating.any():
                factor = Factor.of_gram(covariance + np.diag(VARIANCE_FLOOR * total), free)
        whitening = factor.inverse_root()
        if factor.rank < len(factor.order):
            norms = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))[:, None]
            flat = np.linalg.qr(factor.null_space() * norms).Q
            whitening -= flat @ (flat.T @ (whitening * norms)) / norms
        return Discriminant(moments, covariance, whitening, priors, separating)

    @property
    def centre(self) -> Floats:
        return self.priors @ self.moments.mean

    def coefficients(self) -> Floats:
        """(classes, 1 + width), or for two classes their difference, at the training rows' own class shares."""
        whitened = _deviations(self.moments, self.priors) @ self.whitening
        slopes = whitened @ self.whitening.T
        shares = self.moments.weight / self.moments.total
        intercepts = np.log(shares) - np.sum(whitened**2, axis=1) / 2 - slopes @ self.centre
        coef = np.column_stack([intercepts, slopes])
        return coef[1:] - coef[:1] if len(coef) == 2 else coef

    def directions(self) -> tuple[Floats, Floats]:
        """The directions that maximise between- over within-class variance, and each one's share of the former."""
        if self.between is None:
            whitened = np.sqrt(self.priors)[:, None] * _deviations(self.moments, self.priors) @ self.whitening
            _, roots, vectors = np.linalg.svd(whitened, full_matrices=False)
            values, count = roots**2, int(np.sum(roots > NEGLIGIBLE_DIRECTION * roots.max(initial=0)))
        else:
            ascending, columns = np.linalg.eigh(self.whitening.T @ self.between @ self.whitening)
            values, vectors, count = ascending[::-1], columns.T[::-1], len(ascending)
        count = min(count, len(self.priors) - 1)
        directions = self.whitening @ vectors[:count].T
        directions *= np.sign(directions[np.abs(directions).argmax(axis=0), np.arange(count)])
        return directions, values[:count] / values.sum()


def _deviations(moments: Moments, priors: Floats) -> Floats:
    """The class means less their centre, without forming means that may be huge."""
    means = (moments.origin - moments.origin[0]) + moments.offset
    return means - priors @ means  # type: ignore[no-any-return]


@dataclass(eq=False)
class DiscriminantSolution(Solution):
    discriminant: Discriminant | None = None
    """The last problem's, unless the classes are split into several problems."""


def discriminant_of(solution: Solution) -> Discriminant | None:
    return solution.discriminant if isinstance(solution, DiscriminantSolution) else None


class DiscriminantSpec(ModelSpec):
    name = "lda"
    target = "classes"
    options = ("shrinkage",)

    def check(self, recipe: Recipe, design: DesignInfo) -> None:
        super().check(recipe, design)
        if recipe.shrinkage == "auto" and not design.classes:
            raise InputError("Automatic shrinkage needs one class target: give a fixed shrinkage.")

    def solve(self, rows: Rows, request: Request, totals: list[Totals], scoring: Scoring, rereadable: bool) -> Solution:
        design, recipe = rows.design, request.recipe
        if not design.classes:
            totals = list(map(partial(_by_label, design), totals, request.problems.targets.tolist()))
        sizes = request.problems.sizes(rows)
        native = recipe.priors is not None and request.shape.columns == 1
        coef, separating = [], np.zeros(design.width, bool)
        for problem, covariance in enumerate(shrunk_covariances(rows, request, totals)):
            moments = totals[problem].moments
            columns = totals[problem].columns
            free = columns.free(design, intercept=True, penalised=bool(recipe.shrinkage))
            if recipe.shrinkage:
                free |= design.is_numeric  # a constant column still takes its share of the shrinkage
            priors = np.bincount(request.problems.outcomes[problem], recipe.priors).astype(float) if native else None
            discriminant = Discriminant.of(moments, covariance, free, int(sizes[problem]), priors)
            coef.append(discriminant.coefficients())
            columns.fill_unseen(design, coef[-1][:, 1:])
            separating |= discriminant.separating
        solution = DiscriminantSolution(np.zeros(1), np.array(coef)[:, None], totals, np.zeros((len(coef), 1)))
        if request.shape.columns == 1:
            solution.discriminant, solution.rank = discriminant, discriminant.whitening.shape[1]
            if solution.rank < free.sum():
                solution.notes.append(
                    f"The within-class scatter has rank {solution.rank} of {free.sum()}, so its pseudo-inverse is used."
                )
        if separating.any():
            solution.notes.append(
                f"Some classes differ where none has any spread ({name_terms(design, separating)}), so "
                f"{VARIANCE_FLOOR:g} of each column's variance is added to the within-class covariance."
            )
        return solution

    def projection(self, solution: Solution, design: DesignInfo, columns: ColumnStats) -> Floats | None:
        if (discriminant := discriminant_of(solution)) is None:
            return None
        directions = discriminant.directions()[0]
        columns.fill_unseen(design, directions.T)
        return np.vstack([-discriminant.centre @ directions, directions])


def _by_label(design: DesignInfo, totals: Totals, label: int) -> Totals:
    """The moments of the rows with and without one of several labels, from those of all the rows."""
    moments, features = totals.moments, slice(len(design.targets), None)
    share = moments.mean[0, label]
    if not moments.varies[label]:
        raise InputError(f"Label {design.targets[label]!r} has one value only in the training rows.")
    gap = moments.scatter[features, label] / moments.scatter[label, label]
    weight = moments.total * np.array([1 - share, share])
    offset = moments.offset[:, features] + np.outer([-share, 1 - share], gap)
    scatter = moments.scatter[features, features] - moments.scatter[label, label] * np.outer(gap, gap)
    return replace(totals, moments=Moments(weight, moments.origin[[0, 0], features], offset, scatter))
