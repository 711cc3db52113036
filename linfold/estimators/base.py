"""What all estimators share: fitting a recipe, predicting, standard errors and saving."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from linfold.core.block import Block
from linfold.core.engine import Meter
from linfold.core.inference import coefficient_table
from linfold.core.model.model import Model
from linfold.core.model.predictor import Predictor
from linfold.core.recipe import Recipe
from linfold.core.training import Fit, train
from linfold.core.types import Array, Floats
from linfold.datasets.arrays import array_blocks, is_lazy
from linfold.errors import ConvergenceError, InputError, SeparationError
from linfold.estimators import outputs
from linfold.estimators.inputs import Data, Features, Inputs, Target, as_matrix, is_reading, is_table, with_data
from linfold.estimators.parameters import check_parameters
from linfold.estimators.running import RowsGoneError, without_rows

if TYPE_CHECKING:
    import pandas as pd


class Estimator(BaseEstimator):  # type: ignore[misc]
    """A subclass is a dataclass of parameters that states its recipe and names the fitted attributes."""

    _target: ClassVar[Target]
    _choices: ClassVar[dict[str, tuple[object, ...]]] = {}

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to an array, sparse matrix, data frame, Dask collection or `linfold.read(...)`."""
        return self._fit(Inputs(X, y, sample_weight))

    def save(self, path: str | Path) -> None:
        """Write the model file that `linfold predict` and `linfold.load` read."""
        check_is_fitted(self)
        self.model_.save(path)

    def _recipe(self, data: Data) -> Recipe:
        raise NotImplementedError

    def _train(self, data: Data, inputs: Inputs) -> Fit:
        return train(data.rows, self._recipe(data))

    def _describe(self, data: Data, fit: Fit) -> None:
        """Set the attributes that are this class's own."""

    def _fit(self, inputs: Inputs) -> Self:
        check_parameters(self)
        with Meter().running() as meter:
            data, fit = with_data(inputs, self._target, lambda data: (data, self._train(data, inputs)))
        self._adopt(data, fit, meter.passes, inputs)
        return self

    def _adopt(self, data: Data, fit: Fit, passes: int, inputs: Inputs | None) -> None:
        if isinstance(fit.failure, ConvergenceError | SeparationError):
            warnings.warn(str(fit.failure), ConvergenceWarning, stacklevel=4)
        elif fit.failure is not None:
            raise fit.failure
        self._adopt_model(Model(data.encoder, fit.predictor), data.columns, data.classes)
        self._is_flat, self.passes_, self.notes_ = data.is_flat, passes, [*data.notes, *fit.notes]
        self._describe(data, fit)

    def _adopt_model(self, model: Model, columns: tuple[str, ...] | None, classes: Array | None) -> None:
        layout = model.predictor.layout
        self.model_, self._columns = model, columns
        self.n_features_in_ = layout.width if columns is None else len(columns) + layout.sparse
        self.__dict__.pop("feature_names_in_", None)
        if columns and not layout.sparse:
            self.feature_names_in_ = np.array(columns, object)
        if classes is not None:
            self.classes_ = classes

    @property
    def terms_(self) -> Array:
        """The name of each coefficient: numeric columns, then `column=level`."""
        layout = self._predictor.layout
        return np.array(layout.terms, object)[layout.is_term]

    @property
    def _predictor(self) -> Predictor:
        check_is_fitted(self)
        return self.model_.predictor

    def _coefficients(self) -> tuple[Floats, Floats]:
        """(predictors, terms) slopes, and the intercepts."""
        predictor = self.model_.predictor
        return predictor.coef[predictor.layout.is_term].T, predictor.intercept.copy()

    def _apply(self, X: Any, function: Callable[[Block], Array], offset: Any = None) -> Any:
        encoder = self.model_.encoder
        by_name = self._columns is not None and (is_table(X) or self._needs_encoding())
        if by_name or is_reading(X):
            from linfold.estimators.tables import table_features

            return outputs.apply(table_features(self.model_, X, offset, self._columns), function)
        X = as_matrix(X)
        self._check_width(X.shape[1])
        partitions = array_blocks(X, offset, encoder.layout)
        return outputs.apply(Features(partitions, X.chunks[0] if is_lazy(X) else None), function)

    def _needs_encoding(self) -> bool:
        encoder = self.model_.encoder
        is_plain = all(column.fill is None and not column.order for column in encoder.numbers)
        return not is_plain or encoder.layout.dense != self._columns or bool(encoder.exposure)

    def _check_width(self, width: int) -> None:
        if width != self.n_features_in_:
            name = type(self).__name__
            raise InputError(
                f"X has {width} features, but {name} is expecting {self.n_features_in_} features as input."
            )

    def _score(self, X: Any, y: Any, weight: Any, metric: str, in_memory: Callable[..., float]) -> float:
        check_is_fitted(self)
        if is_reading(X) and y is None:
            from linfold.estimators.tables import score_reading

            return score_reading(self.model_, X)[metric]
        y, weight = (np.asarray(values) if is_lazy(values) else values for values in (y, weight))
        return float(in_memory(y, np.asarray(self.predict(X)), sample_weight=weight))

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.target_tags.multi_output = self._target == "numbers"
        return tags


class Regressor(RegressorMixin, Estimator):  # type: ignore[misc]
    coef_: Floats
    intercept_: Any

    _target: ClassVar[Target] = "number"

    def predict(self, X: Any) -> Any:
        """The fitted mean of each row; a Dask array for lazy input."""
        return self._apply(X, partial(outputs.means, self._predictor, self._is_flat))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R²."""
        from sklearn.metrics import r2_score

        return self._score(X, y, sample_weight, "r2", r2_score)

    def _describe(self, data: Data, fit: Fit) -> None:
        coef, intercept = self._coefficients()
        self.coef_, self.intercept_ = (coef[0], intercept[0]) if self._is_flat else (coef, intercept)


class Classifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    _target: ClassVar[Target] = "class"

    def _has_probabilities(self) -> bool:
        return True

    def predict(self, X: Any) -> Any:
        """The class of each row, in the type of the training labels; a Dask array for lazy input."""
        return self._apply(X, partial(outputs.labels, self._predictor, self.classes_))

    def decision_function(self, X: Any) -> Any:
        return self._apply(X, partial(outputs.decisions, self._predictor))

    @available_if(lambda self: self._has_probabilities())  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Any:
        return self._apply(X, partial(outputs.probabilities, self._predictor))

    @available_if(lambda self: self._has_probabilities())  # type: ignore[untyped-decorator]
    def predict_log_proba(self, X: Any) -> Any:
        return self._apply(X, partial(outputs.log_probabilities, self._predictor))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Accuracy."""
        from sklearn.metrics import accuracy_score

        return self._score(X, y, sample_weight, "accuracy", accuracy_score)


class Inferential(Estimator):
    """Has standard errors where the fit is unpenalised."""

    _inferable: Fit | None
    _inputs: Inputs | None

    def summary(self, robust: bool = False) -> pd.DataFrame:
        """Coefficients with standard errors, tests and 95% intervals; `attrs` holds the deviance, AIC and more.

        `robust` gives sandwich (HC0) errors. Only the classical errors of unweighted least squares come from
        stored moments. The rest read the arguments of `fit` again, which a pickle leaves behind.
        """
        check_is_fitted(self)
        if self._inferable is None:
            raise InputError("summary() needs a converged fit without a penalty, of one target or two classes.")
        try:
            inference = coefficient_table(self._inferable, robust)
        except RowsGoneError:
            if self._inputs is None:
                raise
            inference = with_data(self._inputs, self._target, lambda data: coefficient_table(self._again(data), robust))
        inference.table.attrs = inference.statistics
        return inference.table

    def _again(self, data: Data) -> Fit:
        assert self._inferable is not None
        fit, before = train(data.rows, self._inferable.recipe), self._inferable.solution.coef
        now = fit.solution.coef
        if now.shape != before.shape or np.abs(now - before).max() > 1e-5 * np.abs(before).max():
            raise InputError("The training data has changed since fit, so it has no summary: fit again.")
        return fit

    def _adopt(self, data: Data, fit: Fit, passes: int, inputs: Inputs | None) -> None:
        super()._adopt(data, fit, passes, inputs)
        # The arguments are kept rather than the rows, which may hold a cache.
        self._inferable, self._inputs = (without_rows(fit), inputs) if fit.has_inference else (None, None)

    def __getstate__(self) -> dict[str, Any]:
        return {name: None if name == "_inputs" else value for name, value in super().__getstate__().items()}
