"""What all estimators share: fitting a recipe, predicting, standard errors and saving."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo, number_terms
from linfold.core.design.encoder import Encoder
from linfold.core.engine import Meter
from linfold.core.inference import Inference, coefficient_table, with_inference
from linfold.core.inference.smooth_terms import Posterior
from linfold.core.prediction.intervals import IntervalFor
from linfold.core.prediction.model import Model
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Classification, Regression, Rule
from linfold.core.recipe import Recipe
from linfold.core.summaries.columns import ColumnStats
from linfold.core.training import Fit, train
from linfold.core.types import Array, Floats
from linfold.datasets.arrays import array_blocks, with_classes
from linfold.datasets.io.lazy import check_paired, computed, is_lazy
from linfold.errors import ConvergenceError, InputError, LinfoldError, SeparationError
from linfold.estimators import outputs
from linfold.estimators.inputs import (
    OFFSET,
    WEIGHT,
    Data,
    Features,
    Inputs,
    Target,
    arranged,
    array_data,
    as_matrix,
    as_number_array,
    as_target,
    as_vector,
    integer_labels,
    is_reading,
    is_table,
)
from linfold.estimators.messages import keywords_for
from linfold.estimators.parameters import check_parameters
from linfold.estimators.running import RowsGoneError, with_rows, without_rows

if TYPE_CHECKING:
    import pandas as pd


def with_data[T](inputs: Inputs, target: Target, work: Callable[[Data], T]) -> T:
    """Run `work` on the rows; again, if it meets missing values that a table's metadata hid."""
    y = None if target == "none" else inputs.y
    if y is None and target != "none" and not is_reading(inputs.X):
        raise InputError("This estimator requires y to be passed, but the target y is None.")
    X = inputs.X if is_table(inputs.X) else as_matrix(inputs.X)
    weight, offset = as_vector(WEIGHT, inputs.weight, X), as_vector(OFFSET, inputs.offset, X)
    y = None if y is None else as_target(y, target)
    check_paired(X, y=y, sample_weight=weight, offset=offset)
    if not is_table(X):
        data = array_data(Inputs(X, y, weight, offset), target, None)
        return work(replace(data, is_numbered=integer_labels(inputs.X) is not None))
    if (numbers := as_number_array(X)) is not None:
        return work(array_data(Inputs(numbers, y, weight, offset), target, tuple(X.columns)))
    from linfold.estimators.tables import with_table  # slow to import, and arrays do without it

    return with_table(Inputs(X, y, weight, offset), target, work)


class Estimator(BaseEstimator):  # type: ignore[misc]
    """A subclass is a dataclass of parameters that states its recipe and names the fitted attributes."""

    _target: ClassVar[Target]
    _choices: ClassVar[dict[str, tuple[object, ...]]] = {}
    _is_numbered = False

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to an array, sparse matrix, data frame, Dask collection or `linfold.read(...)`."""
        return self._fit(Inputs(X, y, sample_weight))

    def save(self, path: str | Path, training_rows: Any = None) -> None:
        """Write the model file that `linfold predict` and `linfold.load` read.

        Given the `X` of `fit` as `training_rows`, it holds their distributions, for the population stability index.
        """
        model = self._model_to_save()
        if training_rows is not None:
            from linfold.estimators.tables import with_distributions_of

            with keywords_for(self, training_rows).in_errors():
                model = with_distributions_of(
                    model, arranged(training_rows, model.encoder, self._is_numbered), self._columns
                )
        model.save(path)

    def _model_to_save(self) -> Model:
        return self.model_

    @property
    def model_(self) -> Model:
        """The fitted model, following any change that the caller has made to `coef_` or `intercept_`."""
        check_is_fitted(self)
        if "_model" not in vars(self):
            self._adopt_assigned()
        model = self._model
        if given := self._assigned_coefficients():
            fitted = self._coefficients()
            assigned = as_coefficients(*given, fitted[0].shape)
            if not all(map(np.array_equal, assigned, fitted)):
                model = with_coefficients(model, *assigned)
        rule = self._assigned_rule(model.predictor.rule)
        return model if rule is model.predictor.rule else replace(model, predictor=replace(model.predictor, rule=rule))

    def _assigned_coefficients(self) -> tuple[Any, Any] | None:
        return (self.coef_, self.intercept_) if {"coef_", "intercept_"} <= vars(self).keys() else None

    def _assigned_rule(self, fitted: Rule) -> Rule:
        """With the attributes of this class's own that predictions depend on."""
        return fitted

    def _blank_rule(self) -> Rule:
        """Of an estimator that was given coefficients in place of a fit."""
        raise NotImplementedError

    def _adopt_assigned(self) -> None:
        predictors, width = np.shape(self.coef_) if np.ndim(self.coef_) == 2 else (1, np.size(self.coef_))
        names = tuple(vars(self).get("feature_names_in_", ())) or None
        classes = np.asarray(self.classes_) if isinstance(self, Classifier) else None
        design = DesignInfo(number_terms(names or (f"x{index}" for index in range(width))))
        if classes is not None:
            design, predictors = with_classes(design, classes), len(classes) if len(classes) > 2 else 1
        elif predictors > 1:
            design = replace(design, targets=tuple(f"y{index}" for index in range(predictors)))
        self._adopt_model(blank_model(design, predictors, self._blank_rule()), names, classes)
        self._is_flat = np.ndim(self.coef_) == 1

    def _recipe(self, data: Data) -> Recipe:
        raise NotImplementedError

    def _train(self, data: Data, inputs: Inputs) -> Fit:
        # Clustered errors read the rows again at once.
        return train(data.rows.cached() if data.rows.clusters else data.rows, self._recipe(data))

    def _describe(self, data: Data, fit: Fit) -> None:
        """Set the attributes that are this class's own."""

    def _fit(self, inputs: Inputs) -> Self:
        check_parameters(self)
        with keywords_for(self, inputs.X).in_errors():
            with Meter().running() as meter:
                data, fit = with_data(inputs, self._target, partial(self._trained, inputs))
            self._adopt(data, fit, meter.passes, inputs)
        return self

    def _trained(self, inputs: Inputs, data: Data) -> tuple[Data, Fit]:
        fit = self._train(data, inputs)
        # Only a model that fills gaps is worth a pass for the exact means.
        return data, fit if data.encoder.missing == "error" else fit.with_original_columns()

    def _adopt(self, data: Data, fit: Fit, passes: int, inputs: Inputs | None) -> None:
        respelled = keywords_for(self, inputs and inputs.X)
        if isinstance(fit.failure, ConvergenceError | SeparationError):
            warnings.warn(respelled(str(fit.failure)), ConvergenceWarning, stacklevel=4)
        elif fit.failure is not None:
            raise fit.failure
        self._adopt_model(Model(data.encoder, fit.predictor), data.columns, data.classes)
        self._is_flat, self._is_numbered, self.passes_ = data.is_flat, data.is_numbered, passes
        self.notes_ = list(map(respelled, [*data.notes, *fit.plan.rebalanced.notes, *fit.notes]))
        self._describe(data, fit)

    def _adopt_model(self, model: Model, columns: tuple[str, ...] | None, classes: Array | None) -> None:
        design = model.predictor.design
        self._model, self._columns = model, columns
        self.n_features_in_ = (
            design.width if columns is None else len(columns) + design.sparse * bool(model.encoder.sparse)
        )
        self.__dict__.pop("feature_names_in_", None)
        if columns and not model.encoder.sparse:
            self.feature_names_in_ = np.array(columns, object)
        if classes is not None:
            self.classes_ = classes

    @property
    def terms_(self) -> Array:
        """The name of each coefficient: numeric columns, then `column=level`."""
        design = self._predictor.design
        return np.array(design.slot_names, object)[design.is_shown]

    @property
    def _predictor(self) -> Predictor:
        return self.model_.predictor

    def _coefficients(self) -> tuple[Floats, Floats]:
        """(predictors, terms) slopes, and the intercepts, as they were fitted."""
        predictor = self._model.predictor
        return predictor.coef[predictor.design.is_shown].T, predictor.intercept.copy()

    def _apply(self, X: Any, function: Callable[[Block], Array], offset: Any = None) -> Any:
        keywords = keywords_for(self, X)
        with keywords.in_errors():
            return outputs.apply(self._features(X, offset), function, keywords)

    def _features(self, X: Any, offset: Any) -> Features:
        encoder = self._model.encoder
        X = arranged(X, encoder, self._is_numbered)
        by_name = self._columns is not None and (is_table(X) or self._needs_encoding())
        if by_name or is_reading(X):
            from linfold.estimators.tables import table_features

            return table_features(self._model, X, offset, self._columns)
        X = as_matrix(X)
        self._check_width(X.shape[1])
        partitions = array_blocks(X, offset, encoder.design)
        return Features(partitions, X.chunks[0] if is_lazy(X) else None)

    def _needs_encoding(self) -> bool:
        encoder = self._model.encoder
        is_plain = not (encoder.fills or encoder.expressions) and not any(column.order for column in encoder.numbers)
        return (
            not is_plain or encoder.design.is_smooth or encoder.design.dense != self._columns or bool(encoder.exposure)
        )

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

            with keywords_for(self, X).in_errors():
                return score_reading(self.model_, X, metric)
        check_paired(X, y=y, sample_weight=weight)
        return float(in_memory(computed(y), np.asarray(self.predict(X)), sample_weight=computed(weight)))

    def __sklearn_is_fitted__(self) -> bool:
        assigned = {"coef_", "intercept_", *["classes_"] * isinstance(self, Classifier)}
        return "_model" in vars(self) or assigned <= vars(self).keys()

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

    def _blank_rule(self) -> Rule:
        return Regression()

    def _describe(self, data: Data, fit: Fit) -> None:
        coef, intercept = self._coefficients()
        self.coef_, self.intercept_ = (coef[0], intercept[0]) if self._is_flat else (coef, intercept)


class Classifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    _target: ClassVar[Target] = "class"

    def _blank_rule(self) -> Rule:
        return Classification(np.array([[-1], [1]], np.int8) if len(self.classes_) == 2 else None)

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

    _inferable: Fit | str = "the coefficients did not come from a fit"
    """Or why there are no standard errors."""
    _inputs: Inputs | None = None
    _clustered: Inference | None = None
    _smooth_table: Any = None  # a data frame; scikit-learn evaluates these annotations, and pandas is not loaded

    def summary(self, robust: bool = False) -> pd.DataFrame:
        """Coefficients with standard errors, tests and 95% intervals; `attrs` holds the deviance, AIC and more.

        `robust` gives sandwich errors, and `linfold.read(cluster=...)` clustered ones. Those come with the
        fit, as do the classical errors of least squares. The rest read the arguments of `fit` again, which a
        pickle leaves behind. A smooth term has one row, with its effective degrees of freedom.
        """
        if self._smooth_table is not None and not robust:
            return self._smooth_table.copy()
        inference = self._inference(robust)
        table = inference.table.copy()
        table.attrs = inference.statistics
        return table

    def cov_params(self, robust: bool = False) -> pd.DataFrame:
        """The covariance matrix of the coefficients in `summary()`."""
        return self._inference(robust).covariance_matrix()

    def wald_test_terms(self, robust: bool = False) -> pd.DataFrame:
        """For each term of several coefficients, the test that they are all zero."""
        return self._inference(robust).term_tests.copy()

    def predict_interval(
        self,
        X: Any,
        level: float = 0.95,
        *,
        interval_for: IntervalFor = "mean",
        robust: bool = False,
        offset: Any = None,
    ) -> Any:
        """Each row's lower and upper end: for two classes, of the second one's probability."""
        with keywords_for(self, X).in_errors():
            model = self._with_inference(self._inference(robust)).with_interval(level, interval_for)
        assert model.interval is not None
        return self._apply(X, partial(model.interval.bounds, model.predictor), offset)

    def _model_to_save(self) -> Model:
        """With what intervals need."""
        check_is_fitted(self)
        inference: Inference | str
        try:
            inference = self._inferable if isinstance(self._inferable, str) else self._inference(robust=False)
        except LinfoldError, OSError:
            inference = "its training rows were gone when it was saved"
        return self._with_inference(inference)

    def _with_inference(self, inference: Inference | str) -> Model:
        model = self.model_
        is_fitted = model.predictor.coef is self._model.predictor.coef
        if is_fitted and self._smooth_table is not None:
            model = model.with_table(self._smooth_table, self._smooth_table.attrs)
        return with_inference(model, inference if is_fitted else "its coefficients were changed after the fit")

    def _inference(self, robust: bool) -> Inference:
        check_is_fitted(self)
        fit = self._inferable
        with keywords_for(self, self._inputs and self._inputs.X).in_errors():
            if isinstance(fit, str):
                raise InputError(f"There are no standard errors, since {fit}.")
            try:
                return self._clustered or coefficient_table(fit, robust)
            except RowsGoneError:
                if self._inputs is None:
                    raise
                return with_data(self._inputs, self._target, partial(_inference_again, fit, robust))

    def _trained(self, inputs: Inputs, data: Data) -> tuple[Data, Fit]:
        """Clustered errors were asked for, so they take their pass while the rows are at hand."""
        data, fit = super()._trained(inputs, data)
        self._clustered = coefficient_table(fit) if data.rows.clusters and fit.has_inference else None
        self._smooth_table = posterior.table() if (posterior := Posterior.of(fit)) else None
        return data, fit

    def _adopt(self, data: Data, fit: Fit, passes: int, inputs: Inputs | None) -> None:
        super()._adopt(data, fit, passes, inputs)
        why, respelled = fit.why_no_inference, keywords_for(self, inputs and inputs.X)
        # The arguments are kept rather than the rows, which may hold a cache.
        self._inferable, self._inputs = (why, None) if why else (without_rows(fit), inputs)
        if not data.rows.clusters:
            self._clustered = None
        elif self._clustered:
            self.notes_ += self._clustered.notes
        else:
            self.notes_.append(respelled(f"There are no standard errors, since {why}."))

    def __getstate__(self) -> dict[str, Any]:
        return {name: None if name == "_inputs" else value for name, value in super().__getstate__().items()}


def _inference_again(fit: Fit, robust: bool, data: Data) -> Inference:
    """On rows that have been opened anew. An unchanged deviance shows them to be the same; failing that, a new fit."""
    solution, before = fit.solution, fit.plan.rebalanced.rows
    if (
        solution.factor is None
        and data.rows.design == before.design
        and np.array_equal(data.rows.counts, before.counts)
    ):
        inference = coefficient_table(with_rows(fit, data.rows.partitions, data.rows.cell_counts), robust)
        deviance = 2 * solution.totals[-1].columns.weight * solution.train_loss[-1, solution.best]
        if np.isclose(inference.statistics.get("deviance", np.nan), deviance, rtol=1e-10, atol=0):
            return inference
    again = train(data.rows, fit.recipe)
    now, then = again.solution.coef, solution.coef
    if now.shape != then.shape or np.abs(now - then).max() > 1e-5 * np.abs(then).max():
        raise InputError("The training data has changed since fit, so it has no summary: fit again.")
    return coefficient_table(again, robust)


def as_coefficients(coef: Any, intercept: Any, shape: tuple[int, ...]) -> tuple[Floats, Floats]:
    """As (predictors, terms) and (predictors,) arrays."""
    slopes = np.atleast_2d(np.asarray(coef.toarray() if issparse(coef) else coef, np.float64))
    intercepts = np.ravel(np.asarray(intercept, np.float64))
    if slopes.shape != shape or len(intercepts) not in (1, shape[0]):
        raise InputError(
            f"coef_ has shape {np.shape(coef)} and intercept_ {np.shape(intercept)}, but the model has "
            f"{shape[1]} terms for each of {shape[0]} intercepts."
        )
    return slopes, intercepts.repeat(shape[0] // len(intercepts))


def with_coefficients(model: Model, slopes: Floats, intercepts: Floats) -> Model:
    """An unseen level gets the mean of the new effects, and a base level a term if its effect is no longer 0."""
    if not (np.isfinite(slopes).all() and np.isfinite(intercepts).all()):
        raise InputError("coef_ and intercept_ must be finite.")
    predictor, design = model.predictor, model.predictor.design
    coef = np.zeros((len(slopes), design.width))
    coef[:, design.is_shown] = slopes
    ColumnStats(1, predictor.feature_mean, predictor.feature_variance).fill_unseen(design, coef)
    coef[:, design.is_shown] = slopes  # also for levels whose rows had no weight
    terms = predictor.has_coefficient | (design.is_shown & coef.any(axis=0))
    return replace(model, predictor=replace(predictor, coef=coef.T.copy(), intercept=intercepts, has_coefficient=terms))


def blank_model(design: DesignInfo, predictors: int, rule: Rule) -> Model:
    """For an estimator that has coefficients without ever having been fitted."""
    coef, nothing = np.zeros((design.width, predictors)), np.zeros(design.width)
    predictor = Predictor(design, coef, np.zeros(predictors), rule, design.is_shown, nothing, nothing)
    return Model(Encoder.plain(design).changed(missing="error"), predictor)
