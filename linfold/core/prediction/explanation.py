"""Which terms move a row's linear predictor furthest from its mean over the training rows."""

from collections import defaultdict

import numpy as np

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo
from linfold.core.design.terms import Missing, Number, Polynomial, SparseColumns
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly, Classification
from linfold.core.types import Array, Floats, Ints
from linfold.errors import InputError

MOST_REASONS = 1_000


def effect_of(design: DesignInfo, slots: slice, block: Block, coef: Floats) -> Floats:
    """(n, k): what one term's slots add to each of k linear predictors, given their (slots, k) coefficients."""
    starts = design.level_starts
    if slots.start < starts[0]:
        return np.asarray(block.dense[:, slots] @ coef, np.float64)
    if slots.start < starts[-1]:
        assert block.codes is not None
        return coef[block.codes[:, int(np.searchsorted(starts, slots.start))]]
    assert block.sparse is not None
    return np.asarray(block.sparse[:, slots.start - starts[-1] : slots.stop - starts[-1]] @ coef)


def _reasons(design: DesignInfo) -> list[str]:
    """The name under which each term counts.

    A slope and the curve beside it may be large and opposite, so only their sum means anything. The indicator of a
    missing value joins them, or `x=(missing)` would be given as a reason for rows that have an x.
    """
    curves = {t.inputs[0]: t.name for t in design.terms if isinstance(t, Polynomial) and len(t.inputs) == 1}
    curves |= {t.inputs[0]: t.name for t in design.terms if t.quantile_inputs and len(t.inputs) == 1}
    curves |= {t.of: t.power_of for t in design.terms if isinstance(t, Number) and t.power_of}
    return [curves.get(t.of, t.of) if isinstance(t, Number | Missing) else t.name for t in design.terms]


class Explainer:
    """A row's contributions add up to its linear predictor, less any offset and the predictor's training mean.

    With more than two classes, the predictor is that of the predicted class: less the mean of all classes' where there
    is one for each, and otherwise the mean margin in its favour of the code's columns that it is in.
    """

    def __init__(self, predictor: Predictor, count: int) -> None:
        rule, self.design, self.count = predictor.rule, predictor.design, count
        if isinstance(count, bool) or not (isinstance(count, int | np.integer) and 1 <= count <= MOST_REASONS):
            raise InputError(f"--explain takes a number of reasons from 1 to {MOST_REASONS:,}, not {count!r}.")
        if isinstance(rule, Anomaly) or (len(predictor.intercept) > 1 and not isinstance(rule, Classification)):
            what = "an anomaly score" if isinstance(rule, Anomaly) else "several targets"
            raise InputError(f"--explain needs one linear predictor for a row, and this model has {what}.")
        self.coef, self.mean = predictor.coef, predictor.feature_mean
        if (code := predictor.code) is not None:
            self.coef = self.coef @ (code.T / np.count_nonzero(code, axis=1))
        elif len(predictor.intercept) > 1:
            self.coef = self.coef - self.coef.mean(axis=1, keepdims=True)
        self.slots: dict[str, list[slice]] = defaultdict(list)
        self.sparse: slice | None = None
        for term, name, slots in zip(self.design.terms, _reasons(self.design), self.design.slots, strict=True):
            if isinstance(term, SparseColumns):
                self.sparse = slots
            else:
                self.slots[name].append(slots)
        self.names = [*self.slots, *(self.design.slot_names[self.sparse] if self.sparse else ())]

    def __call__(self, block: Block, predicted: Array) -> tuple[Ints, Floats]:
        """(n, count) places in `names` and contributions, largest first; −1 and NaN where the terms run out."""
        reasons, contributions = np.full((len(block), self.count), -1), np.full((len(block), self.count), np.nan)
        columns = predicted if self.coef.shape[1] > 1 else np.zeros(len(block), int)
        for column in np.unique(columns):
            rows = np.flatnonzero(columns == column)
            part, coef = block if len(rows) == len(block) else block[rows], self.coef[:, column, None]
            values = np.zeros((len(rows), len(self.slots)))
            for value, spans in zip(values.T, self.slots.values(), strict=True):
                for slots in spans:
                    value += (effect_of(self.design, slots, part, coef[slots]) - self.mean[slots] @ coef[slots])[:, 0]
            places = np.broadcast_to(np.arange(len(self.slots)), values.shape)
            if self.sparse:
                more, also = self._of_sparse_columns(part, coef[self.sparse, 0], self.mean[self.sparse])
                places, values = np.hstack([places, len(self.slots) + more]), np.hstack([values, also])
            order = np.argsort(-np.abs(values), axis=1, kind="stable")[:, : self.count]
            reasons[rows, : order.shape[1]] = np.take_along_axis(places, order, axis=1)
            contributions[rows, : order.shape[1]] = np.take_along_axis(values, order, axis=1)
        return reasons, contributions

    def _of_sparse_columns(self, block: Block, coef: Floats, mean: Floats) -> tuple[Ints, Floats]:
        """Each row's largest, which are among its own columns and those whose absence counts most."""
        assert block.sparse is not None
        matrix, absent, count = block.sparse, -mean * coef, min(self.count, len(coef))
        by_absence = np.argsort(-np.abs(absent), kind="stable")
        places, values = np.empty((len(block), count), int), np.empty((len(block), count))
        for row, (start, end) in enumerate(zip(matrix.indptr, matrix.indptr[1:], strict=False)):
            own = matrix.indices[start:end]
            candidates = np.union1d(own, by_absence[: count + len(own)])
            found = absent[candidates]
            found[np.searchsorted(candidates, own)] += matrix.data[start:end] * coef[own]
            order = np.argsort(-np.abs(found), kind="stable")[:count]
            places[row], values[row] = candidates[order], found[order]
        return places, values
