"""`--terms smooth` and `--terms pairs`: extends the linear terms of some rows by splines and their interactions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from math import log

import numpy as np

from linfold.core.block import Block
from linfold.core.data.checks import check_features
from linfold.core.data.problems import Problems
from linfold.core.data.rows import Rows
from linfold.core.design.design_info import DesignInfo
from linfold.core.design.terms import AnyTerm, Hashed, Interaction, Levels, Missing, Number, Spline
from linfold.core.design.terms.interaction import as_margin
from linfold.core.design.terms.spline import MOST_KNOTS
from linfold.core.design.terms.term import TrainingColumns
from linfold.core.engine.keyed import Keyed
from linfold.core.jit import kernel
from linfold.core.linalg.tile import tiles
from linfold.core.losses.loss import Loss
from linfold.core.optimize.smoothing import best_ridge, in_bases, inner_slots
from linfold.core.summaries.histogram import KNOT_VALUES, Histogram
from linfold.core.training.fit import Fit
from linfold.core.training.limits import widest_hessian
from linfold.core.types import Floats, Ints
from linfold.errors import InputError

MOST_PAIRS = 16
PAIRS_PER_PASS = 3
MOST_PASSES = 6
LARGEST_EFFECT = 2
"""Of a rough fit, in standard deviations of the noise. The quadratic model holds no further."""
MOST_CANDIDATES = 40
"""Of a wider table, only the columns with the largest effects are tried in pairs."""
MOST_CELLS = 1500
"""Of one pair."""
PAIR_SLOTS = 3000
"""Of all the pairs together."""
MOST_HESSIAN, HESSIAN_VALUES_PER_ROW = 4000, 100
"""In a block of fewer rows than these imply, making and merging its Hessian costs more than filling it."""

Margin = Levels | Number | Spline


def with_splines(rows: Rows) -> tuple[Rows, list[Margin]]:
    """One pass. Also gives each column as it would enter an interaction."""
    design = rows.design
    if design.sparse or len(design.dense) > len(design.plain_slots) + sum(isinstance(t, Missing) for t in design.terms):
        raise InputError("--terms smooth and pairs need plain columns: no --degree, formula or sparse data.")
    trains = np.arange(len(rows.counts)) < rows.split.folds
    found = rows.holding(trains[:, None]).fold(partial(_histograms, design, rows.split.folds), "knots")
    training = TrainingColumns(distributions={name: (h.values, h.rows) for name, h in found.items()})
    curved = [name for name, histogram in found.items() if len(histogram.values) > 2]
    # Fewer rows could not tell more knots apart, and a wide table must share the Hessian among its columns.
    most = int(np.clip(min(np.sqrt(rows.counts[trains].sum()) / 2, 2000 / max(len(curved), 1)), 8, MOST_KNOTS))
    splines = [Spline(of=name).learn(training, most) for name in curved]
    terms = (term.changed(is_shrunk=True) if isinstance(term, Levels) else term for term in design.terms)
    varying = (Spline(of=name) for name, histogram in found.items() if len(histogram.values) > 1)
    named = (term for term in design.categorical if not isinstance(term, Hashed))  # a block has no value to hash
    margins = [*(as_margin(spline, training) for spline in varying), *named]
    return with_terms(rows, (*terms, *splines)), margins


def with_terms(rows: Rows, terms: Sequence[AnyTerm]) -> Rows:
    design = replace(rows.design, terms=tuple(terms))
    rows = rows.coarsened(min(design.width, MOST_HESSIAN) ** 2 // HESSIAN_VALUES_PER_ROW)
    partitions = tuple(replace(p.map(design.completed), in_memory=False) for p in rows.partitions)
    return replace(rows, design=design, partitions=partitions, files=(), lineage=(*rows.lineage, f"{len(terms)} terms"))


def _histograms(design: DesignInfo, folds: int, block: Block) -> Keyed[str, Histogram]:
    check_features(block, design, block.dense.sum(axis=0))
    block = block if block.part is None else block[np.flatnonzero(block.part < folds)]
    flags = {t.of: slots.start for t, slots in zip(design.terms, design.slots, strict=True) if isinstance(t, Missing)}
    histograms: Keyed[str, Histogram] = Keyed()
    for name, slot in design.plain_slots.items():
        values = block.dense[:, slot]
        values = np.where(block.dense[:, flags[name]] > 0, np.nan, values) if name in flags else values
        histograms[name] = Histogram.of(values, block.weight, KNOT_VALUES)
    return histograms


def best_pairs(additive: Fit, margins: Sequence[Margin]) -> list[list[Interaction]]:
    """For each training set, the pairs of columns that best explain what its additive fit has left.

    Each of a few passes takes some more, and allows for rough effects of those taken before. Otherwise
    the pairs of columns that are alike would fill every place.
    """
    plan, solution, sets = additive.plan, additive.solution, additive.plan.request.shape.sets
    assert plan.loss is not None
    margins = sorted(margins, key=partial(_effect_size, additive), reverse=True)[:MOST_CANDIDATES]
    places = [
        (a, b) for a, b in combinations(range(len(margins)), 2) if margins[a].width * margins[b].width <= MOST_CELLS
    ]
    pairs = [Interaction(factors=(margins[a], margins[b]), is_shrunk=True) for a, b in places]
    ends, problems = np.cumsum([0, *(pair.width for pair in pairs)]), plan.request.problems
    spans, effects = list(map(slice, ends, ends[1:])), np.zeros((len(problems), plan.loss.outputs, ends[-1]))
    coef, dispersion = solution.coef[:, solution.best], solution.smooth_fits[len(problems) - 1].dispersion
    cells = _PairCells(plan.rows.design, plan.loss, problems, coef, margins, np.array(places), ends, effects)
    # All the sets' pairs share one Hessian, and they mostly agree.
    spare = widest_hessian(plan.loss.outputs) - int(inner_slots(plan.rows.design).sum())
    slots = min(PAIR_SLOTS, spare // min(sets, 3))
    chosen: list[list[Interaction]] = [[] for _ in range(sets)]
    for _ in range(MOST_PASSES * bool(pairs)):
        before, sums = sum(map(len, chosen)), problems.within(plan.rows).fold(cells, "pairs")
        if not np.isfinite(sums).all() or sums[..., 1].min() < 0:  # the rough effects have left the mean's range
            break
        by_set = sums.reshape(sets, -1, ends[-1], 2), effects.reshape(sets, -1, ends[-1])
        for taken, by_output, effect in zip(chosen, *by_set, strict=True):
            bases: dict[int, Floats | None] = {}
            for pair, sides, span in zip(pairs, places, spans, strict=True):
                if not bases.keys() >= set(sides):  # a column has the same basis in all its pairs
                    bases |= zip(sides, pair.penalty_bases(by_output[:, span, 1].sum(axis=0)), strict=True)
            fits = [
                _OneStepFit(pair.shape, [bases[side] for side in sides], by_output[:, span], dispersion)
                for pair, sides, span in zip(pairs, places, spans, strict=True)
            ]
            used: list[str] = []
            # Pairs of noise rarely gain more than the logarithm of their number. Once several have passed that bar,
            # any gain will do: the rough effects of those hide much of what similar pairs would add.
            bar = 0.1 if len(taken) >= PAIRS_PER_PASS else log(len(pairs))
            worthwhile = (at for at, fit in enumerate(fits) if fit.gain > bar)
            for at in sorted(worthwhile, key=lambda at: -fits[at].gain):
                pair, room = pairs[at], slots - sum(other.width for other in taken)
                has_place = len(taken) < MOST_PAIRS and pair.width <= room and len(used) < 2 * PAIRS_PER_PASS
                if pair not in taken and has_place and sum(map(used.count, pair.inputs)) < 2:
                    taken.append(pair)
                    used += pair.inputs
                    effect[:, spans[at]] = fits[at].effects(dispersion)
        if sum(map(len, chosen)) in (before, sets * MOST_PAIRS):
            break
    return chosen


def _effect_size(fit: Fit, margin: Margin) -> float:
    design, predictor = fit.predictor.design, fit.predictor
    spans = (slots for term, slots in zip(design.terms, design.slots, strict=True) if term.inputs == margin.inputs)
    return float(sum(predictor.feature_variance[s] @ np.sum(predictor.coef[s] ** 2, axis=1) for s in spans))


class _OneStepFit:
    """Of one pair, from (outputs, cells, 2) sums of gradient and curvature, as if its coefficients were independent."""

    def __init__(self, shape: tuple[int, ...], bases: list[Floats | None], sums: Floats, dispersion: float) -> None:
        self.shape, self.bases, self.curvature = shape, bases, sums[..., 1]
        self.gradient = sums[..., 0] - self.curvature * _main_effects(sums[..., 0], self.curvature, shape)
        score = in_bases(self.gradient, shape, bases)
        precision = in_bases(self.curvature, shape, [basis if basis is None else basis**2 for basis in bases])
        self.ridge, self.gain = best_ridge(score.ravel(), precision.ravel(), dispersion)
        self.delta = -score / (precision + self.ridge)

    def effects(self, dispersion: float) -> Floats:
        sides, curvature = zip(self.shape, self.bases, strict=True), self.curvature
        shape = tuple(size if basis is None else basis.shape[1] for size, basis in sides)
        effects = in_bases(self.delta, shape, [basis if basis is None else basis.T for basis in self.bases])
        effects -= _main_effects(effects * curvature, curvature, self.shape)
        # The coefficients are not quite independent, so the step goes only as far as the quadratic model falls.
        bend = np.sum(curvature * effects**2) + self.ridge * np.sum(self.delta**2) + 1e-300
        largest = LARGEST_EFFECT * dispersion**0.5
        return np.asarray(np.clip(-effects * np.sum(effects * self.gradient) / bend, -largest, largest))


def _main_effects(sums: Floats, weights: Floats, shape: tuple[int, ...]) -> Floats:
    """The part of each cell's weighted mean that its row and its column explain, by backfitting."""
    sums, weights = sums.reshape(-1, *shape), weights.reshape(-1, *shape)
    row_sums, row_weights = sums.sum(2, keepdims=True), weights.sum(2, keepdims=True) + 1e-300
    column_sums, column_weights = sums.sum(1, keepdims=True), weights.sum(1, keepdims=True) + 1e-300
    rows = np.zeros(row_sums.shape)
    for _ in range(3):
        columns = (column_sums - rows.mT @ weights) / column_weights
        rows = (row_sums - weights @ columns.mT) / row_weights
    return np.asarray(rows + columns).reshape(len(sums), -1)


@dataclass(frozen=True, eq=False)
class _PairCells:
    """Sums the gradient and curvature as (problems, outputs, cells, 2), with each row at its nearest knots."""

    design: DesignInfo
    loss: Loss
    problems: Problems
    coef: Floats
    margins: Sequence[Margin]
    pairs: Ints
    ends: Ints
    effects: Floats
    """(problems, outputs, cells), which are added to the linear predictors."""

    def __call__(self, block: Block) -> Floats:
        frame, sizes = self.design.frame_of(block), np.array([margin.width for margin in self.margins])
        entries = (margin.entries(frame) for margin in self.margins)
        places = np.array([slots[0] + (values[0] < 0.5) for slots, values in entries], np.int32)
        sums = np.zeros((len(self.problems), self.loss.outputs, self.ends[-1], 2))
        for index, coef in enumerate(self.coef):
            weights = self.problems.row_weights(index, block)
            if block.target is None:
                target = self.problems.outcomes[index][block.labels].astype(np.float64)
            else:
                target = block.target[:, self.problems.targets[index]]
            slopes = np.ascontiguousarray(coef[:, 1:].T)
            for tile in tiles(block, self.design, np.flatnonzero(weights), outputs=len(coef)):
                linear = (
                    tile.times(slopes) + coef[:, 0] + (0 if block.offset is None else block.offset[tile.rows, None])
                )
                cells = places[:, tile.rows].copy(), sizes, self.pairs, self.ends
                _add_effects(*cells, self.effects[index], linear)
                _, gradient, curvature = self.loss.derivatives(
                    linear, target[tile.rows, None], weights[tile.rows, None]
                )
                _add_to_cells(*cells, gradient, curvature, sums[index])
        return sums


@kernel
def _add_to_cells(
    places: Ints, sizes: Ints, pairs: Ints, starts: Ints, gradient: Floats, curvature: Floats, sums: Floats
) -> None:
    for output in range(len(sums)):
        for pair, (first, second) in enumerate(pairs):
            cells, size = sums[output, starts[pair] :], sizes[second]
            for row in range(len(gradient)):
                cell = np.uint64(places[first, row] * size + places[second, row])
                cells[cell, 0] += gradient[row, output]
                cells[cell, 1] += curvature[row, output]


@kernel
def _add_effects(places: Ints, sizes: Ints, pairs: Ints, starts: Ints, effects: Floats, linear: Floats) -> None:
    for output in range(len(effects)):
        for pair, (first, second) in enumerate(pairs):
            cells, size = effects[output, starts[pair] : starts[pair + 1]], sizes[second]
            for row in range(len(linear) if cells.any() else 0):
                linear[row, output] += cells[np.uint64(places[first, row] * size + places[second, row])]
