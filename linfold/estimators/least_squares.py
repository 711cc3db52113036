"""Least squares and its penalised forms. Each fit is one pass, cross-validation included.

Parameters that only steer scikit-learn's solvers (`tol`, `max_iter`, `solver`, `precompute`, `selection`, ...) are
accepted and have no effect, since the answer is solved exactly from the moments.
"""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from linfold.core.optimize.least_squares import NormalEquations
from linfold.core.prediction.rules import Regression, Rule
from linfold.core.recipe import Penalty, Recipe
from linfold.core.search import best_on_paths
from linfold.core.training import Fit, refit
from linfold.core.types import Floats
from linfold.errors import InputError
from linfold.estimators.base import Inferential, Regressor
from linfold.estimators.folds import REGRESSION_SCORES, as_path, cross_validate
from linfold.estimators.incremental import Incremental
from linfold.estimators.inputs import Data, Inputs, Target
from linfold.estimators.parameters import one_ratio


@dataclass(eq=False, repr=False, kw_only=True)
class _LeastSquares(Inferential, Incremental, Regressor):
    fit_intercept: bool = True

    _target: ClassVar[Target] = "numbers"

    def _penalty(self) -> Penalty:
        return Penalty()

    def _recipe(self, data: Data) -> Recipe:
        return Recipe("linear", self._penalty(), bool(self.fit_intercept))

    def _describe(self, data: Data, fit: Fit) -> None:
        super()._describe(data, fit)
        if not self.fit_intercept:
            self.intercept_ = 0.0


@dataclass(eq=False, repr=False, kw_only=True)
class LinearRegression(_LeastSquares):
    """Minimises Σ w (y − b − x·β)², for one target or many. Aliased columns get the minimum-norm solution."""

    copy_X: bool = True
    tol: float = 1e-6
    n_jobs: int | None = None
    positive: bool = False

    def _describe(self, data: Data, fit: Fit) -> None:
        super()._describe(data, fit)
        self.rank_ = fit.solution.rank

    @property
    def singular_(self) -> Floats:
        """Of the centred design. They come from its Gram matrix, so those under 1e-8 of the largest are noise."""
        design, running = self._predictor.design, self._running
        if running.moments.scatter.ndim == 1:
            raise AttributeError("singular_ is not computed for designs too wide for a Gram matrix.")
        gram, _ = NormalEquations.of(running.moments, design, self.fit_intercept).gram_and_cross
        squares = np.linalg.eigvalsh(gram[np.ix_(design.is_shown, design.is_shown)])[::-1]
        return np.sqrt(np.maximum(squares[: running.data.rows.counts.sum()], 0))


@dataclass(eq=False, repr=False)
class LogLinearRegression(_LeastSquares):
    """Least squares on log y. `predict` gives the mean of y: exp(b + x·β) times Duan's factor, `smearing_`."""

    _target: ClassVar[Target] = "number"

    def _recipe(self, data: Data) -> Recipe:
        return Recipe("log-linear", intercept=bool(self.fit_intercept))

    def _describe(self, data: Data, fit: Fit) -> None:
        super()._describe(data, fit)
        self.smearing_ = float(fit.predictor.rule.smearing[0])  # type: ignore[union-attr, index]

    def _assigned_rule(self, fitted: Rule) -> Rule:
        return Regression(link="log", smearing=np.array([getattr(self, "smearing_", 1.0)], np.float64))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags


class _Penalised(_LeastSquares):
    def _describe(self, data: Data, fit: Fit) -> None:
        super()._describe(data, fit)
        if len(fit.predictor.intercept) == 1:  # as in scikit-learn, one column of targets counts as a vector
            self._is_flat, self.coef_ = True, self.coef_.ravel()
        self.n_iter_ = self.passes_


@dataclass(eq=False, repr=False)
class Ridge(_Penalised):
    """Minimises Σ w (y − b − x·β)² + alpha ‖β‖²."""

    alpha: float = 1.0
    _: KW_ONLY
    copy_X: bool = True
    max_iter: int | None = None
    tol: float = 1e-4
    solver: str = "auto"
    positive: bool = False
    random_state: Any = None

    _choices: ClassVar = {"solver": ("auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs")}

    def _penalty(self) -> Penalty:
        return Penalty((float(self.alpha),), per_weight=True)


@dataclass(eq=False, repr=False, kw_only=True)
class _Sparse(_Penalised):
    precompute: Any = False
    copy_X: bool = True
    max_iter: int | None = 1000
    tol: float = 1e-4
    positive: bool = False
    random_state: Any = None
    selection: str = "cyclic"

    @property
    def sparse_coef_(self) -> Any:
        from scipy.sparse import csr_array

        return csr_array(np.atleast_2d(self.coef_))


@dataclass(eq=False, repr=False)
class Lasso(_Sparse):
    """Minimises Σ w (y − b − x·β)² / (2 Σ w) + alpha ‖β‖₁."""

    alpha: float = 1.0
    _: KW_ONLY
    warm_start: bool = False

    def _penalty(self) -> Penalty:
        return Penalty((float(self.alpha),), 1.0)


@dataclass(eq=False, repr=False, kw_only=True)
class ElasticNet(Lasso):
    """Minimises Σ w (y − b − x·β)² / (2 Σ w) + alpha (l1_ratio ‖β‖₁ + (1 − l1_ratio) ‖β‖² / 2)."""

    l1_ratio: float = 0.5

    def _penalty(self) -> Penalty:
        return Penalty((float(self.alpha),), one_ratio(self.l1_ratio))


class _Validated(_Penalised):
    """`_penalty` is the one that validation chose."""

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch, keeping the penalty that `fit`, or else the first batch, chose."""
        inputs = Inputs(X, y, sample_weight)
        return self._add(inputs) if hasattr(self, "alpha_") else self._fit(inputs)


@dataclass(eq=False, repr=False)
class RidgeCV(_Validated):
    """`Ridge` with the best of `alphas`. Without `cv`, by squared error on 5 folds, not by leaving one row out."""

    alphas: Any = (0.1, 1.0, 10.0)
    _: KW_ONLY
    scoring: str | None = None
    cv: Any = None
    gcv_mode: str | None = None
    store_cv_results: bool = False
    alpha_per_target: bool = False

    _choices: ClassVar = {"scoring": (*REGRESSION_SCORES, None)}

    def _penalty(self) -> Penalty:
        return Penalty((self.alpha_,), per_weight=True)

    def _train(self, data: Data, inputs: Inputs) -> Fit:
        penalty = Penalty(as_path(np.atleast_1d(self.alphas)), per_weight=True)
        scoring = self.scoring or ("neg_mean_squared_error" if self.cv is None else "r2")
        recipe = Recipe("linear", penalty, bool(self.fit_intercept))
        fits, scores = cross_validate(data.rows, self.cv, [recipe], scoring)
        best, _ = best_on_paths(scores)
        fit = fits[0] if best == fits[0].solution.best else refit(data.rows, fits[0].at_penalty(best))
        self.alpha_, self.best_score_ = fit.alpha, float(scores[:, best].mean())
        return fit


@dataclass(eq=False, repr=False, kw_only=True)
class LassoCV(_Validated, _Sparse):
    """`Lasso` with the alpha of least squared error on the folds. `alphas` is a list, or the length of a path."""

    eps: float = 1e-3
    alphas: Any = 100
    cv: Any = None
    verbose: int = 0
    n_jobs: int | None = None

    _target: ClassVar[Target] = "number"

    def _ratios(self) -> list[float]:
        return [1.0]

    def _penalty(self) -> Penalty:
        return Penalty((self.alpha_,), self.l1_ratio_)

    def _train(self, data: Data, inputs: Inputs) -> Fit:
        ratios, is_automatic = self._ratios(), isinstance(self.alphas, Integral)
        if is_automatic and (self.alphas < 2 or 0 in ratios):
            raise InputError("An automatic path needs at least 2 alphas and an l1_ratio above 0: list the alphas.")
        listed = np.atleast_1d(self.alphas)
        length = self.alphas if is_automatic else len(listed)
        penalties = (
            Penalty("auto" if is_automatic else as_path(listed), ratio, path_length=length, path_depth=self.eps)
            for ratio in ratios
        )
        recipes = [Recipe("linear", penalty, bool(self.fit_intercept)) for penalty in penalties]
        fits, scores = cross_validate(data.rows, self.cv, recipes, "neg_mean_squared_error")
        paths = np.array([fit.solution.alphas[:length] for fit in fits.values()])
        _, best = best_on_paths(scores)
        self.alpha_, self.l1_ratio_, self.mse_path_ = fits[best].alpha, ratios[best], np.squeeze(-scores[:, :length].T)
        self.alphas_ = paths if is_automatic and len(fits) > 1 else paths[0]
        return fits[best]


@dataclass(eq=False, repr=False, kw_only=True)
class ElasticNetCV(LassoCV):
    """`ElasticNet` with the alpha, and of several the `l1_ratio`, of least squared error on the folds."""

    l1_ratio: Any = 0.5

    def _ratios(self) -> list[float]:
        return [one_ratio(ratio) for ratio in np.atleast_1d(self.l1_ratio)]
