"""Decision rules: how a model's linear predictors become predictions."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from linfold.core.losses.glm import GLMLoss
from linfold.core.losses.links import LINKS, logit_probabilities
from linfold.core.losses.logistic import exp_of_gaps
from linfold.core.prediction.decoding import Decoder, normalised
from linfold.core.recipe import Decoding, FamilyName, LinkName
from linfold.core.types import Array, Floats, Ints


class Prediction(NamedTuple):
    value: Array
    """(n,) class indices; (n, targets) means; (n, labels) 0 or 1; or (n,) whether a row is an anomaly."""
    probabilities: Floats | None = None
    score: Floats | None = None
    """An anomaly detector's squared Mahalanobis distance."""


@dataclass(frozen=True, eq=False)
class Regression:
    family: FamilyName = "gaussian"
    link: LinkName = "identity"
    power: float | None = None
    smearing: Floats | None = None
    """Duan's factor, which turns a log-linear model's median into the mean."""
    threshold = None

    @cached_property
    def loss(self) -> GLMLoss:
        return GLMLoss(self.family, self.link, self.power)

    def apply(self, predictors: Floats, probabilities: bool) -> Prediction:
        mean = predictors if self.link == "identity" else self.loss.mean(predictors).value
        return Prediction(mean if self.smearing is None else mean * self.smearing)


@dataclass(frozen=True, eq=False)
class Classification:
    code: Ints | None
    """(classes, columns), or None where there is one predictor per class."""
    decoding: Decoding = "loss"
    link: LinkName | None = "logit"
    """None where the predictors imply no probability."""
    bias: Floats | None = None
    """Added to the predictors for decisions only: it undoes the rescaling to the original priors."""
    thresholds: Floats | None = None
    """Two classes: the probability from which the positive one is predicted."""
    costs: Floats | None = None
    """`costs[true, predicted]`"""

    @cached_property
    def decoder(self) -> Decoder:
        assert self.code is not None
        return Decoder(self.code)

    @property
    def is_binary(self) -> bool:
        return self.code is not None and self.code.shape == (2, 1)

    @property
    def threshold(self) -> float | None:
        if not self.is_binary or self.link is None or self.costs is not None:
            return None
        if self.thresholds is not None:
            return float(self.thresholds[0])
        return float(LINKS[self.link].mean(np.zeros(1) if self.bias is None else -self.bias).value[0])

    def scores(self, predictors: Floats) -> Floats:
        """(n, classes), of which the largest wins unless thresholds or costs decide."""
        biased = self._biased(predictors)
        if self.code is None:
            return biased
        return biased * self.code.T if self.is_binary else self.decoder.scores(biased, self.decoding)

    def apply(self, predictors: Floats, probabilities: bool) -> Prediction:
        needed = probabilities or self.thresholds is not None or self.costs is not None
        shares = self._probabilities(predictors) if needed and self.link else None
        if shares is not None and self.costs is not None:
            return Prediction((shares @ self.costs).argmin(axis=1), shares)
        if self.code is None:
            return Prediction(self._biased(predictors).argmax(axis=1), shares)
        if not self.is_binary:
            return Prediction(self.decoder.nearest(self._biased(predictors), self.decoding), shares)
        positive = int(self.code[1, 0] > 0)
        if shares is not None and self.thresholds is not None:
            chosen = shares[:, positive] >= self.thresholds[0]
        else:
            chosen = predictors[:, 0] > (0 if self.bias is None else -self.bias[0])
        return Prediction((chosen if positive else ~chosen).astype(np.int64), shares)

    def _biased(self, predictors: Floats) -> Floats:
        return predictors if self.bias is None else predictors + self.bias

    def _probabilities(self, predictors: Floats) -> Floats:
        if self.code is None:
            exp_of_gaps(shares := predictors.copy())
            return normalised(shares)
        if not self.is_binary:
            return self.decoder.probabilities(predictors)
        if self.link == "logit":
            return logit_probabilities(predictors[:, 0] * self.code[1, 0])
        assert self.link is not None
        mean = GLMLoss("binomial", self.link).mean(predictors)
        outcomes = np.hstack([mean.one_minus, mean.value])
        return np.asarray(np.clip(outcomes[:, :: self.code[1, 0]], 0, 1))


@dataclass(frozen=True, eq=False)
class MultiLabel:
    thresholds: Floats | None = None
    """For each label, the probability from which it is predicted."""

    @property
    def threshold(self) -> list[float] | None:
        return None if self.thresholds is None else self.thresholds.tolist()

    def apply(self, predictors: Floats, probabilities: bool) -> Prediction:
        shares = expit(predictors)
        chosen = predictors > 0 if self.thresholds is None else shares >= self.thresholds
        return Prediction(chosen.astype(np.int64), shares)


@dataclass(frozen=True, eq=False)
class Anomaly:
    """The predictors are whitened coordinates."""

    threshold: float
    normal: int | None = None

    def apply(self, predictors: Floats, probabilities: bool) -> Prediction:
        score = np.einsum("ij,ij->i", predictors, predictors)
        return Prediction(score > self.threshold, score=score)


Rule = Regression | Classification | MultiLabel | Anomaly
