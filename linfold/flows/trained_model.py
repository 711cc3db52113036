"""What `linfold.load` gives: a model to predict with, to look into and to export."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from linfold.core.prediction.intervals import IntervalFor
from linfold.core.prediction.model import Model
from linfold.core.prediction.rules import Regression
from linfold.core.types import Array, Floats
from linfold.datasets.predictions import predict_frame
from linfold.datasets.reading import Reading
from linfold.errors import InputError
from linfold.export.files import export
from linfold.export.single_row import SingleRows
from linfold.flows.predict import open_model
from linfold.keywords import Keywords


def load(location: str | Path) -> TrainedModel:
    """The model in a file that `--save` wrote, or behind an MLflow URI such as `models:/name@champion`."""
    with Keywords(paths=[str(location)]).in_errors():
        return TrainedModel(open_model(location))


@dataclass(frozen=True)
class TrainedModel:
    """Takes raw rows: a dictionary, a list of them, a pandas, Polars or Arrow table, or an array of x0, x1, ..."""

    model: Model

    @property
    def classes_(self) -> Array:
        return _as_array(self.model.encoder.design.classes)

    @property
    def terms_(self) -> Array:
        """The name of each coefficient."""
        design = self.model.predictor.design
        return np.array(design.slot_names, object)[design.is_shown]

    @property
    def coef_(self) -> Floats:
        """One for each of `terms_`, in the data's own units. Unless it is a regression of one target, there is a row
        for each class, target or column of the code; of two classes, one row, for the positive class."""
        predictor = self.model.predictor
        coef: Floats = predictor.coef[predictor.design.is_shown].T
        return coef[0] if self._is_flat else coef

    @property
    def intercept_(self) -> Any:
        intercept = self.model.predictor.intercept
        return float(intercept[0]) if self._is_flat else intercept.copy()

    @property
    def _is_flat(self) -> bool:
        return isinstance(self.model.predictor.rule, Regression) and len(self.model.predictor.intercept) == 1

    def summary(self) -> pd.DataFrame:
        """The coefficients, with any standard errors, tests and intervals that training found.

        `attrs` then holds the deviance, AIC and more. Several linear predictors have a column each.
        """
        return self.model.predictor.table() if (table := self.model.stored_table()) is None else table

    def export(
        self, path: str | Path, dialect: str | None = None, table: str | None = None, keep: Sequence[str] = ()
    ) -> None:
        """Write SQL, ONNX or a rating table, as `linfold export` does."""
        with Keywords({"--from": "table="}, [str(path)]).in_errors():
            export(self.model, path, dialect, table, [keep] if isinstance(keep, str) else keep)

    def predict_frame(
        self,
        rows: Any,
        project: bool = False,
        explain: int | None = None,
        interval: float | None = None,
        interval_for: IntervalFor | None = None,
    ) -> pd.DataFrame:
        """The columns that `linfold predict` writes."""
        is_plain = not project and (explain, interval, interval_for) == (None, None, None)
        if is_plain and (results := self._single_rows.predict_frame(rows)) is not None:
            return results
        with Keywords().in_errors():
            model = self.model.with_interval(interval, interval_for)
            return predict_frame(model, self._as_frame(rows), project=project, explain=explain)

    def predict(self, rows: Any) -> Array:
        """One label or number for each row, or a column of them for each target."""
        if (prediction := self._single_rows.predict(rows)) is None:
            columns = self._columns(rows, "prediction")
        else:
            columns = prediction.value.reshape(len(prediction.value), -1)
            if prediction.score is None and self._labels:
                columns = np.array([labels[at] for labels, at in zip(self._labels, columns.T, strict=True)]).T
        return columns[:, 0] if columns.shape[1] == 1 else columns

    def predict_proba(self, rows: Any) -> Array:
        """A column for each of `classes_`, or for each of several labels."""
        if not self.model.predictor.has_probabilities:
            raise InputError("This model gives no probabilities.")
        if (prediction := self._single_rows.predict(rows)) is None or prediction.probabilities is None:
            return self._columns(rows, "probability_")
        return prediction.probabilities

    def _columns(self, rows: Any, prefix: str) -> Array:
        with Keywords().in_errors():
            frame = predict_frame(self.model, self._as_frame(rows))
        return np.asarray(frame.loc[:, frame.columns.str.startswith(prefix)])

    def _as_frame(self, rows: Any) -> Any:
        if isinstance(rows, Reading):
            return rows.table
        if isinstance(rows, np.ndarray):
            return pd.DataFrame(rows).add_prefix("x")
        if isinstance(rows, pd.Series):
            rows = rows.to_dict()
        if isinstance(rows, Mapping):
            is_columns = len(rows) and all(map(pd.api.types.is_list_like, rows.values()))
            if is_columns and len(set(map(len, rows.values()))) > 1:
                raise InputError("The columns in the dictionary differ in length.")
            return pd.DataFrame(dict(rows)) if is_columns else self._as_frame([rows])
        if not isinstance(rows, list | tuple):
            if rows is None or isinstance(rows, str | int | float | Iterator):
                raise InputError(f"Give a dictionary, a list of them, a table or an array, not {type(rows).__name__}.")
            return rows
        if not all(isinstance(row, Mapping) for row in rows):
            raise InputError("A list of rows must hold dictionaries, each with a value for every column.")
        given = dict.fromkeys(name for row in rows for name in row) if rows else self.model.encoder.inputs
        needed = self.model.encoder.inputs
        names = needed if needed and set(needed) <= set(given) else given
        for number, row in enumerate(rows, 1):
            if absent := [name for name in needed if name in given and name not in row]:
                raise InputError(f"Row {number} has no key {absent[0]!r}. Give None for a missing value.")
        # As objects, since pandas would round long integers that stand beside a missing value.
        return pd.DataFrame({name: pd.Series([row.get(name) for row in rows], dtype=object) for name in names})

    @cached_property
    def _single_rows(self) -> SingleRows:
        return SingleRows(self.model)

    @cached_property
    def _labels(self) -> list[Array]:
        """Of each target, if they have any."""
        return [_as_array(target.labels) for target in self.model.encoder.targets if target.labels]


def _as_array(labels: Sequence[Any]) -> Array:
    return np.array(labels, object if labels and isinstance(labels[0], str) else None)
