"""Bayesian standard errors of a fit with smooth terms, given the smoothing that was chosen, as mgcv's are."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from linfold.core.inference.wald import wald_tests
from linfold.core.optimize.smoothing import inner_slots
from linfold.core.selection.scoring import ScoreRequest, score_requests
from linfold.core.training import Fit
from linfold.core.types import Floats

if TYPE_CHECKING:
    import pandas as pd

MOST_CONTRAST_VALUES = 1 << 22


@dataclass(frozen=True, eq=False)
class Posterior:
    fit: Fit
    dispersion: float | None
    """In place of that with which the smoothing was chosen."""

    @staticmethod
    def of(fit: Fit) -> Posterior | None:
        """A softmax has none, since its Hessian is measured only within each class. Quasi-Poisson takes a pass."""
        is_single = fit.solution.coef.shape[1:3] == (1, 1)  # penalty, and output
        if not (fit.solution.smooth_fits and fit.is_untouched and is_single) or fit.failure:
            return None
        if fit.recipe.family != "quasipoisson":
            return Posterior(fit, None)
        rows = fit.plan.rebalanced.rows
        request = ScoreRequest("train", fit.predictor, tuple(range(rows.split.folds)), probabilities=False)
        return Posterior(fit, score_requests(rows, [request])["train"].dispersion(fit.rank))

    def variances(self, contrasts: Floats, intercepts: Floats | float = 0.0) -> Floats:
        """(predictors, m): those of (m, width) combinations of the slopes, with these multiples of the intercept."""
        solution, design = self.fit.solution, self.fit.predictor.design
        lead = np.broadcast_to(intercepts, len(contrasts))[:, None]
        centred = np.hstack([lead, contrasts - lead * (0 if solution.centre is None else solution.centre)])
        fits = [solution.smooth_fits[at] for at in range(len(solution.coef))[self.fit.plan.request.final]]
        found = np.vstack(
            [fit.variances(centred) * (self.dispersion or fit.dispersion) / fit.dispersion for fit in fits]
        )
        # The Hessian's diagonal does not give the error of one unpenalised level against another.
        return np.where(contrasts[:, ~inner_slots(design) & ~design.is_in_smooth].any(axis=1), np.nan, found)

    def table(self) -> pd.DataFrame | None:
        """Where there is one linear predictor. A smooth term has one row, with its effective degrees of freedom.

        Levels are measured against their base even under a ridge, which alone tells a level from the intercept.
        """
        fit, predictor, design = self.fit, self.fit.predictor, self.fit.predictor.design
        if len(predictor.intercept) > 1:
            return None
        shown = np.flatnonzero(np.r_[fit.recipe.intercept and not design.has_fixed_effects, predictor.is_listed])
        errors = np.full(len(shown), np.nan)
        known, step = np.flatnonzero(np.r_[True, inner_slots(design)][shown]), 1 + MOST_CONTRAST_VALUES // design.width
        for part in (known[start : start + step] for start in range(0, len(known), step)):
            units = np.equal.outer(shown[part], np.arange(1 + design.width)).astype(np.float64)
            for slots, base in predictor.bases if fit.recipe.intercept else ():
                units[:, 1 + base] += units[:, 0] - units[:, 1:][:, slots].sum(axis=1)
            errors[part] = np.sqrt(self.variances(units[:, 1:], units[:, 0])[0])
        fit = replace(fit, predictor=predictor.against_bases()) if fit.recipe.intercept else fit
        table = predictor.with_smooth_terms(wald_tests(fit, shown, np.where(errors > 0, errors, np.nan), None, 0.95))
        dispersion = self.dispersion or fit.solution.smooth_fits[len(fit.solution.coef) - 1].dispersion
        table.attrs = {"effective_degrees_of_freedom": fit.rank, "dispersion": float(dispersion)}
        return table
