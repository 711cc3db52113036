"""Wald tests and confidence intervals."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from linfold.core.types import Floats

if TYPE_CHECKING:
    import pandas as pd


def wald_tests(
    names: list[str], coef: Floats, errors: Floats, degrees: int | None, level: float, ratio: str | None
) -> pd.DataFrame:
    """Against Student's t with these `degrees` of freedom, or else the normal. `ratio` names a column of exp(coef)."""
    import pandas as pd

    with np.errstate(all="ignore"):
        statistic = coef / errors
        tail = ndtr(-np.abs(statistic)) if degrees is None else stdtr(degrees, -np.abs(statistic))
        margin = errors * (ndtri((1 + level) / 2) if degrees is None else stdtrit(degrees, (1 + level) / 2))
        columns = {"coef": coef, "std_err": errors, "statistic": statistic, "p_value": 2 * tail}
        columns |= {"ci_low": coef - margin, "ci_high": coef + margin} | ({ratio: np.exp(coef)} if ratio else {})
    return pd.DataFrame(columns, index=pd.Index(names, name="term"))
