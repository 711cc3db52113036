"""What solvers are asked, and what they answer."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from linfold.core.data.problems import Problems
from linfold.core.design.design_info import DesignInfo
from linfold.core.linalg.factor import Factor
from linfold.core.optimize.absorption import Absorption
from linfold.core.optimize.smoothing import SmoothFit
from linfold.core.recipe import Penalty, Recipe
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.pools import Totals
from linfold.core.types import Floats, Mask
from linfold.errors import InputError, LinfoldError
from linfold.wording import listed

NAMED_TERMS = 8


class Shape(NamedTuple):
    """How a request's problems nest."""

    sets: int
    """Of training rows: one for each validation, and the final one."""
    members: int
    """Of an ensemble."""
    columns: int
    """Of a code, or the targets that are fitted apart."""

    @property
    def per_set(self) -> int:
        return self.members * self.columns


@dataclass(frozen=True, eq=False)
class Request:
    """The problems of one recipe."""

    recipe: Recipe
    problems: Problems
    shape: Shape
    validation: Problems | None = None
    """Where a penalty is to be chosen: the rows that score each problem of the other sets."""
    original_columns: list[ColumnStats] | None = None
    """Where classes are weighted or resampled: each set's columns before that, by which the penalty standardises."""
    smooth_starts: Mapping[int, SmoothFit] = field(default_factory=dict)
    """By problem, its fit without the last smooth terms."""
    excluded: Sequence[Collection[Hashable]] = ()
    """For each set, the keys of the smooth terms that only others have chosen."""

    @property
    def final(self) -> slice:
        return slice(len(self.problems) - self.shape.per_set, None)

    def penalty_scales(self, columns: list[ColumnStats], design: DesignInfo) -> list[Floats]:
        """All columns of a code standardise alike: by the rows that they have between them."""
        per_fit, standardize = self.shape.columns, self.recipe.penalty.standardize
        if self.original_columns is not None:
            by_set = (columns.penalty_scale(design, standardize) for columns in self.original_columns)
            return [scale for scale in by_set for _ in range(self.shape.per_set)]
        scales = []
        for start in range(0, len(columns), per_fit):
            together = ColumnStats.mixture(columns[start : start + per_fit])
            scales += [together.penalty_scale(design, standardize)] * per_fit
        return scales


@dataclass(eq=False)
class Solution:
    """The answer to a request, for each of its problems and penalties."""

    alphas: Floats
    coef: Floats
    """(problems, alphas, outputs, 1 + width): intercept first, in raw units."""
    totals: list[Totals]
    train_loss: Floats
    """(problems, alphas): weighted mean of half the deviance."""
    validation_loss: Floats | None = None
    """(validating problems, alphas)"""
    losses: list[float] = field(default_factory=list)
    """The final set's mean objective after each pass."""
    rank: int | None = None
    factor: Factor | None = None
    """Least squares: the factorisation of the last problem's Gram matrix."""
    absorption: Absorption | None = None
    """Least squares with many levels: the last problem's."""
    centre: Floats | None = None
    """Likelihoods: that of the columns in the last problem's descent."""
    separated: Mask | None = None
    """(1 + width,): the last problem's coefficients that have no finite optimum."""
    smooth_fits: dict[int, SmoothFit] = field(default_factory=dict)
    """By problem, at the last penalty that was solved."""
    freedom: dict[tuple[int, int], dict[Hashable, float]] = field(default_factory=dict)
    """By problem and penalty, each smooth term's effective degrees of freedom."""
    notes: list[str] = field(default_factory=list)
    failure: LinfoldError | None = None

    @cached_property
    def is_constant(self) -> Mask:
        """(width,): in the rows of every problem, and not just those of one pair of classes."""
        return np.asarray(reduce(np.logical_and, (totals.columns.variance == 0 for totals in self.totals)))

    @cached_property
    def best(self) -> int:
        """The penalty with the least validation loss, once that is known."""
        return 0 if self.validation_loss is None else int(np.nanargmin(self.validation_loss.mean(axis=0)))


def require_rows(totals: Iterable[Totals | None], problems: Problems, design: DesignInfo) -> list[Totals]:
    """Every problem needs weight, and so does every outcome of a classification problem."""
    checked = []
    for total, outcomes, weights in zip(totals, problems.outcomes, problems.weights, strict=True):
        if total is None:
            raise InputError("No training row has a weight above zero: check the weights and the split.")
        if not total.moments.weight.all():
            missing = np.flatnonzero((total.moments.weight[outcomes] == 0) & weights.any(axis=0))
            named = f"Class {design.classes[missing[0]]!r}" if len(missing) else "A class"
            raise InputError(
                f"{named} has no training row of positive weight in one of the fits: "
                "use fewer folds, or add or remove rows of that class."
            )
        checked.append(total)
    return checked


def automatic_alphas(gradient: Floats, curvature: Floats, penalty: Penalty, length: int) -> Floats:
    """A geometric path that starts where the slopes vanish, or for ridge where they nearly do.

    The arguments are the mean loss's derivatives in the penalised slopes at the null model.
    """
    if penalty.l1_ratio > 0:
        largest, depth = np.abs(gradient).max(initial=0) / penalty.l1_ratio, 1e-4
    else:
        largest, depth = 100 * np.median(curvature[curvature > 0]) if curvature.any() else 0, 1e-9
    largest = max(largest * (1 + 1e-12), 1e-15)
    return np.geomspace(largest, largest * (penalty.path_depth or depth), penalty.path_length or length)


def name_terms(design: DesignInfo, which: Mask) -> str:
    return listed(design.names_of(np.flatnonzero(which & design.is_shown)), NAMED_TERMS)


def lost_in_rounding(design: DesignInfo, which: Mask) -> list[str]:
    note = (
        "The separate effects of {} are lost in rounding. Look for huge values (--na-values), or columns that repeat."
    )
    return [note.format(name_terms(design, which))] if which.any() else []


def describe_rank(design: DesignInfo, is_constant: Mask, free: Mask, aliased: Mask, rank: int | None) -> list[str]:
    """Notes on the slopes that the data cannot determine."""
    notes = []
    constant = ~free & is_constant
    constant[design.level_starts[0] :] = False
    if constant.any():
        notes.append(f"Constant in the training rows, so given a coefficient of 0: {name_terms(design, constant)}.")
    if aliased.any():
        notes.append(
            f"The design has rank {rank} of {free.sum()}; these aliased terms get the minimum-norm solution: "
            f"{name_terms(design, aliased)}."
        )
    return notes
