"""`partial_fit` for the models that moments determine."""

from typing import Any, Self

from linfold.core.recipe import Recipe
from linfold.core.training import Fit
from linfold.errors import InputError
from linfold.estimators.base import Estimator, with_data
from linfold.estimators.inputs import Data, Inputs
from linfold.estimators.messages import keywords_for
from linfold.estimators.parameters import check_parameters
from linfold.estimators.running import RunningMoments


class Incremental(Estimator):
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Add a batch to the rows of earlier calls, and of `fit`. The model is that of one fit on them all."""
        return self._add(Inputs(X, y, sample_weight))

    def _incremental_recipe(self, data: Data) -> Recipe:
        return self._recipe(data)

    def _classes_needed(self) -> int:
        """There is no model until this many have been seen."""
        return 1

    def _add(self, inputs: Inputs) -> Self:
        check_parameters(self)
        with keywords_for(self, inputs.X).in_errors():
            running = with_data(inputs, self._target, self._running_with)
            weights = running.moments.weight
            if weights.all() and len(weights) >= self._classes_needed():
                self._adopt(running.data, self._solve(running), 1, None)
        self._running = running
        return self

    def _solve(self, running: RunningMoments) -> Fit:
        return running.solve(self._incremental_recipe(running.data))

    def _running_with(self, data: Data) -> RunningMoments:
        if hasattr(self, "n_features_in_") and data.columns is None:
            self._check_width(data.rows.design.width)
        batch = RunningMoments.read(data, self._incremental_recipe(data))
        if not hasattr(self, "_running"):
            return batch
        if self._running.moments.scatter.ndim == 1:
            raise InputError("The earlier fit was too wide to keep a scatter matrix: use fit on all the rows.")
        return self._running + batch

    def _adopt(self, data: Data, fit: Fit, passes: int, inputs: Inputs | None) -> None:
        super()._adopt(data, fit, passes, inputs)
        self._running = RunningMoments.of(data, fit.solution.totals[-1].moments)
