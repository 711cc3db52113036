"""Logistic regression and generalised linear models, solved to the full-data optimum."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self, get_args

import numpy as np

from linfold.core.losses.families import Tweedie
from linfold.core.losses.glm import default_link
from linfold.core.prediction.rules import Regression
from linfold.core.recipe import FamilyName, LinkName, Penalty, Recipe, SolverName
from linfold.core.sampling.frequencies import cell_weights
from linfold.core.search import best_on_paths
from linfold.core.training import Fit
from linfold.core.types import Floats
from linfold.errors import InputError
from linfold.estimators import outputs
from linfold.estimators.base import Classifier, Estimator, Inferential, Regressor
from linfold.estimators.folds import CLASS_SCORES, as_path, cross_validate
from linfold.estimators.inputs import Data, Inputs
from linfold.estimators.parameters import one_ratio

OWN_SOLVERS = get_args(SolverName)
BORROWED_SOLVERS = ("newton-cg", "newton-cholesky", "sag", "saga", "liblinear", "irls-ls", "irls-cd")
"""scikit-learn's and glum's names. They seek the same optimum, so they mean "auto"."""


@dataclass(eq=False, repr=False, kw_only=True)
class _Iterative(Estimator):
    fit_intercept: bool = True
    solver: str = "auto"
    tol: float = Recipe.tolerance
    max_iter: int | None = None
    verbose: int = 0
    random_state: Any = None

    _choices: ClassVar = {"solver": (*OWN_SOLVERS, *BORROWED_SOLVERS)}

    def _settings(self) -> Recipe:
        """A looser `tol` than exactness allows is not taken up, nor a tighter one than rounding does."""
        if self.solver == "liblinear" and self.fit_intercept:
            raise InputError("The liblinear solver penalises the intercept, which linfold never does: omit solver.")
        return Recipe(
            intercept=bool(self.fit_intercept),
            solver=self.solver if self.solver in OWN_SOLVERS else "auto",  # type: ignore[arg-type]
            tolerance=float(np.clip(self.tol, 1e-12, Recipe.tolerance)),
            max_passes=self.max_iter,
        )


class _GLM(Inferential, _Iterative, Regressor):
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, offset: Any = None) -> Self:
        """`offset` is added to the linear predictor: for counts with an exposure, pass its logarithm."""
        return self._fit(Inputs(X, y, sample_weight, offset))

    def predict(self, X: Any, offset: Any = None) -> Any:
        """The fitted mean of each row; a Dask array for lazy input."""
        return self._apply(X, partial(outputs.means, self._predictor, True), offset)

    def _penalty(self) -> Penalty:
        raise NotImplementedError

    def _blank_rule(self) -> Regression:
        """It states the family and the link."""
        raise NotImplementedError

    def _recipe(self, data: Data) -> Recipe:
        rule, settings = self._blank_rule(), replace(self._settings(), model="glm", penalty=self._penalty())
        if rule.power is not None and rule.family not in ("tweedie", "negative-binomial"):
            raise InputError(f"The {rule.family} family takes no power: omit it, or use the tweedie family.")
        return replace(settings, family=rule.family, link=rule.link, power=rule.power)

    def _describe(self, data: Data, fit: Fit) -> None:
        super()._describe(data, fit)
        self.n_iter_ = len(fit.losses)

    def __sklearn_tags__(self) -> Any:
        tags, rule = super().__sklearn_tags__(), self._blank_rule()
        tags.target_tags.positive_only = rule.family != "gaussian"
        return tags


@dataclass(eq=False, repr=False)
class GLM(_GLM):
    """Minimises the weighted mean of half the deviance + alpha (l1_ratio ‖β‖₁ + (1 − l1_ratio) ‖β‖² / 2).

    `power` is Tweedie's variance power (1.5) or the negative binomial's dispersion (1).
    """

    family: FamilyName = "gaussian"
    link: LinkName | None = None
    alpha: float = 0.0
    l1_ratio: float = 0.0
    _: KW_ONLY
    power: float | None = None

    def _penalty(self) -> Penalty:
        return Penalty((float(self.alpha),), one_ratio(self.l1_ratio))

    def _blank_rule(self) -> Regression:
        return Regression(self.family, self.link or default_link(self.family), self.power)


@dataclass(eq=False, repr=False, kw_only=True)
class _RidgeGLM(_GLM):
    alpha: float = 1.0
    solver: str = "lbfgs"
    max_iter: int | None = 100
    tol: float = 1e-4
    warm_start: bool = False

    def _settings(self) -> Recipe:
        """scikit-learn's defaults suit its own solver. Here they would be slower, or end short of the optimum."""
        settings = super()._settings()
        passes = None if self.max_iter == _RidgeGLM.max_iter else self.max_iter
        return replace(settings, solver="auto" if self.solver == "lbfgs" else settings.solver, max_passes=passes)

    def _penalty(self) -> Penalty:
        return Penalty((float(self.alpha),))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """D²: the share of the deviance about the mean of y that the model explains."""
        from sklearn.metrics import d2_tweedie_score

        family = self._blank_rule().loss.family
        assert isinstance(family, Tweedie)
        return self._score(X, y, sample_weight, "d2", partial(d2_tweedie_score, power=family.power))


@dataclass(eq=False, repr=False)
class PoissonRegressor(_RidgeGLM):
    """Minimises the weighted mean of half the Poisson deviance + alpha ‖β‖² / 2, with a log link."""

    def _blank_rule(self) -> Regression:
        return Regression("poisson", "log")


@dataclass(eq=False, repr=False)
class GammaRegressor(_RidgeGLM):
    """Minimises the weighted mean of half the gamma deviance + alpha ‖β‖² / 2, with a log link."""

    def _blank_rule(self) -> Regression:
        return Regression("gamma", "log")


@dataclass(eq=False, repr=False, kw_only=True)
class TweedieRegressor(_RidgeGLM):
    """Minimises the weighted mean of half the Tweedie deviance + alpha ‖β‖² / 2.

    The link "auto" is the identity for a `power` of 0, and otherwise the logarithm.
    """

    power: float = 0.0
    link: str = "auto"

    _choices: ClassVar = _Iterative._choices | {"link": ("auto", "identity", "log")}

    def _blank_rule(self) -> Regression:
        link: LinkName = "identity" if self.link == "identity" or (self.link == "auto" and self.power == 0) else "log"
        return Regression("gaussian", link) if self.power == 0 else Regression("tweedie", link, self.power)


@dataclass(eq=False, repr=False, kw_only=True)
class _Logistic(_Iterative, Classifier):
    class_weight: Any = None
    dual: bool = False
    intercept_scaling: float = 1
    n_jobs: int | None = None

    def _logistic(self, data: Data, alphas: tuple[float, ...], l1_ratio: float) -> Recipe:
        penalty, weights = Penalty(alphas, l1_ratio, per_weight=True), class_weights(self.class_weight, data)
        return replace(self._settings(), model="logistic", penalty=penalty, class_weight=weights)

    def _describe(self, data: Data, fit: Fit) -> None:
        self.coef_, self.intercept_ = self._coefficients()
        self.n_iter_ = np.array([len(fit.losses)])


@dataclass(eq=False, repr=False)
class LogisticRegression(Inferential, _Logistic):
    """Minimises C Σ w log-loss + l1_ratio ‖β‖₁ + (1 − l1_ratio) ‖β‖² / 2; softmax for three classes or more.

    `C=np.inf` or `penalty=None` removes the penalty, and gives two classes a `summary()`.
    """

    penalty: str | None = "deprecated"
    _: KW_ONLY
    C: float = 1.0
    l1_ratio: float | None = 0.0
    warm_start: bool = False

    def _recipe(self, data: Data) -> Recipe:
        ratio = {"l1": 1.0, "l2": 0.0, None: 0.0, "deprecated": self.l1_ratio or 0.0}.get(self.penalty, self.l1_ratio)
        alpha = 0.0 if self.penalty is None else 1 / self.C
        return self._logistic(data, (alpha,), one_ratio(ratio) if alpha else 0.0)


@dataclass(eq=False, repr=False, kw_only=True)
class LogisticRegressionCV(_Logistic):
    """`LogisticRegression` with the C and `l1_ratios` entry that score best on stratified folds (by accuracy)."""

    Cs: Any = 10
    l1_ratios: Any = None
    cv: Any = None
    penalty: str = "deprecated"
    scoring: str | None = None
    refit: bool = True
    use_legacy_attributes: bool = True

    _choices: ClassVar = _Iterative._choices | {
        "scoring": (*CLASS_SCORES, None),
        "penalty": ("deprecated", "l1", "l2", "elasticnet"),
    }

    def _train(self, data: Data, inputs: Inputs) -> Fit:
        listed = np.logspace(-4, 4, self.Cs) if isinstance(self.Cs, Integral) else np.array(self.Cs, np.float64)
        if self.penalty == "elasticnet" and self.l1_ratios is None:
            raise InputError("The elasticnet penalty needs l1_ratios: a list of numbers from 0 to 1.")
        given = [0.0] if self.l1_ratios is None else list(self.l1_ratios)
        ratios = {"l1": [1.0], "l2": [0.0]}.get(self.penalty, given)
        recipes = [self._logistic(data, as_path(1 / listed), ratio) for ratio in ratios]
        fits, scores = cross_validate(data.rows, self.cv, recipes, self.scoring or "accuracy")
        places = np.searchsorted(np.sort(listed), listed)
        at, ratio = best_on_paths(scores := scores[:, places])
        design = fits[0].predictor.design
        columns = np.r_[1 + np.flatnonzero(design.is_shown), [0][: bool(self.fit_intercept)]].astype(int)
        paths = np.stack([fit.solution.coef[:-1, places][..., columns] for fit in fits.values()], axis=2)
        self.Cs_, self.l1_ratios_ = listed, np.array(ratios)
        self._describe_choice(data, float(listed[at]), float(ratios[ratio]), scores, paths)
        return fits[ratio].at_penalty(int(places[at]))

    def _describe_choice(self, data: Data, C: float, ratio: float, scores: Floats, paths: Floats) -> None:
        """`scores` is (folds, Cs, ratios); `paths` has (outputs, coefficients) for each."""
        self.C_: Any = C
        self.l1_ratio_: Any = ratio
        self.scores_: Any = scores.swapaxes(1, 2)
        self.coefs_paths_: Any = paths.swapaxes(1, 2)
        if self.use_legacy_attributes:
            assert data.classes is not None
            classes, ratios = data.classes[-paths.shape[3] :], 0 if self.l1_ratios is None else slice(None)
            self.C_, self.l1_ratio_ = np.full(len(classes), C), np.full(len(classes), ratio)
            self.scores_ = dict.fromkeys(classes, scores[:, :, ratios])
            self.coefs_paths_ = {label: paths[:, :, ratios, index] for index, label in enumerate(classes)}


def class_weights(class_weight: Any, data: Data, by_rows: bool = False) -> tuple[float, ...] | None:
    """Balanced classes have equal weight, or `by_rows` would have if the rows had no weights of their own."""
    if class_weight is None:
        return None
    if data.classes is None:
        raise InputError("class_weight needs one column of classes, and y has several labels.")
    from sklearn.utils import compute_class_weight

    totals = None
    if class_weight == "balanced":
        totals = data.rows.counts.sum(axis=0).clip(min=1) if by_rows else class_totals(data)
    return tuple(compute_class_weight(class_weight, classes=data.classes, y=data.classes, sample_weight=totals))


def class_totals(data: Data) -> Floats:
    """The weight of each class. Only rows with weights of their own take a pass."""
    totals = cell_weights(data.rows).sum(axis=0)
    return np.where(totals > 0, totals, 1)  # the solver names a class without weight
