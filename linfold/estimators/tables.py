"""Data frames and `linfold.read(...)`, whose columns are matched by name and whose text becomes levels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from linfold.core.data.split import Split
from linfold.core.design.design_info import DesignInfo
from linfold.core.design.encoder import Encoder
from linfold.core.prediction.model import Model
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Regression
from linfold.core.selection.metrics import RegressionScores, Scores
from linfold.core.selection.scoring import ScoreRequest, score_requests, tested
from linfold.core.selection.stability import sample_of, with_distributions
from linfold.core.types import Array
from linfold.datasets.arrays import class_codes, with_classes
from linfold.datasets.io.lazy import check_paired, computed, is_lazy
from linfold.datasets.io.source import stored_index
from linfold.datasets.io.table import Table, frame_table
from linfold.datasets.predictions import feature_blocks, warn_of_unseen
from linfold.datasets.prepare import labelled_rows, prepare, unlabelled_rows
from linfold.datasets.reading import Reading
from linfold.datasets.schema.inference import infer_schema, retrying
from linfold.datasets.schema.roles import Roles
from linfold.errors import InputError
from linfold.estimators.inputs import (
    OFFSET,
    WEIGHT,
    Data,
    Features,
    Inputs,
    Target,
    as_matrix,
    as_vector,
    free_name,
    is_table,
)


def with_table[T](inputs: Inputs, target: Target, work: Callable[[Data], T]) -> T:
    if isinstance(inputs.X, Reading):
        if not (inputs.y is inputs.weight is inputs.offset is None):
            raise InputError("With linfold.read, name the target, weight and offset columns there; pass no others.")
        table, roles, classes = inputs.X.table, inputs.X.roles, None
        responses = formula.responses if (formula := roles.parsed_formula) else ()
        if target == "none" and not responses:
            roles = replace(roles, target=(), drop=(*roles.drop, *roles.target))
        _check_targets(len(responses or roles.target), target)
    else:
        table, roles, classes = _as_table(inputs, target)

    def prepared(thorough: bool) -> T:
        dataset = prepare(infer_schema(table, roles, thorough), Split(), as_classes=target.startswith("class"))
        if dataset.counts["dropped"] and not isinstance(inputs.X, Reading):
            raise InputError(f"y contains NaN or no value in {dataset.counts['dropped']} rows: drop those rows.")
        encoder = dataset.encoder.changed(positive=1, targets=() if target == "none" else dataset.encoder.targets)
        labels = _typed(encoder.design) if classes is None else classes
        if classes is not None:
            (labelled,) = Encoder.plain(with_classes(encoder.design, classes)).targets
            encoder = encoder.changed(targets=(labelled,))
        features = set(encoder.raw(encoder.features))
        columns = tuple(name for name in table.columns if name in features)
        is_flat = len(dataset.encoder.targets) == 1 and (inputs.y is None or inputs.y.ndim == 1)
        rows = replace(dataset.rows, design=encoder.design)
        return work(Data(rows, encoder, labels, columns, is_flat, dataset.notes))

    return retrying(prepared)


def _check_targets(count: int, target: Target) -> None:
    if target != "none" and (count == 0 or (count > 1 and target in ("number", "class"))):
        raise InputError(f"This estimator needs one target column, and linfold.read was given {count}: set target.")


def _typed(design: DesignInfo) -> Array | None:
    if not design.classes:
        return None
    return np.array(design.classes, object if isinstance(design.classes[0], str) else None)


def _as_table(inputs: Inputs, target: Target) -> tuple[Table, Roles, Array | None]:
    """Every column of the frame is a feature, and as in scikit-learn a missing value is an error."""
    y, features, classes = inputs.y, _names(inputs.X), None
    extra: dict[str, Any] = {}

    def add(name: object, values: Any) -> str:
        column = free_name(name, [*features, *extra])
        extra[column] = values if is_lazy(inputs.X) else computed(values)
        return column

    if y is None:
        targets = []
    elif y.ndim == 2:
        names = getattr(y, "columns", [f"y{index}" for index in range(y.shape[1])])
        targets = [add(name, getattr(y, "iloc", y)[:, index]) for index, name in enumerate(names)]
    else:
        name = y.name if hasattr(y, "to_frame") else None
        classes, y = class_codes(y) if target.startswith("class") else (None, y)
        targets = [add(name, y)]
    weight = None if inputs.weight is None else add(WEIGHT, inputs.weight)
    offset = None if inputs.offset is None else add(OFFSET, inputs.offset)
    roles = Roles(targets, features, weight=weight, offset=offset, missing="error")
    return frame_table(inputs.X, extra), roles, classes


def _names(frame: Any) -> list[str]:
    if hasattr(frame, "column_names"):
        index = stored_index(frame.schema)
        return [name for name in frame.column_names if name not in index]
    return [str(name) for name in frame.columns]


def table_features(model: Model, X: Any, offset: Any, columns: tuple[str, ...] | None) -> Features:
    """`columns` names those of an array. An offset that `fit` took as an argument is zero unless given again."""
    encoder = model.encoder
    if isinstance(X, Reading):
        if offset is not None:
            raise InputError("With linfold.read, the offset is a column of the data; pass no other.")
        table = X.table
    else:
        X = X if is_table(X) else _named(X, columns or ())
        names = _names(X)
        check_paired(X, offset=offset)
        if offset is not None:
            encoder = encoder.changed(offset=free_name(OFFSET, names))
        elif (encoder.offset or "").rstrip("_") == OFFSET and encoder.offset not in names:
            encoder = encoder.changed(offset=None)
        table = frame_table(X, {} if offset is None else {str(encoder.offset): as_vector(OFFSET, offset, X)})
    partitions = feature_blocks(replace(model, encoder=encoder), table)
    return Features(partitions, [np.nan] * len(partitions) if is_lazy(X) or isinstance(X, Reading) else None)


def _named(X: Any, columns: tuple[str, ...]) -> Any:
    X = as_matrix(X) if is_lazy(X) else np.asarray(X, None if hasattr(X, "dtype") else object)
    if X.ndim != 2 or X.shape[1] != len(columns):
        raise InputError(f"X has shape {X.shape}, but the model is expecting the {len(columns)} columns of its frame.")
    if is_lazy(X):
        import dask.dataframe

        return dask.dataframe.from_dask_array(X, columns=list(columns))
    return pd.DataFrame(X, columns=columns).infer_objects()


def with_distributions_of(model: Model, X: Any, columns: tuple[str, ...] | None) -> Model:
    """`columns` names those of an array."""
    if issparse(X):
        raise InputError("Sparse columns have no population stability index. Leave out training_rows.")
    if isinstance(X, Reading):
        table = X.table
    else:
        is_named = is_table(X) and columns is not None
        table = frame_table(X if is_named else _named(X, columns or tuple(model.encoder.inputs)))
    return with_distributions(model, sample_of(unlabelled_rows(table, model).rows))


def score_reading(model: Model, reading: Reading, metric: str) -> float:
    """The metric "d2" takes a second pass, for the deviance about the target's mean."""
    dataset, predictor = labelled_rows(reading.table, model), model.predictor
    warn_of_unseen(dataset.unseen)

    def scored(predictor: Predictor) -> Scores:
        request = ScoreRequest("test", predictor, (dataset.rows.split.test,), probabilities=False)
        return tested(score_requests(dataset.rows, [request]))

    scores = scored(predictor)
    if metric != "d2":
        return scores.metrics()[metric]
    assert isinstance(scores, RegressionScores) and isinstance(predictor.rule, Regression)
    intercept = predictor.rule.loss.fit_intercept_only(scores.targets.mean[0])
    null = replace(
        predictor, coef=0 * predictor.coef, intercept=intercept, is_rate=False, ignored=("offset", "exposure")
    )
    return 1 - scores.metrics()["deviance"] / scored(null).metrics()["deviance"]
