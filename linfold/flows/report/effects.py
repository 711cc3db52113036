"""Each term's effect on the linear predictors, along the values of its columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri

from linfold.core.design.encoder import Encoder, NumberColumn
from linfold.core.design.expression import Call, Expression, UndefinedError, columns_in, evaluate
from linfold.core.design.frame import Frame
from linfold.core.design.terms import Interaction, Levels, Number, Polynomial, Spline
from linfold.core.prediction.predictor import Predictor
from linfold.core.selection.breakdown import MOST_LEVELS, Breakdown, Column, commonest, main_columns, spline_of
from linfold.core.types import Floats, Ints
from linfold.flows.report.chart import FEWEST_ROWS
from linfold.wording import listed

MOST_INTERACTIONS = 18
MOST_OUTPUTS = 6
MAP_LEVELS = 16
CURVE_POINTS = 48
TAIL = 0.002
"""The share of the rows that a curve leaves out at each end, so that a few far ones do not flatten it."""
MOST_CONTRAST_VALUES = 1 << 23
"""Past this many points times slots, an effect has no intervals."""

type Variances = Callable[[Floats], Floats]
"""From (m, width) combinations of the slopes to their (outputs, m) variances. NaN where there is none."""
type _Axis = tuple[csr_array, Floats]


@dataclass(frozen=True, eq=False)
class Margin:
    """The values of one column at which an effect is given, and where the training rows lie."""

    name: str
    values: Floats
    """Numbers, or else the slots of levels."""
    places: Floats
    shares: Floats
    """Of the rows, at each of the `places`."""
    labels: Sequence[str] = ()
    """Of levels."""
    total: int = 0
    """How many levels there are, shown or not."""

    @property
    def weights(self) -> Floats:
        """The shares, each moved to the values on both sides of its place."""
        shares = self.shares if self.shares.any() else np.ones(len(self.shares))
        if not self.labels:
            shares = shares @ _rows_at(Spline(of=self.name, knots=tuple(self.values.tolist())), self.places)
        return np.asarray(shares / shares.sum())


@dataclass(frozen=True, eq=False)
class Effect:
    title: str
    margins: Sequence[Margin]
    values: Floats
    """(outputs, points), with the last margin varying fastest."""
    half_widths: Floats
    """Of the 95% intervals. NaN where there is none."""
    reference: str
    """What it is measured against."""

    @property
    def variance(self) -> float:
        """Of a column's effect over the training rows."""
        weights = self.margins[0].weights
        return float(np.sum((self.values - (self.values @ weights)[:, None]) ** 2 @ weights))


@dataclass(frozen=True, eq=False)
class _Contrast:
    """Combinations of one term's coefficients. For each of its axes: (points, slots) rows, less one reference row.

    They are multiplied out only for variances, since a term may have millions of slots.
    """

    slots: slice
    axes: Sequence[_Axis]

    def times(self, coef: Floats) -> Floats:
        """(outputs, points), from the term's (slots, outputs) coefficients."""
        cells = coef
        for rows, reference in self.axes:
            cells = cells.reshape(len(reference), -1)
            cells = (rows @ cells - reference @ cells).T
        return cells.reshape(coef.shape[1], -1)

    def dense(self) -> Floats:
        return np.asarray(reduce(np.kron, (rows.toarray() - reference for rows, reference in self.axes)))


class Effects:
    """`training` gives the distribution of numbers. Without it they are drawn near their mean, or at their knots."""

    def __init__(
        self, encoder: Encoder, predictor: Predictor, variances: Variances | None, training: Breakdown | None
    ) -> None:
        self.predictor, self.design, self.variances = predictor, predictor.design, variances
        self.cells: Mapping[Column, Floats] = training.by_column if training else {}
        self.spans = list(zip(self.design.terms, self.design.slots, strict=True))
        self.derived = _derived(encoder)
        """For a number such as `I(x^2)`, how it follows from another, in whose curve it is drawn."""
        self.units = {column.name: _unit(column) for column in encoder.numbers}
        sizes = np.sqrt(predictor.feature_variance) @ np.abs(predictor.coef)
        self.outputs = commonest(sizes + np.finfo(float).tiny, MOST_OUTPUTS)
        """The linear predictors that are drawn."""

    @property
    def columns(self) -> list[Column]:
        """Those that are drawn."""
        roots = {Column(name, False): Column(columns_in(e)[0], False) for name, e in self.derived.items()}
        return list(dict.fromkeys(roots.get(column, column) for column in main_columns(self.predictor)))

    @property
    def column_count(self) -> int:
        own = {(t.of, isinstance(t, Levels)) for t in self.design.terms if isinstance(t, Number | Spline | Levels)}
        return len(own - {(name, False) for name in self.derived})

    def of_columns(self) -> list[Effect]:
        """Largest first."""
        effects = (self._of_levels(name) if has_levels else self._of_number(name) for name, has_levels in self.columns)
        return sorted(filter(None, effects), key=lambda effect: -effect.variance)

    def of_interactions(self) -> tuple[list[Effect], int]:
        """The largest, and how many there are."""
        sizes = self.predictor.feature_variance * np.sum(self.predictor.coef**2, axis=1)
        found = [(term, slots) for term, slots in self.spans if isinstance(term, Interaction)]
        found.sort(key=lambda span: -sizes[span[1]].sum())
        return [self._of_interaction(*span) for span in found[:MOST_INTERACTIONS]], len(found)

    def _effect(self, title: str, margins: Sequence[Margin], contrasts: Sequence[_Contrast], reference: str) -> Effect:
        """The sum of the contrasts."""
        values = reduce(np.add, (one.times(self.predictor.coef[one.slots][:, self.outputs]) for one in contrasts))
        variances = np.full(values.shape, np.nan)
        if self.variances and values.shape[1] * self.design.width <= MOST_CONTRAST_VALUES:
            rows = np.zeros((values.shape[1], self.design.width))
            for contrast in contrasts:
                rows[:, contrast.slots] = contrast.dense()
            variances = self.variances(rows)[self.outputs]
        return Effect(title, margins, values, ndtri(0.975) * np.sqrt(np.maximum(variances, 0)), reference)

    def _pairs_averaged(
        self, name: str, kind: type[Levels | Spline], axis: Callable[[Any], _Axis]
    ) -> Iterator[_Contrast]:
        """A smooth pair may hold some of its columns' own effects. That part is its mean over the other column."""
        for term, slots in self.spans:
            if isinstance(term, Interaction) and _is_smooth_pair(term):
                is_own = [isinstance(factor, kind) and factor.of == name for factor in term.factors]
                if sum(is_own) == 1:
                    others = self._shares_of(term, slots, is_own.index(False))
                    axes = [axis(term.factors[is_own.index(True)]), (csr_array(others[None]), 0 * others)]
                    yield _Contrast(slots, axes if is_own[0] else axes[::-1])

    def _at_base(self, name: str) -> str:
        """A plain interaction leaves a column's own effect that of the other's base level."""
        others = {
            factor.of
            for term in self.design.terms
            if isinstance(term, Interaction) and not term.is_shrunk and name in term.inputs
            for factor, is_contrast in zip(term.factors, term.contrasts, strict=False)
            if is_contrast and factor.of != name
        }
        return f", at the base of {listed(sorted(others), 2, str)}" * bool(others)

    def _levels_of(self, name: str) -> tuple[Levels, slice] | None:
        return next(((t, slots) for t, slots in self.spans if isinstance(t, Levels) and t.of == name), None)

    def _of_levels(self, name: str) -> Effect:
        found = self._levels_of(name)
        assert found is not None
        term, slots = found
        shares = self.predictor.feature_mean[slots]
        margin = _level_margin(term, shares, MOST_LEVELS)
        base = term.base_slot(shares)
        axis = _units(margin.values, term.width), shares if term.is_shrunk else np.eye(1, term.width, base)[0]
        contrasts = [_Contrast(slots, [axis]), *self._pairs_averaged(name, Levels, lambda _: axis)]
        title, reference = (f"s({name})", "the average") if term.is_shrunk else (name, term.levels[base])
        return self._effect(title, [margin], contrasts, f"against {reference}{self._at_base(name)}")

    def _of_number(self, name: str) -> Effect | None:
        """Of all the terms that depend on it alone, and of products with other numbers at their means."""
        design, means = self.design, self.predictor.feature_mean
        if (margin := self._number_margin(name)) is None:
            return None
        columns = {other: np.full(len(margin.values), means[slot]) for other, slot in design.plain_slots.items()}
        moving = {name: margin.values}
        try:
            alone = Frame(margin.values[:, None], {name: 0})
            moving |= {other: evaluate(e, alone) for other, e in self.derived.items() if columns_in(e) == (name,)}
        except UndefinedError:  # between or beyond the training values
            return None
        columns |= moving
        frame = Frame(np.column_stack(list(columns.values())), {other: at for at, other in enumerate(columns)})
        weights, contrasts = margin.weights, []

        def centred(rows: csr_array) -> _Axis:
            return rows, weights @ rows

        for term, slots in self.spans:
            if isinstance(term, Number | Polynomial) and not moving.keys().isdisjoint(term.inputs):
                term.encode(frame, rows := np.empty((len(frame), term.width)))
                contrasts.append(_Contrast(slots, [centred(csr_array(rows))]))
            elif isinstance(term, Spline) and term.of in moving:
                contrasts.append(_Contrast(slots, [centred(_rows_at(term, moving[term.of]))]))
        for other, values in moving.items():
            contrasts += self._pairs_averaged(other, Spline, lambda spline, at=values: centred(_rows_at(spline, at)))  # type: ignore[misc]
        title = f"s({name})" if spline_of(design, name) else name
        return self._effect(title, [margin], contrasts, f"against the average{self._at_base(name)}{self.units[name]}")

    def _number_margin(self, name: str) -> Margin | None:
        spline, slot = spline_of(self.design, name), self.design.plain_slots.get(name)
        if len(cells := merged(self.cells.get(Column(name, False), np.empty((0, 3))))) > 1:
            places, shares = cells[:, 2] / cells[:, 1], cells[:, 1] / cells[:, 1].sum()
        elif spline:
            places, shares = np.array(spline[0].knots), self.predictor.feature_mean[spline[1]]
        else:
            deviation = np.sqrt(self.predictor.feature_variance[slot])
            places, shares = self.predictor.feature_mean[slot] + np.array([-2, 2]) * deviation, np.zeros(2)
        reached = np.cumsum(shares)
        kept = places[(reached >= TAIL) & (reached - shares <= 1 - TAIL)]
        low, high = (kept if len(kept) > 1 else places)[[0, -1]]
        if not low < high:
            return None
        # A curve bends at its knots, and a logarithmic axis needs more points where the rows are dense.
        further = spline[0].knots if spline else places[:: 1 + len(places) // CURVE_POINTS]
        values = np.unique(np.r_[np.linspace(low, high, CURVE_POINTS), further].clip(low, high))
        return Margin(name, values, places, shares)

    def _of_interaction(self, term: Interaction, slots: slice) -> Effect:
        """What it adds to its columns' own effects. With a number among its factors, that is to a slope."""
        count = sum(not isinstance(factor, Number) for factor in term.factors)
        margins: list[Margin] = []
        axes, places = [], []
        for at, factor in enumerate(term.factors):
            shares = self._shares_of(term, slots, at)
            if isinstance(factor, Levels):
                margins.append(
                    _level_margin(factor, shares, 3 if count > 2 else MAP_LEVELS if margins else MOST_LEVELS)
                )
            elif isinstance(factor, Spline):
                margins.append(Margin(factor.of, knots := np.array(factor.knots), knots, shares))
            places.append(margins[-1].values.astype(int) if isinstance(factor, Levels) else np.arange(factor.width))
            axes.append((_units(places[-1], factor.width), shares * _is_smooth_pair(term)))
        slope = "".join(f"for each unit of {factor.of}" for factor in term.factors if isinstance(factor, Number))
        effect = self._effect(term.name, margins if count < 3 else [_crossed(margins)], [_Contrast(slots, axes)], slope)
        means, variances = self.predictor.feature_mean[slots], self.predictor.feature_variance[slots]
        is_empty = (term.is_fitted & (means == 0) & (variances == 0)).reshape(term.shape)[np.ix_(*places)]
        return replace(effect, values=np.where(is_empty.ravel(), np.nan, effect.values))

    def _shares_of(self, term: Interaction, slots: slice, at: int) -> Floats:
        """Of the training rows in each slot of one factor."""
        factor, means = term.factors[at], self.predictor.feature_mean
        if _is_smooth_pair(term):
            return np.asarray(means[slots].reshape(term.shape).sum(axis=1 - at))
        if isinstance(factor, Levels):
            found = self._levels_of(factor.of)
            return means[found[1]] if found else np.r_[term.shares[at] or np.ones(factor.width - 1), 0]
        if isinstance(factor, Spline) and (spline := spline_of(self.design, factor.of)):
            return np.asarray(means[spline[1]] @ _rows_at(factor, np.array(spline[0].knots)))
        return np.ones(factor.width)


def _is_smooth_pair(term: Interaction) -> bool:
    """Rather than a smooth or shrunk slope."""
    return term.is_shrunk and not any(isinstance(factor, Number) for factor in term.factors)


def _units(slots: Floats | Ints, width: int) -> csr_array:
    return csr_array((np.ones(len(slots)), slots.astype(np.int64), np.arange(len(slots) + 1)), (len(slots), width))


def _rows_at(spline: Spline, values: Floats) -> csr_array:
    slots, weights = spline.entries(Frame(values[:, None], {spline.of: 0}))
    ends = np.arange(len(values) + 1) * len(slots)
    return csr_array((weights.T.ravel(), slots.T.ravel(), ends), (len(values), spline.width))


def _unit(column: NumberColumn) -> str:
    if column.order:
        return f", with {listed(column.order, 6, str)} as 0, 1 and so on"
    return ", in days since 1970" * column.is_time


def _level_margin(term: Levels, shares: Floats, most: int) -> Margin:
    shown = commonest(shares[: len(term.levels)], most)
    labels, places = [term.levels[slot] for slot in shown], np.arange(len(shown), dtype=np.float64)
    return Margin(term.of, shown.astype(np.float64), places, shares[shown], labels, int(np.count_nonzero(shares)))


def _crossed(margins: Sequence[Margin]) -> Margin:
    """The cells of three or more columns of levels, as the levels of one."""
    labels = [", ".join(cell) for cell in product(*(margin.labels for margin in margins))]
    places, total = np.arange(len(labels), dtype=np.float64), reduce(int.__mul__, (m.total for m in margins))
    return Margin(", ".join(margin.name for margin in margins), places, places, 0 * places, labels, total)


def _derived(encoder: Encoder) -> dict[str, Expression]:
    computed = {c.name: encoder.expressions[c.name] for c in encoder.numbers if c.name in encoder.expressions}
    names, roots = {column.name for column in encoder.numbers}, {e: name for name, e in computed.items()}

    def in_features(expression: Expression, is_whole: bool = False) -> Expression:
        """In terms of the simplest numbers that the model has."""
        if not isinstance(expression, Call):
            return expression
        inner = expression.changed(arguments=tuple(map(in_features, expression.arguments)))
        return inner if is_whole or names.issuperset(columns_in(inner)) else roots.get(expression, inner)

    found = {name: in_features(expression, is_whole=True) for name, expression in computed.items()}
    return {name: e for name, e in found.items() if len(inputs := columns_in(e)) == 1 and inputs[0] in names}


def merged(cells: Floats, groups: int | None = None) -> Floats:
    """The sums of adjacent cells, none of so few rows that one could be made out, and about `groups` equal in weight.

    The first two columns are the rows and the weight.
    """
    cells = cells[cells[:, 1] > 0]
    if groups and len(cells) > groups:
        ranks = (groups * (np.cumsum(cells[:, 1]) - cells[:, 1] / 2) / cells[:, 1].sum()).astype(int)
        cells = np.add.reduceat(cells, np.flatnonzero(np.diff(ranks, prepend=-1)))
    starts, rows = [0], 0.0
    for at, count in enumerate(cells[:, 0].tolist(), 1):
        if (rows := rows + count) >= FEWEST_ROWS:
            starts, rows = [*starts, at], 0.0
    return np.add.reduceat(cells, starts[:-1]) if len(starts) > 1 else cells[:0]
