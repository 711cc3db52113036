"""Decides how much weight each class should have in every training set, and by which means it gets it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from linfold.core.data.draws import Draw
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.models import MODELS
from linfold.core.recipe import Rebalance, Recipe
from linfold.core.sampling.frequencies import Frequencies, cell_weights
from linfold.core.sampling.smote import synthesize
from linfold.core.selection.metrics import safe_ratio
from linfold.core.summaries.columns import ColumnStats
from linfold.core.summaries.incremental import totals_of
from linfold.core.summaries.pools import diagonal_totals
from linfold.core.types import Array, Floats, Ints, Mask
from linfold.errors import InputError

MOST_SYNTHETIC = 1 << 20
"""Rows that SMOTE makes for a class of weighted rows, unless the data has more. Past that, each one weighs more."""

_terminal = logging.getLogger("linfold")


@dataclass(frozen=True, eq=False)
class Rebalanced:
    """The training sets of a fit: one for each validation, then the final one."""

    rows: Rows
    """With SMOTE's rows, if any, in parts of their own."""
    weights: Floats
    """(sets, parts, classes): the factor on each cell's rows."""
    draws: list[Draw | None]
    """One for each member of the ensemble."""
    factors: Floats
    """(sets, classes): how much each class's weight has grown."""
    before: Array
    after: Array
    """The final set's rows of each class, counting repeats. Resampling counts weighted rows by their weight."""
    cautions: list[str] = field(default_factory=list)
    recalls: dict[int, float] = field(default_factory=dict)
    """Of the approximate search for neighbours, in each class where it was used."""
    measured_columns: list[ColumnStats] | None = None
    """`original_columns`, where resampling has measured them already."""

    @property
    def notes(self) -> list[str]:
        return self.cautions + [
            f"In a sample of class {self.rows.design.classes[label]!r}, SMOTE's approximate search found "
            f"{recall:.1%} of the true neighbours."
            for label, recall in self.recalls.items()
        ]

    @cached_property
    def original_columns(self) -> list[ColumnStats]:
        """Of each set's rows as they are, which a fit to rebalanced classes never sees. May take a pass."""
        if self.measured_columns is not None:
            return self.measured_columns
        problems = Problems.join([Problems.single(np.sign(weights)) for weights in self.weights])
        found = list((totals_of if self.rows.files else diagonal_totals)(self.rows, problems))
        if None in found:
            raise InputError("No training row has a weight above zero: check the weights and the split.")
        return [totals.columns for totals in found if totals]


def rebalance(rows: Rows, recipe: Recipe, warn: Callable[[str], None] = _terminal.warning) -> Rebalanced:
    """Only SMOTE reads the features, and it will `warn` before a long search. The other methods are weights."""
    settings, split, counts = recipe.rebalance, rows.split, rows.counts
    trained = [folds for folds, _ in split.validations] + [tuple(range(split.folds))]
    sets: Mask = np.array([[part in folds for part in range(len(counts))] for folds in trained])
    weights = np.repeat(sets[:, :, None], counts.shape[1], axis=2).astype(np.float64)
    sizes = counts[sets[-1]].sum(axis=0)
    untouched = Rebalanced(rows, weights, [None], np.ones((len(sets), len(sizes))), sizes, sizes)
    if settings.method == "none":
        return untouched
    spec = MODELS[recipe.model]
    if len(rows.design.classes) < 2 or spec.target not in ("classes", "either"):
        raise InputError(f"Resampling ({settings.method}) needs one class target and a logistic or LDA model.")
    if settings.method == "weights":
        return _reweighted(untouched, sets @ cell_weights(rows, spec.is_direct(recipe, rows.design)), settings.ratio)
    if settings.method in ("smote", "borderline-smote"):
        return _with_synthetic(untouched, sets, Frequencies.of(rows), recipe, warn)
    return _drawn(untouched, sets, Frequencies.of(rows), recipe)


def _reweighted(untouched: Rebalanced, before: Floats, ratio: float) -> Rebalanced:
    factors = np.maximum(safe_ratio(ratio * before.max(axis=1, keepdims=True), before), 1)
    factors *= safe_ratio(before.sum(axis=1), (before * factors).sum(axis=1))[:, None]
    return _grown(replace(untouched, weights=untouched.weights * factors[:, None]), before[-1], factors)


def _drawn(untouched: Rebalanced, sets: Mask, found: Frequencies, recipe: Recipe) -> Rebalanced:
    settings, training = recipe.rebalance, found.copies * sets[-1][:, None]
    before, copies = sets[-1] @ found.weights, training.sum(axis=0)
    # Each fold takes its share of the quota, so that one set of weights serves every training set.
    through = np.cumsum(training, axis=0).astype(object) * _goal(before, copies, settings) // np.maximum(copies, 1)
    quotas = np.diff(through.astype(np.int64), axis=0, prepend=0)
    members = settings.members if settings.method == "easy-ensemble" else 1
    draws: list[Draw | None] = [Draw(found.copies, quotas, recipe.seed, member) for member in range(members)]
    factors = safe_ratio(sets @ quotas, sets @ found.copies)
    return _grown(replace(untouched, rows=found.rows, draws=draws), before, factors)


def _with_synthetic(
    untouched: Rebalanced, sets: Mask, found: Frequencies, recipe: Recipe, warn: Callable[[str], None]
) -> Rebalanced:
    rows, before, copies = untouched.rows, sets @ found.weights, sets @ found.copies
    added = np.array([_goal(*sizes, recipe.rebalance) for sizes in zip(before, copies, strict=True)]) - copies
    if (added < 0).any():
        raise InputError("SMOTE only adds rows, so no class's count can be below the rows that it has.")
    made = np.minimum(added, max(MOST_SYNTHETIC, int(rows.counts.sum()))) if rows.is_weighted else added
    each = safe_ratio(added * safe_ratio(before, copies), made)
    extended, cautions, recalls, columns = synthesize(rows, found, sets, made, each, recipe, warn)
    own_part = np.eye(len(sets))[:, :, None] * np.ones(rows.design.strata)
    weights = np.concatenate([untouched.weights, own_part], axis=1)
    synthetic = replace(
        untouched, rows=extended, weights=weights, cautions=cautions, recalls=recalls, measured_columns=columns
    )
    return _grown(synthetic, before[-1], safe_ratio(copies + added, copies))


def _goal(weights: Floats, copies: Ints, settings: Rebalance) -> Ints:
    """How many copies each class needs in order to have the weight that it should."""
    if settings.counts is not None:
        goal = np.array(settings.counts, np.float64)
    elif settings.method in ("under", "easy-ensemble"):
        goal = np.minimum(weights, weights[weights > 0].min(initial=np.inf) / settings.ratio)
    else:
        goal = np.maximum(weights, settings.ratio * weights.max())
    needed = np.rint(goal * safe_ratio(copies, weights)).clip((goal > 0) & (copies > 0), 2.0**53)
    return needed.astype(np.int64)


def _grown(rebalanced: Rebalanced, before: Floats, factors: Floats) -> Rebalanced:
    sizes = np.array([before, before * factors[-1]])
    if (before == np.rint(before)).all() and sizes.max() < 2**53:
        sizes = np.rint(sizes).astype(np.int64)
    return replace(rebalanced, factors=factors, before=sizes[0], after=sizes[1])
