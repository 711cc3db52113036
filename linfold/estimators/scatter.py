"""Models of class means and scatter matrices: discriminant analysis and Mahalanobis anomaly detection."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, OutlierMixin, TransformerMixin

from linfold.core.models.discriminant import Discriminant, DiscriminantSolution, discriminant_of
from linfold.core.models.shrinkage import total_covariance
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly, Rule
from linfold.core.recipe import Recipe
from linfold.core.training import Fit
from linfold.core.training.fit import assemble
from linfold.core.types import Floats
from linfold.errors import InputError
from linfold.estimators import outputs
from linfold.estimators.base import Classifier
from linfold.estimators.incremental import Incremental
from linfold.estimators.inputs import Data, Inputs, Target
from linfold.estimators.likelihood import class_totals
from linfold.estimators.running import RunningMoments


class _Scatter(Incremental):
    def _incremental_recipe(self, data: Data) -> Recipe:
        if self.shrinkage == "auto":
            raise InputError("Automatic shrinkage needs all the rows at once: give partial_fit a fixed shrinkage.")
        return self._recipe(data)

    def _square(self, matrix: Floats) -> Floats:
        terms = self._model.predictor.design.is_shown
        return matrix[np.ix_(terms, terms)]


@dataclass(eq=False, repr=False)
class LinearDiscriminantAnalysis(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _Scatter, Classifier):  # type: ignore[misc]
    """Gaussian classes with one covariance, from one pass. `transform` gives Fisher's discriminant coordinates.

    Every `solver` runs the same code; the name selects scikit-learn's convention for `coef_`, `priors` and centring.
    `within_scatter_ + between_scatter_ = total_scatter_` are sums of squares, before any shrinkage.
    """

    solver: str = "svd"
    shrinkage: Any = None
    priors: Any = None
    n_components: int | None = None
    store_covariance: bool = False
    tol: float = 1e-4
    covariance_estimator: None = None

    _choices: ClassVar = {"solver": ("svd", "lsqr", "eigen")}

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Add a batch, which may lack classes or bring new ones: `classes` is not needed.

        There is a model from the time that two classes, or all those with `priors`, have been seen.
        """
        return self._add(Inputs(X, y, sample_weight))

    def decision_function(self, X: Any) -> Any:
        model = self.model_
        uncentred = getattr(self, "_uncentred", {}) if model is self._model else {}
        return self._apply(X, partial(outputs.decisions, replace(model.predictor, **uncentred)))

    def transform(self, X: Any) -> Any:
        """The coordinates that maximise between- over within-class variance, each with unit variance within."""
        predictor = self._predictor
        assert predictor.projection is not None
        projection = predictor.projection[:, : self._n_features_out].copy()
        projection[0] *= self.solver != "eigen"
        return self._apply(X, partial(Predictor.project, replace(predictor, projection=projection)))

    def _recipe(self, data: Data) -> Recipe:
        if self.solver == "svd" and self.tol > LinearDiscriminantAnalysis.tol:
            raise InputError(
                f"A tol of {self.tol} would drop real directions; linfold finds the rank itself: omit tol."
            )
        recipe, design = Recipe("lda", shrinkage=self.shrinkage), data.rows.design
        if self.priors is None:
            return recipe
        priors = np.array(self.priors, np.float64)
        if len(priors) != len(design.classes) or not priors.any():
            raise InputError(f"priors is {self.priors!r}: give a share for each of the {len(design.classes)} classes.")
        if abs(priors.sum() - 1) > 1e-5:
            warnings.warn("The priors do not sum to 1. Renormalizing", UserWarning, stacklevel=2)
        priors /= priors.sum()
        if self.solver == "svd":
            return replace(recipe, priors=tuple(priors))
        totals = class_totals(data)  # the other solvers also pool the classes' covariances by their priors
        return replace(recipe, class_weight=tuple(priors * totals.sum() / totals))

    def _train(self, data: Data, inputs: Inputs) -> Fit:
        return self._by_convention(super()._train(data, inputs))

    def _solve(self, running: RunningMoments) -> Fit:
        return self._by_convention(super()._solve(running))

    def _by_convention(self, fit: Fit) -> Fit:
        """The eigen solver's scatter between classes is the total less that within, each shrunk on its own."""
        assert isinstance(fit.solution, DiscriminantSolution)
        found = fit.solution.discriminant
        if self.solver != "eigen" or (not self.shrinkage and self.priors is None):
            return fit
        assert found is not None
        total = total_covariance(fit.plan.rows, fit.recipe, fit.solution.totals[-1])
        return assemble(fit.plan, replace(fit.solution, discriminant=replace(found, between=total - found.covariance)))

    def _coefficients(self) -> tuple[Floats, Floats]:
        if not (uncentred := getattr(self, "_uncentred", None)):
            return super()._coefficients()
        return uncentred["coef"][self._model.predictor.design.is_shown].T, uncentred["intercept"].copy()

    def _incremental_recipe(self, data: Data) -> Recipe:
        if self.priors is not None and self.solver != "svd":
            raise InputError(f"The {self.solver} solver weights rows by the priors, which partial_fit cannot: use svd.")
        if self.priors is not None and len(self.priors) > len(data.rows.design.classes):
            return Recipe("lda", shrinkage=self.shrinkage)
        return super()._incremental_recipe(data)

    def _classes_needed(self) -> int:
        return 2 if self.priors is None else len(self.priors)

    def _adopt(self, data: Data, fit: Fit, passes: int, inputs: Inputs | None) -> None:
        design = data.rows.design
        most = min(len(design.classes) - 1, int(design.is_shown.sum()))
        if inputs is not None and (self.n_components or 0) > most:
            raise InputError(f"n_components cannot be larger than min(n_features, n_classes - 1), which is {most}.")
        super()._adopt(data, fit, passes, inputs)

    def _describe(self, data: Data, fit: Fit) -> None:
        found, terms = discriminant_of(fit.solution), data.rows.design.is_shown
        assert found is not None and fit.predictor.projection is not None
        self.priors_, self.means_, self.xbar_ = found.priors, found.moments.mean[:, terms], found.centre[terms]
        self.covariance_ = self._square(found.covariance)
        self.within_scatter_ = self._square(found.moments.scatter)
        self.between_scatter_ = self._square(replace(found.moments, scatter=0 * found.covariance).pooled().scatter)
        self.total_scatter_ = self.within_scatter_ + self.between_scatter_
        self.scalings_ = fit.predictor.projection[1:][terms]
        self.explained_variance_ratio_ = found.directions()[1][: self.n_components]
        self._n_features_out = len(self.explained_variance_ratio_)
        is_centred = self.solver == "svd" or len(found.priors) == 2
        self._uncentred: dict[str, Any] = {} if is_centred else _about_zero(found, fit.predictor)
        self.coef_, self.intercept_ = self._coefficients()


def _about_zero(found: Discriminant, predictor: Predictor) -> dict[str, Floats]:
    """Σ⁻¹μₖ in place of Σ⁻¹(μₖ − μ). The difference is common to all classes, so predictions do without it."""
    common = found.whitening @ (found.centre @ found.whitening)
    return {"coef": predictor.coef + common[:, None], "intercept": predictor.intercept - common @ found.centre / 2}


@dataclass(eq=False, repr=False, kw_only=True)
class GaussianAnomalyDetector(OutlierMixin, _Scatter):  # type: ignore[misc]
    """Flags rows far, in Mahalanobis distance, from the normal rows that it is fitted to.

    The cut-off, `threshold_`, is the squared distance that `contamination` of the training rows exceed.
    """

    contamination: float = Recipe.contamination
    shrinkage: Any = None

    _target: ClassVar[Target] = "none"

    def predict(self, X: Any) -> Any:
        """−1 for an anomaly and 1 for a normal row."""
        return self._apply(X, partial(outputs.labels, self._predictor, np.array([1, -1])))

    def mahalanobis(self, X: Any) -> Any:
        """Squared distances."""
        return self._apply(X, partial(outputs.distances, self._predictor, 1, 0))

    def score_samples(self, X: Any) -> Any:
        """Negated squared distances, so that lower is more abnormal."""
        return self._apply(X, partial(outputs.distances, self._predictor, -1, 0))

    def decision_function(self, X: Any) -> Any:
        """Negative for anomalies."""
        return self._apply(X, partial(outputs.distances, self._predictor, -1, self.offset_))

    def _recipe(self, data: Data) -> Recipe:
        return Recipe("anomaly", shrinkage=self.shrinkage, contamination=self.contamination)

    @property
    def offset_(self) -> float:
        """scikit-learn's name for the cut-off, on the scale of `score_samples`."""
        return -self.threshold_

    @offset_.setter
    def offset_(self, value: float) -> None:
        self.threshold_ = -value

    def _assigned_rule(self, fitted: Rule) -> Rule:
        return Anomaly(float(self.threshold_))

    def _describe(self, data: Data, fit: Fit) -> None:
        moments, whitening = fit.solution.totals[-1].moments, fit.predictor.coef
        assert isinstance(fit.threshold, float)
        self.location_ = moments.mean[0, data.rows.design.is_shown]
        self.covariance_ = self._square(moments.scatter) / moments.total
        self.precision_ = self._square(whitening @ whitening.T)
        self.threshold_ = fit.threshold
