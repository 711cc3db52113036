"""Actual and expected totals by the value of a model's main columns, and by its prediction."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo
from linfold.core.design.frame import Frame
from linfold.core.design.terms import Levels, Missing, Spline
from linfold.core.engine.keyed import Keyed
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly, Regression
from linfold.core.types import Floats, Ints

MOST_COLUMNS = 18
MOST_LEVELS = 24
MOST_OUTCOMES = 4
_DEVIATIONS = np.sinh(np.linspace(-4.5, 4.5, 384)) / 4
"""The edges of a number's cells. They are closest near its mean, and reach far into its tails."""


class Column(NamedTuple):
    name: str
    has_levels: bool


def main_columns(predictor: Predictor) -> list[Column]:
    """Those whose own terms move the linear predictors most, largest first."""
    design, coef, means = predictor.design, predictor.coef, predictor.feature_mean
    slopes = np.einsum("ij,ij,i->i", coef, coef, predictor.feature_variance)
    variances: dict[Column, float] = {Column(name, False): slopes[slot] for name, slot in design.plain_slots.items()}
    for term, slots in zip(design.terms, design.slots, strict=True):
        if isinstance(term, Levels | Spline):
            values = coef[slots]
            if isinstance(term, Spline) and term.of in design.plain_slots:
                values = values + np.outer(term.knots, coef[design.plain_slots[term.of]])
            spread = means[slots] @ (values - means[slots] @ values) ** 2
            variances[Column(term.of, isinstance(term, Levels))] = float(spread.sum())
    return [column for column, _ in Counter(variances).most_common(MOST_COLUMNS)]


def commonest(shares: Floats, most: int = MOST_LEVELS) -> Ints:
    """The places of the largest shares above zero, in order."""
    largest = np.argsort(-shares, kind="stable")[:most]
    return np.sort(largest[shares[largest] > 0])


@dataclass(frozen=True, eq=False)
class Breakdown:
    by_column: Keyed[Column, Floats]
    """For each cell: rows, weight and the weighted sum of a number, then for each outcome the actual total, the
    expected one and the squared errors. A column of levels has a cell for each of its `commonest`."""
    predictions: tuple[Floats, ...]
    """Of a regression: pieces with a row's weight, actual and expected value each."""
    outcomes: tuple[int, ...]
    """The classes, labels or target that the totals are of."""
    rows: int

    def __add__(self, other: Breakdown) -> Breakdown:
        predictions = self.predictions + other.predictions
        return Breakdown(self.by_column + other.by_column, predictions, self.outcomes, self.rows + other.rows)


class BreakdownSummary:
    """Summarises blocks for one predictor. A row's weight includes its exposure."""

    def __init__(self, predictor: Predictor, class_counts: Ints) -> None:
        self.predictor, design = predictor, predictor.design
        self.outcomes = _outcomes(predictor, class_counts)
        columns = [] if isinstance(predictor.rule, Anomaly) else main_columns(predictor)
        self.grids = {name: _grid(predictor, name) for name, has_levels in columns if not has_levels}
        self.cells: dict[str, tuple[int, Ints]] = {}
        for index, (term, slots) in enumerate(zip(design.categorical, design.level_slots, strict=True)):
            if Column(term.of, True) in columns:
                shown = commonest(predictor.feature_mean[slots])
                cells = np.full(term.width, len(shown), np.int32)
                cells[shown] = np.arange(len(shown))
                self.cells[term.of] = index, cells

    def __call__(self, block: Block) -> Breakdown:
        design = self.predictor.design
        block = design.completed(block)
        weights = np.ones(len(block)) if block.weight is None else block.weight
        actual, expected = (values * weights[:, None] for values in self._totals(block))
        weights = weights * self.predictor.exposure(block)
        values = np.column_stack([np.ones(len(block)), weights, weights, actual, expected, (actual - expected) ** 2])
        by_column: Keyed[Column, Floats] = Keyed()
        for name, (index, cells) in self.cells.items():
            assert block.codes is not None
            by_column[Column(name, True)] = _sums(cells[block.codes[:, index]], int(cells.max()), values)
        for name, grid in self.grids.items():
            numbers = _numbers(design, name, block)
            values[:, 2], size = weights * numbers, len(grid.knots)
            cells = grid.entries(Frame(numbers[:, None], {name: 0})).slots[0]
            by_column[Column(name, False)] = _sums(np.where(np.isnan(numbers), size, cells), size, values)
        is_regression = isinstance(self.predictor.rule, Regression)
        predictions = (np.column_stack([weights, actual, expected]),) * is_regression
        return Breakdown(by_column, predictions, self.outcomes, len(block))

    def _totals(self, block: Block) -> tuple[Floats, Floats]:
        """(n, outcomes) actual and expected values."""
        if not (outcomes := list(self.outcomes)):
            return np.empty((len(block), 0)), np.empty((len(block), 0))
        prediction = self.predictor.predict(block)
        expected = prediction.value if prediction.probabilities is None else prediction.probabilities
        actual = (
            np.equal.outer(np.asarray(block.labels), outcomes) if block.target is None else block.target[:, outcomes]
        )
        return actual, expected[:, outcomes]


def _outcomes(predictor: Predictor, class_counts: Ints) -> tuple[int, ...]:
    design = predictor.design
    if not predictor.has_probabilities:
        return (0,) * isinstance(predictor.rule, Regression)
    if len(design.classes) == 2:
        return (design.positive,)
    sizes = class_counts if design.classes else np.ones(len(design.targets))
    return tuple(commonest(sizes.astype(np.float64), MOST_OUTCOMES).tolist())


def spline_of(design: DesignInfo, name: str) -> tuple[Spline, slice] | None:
    spans = zip(design.terms, design.slots, strict=True)
    return next(((term, slots) for term, slots in spans if isinstance(term, Spline) and term.of == name), None)


def _grid(predictor: Predictor, name: str) -> Spline:
    """A spline finds the cell of a value quickly, as that between two of its knots."""
    edges = []
    if (slot := predictor.design.plain_slots.get(name)) is not None:
        edges.append(predictor.feature_mean[slot] + (np.sqrt(predictor.feature_variance[slot]) or 1) * _DEVIATIONS)
    if found := spline_of(predictor.design, name):
        knots = found[0].knots
        edges.append(np.interp(np.arange(4 * len(knots)) / 4, np.arange(len(knots)), knots))
    return Spline(of=name, knots=tuple(np.unique(np.concatenate(edges)).tolist()))


def _numbers(design: DesignInfo, name: str, block: Block) -> Floats:
    """NaN where they were missing."""
    if name in design.plain_slots:
        numbers = np.asarray(block.dense[:, design.plain_slots[name]], np.float64)
    else:  # a monotone spline has no slope beside it
        found, knots = spline_of(design, name), np.zeros(design.width)
        assert found is not None and block.sparse is not None
        knots[found[1]] = found[0].knots
        numbers = block.sparse @ knots[-design.sparse :]
    if name in design.fills and (flag := Missing(of=name).name) in design.dense:
        return np.where(block.dense[:, design.dense.index(flag)] > 0, np.nan, numbers)
    return numbers


def _sums(cells: Ints, size: int, values: Floats) -> Floats:
    """Of the rows in each of `size` cells. Those in one further cell are left out."""
    indicators = csc_array((np.ones(len(cells)), cells, np.arange(len(cells) + 1)), (size + 1, len(cells)))
    return np.asarray(indicators @ values)[:size]
