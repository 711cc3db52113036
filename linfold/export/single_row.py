"""Predicts a few rows from Python's own values, in a time that the number of levels does not change.

It follows the graph that SQL and ONNX are written from. Any cell that is not plain, and any row that is in error, is
left to the batch path, which reads every notation and words every complaint.
"""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, date, datetime, time
from functools import cached_property
from math import nan
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from linfold.core.design.symbolic import ARITHMETIC, CONDITIONS, Node, in_order
from linfold.core.design.terms import Levels
from linfold.core.prediction.model import Model
from linfold.core.prediction.rules import Prediction
from linfold.datasets.cells.numbers import missing_codes
from linfold.datasets.predictions import prediction_columns, warn_of_unseen
from linfold.errors import InputError
from linfold.export.graph import Features

FEW_ROWS = 16
"""Up to this many are quicker one by one than as a batch."""
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?)?")


class SingleRows:
    """Takes a dictionary, or a short list, frame or array. Its answer is None where the batch path must decide."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the program, which holds functions."""
        return SingleRows, (self.model,)

    def predict(self, rows: Any) -> Prediction | None:
        if isinstance(rows, Mapping):
            rows = [rows]
        elif isinstance(rows, pd.DataFrame) and len(rows) <= FEW_ROWS and rows.columns.is_unique:
            names = rows.columns.tolist()
            rows = [dict(zip(names, cells, strict=True)) for cells in rows.to_numpy(object).tolist()]
        elif isinstance(rows, np.ndarray) and rows.ndim == 2 and len(rows) <= FEW_ROWS and rows.dtype.kind in "fiu":
            rows = [{f"x{at}": cell for at, cell in enumerate(cells)} for cells in rows.tolist()]
        is_few = isinstance(rows, list | tuple) and 0 < len(rows) <= FEW_ROWS and isinstance(rows[0], Mapping)
        return self._program.predict(rows) if is_few and self._program else None

    def predict_frame(self, rows: Any) -> pd.DataFrame | None:
        if (prediction := self.predict(rows)) is None:
            return None
        results = pa.table(prediction_columns(self.model, prediction)).to_pandas(use_threads=False)
        return results.set_axis(rows.index) if isinstance(rows, pd.DataFrame) else results

    @cached_property
    def _program(self) -> _Program | None:
        try:
            return _Program(self.model)
        except InputError:  # a term that has no graph
            return None


class _Program:
    """The graph as a list of steps."""

    def __init__(self, model: Model) -> None:
        features, self.predictor = Features.of(model), model.predictor
        terms = list(zip(model.design.terms, features.entries, model.design.slots, strict=True))
        entries = [(e.first, slots.start + step, value) for _, e, slots in terms for step, value in e.values.items()]
        refusals, exposure = features.row.refusals.values(), [features.exposure] if features.exposure else []
        used = [node for first, _, value in entries for node in (first, value)]
        nodes = in_order([*used, *refusals, features.offset, *exposure])
        nodes.sort(key=lambda node: (node.operation != "constant", bool(node.arguments)))
        at = {node: place for place, node in enumerate(nodes)}
        self.constants = [node.data for node in nodes if node.operation == "constant"]
        self.inputs = [(_READERS[node.operation], node.data) for node in nodes if node.operation in _READERS]
        self.steps = [_step(node, [at[part] for part in node.arguments]) for node in nodes if node.arguments]
        self.refusals, self.offset = [at[node] for node in refusals], at[features.offset]
        self.exposure = at[features.exposure] if features.exposure else None
        self.slots = [(at[first], start) for first, start, _ in entries]
        self.values = [at[value] for _, _, value in entries]
        self.unseen = [(t.name, at[e.first], len(t.levels)) for t, e, _ in terms if isinstance(t, Levels)]
        singles, doubles = (missing_codes(features.row.na_values, kind) for kind in (pa.float32(), pa.float64()))
        self.doubtful = set(singles) - set(doubles)
        """Numbers that mean missing only in a column of single precision."""
        self.coef = np.ascontiguousarray(self.predictor.coef)

    def predict(self, rows: Sequence[Mapping[str, Any]]) -> Prediction | None:
        try:
            computed = list(map(self._computed, rows))
        except KeyError, TypeError, ValueError, ArithmeticError:
            return None
        predictors = np.empty((len(rows), self.coef.shape[1]))
        for predictor, found in zip(predictors, computed, strict=True):
            values = [found[at] for at in self.values]
            if any(map(found.__getitem__, self.refusals)) or not sum(map(abs, values)) < 1e150:
                return None
            if self.doubtful and not self.doubtful.isdisjoint(found):
                return None
            coef = self.coef.take([int(found[at]) + start for at, start in self.slots], axis=0)
            predictor[:] = np.dot(values, coef) + self.predictor.intercept + found[self.offset]
        if unseen := {name: None for found in computed for name, at, slot in self.unseen if found[at] == slot}:
            warn_of_unseen(unseen)
        prediction = self.predictor.rule.apply(predictors, True)
        if self.exposure is None:
            return prediction
        return Prediction(prediction.value * [[found[self.exposure]] for found in computed])

    def _computed(self, row: Mapping[str, Any]) -> list[Any]:
        """The value of every node."""
        found = self.constants + [read(row[name]) for read, name in self.inputs]
        for compute, first, second, third in self.steps:
            if second is None:
                found.append(compute(found[first]))
            elif third is None:
                found.append(compute(found[first], found[second]))
            else:
                found.append(found[second] if found[first] else found[third])
        return found


def _step(node: Node, arguments: list[int]) -> tuple[Any, Any, Any, Any]:
    """A function and the places of its arguments. Only a choice has three, and it needs no function."""
    compute: Callable[..., Any] | None
    match node.operation, node.data:
        case "lookup", (table, default):
            compute = lambda key: table.get(key, default)  # noqa: E731
        case "take", table:
            compute = lambda index: table.item(int(index))  # noqa: E731
        case "band", cuts:
            compute = lambda value: bisect_right(cuts, value)  # noqa: E731
        case "call", function:
            compute = function
        case operation, _:
            compute = None if operation == "choose" else ARITHMETIC.get(operation) or CONDITIONS[operation]
    first, second, third = arguments + [None] * (3 - len(arguments))
    return compute, first, second, third


def _number(cell: Any) -> float:
    if isinstance(cell, (float, int, np.floating, np.integer, np.bool_)) and not isinstance(cell, np.timedelta64):
        return float(cell)
    if isinstance(cell, str) and cell.isascii() and cell.isdecimal():
        return float(cell)
    return _missing(cell, nan)


def _text(cell: Any) -> str:
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip())
    return str(cell) if type(cell) in (int, np.int64, np.int32) else _missing(cell, "")


def _seconds(cell: Any) -> float:
    if type(cell) is date or (isinstance(cell, str) and _ISO_TIME.fullmatch(cell)):
        cell = datetime.fromisoformat(str(cell))
    if isinstance(cell, time) and cell.tzinfo is None:
        cell = datetime.combine(date(1970, 1, 1), cell)
    if isinstance(cell, datetime) and not getattr(cell, "nanosecond", 0):
        return (cell if cell.tzinfo else cell.replace(tzinfo=UTC)).timestamp()
    return _missing(cell, nan)


def _missing[T](cell: Any, value: T) -> T:
    if cell is None or (isinstance(cell, float) and cell != cell):
        return value
    raise TypeError("The cell is not plain.")


_READERS: dict[str, Callable[[Any], Any]] = {"number": _number, "seconds": _seconds, "text": _text}
