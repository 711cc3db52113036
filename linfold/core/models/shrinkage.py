"""Within-class covariances, shrunk by a fixed amount or by Ledoit and Wolf's estimate."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from linfold.core.block import Block
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.linalg.tile import tiles
from linfold.core.optimize.solution import Request, Shape, require_rows
from linfold.core.recipe import Recipe
from linfold.core.summaries.incremental import totals_of
from linfold.core.summaries.moments import Moments
from linfold.core.summaries.pools import Totals
from linfold.core.types import Floats


def shrunk_covariances(rows: Rows, request: Request, totals: list[Totals]) -> Iterator[Floats]:
    """Each problem's covariance. Columns with no spread but rounding have none."""
    design, shrinkage, per_fit = rows.design, request.recipe.shrinkage, request.shape.columns
    for problem, total in enumerate(totals):
        moments = total.moments
        scatter = moments.scatter if (varies := moments.varies).all() else moments.scatter * np.outer(varies, varies)
        if shrinkage == "auto":
            if problem % per_fit == 0:
                corrections = _ledoit_wolf(rows, request.problems[problem : problem + per_fit])
            scatter = scatter + np.sum([corrections[k] for k in np.flatnonzero(total.class_weight).tolist()], axis=0)
        elif shrinkage:
            squares = total.columns.penalty_scale(design, request.recipe.penalty.standardize) ** 2
            level = np.mean((scatter.diagonal() / squares)[design.is_shown])
            scatter = (1 - shrinkage) * scatter + np.diag(shrinkage * level * squares)
        yield scatter / moments.total


def total_covariance(rows: Rows, recipe: Recipe, totals: Totals) -> Floats:
    """Of all the rows as one class, shrunk likewise. Only class weights and Ledoit and Wolf's estimate take passes."""
    design, cell_counts = replace(rows.design, classes=(), targets=()), rows.cell_counts.sum(axis=2, keepdims=True)
    rows = replace(rows.map(partial(replace, labels=None)), design=design, cell_counts=cell_counts)
    problems = Problems.single(np.ones(rows.counts.shape))
    pooled = replace(totals, moments=totals.moments.pooled(), class_weight=np.array([totals.moments.total]))
    found = [pooled] if recipe.class_weight is None else require_rows(totals_of(rows, problems), problems, design)
    return next(shrunk_covariances(rows, Request(recipe, problems, Shape(1, 1, 1)), found))


def _ledoit_wolf(rows: Rows, columns: Problems) -> dict[int, Floats]:
    """What shrinking each class's correlation matrix adds to its scatter. Takes two more passes."""
    design, weights = rows.design, columns.weights.max(axis=0)
    labels = np.flatnonzero(weights.any(axis=0)).tolist()
    alone = [weights * (np.arange(design.strata) == label) for label in labels]
    classes = Problems.join([Problems.single(table, draw=columns.draws[0]) for table in alone])
    found = {index: total.moments for index, total in enumerate(totals_of(rows, classes)) if total is not None}
    fourth = classes.within(rows).fold(partial(_fourth_moments, design, classes, found), "shrinkage")
    corrections, count = {}, design.is_shown.sum()
    for index, moments in found.items():
        squares = np.where(moments.varies, moments.variance, 1)
        correlation = moments.scatter / moments.total / np.sqrt(np.outer(squares, squares))
        level, norm = np.trace(correlation) / count, np.sum(correlation**2)
        # Scaling every weight alike must change nothing, so the sample size is a count of rows.
        shares = classes.draws[0].shares if classes.has_draws else 1
        size = np.sum((classes.weights[index] > 0) * rows.counts * shares)
        error, distance = (fourth[index] / moments.total - norm) / size, norm - count * level**2
        intensity = np.clip(error / distance, 0, 1) if distance > 1e-12 else 0
        corrections[labels[index]] = intensity * (np.diag(level * moments.total * squares) - moments.scatter)
    return corrections


def _fourth_moments(design: DesignInfo, classes: Problems, found: dict[int, Moments], block: Block) -> Floats:
    """Σ w ‖z‖⁴ for each class, where z is a row standardised within it."""
    sums = np.zeros(len(classes))
    for index, moments in found.items():
        weights, mean = classes.row_weights(index, block), moments.mean[0]
        precision = np.divide(1, moments.variance, out=np.zeros(design.width), where=moments.varies)
        for tile in tiles(block, design, np.flatnonzero(weights), outputs=design.width):
            sums[index] += weights[tile.rows] @ ((tile.expanded(design.width) - mean) ** 2 @ precision) ** 2
    return sums
