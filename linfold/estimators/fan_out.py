"""Many binary fits of one linear base, in shared passes: a code's columns, several labels or an ensemble."""

from copy import copy
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from linfold.core.block import Block
from linfold.core.data.checks import check_targets
from linfold.core.design.design_info import DesignInfo
from linfold.core.design.encoder import TargetColumn
from linfold.core.prediction.codes import code_for
from linfold.core.prediction.decoding import TIE_BREAK
from linfold.core.prediction.model import Model
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Classification, MultiLabel, Regression, Rule
from linfold.core.recipe import Penalty, Rebalance, Recipe
from linfold.core.training import Fit, train
from linfold.core.types import Array, Floats
from linfold.errors import InputError
from linfold.estimators import outputs
from linfold.estimators.base import Classifier, Estimator
from linfold.estimators.inputs import Data, Inputs, Target
from linfold.estimators.least_squares import LinearRegression, Ridge
from linfold.estimators.likelihood import LogisticRegression, class_totals, class_weights
from linfold.estimators.parameters import check_parameters, seed_of
from linfold.estimators.resampling.strategy import rows_wanted
from linfold.estimators.scatter import LinearDiscriminantAnalysis

BASES: dict[str, type[Estimator]] = {
    "LogisticRegression": LogisticRegression,
    "LinearDiscriminantAnalysis": LinearDiscriminantAnalysis,
    "LinearRegression": LinearRegression,
    "Ridge": Ridge,
    "RidgeClassifier": Ridge,
}


class _FanOut(Classifier):
    estimator: Any

    def _base(self) -> Estimator:
        """The base as linfold's own class. Of scikit-learn's, the parameters that the user changed carry over."""
        base = LogisticRegression() if self.estimator is None else self.estimator
        kind = type(base)
        if kind.__name__ not in BASES or kind.__module__.partition(".")[0] not in ("linfold", "sklearn"):
            raise InputError(
                f"{type(self).__name__} fits all its models in shared passes, so its estimator must be one of "
                f"{', '.join(BASES)}, not {kind.__name__}. scikit-learn's class of the same name takes any."
            )
        ours, defaults = BASES[kind.__name__](), kind().get_params()
        given = base.get_params()
        changed = {name: value for name, value in given.items() if not np.array_equal(value, defaults[name])}
        if not isinstance(ours, LogisticRegression):
            changed.pop("class_weight", None)
        check_parameters(ours.set_params(**changed))
        return ours

    def _has_probabilities(self) -> bool:
        return self.estimator is None or hasattr(self.estimator, "predict_proba")

    def _by_column(self, data: Data, **coding: Any) -> Recipe:
        """The base's recipe for each column of a code, whose binary target has the classes 0 and 1."""
        base, class_weight = self._base(), getattr(self.estimator, "class_weight", None)
        if getattr(base, "priors", None) is not None:
            raise InputError("The base's priors cannot apply to every column of a code: leave them out.")
        if isinstance(base, LogisticRegression):
            base.class_weight = None
        recipe = replace(base._recipe(data), **coding)
        if class_weight is None or len(data.rows.design.classes) == 1:  # training refuses a lone class
            return recipe
        if data.classes is None:
            raise InputError("class_weight needs one column of classes, and y has several labels.")
        code = code_for(recipe, len(data.classes), 1)
        assert code is not None
        if class_weight == "balanced":
            totals = class_totals(data)
            minus, plus = (totals @ (code == side) for side in (-1, 1))
            weights = (minus + plus) / (2 * minus), (minus + plus) / (2 * plus)
        elif set(class_weight) <= {0, 1}:
            weights = class_weight.get(0, 1), class_weight.get(1, 1)
        else:
            raise InputError(f"The base's class_weight is {class_weight}, but each column has the classes 0 and 1.")
        return replace(recipe, class_weight=tuple(map(tuple, np.where(code > 0, weights[1], weights[0]).T)))

    def _adopt_model(self, model: Model, columns: tuple[str, ...] | None, classes: Array | None) -> None:
        self.__dict__.pop("estimators_", None)
        super()._adopt_model(model, columns, classes)

    def _assigned_coefficients(self) -> tuple[Any, Any] | None:
        if members := vars(self).get("estimators_"):
            return np.vstack([member.coef_ for member in members]), np.hstack([member.intercept_ for member in members])
        return super()._assigned_coefficients()

    @cached_property
    def estimators_(self) -> list[Estimator]:
        """The base fitted to each column or label, as 0 against 1. Made when asked for; predictions follow them."""
        predictor, base = self._predictor, self._base()
        classes = np.array([0, 1]) if isinstance(base, Classifier) else None
        rule = Regression() if classes is None else Classification(np.array([[-1], [1]], np.int8))
        target = TargetColumn(name="y") if classes is None else TargetColumn(name="y", kind="integer", labels=(0, 1))
        encoder = self.model_.encoder.changed(targets=(target,), positive=1)
        column = replace(predictor, design=encoder.design, rule=rule, projection=None)
        return [
            self._member(base, Model(encoder, replace(column, coef=coef[:, None], intercept=intercept[None])), classes)
            for coef, intercept in zip(predictor.coef.T, predictor.intercept, strict=True)
        ]

    def _member(self, base: Estimator, model: Model, classes: Array | None) -> Estimator:
        member = copy(base)
        member._adopt_model(model, self._columns, classes)
        coef, intercept = member._coefficients()
        member._is_numbered = self._is_numbered
        member._is_flat = classes is None and len(coef) == 1
        member.coef_, member.intercept_ = (coef[0], intercept[0]) if member._is_flat else (coef, intercept)
        return member


@dataclass(eq=False, repr=False)
class OneVsOneClassifier(_FanOut):
    """A fit for each pair of classes. Votes decide, then summed margins; probabilities come by pairwise coupling."""

    estimator: Any
    _: KW_ONLY
    n_jobs: int | None = None

    def decision_function(self, X: Any) -> Any:
        """Each class's votes, plus less than a third for its summed margins."""
        return self._apply(X, partial(_votes, self._predictor))

    def _recipe(self, data: Data) -> Recipe:
        return self._by_column(data, multiclass="ovo", decode="hamming")

    def _describe(self, data: Data, fit: Fit) -> None:
        self.n_classes_, self.pairwise_indices_ = len(self.classes_), None


def _votes(predictor: Predictor, block: Block) -> Floats:
    scores, classes = outputs.decisions(predictor, block), len(predictor.design.classes)
    if classes == 2:
        return (scores > 0) + scores / (3 * (np.abs(scores) + 1))  # type: ignore[no-any-return]
    # A score is minus the pairwise votes lost, less a half for each pair that leaves the class out, plus the tie-break.
    scores += classes - 1 + (classes - 1) * (classes - 2) / 4
    votes = np.rint(scores)
    return votes + (scores - votes) * (TIE_BREAK / 3)


@dataclass(eq=False, repr=False)
class OneVsRestClassifier(_FanOut):
    """A fit of each class against all the others or, where y has several 0/1 columns, of each label."""

    estimator: Any
    _: KW_ONLY
    n_jobs: int | None = None
    verbose: int = 0

    _target: ClassVar[Target] = "classes"

    def predict(self, X: Any) -> Any:
        """The class of each row or, for several labels, a row of 0 and 1."""
        predictor = self._predictor
        return self._apply(X, partial(outputs.labels, predictor, np.arange(2) if self.multilabel_ else self.classes_))

    def _train(self, data: Data, inputs: Inputs) -> Fit:
        rows, recipe = data.rows, self._by_column(data, multiclass="ovr")
        if data.classes is None and recipe.model == "linear":
            raise InputError("Several labels need a base with probabilities: use LogisticRegression or LDA.")
        return train(rows.map(partial(_as_labels, rows.design)) if data.classes is None else rows, recipe)

    def _describe(self, data: Data, fit: Fit) -> None:
        self.multilabel_ = data.classes is None
        self.classes_ = np.arange(len(data.rows.design.targets)) if data.classes is None else data.classes
        self.n_classes_ = len(self.classes_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self._has_probabilities()
        return tags


def _as_labels(design: DesignInfo, block: Block) -> Block:
    check_targets(block, design, lambda y: (y == 0) | (y == 1), "each of several labels must be 0 or 1")
    return block


def _as_signs(block: Block) -> Block:
    assert block.target is not None
    return replace(block, target=2 * block.target - 1)


@dataclass(eq=False, repr=False)
class RidgeClassifier(Classifier):
    """`Ridge` on 1 for each class or label and −1 for the rest, in one pass. The largest score wins."""

    alpha: float = 1.0
    _: KW_ONLY
    fit_intercept: bool = True
    copy_X: bool = True
    max_iter: int | None = None
    tol: float = 1e-4
    class_weight: Any = None
    solver: str = "auto"
    positive: bool = False
    random_state: Any = None

    _target: ClassVar[Target] = "classes"
    _choices: ClassVar = Ridge._choices

    def predict(self, X: Any) -> Any:
        """The class of each row or, for several labels, a row of 0 and 1."""
        predictor = self._predictor
        labels = np.arange(2) if isinstance(predictor.rule, MultiLabel) else self.classes_
        return self._apply(X, partial(outputs.labels, predictor, labels))

    def _model_to_save(self) -> Model:
        if isinstance(self._predictor.rule, MultiLabel):
            raise InputError("A saved model of several labels gives probabilities: fit LogisticRegression for each.")
        return super()._model_to_save()

    def _has_probabilities(self) -> bool:
        return False

    def _blank_rule(self) -> Rule:
        return Classification(np.array([[-1], [1]], np.int8) if len(self.classes_) == 2 else None, link=None)

    def _train(self, data: Data, inputs: Inputs) -> Fit:
        rows, weights = data.rows, class_weights(self.class_weight, data, by_rows=True)
        penalty = Penalty((float(self.alpha),), per_weight=True)
        if data.classes is None:
            rows = rows.map(partial(_as_labels, rows.design)).map(_as_signs)
        fit = train(rows, Recipe("linear", penalty, bool(self.fit_intercept), class_weight=weights))
        rule = MultiLabel() if data.classes is None else Classification(None, link=None)
        is_binary = data.classes is not None and len(data.classes) == 2
        return fit if is_binary else replace(fit, predictor=replace(fit.predictor, rule=rule))

    def _describe(self, data: Data, fit: Fit) -> None:
        coef, intercept = self._coefficients()
        self.coef_, self.intercept_ = coef[0] if len(coef) == 1 else coef, intercept if self.fit_intercept else 0.0
        self.classes_ = np.arange(len(coef)) if data.classes is None else data.classes
        self.n_iter_ = self.passes_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@dataclass(eq=False, repr=False)
class OutputCodeClassifier(_FanOut):
    """A fit for each column of an error-correcting code; a row gets the class of the nearest code word.

    `code` is "sparse" (the default), "dense", "exhaustive" or a (classes, columns) matrix of −1, 0 and 1. A random
    code has `code_size` columns per class. `decode` is "loss" (the default), "hamming" or "euclidean".
    """

    estimator: Any
    _: KW_ONLY
    code_size: float | None = None
    code: Any = None
    decode: str | None = None
    random_state: Any = None
    n_jobs: int | None = None

    def _recipe(self, data: Data) -> Recipe:
        code = self.code if isinstance(self.code, str | None) else tuple(map(tuple, np.asarray(self.code).tolist()))
        if self.code_size is not None and code not in (None, "sparse", "dense"):
            raise InputError("code_size is the length of a random code: leave it out, or use a sparse or dense code.")
        coding = {"code": code, "code_size": self.code_size, "decode": self.decode}
        return self._by_column(data, multiclass="ecoc", seed=seed_of(self.random_state), **coding)

    def _describe(self, data: Data, fit: Fit) -> None:
        self.code_book_ = np.array(fit.plan.code, np.float64)


@dataclass(eq=False, repr=False)
class EasyEnsembleClassifier(_FanOut):
    """The mean coefficients of a linear base (logistic by default) on `n_estimators` different under-samples."""

    n_estimators: int = 10
    estimator: Any = None
    _: KW_ONLY
    sampling_strategy: Any = "auto"
    replacement: bool = False
    random_state: Any = None
    n_jobs: int | None = None
    verbose: int = 0
    warm_start: bool = False

    def _recipe(self, data: Data) -> Recipe:
        assert data.classes is not None
        class_weight = getattr(self.estimator, "class_weight", None)
        totals = class_totals(data)
        sizes = totals.astype(np.int64) if (totals % 1 == 0).all() and totals.max() < 2**53 else totals
        counts = rows_wanted(self.sampling_strategy, data.classes, sizes, grow=False)
        if class_weight == "balanced":
            weights = tuple(counts.sum() / (len(counts) * np.where(counts > 0, counts, 1)))
        else:
            weights = class_weights(class_weight, data)  # type: ignore[assignment]
        recipe = self._base()._recipe(data)
        if recipe.class_weight is not None and class_weight is None:
            raise InputError("An ensemble's LDA base takes priors only with the svd solver.")
        members = Rebalance("easy-ensemble", counts=tuple(counts), members=self.n_estimators, restore_priors=False)
        return replace(recipe, rebalance=members, class_weight=weights, seed=seed_of(self.random_state))

    def _describe(self, data: Data, fit: Fit) -> None:
        self.coef_, self.intercept_ = self._coefficients()
        self.n_classes_ = len(self.classes_)
        self._members = fit.solution.coef.reshape(self.n_estimators, -1, fit.solution.coef.shape[-1])

    @property
    def estimators_(self) -> list[Estimator]:
        """The base fitted to each under-sample. Made when asked for."""
        predictor, base = replace(self._predictor, projection=None), self._base()
        classes = self.classes_ if isinstance(base, Classifier) else None
        predictor = replace(predictor, rule=Regression()) if classes is None else predictor
        members = (replace(predictor, coef=coef[:, 1:].T, intercept=coef[:, 0]) for coef in self._members)
        return [self._member(base, Model(self.model_.encoder, member), classes) for member in members]
