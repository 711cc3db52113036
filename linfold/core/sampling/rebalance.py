"""Decides how many rows each class should have in every training set, and by which means it gets them."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from linfold.core.recipe import Rebalance, Recipe
from linfold.core.rows import Rows
from linfold.core.sampling.draws import Draw
from linfold.core.sampling.smote import synthesize
from linfold.core.types import Floats, Ints, Mask
from linfold.errors import InputError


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
    before: Ints
    after: Ints
    """The final set's rows of each class, counting repeats."""
    notes: list[str] = field(default_factory=list)


def rebalance(rows: Rows, recipe: Recipe) -> Rebalanced:
    """Only SMOTE reads the rows. The other methods are weights."""
    settings, split, counts = recipe.rebalance, rows.split, rows.counts
    trained = [folds for folds, _ in split.validations] + [tuple(range(split.folds))]
    sets: Mask = np.array([np.isin(np.arange(len(counts)), folds) for folds in trained])
    before = sets.astype(np.int64) @ counts
    weights = np.repeat(sets[:, :, None], counts.shape[1], axis=2).astype(np.float64)
    if settings.method == "none":
        return Rebalanced(rows, weights, [None], np.ones(before.shape), before[-1], before[-1])
    if len(rows.layout.classes) < 2 or recipe.model not in ("logistic", "lda", "linear"):
        raise InputError(f"Resampling ({settings.method}) needs one class target and a logistic or LDA model.")
    present = np.maximum(before, 1)

    if settings.method == "weights":
        factors = np.maximum(settings.ratio * before.max(axis=1, keepdims=True) / present, 1)
        factors *= (before.sum(axis=1) / (before * factors).sum(axis=1))[:, None]
        after = np.rint(before * factors).astype(np.int64)
        return Rebalanced(rows, weights * factors[:, None], [None], factors, before[-1], after[-1])

    if settings.method in ("smote", "borderline-smote"):
        after = np.array([_goal(own, settings) for own in before])
        if (after < before).any():
            raise InputError("SMOTE only adds rows, so no class's count can be below the rows that it has.")
        extended, notes = synthesize(rows, sets, after - before, settings, recipe.seed)
        own_part = np.eye(len(sets))[:, :, None] * np.ones(counts.shape[1])
        weights = np.concatenate([weights, own_part], axis=1)
        return Rebalanced(extended, weights, [None], after / present, before[-1], after[-1], notes)

    # Each fold takes its share of the quota, so that one set of weights serves every training set.
    goal, training = _goal(before[-1], settings), counts * sets[-1][:, None]
    quotas = np.diff(np.cumsum(training, axis=0) * goal // present[-1], axis=0, prepend=0)
    members = settings.members if settings.method == "easy-ensemble" else 1
    draws: list[Draw | None] = [Draw(counts, quotas, recipe.seed, member) for member in range(members)]
    return Rebalanced(rows, weights, draws, sets.astype(np.int64) @ quotas / present, before[-1], goal)


def _goal(counts: Ints, settings: Rebalance) -> Ints:
    if settings.counts is not None:
        return np.array(settings.counts)
    if settings.method in ("under", "easy-ensemble"):
        return np.minimum(counts, round(counts[counts > 0].min() / settings.ratio))  # type: ignore[no-any-return]
    return np.where(counts > 0, np.maximum(counts, round(settings.ratio * counts.max())), 0)
