"""The population stability index: how far new rows are from the training rows, over bins that a model carries."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from linfold.core import engine
from linfold.core.block import BLOCK_BYTES, Block
from linfold.core.data.rows import Rows
from linfold.core.data.sample import Sample
from linfold.core.design.terms import Interaction, Levels, Missing, Number, Polynomial, Spline
from linfold.core.design.value import Value
from linfold.core.prediction.explanation import effect_of
from linfold.core.prediction.model import Model
from linfold.core.prediction.rules import Anomaly, Classification
from linfold.core.types import Array, Floats, Ints

BINS = 10
MOST_LEVELS = 50
"""The commonest have a bin each, the other known ones share one, and unseen ones have another."""
LEAST_SHARE = 1e-4
"""An empty bin would make the index infinite."""
SAMPLED_ROWS = 50_000
SCORE = "(score)"


class Bins(Value):
    """The training distribution of a feature or a score."""

    name: str
    term: int | None
    """Its place among the model's terms. None for a score."""
    edges: tuple[float, ...] = ()
    """Of numbers. Missing ones have one more bin."""
    levels: tuple[int, ...] | None = None
    """Of levels: the slots that have a bin each."""
    rows: tuple[float, ...] = ()
    """The share of the rows in each bin."""
    weights: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        return len(self.edges if self.levels is None else self.levels) + 2

    def count(self, values: Array, unseen: int, weights: Floats | None) -> Floats:
        if self.levels is None:
            places = np.where(np.isnan(values), self.size - 1, _ranks(values, np.array(self.edges)))
        else:
            kept = np.array([*self.levels, unseen + 1], values.dtype)
            places = _ranks(values, kept)
            places = np.where(kept[places] == values, places, len(self.levels) + (values == unseen))
        return np.bincount(places, weights, self.size).astype(np.float64)

    def index(self, counts: Floats, is_weighted: bool) -> float:
        """Σ (new − old) × log(new / old), over the bins' shares."""
        new, old = np.array([counts / counts.sum(), self.weights if is_weighted else self.rows]).clip(LEAST_SHARE)
        return float((new - old) @ np.log(new / old))


def _ranks(values: Array, edges: Array) -> Array:
    """How many of a few edges each value exceeds. A binary search would mispredict most of its branches."""
    return (np.ascontiguousarray(values) > edges[:, None]).sum(axis=0, dtype=np.uint8)


def sampling_rates(rows: Rows, includes_test: bool = False) -> Floats:
    """Of the (parts, classes) cells, for an even sample of the training rows that fits in one block."""
    design, trains = rows.design, (np.arange(len(rows.counts)) < rows.split.folds) | includes_test
    row_bytes = 8 * len(design.dense) + 4 * len(design.categorical) + 12 * min(design.sparse, 100) + 32
    rate = min(SAMPLED_ROWS, BLOCK_BYTES // row_bytes) / max(int(rows.counts[trains].sum()), 1)
    return np.zeros(rows.counts.shape) + min(rate, 1.0) * trains[:, None]


def sample_of(rows: Rows) -> Block:
    """Of all the rows, in one pass."""
    rates = sampling_rates(rows, includes_test=True)
    return engine.fold(rows.numbered().partitions, partial(Sample.of, rates=rates), "sample").as_block()


def with_distributions(model: Model, sample: Block) -> Model:
    """The model with the bins of these training rows. An edge lies between two values, so that it is no row's."""
    sample = sample if sample.weight is None else sample[np.flatnonzero(sample.weight > 0)]
    if not len(sample):
        return model
    described = []
    for name, term, values, unseen in Monitor(model).values(sample):
        if unseen < 0:
            bins = Bins(name=name, term=term, edges=_edges(values, sample.weight))
        else:
            slots, places = np.unique(values, return_inverse=True)
            commonest = slots[np.argsort(-np.bincount(places, sample.weight), kind="stable")[:MOST_LEVELS]]
            bins = Bins(name=name, term=term, levels=tuple(sorted(commonest.tolist())))
        rows, weights = (bins.count(values, unseen, weights) for weights in (None, sample.weight))
        bins = bins.changed(rows=(rows / rows.sum()).tolist(), weights=(weights / weights.sum()).tolist())
        described.append(bins.model_dump(mode="json"))
    return replace(model, about=model.about | {"distributions": described})


def _edges(values: Floats, weights: Floats | None) -> tuple[float, ...]:
    """Near the deciles. A few distinct values have a bin each instead, with empty ones beyond them."""
    is_present = ~np.isnan(values)
    distinct, places = np.unique(values[is_present], return_inverse=True)
    if not len(distinct):
        return ()
    shares = np.cumsum(np.bincount(places, None if weights is None else weights[is_present]))
    # Values that differ by rounding alone stay together, whichever way another machine rounds them.
    rounding = 1e-9 * np.maximum(np.abs(distinct), np.median(np.abs(distinct)) or 1)
    gaps = np.flatnonzero(np.diff(distinct) > rounding[1:])
    edges = distinct[gaps] / 2 + distinct[gaps + 1] / 2
    if len(gaps) < BINS:
        return (float(distinct[0] - rounding[0]), *edges.tolist(), float(distinct[-1] + rounding[-1]))
    nearest = np.interp(np.arange(1, BINS) / BINS, shares[gaps] / shares[-1], np.arange(len(gaps)))
    return tuple(edges[np.unique(np.floor(nearest + 0.5 + 1e-6).astype(int))].tolist())


@dataclass(frozen=True)
class Monitor:
    """Summarises blocks as the weight of the rows in each of a model's bins, end to end."""

    model: Model

    @cached_property
    def bins(self) -> list[Bins]:
        """None, for a model that carries no distributions."""
        return list(map(Bins.model_validate, self.model.about.get("distributions", ())))

    def __call__(self, block: Block) -> Floats:
        found = zip(self.bins, self.values(block), strict=False)
        return np.concatenate([[], *(bins.count(values, unseen, block.weight) for bins, (*_, values, unseen) in found)])

    def indices(self, counts: Floats, is_weighted: bool) -> dict[Bins, float]:
        parts = np.split(counts, np.cumsum([bins.size for bins in self.bins], dtype=int))
        return {bins: bins.index(part, is_weighted) for bins, part in zip(self.bins, parts, strict=False) if part.any()}

    def values(self, block: Block) -> Iterator[tuple[str, int | None, Array, int]]:
        """For each score and feature: its name, its term, its values and, if those are levels, the unseen one.

        A block holds some columns only within an interaction, whose effect is then watched in their place.
        """
        design, predictor = self.model.design, self.model.predictor
        block = design.completed(replace(block, offset=None, exposure=None))
        yield from self._scores(block)
        alone = {term.of for term in design.terms if isinstance(term, Number | Levels | Spline)}
        flags = {
            t.of: slots.start for t, slots in zip(design.terms, design.slots, strict=True) if isinstance(t, Missing)
        }
        for at, (term, slots) in enumerate(zip(design.terms, design.slots, strict=True)):
            if isinstance(term, Levels):
                assert block.codes is not None
                codes: Ints = block.codes[:, np.searchsorted(design.level_starts, slots.start)]
                yield term.name, at, codes, len(term.levels)
            elif isinstance(term, Number) or (isinstance(term, Spline) and term.of not in design.plain_slots):
                if isinstance(term, Number):
                    values = block.dense[:, slots.start].astype(np.float64)
                else:
                    values = effect_of(design, slots, block, np.array(term.knots))
                if term.of in flags:
                    values[block.dense[:, flags[term.of]] > 0] = np.nan
                elif term.of in design.fills:  # the only trace of a gap is the number that filled it
                    values[np.abs(values - design.fills[term.of]) <= 1e-14 * abs(design.fills[term.of])] = np.nan
                yield term.of, at, values, -1
            elif not (isinstance(term, Interaction | Missing | Polynomial | Spline) and alone >= set(term.inputs)):
                yield term.name, at, effect_of(design, slots, block, predictor.coef[slots, 0]), -1

    def _scores(self, block: Block) -> Iterator[tuple[str, None, Array, int]]:
        """The linear predictor without any offset; else the predicted class, or an anomaly's distance."""
        predictor, rule = self.model.predictor, self.model.predictor.rule
        if isinstance(rule, Anomaly):
            yield SCORE, None, np.asarray(predictor.predict(block).score), -1
        elif isinstance(rule, Classification) and len(predictor.intercept) > 1:
            yield SCORE, None, predictor.predict(block, probabilities=False).value, len(predictor.design.classes)
        else:
            columns = np.concatenate(list(predictor.linear(block))).T
            for name, values in zip(predictor.design.targets, columns, strict=False):
                yield SCORE if len(columns) == 1 else f"(score of {name})", None, values, -1
