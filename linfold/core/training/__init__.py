"""From rows and a recipe to a fitted predictor: plan the problems, solve them, assemble the answer."""

from linfold.core.training.fit import Fit, Path
from linfold.core.training.run import fit_all, refit, train

__all__ = ["Fit", "Path", "fit_all", "refit", "train"]
