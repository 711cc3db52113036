"""The distributions of generalised linear models, by their variance function and unit deviance."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, log_wright_bessel, xlogy

from linfold.core.losses.links import Mean
from linfold.core.recipe import FamilyName, LinkName
from linfold.core.types import Floats, Mask
from linfold.errors import InputError

TINY = 1e-300


@dataclass(frozen=True)
class Tweedie:
    """Variance μᵖ: Gaussian at 0, Poisson at 1, gamma at 2 and inverse Gaussian at 3."""

    power: float
    is_quasi: bool = False
    """Quasi-Poisson has the variance φμ, and no likelihood."""

    @property
    def has_dispersion(self) -> bool:
        return self.power != 1 or self.is_quasi

    @property
    def range(self) -> str:
        return "finite" if self.power == 0 else "at least 0" if self.power < 2 else "above 0"

    def allows(self, y: Floats) -> Mask:
        return np.isfinite(y) if self.power == 0 else y >= 0 if self.power < 2 else y > 0

    def is_convex(self, link: LinkName) -> bool:
        is_listed = (self.power, link) in {(0, "identity"), (1, "identity"), (2, "inverse"), (3, "inverse")}
        return is_listed or (link == "log" and 1 <= self.power <= 2)

    def variance(self, mean: Mean) -> tuple[Floats, Floats | float]:
        """V(μ) and V′(μ)."""
        if self.power in (0, 1):
            return (mean.value if self.power else np.ones_like(mean.value)), self.power
        lower = mean.value ** (self.power - 1)
        return lower * mean.value, self.power * lower

    def half_deviance(self, y: Floats, mean: Mean) -> Floats:
        mu, p = mean.value, self.power
        if p == 0:
            return (y - mu) ** 2 / 2
        if p == 1:
            half = xlogy(y, y / np.maximum(mu, TINY)) - y + mu
        elif p == 2:
            half = np.log(mu / y) + y / mu - 1
        else:
            lower = np.maximum(mu, TINY) ** (1 - p)
            half = y ** (2 - p) / ((1 - p) * (2 - p)) - y * lower / (1 - p) + mu * lower / (2 - p)
        return np.where(mu >= 0, half, np.inf)

    def saturated_log_likelihood(self, y: Floats, dispersion: Floats | float) -> Floats:
        """The log density of y where the mean is y. NaN for powers whose density has no usable form."""
        p = self.power
        if p in (0, 3):
            return -np.log(2 * np.pi * dispersion * y**p) / 2
        if p == 1:
            return xlogy(y, y) - y - gammaln(y + 1)  # type: ignore[no-any-return]
        if p == 2:
            return -(np.log(dispersion) + 1) / dispersion - gammaln(1 / dispersion) - np.log(y)  # type: ignore[no-any-return]
        if p > 2:
            return np.full_like(y, np.nan)
        shape, positive = (2 - p) / (p - 1), np.where(y > 0, y, 1)
        argument = (positive / ((p - 1) * dispersion)) ** shape / ((2 - p) * dispersion)
        exponent = positive ** (2 - p) / ((1 - p) * (2 - p) * dispersion)
        return np.where(y > 0, log_wright_bessel(shape, 0, argument) - np.log(positive) + exponent, 0)


@dataclass(frozen=True)
class Binomial:
    """y is a share of successes; the weight is the number of trials."""

    has_dispersion = False
    range = "between 0 and 1"

    def allows(self, y: Floats) -> Mask:
        return (y >= 0) & (y <= 1)

    def is_convex(self, link: LinkName) -> bool:
        return link != "inverse"

    def variance(self, mean: Mean) -> tuple[Floats, Floats | float]:
        return mean.value * mean.one_minus, 1 - 2 * mean.value

    def half_deviance(self, y: Floats, mean: Mean) -> Floats:
        mu, complement = mean.value, mean.one_minus
        half = xlogy(y, y / np.maximum(mu, TINY)) + xlogy(1 - y, (1 - y) / np.maximum(complement, TINY))
        return np.where((mu >= 0) & (complement >= 0), half, np.inf)

    def saturated_log_likelihood(self, y: Floats, dispersion: Floats | float) -> Floats:
        return xlogy(y, y) + xlogy(1 - y, 1 - y)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class NegativeBinomial:
    """Variance μ + kμ², for a known k."""

    k: float
    has_dispersion = False
    range = "at least 0"

    def allows(self, y: Floats) -> Mask:
        return y >= 0

    def is_convex(self, link: LinkName) -> bool:
        return link == "log"

    def variance(self, mean: Mean) -> tuple[Floats, Floats | float]:
        return mean.value * (1 + self.k * mean.value), 1 + 2 * self.k * mean.value

    def half_deviance(self, y: Floats, mean: Mean) -> Floats:
        mu, k = mean.value, self.k
        half = xlogy(y, y / np.maximum(mu, TINY)) - (y + 1 / k) * (np.log1p(k * y) - np.log1p(k * mu))
        return np.where(mu >= 0, half, np.inf)

    def saturated_log_likelihood(self, y: Floats, dispersion: Floats | float) -> Floats:
        size = 1 / self.k
        choices = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
        return choices + xlogy(y, self.k * y) - (y + size) * np.log1p(self.k * y)  # type: ignore[no-any-return]


Family = Tweedie | Binomial | NegativeBinomial
COUNT_FAMILIES = ("poisson", "quasipoisson", "binomial")
"""Those whose counts may vary more than their mean implies, which is overdispersion."""
_POWERS = {"gaussian": 0, "poisson": 1, "quasipoisson": 1, "gamma": 2, "inverse-gaussian": 3}


def family_named(name: FamilyName, power: float | None) -> Family:
    if name == "tweedie":
        if power is not None and not (power == 0 or power >= 1):
            raise InputError(f"The Tweedie power is {power:g}: it must be 0, or 1 or more.")
        return Tweedie(1.5 if power is None else power)
    if name == "negative-binomial":
        if power is not None and not power > 0:
            raise InputError(f"The negative binomial's dispersion (power) is {power:g}: it must be above 0.")
        return NegativeBinomial(1.0 if power is None else power)
    if power is not None:
        raise InputError(f"The {name} family takes no power: only tweedie and negative-binomial do.")
    return Binomial() if name == "binomial" else Tweedie(_POWERS[name], name == "quasipoisson")
