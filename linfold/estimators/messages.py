"""The spelling of options in what an estimator tells its caller."""

from functools import cache
from typing import Any

from linfold.estimators.inputs import is_reading
from linfold.keywords import Keywords

_READING_ONLY = ("drop", "features", "categorical", "ordinal", "min-level-count", "max-levels", "na-values", "exposure")
_WITHOUT_READING = {
    **{f"--{name}": f"linfold.read's {name.replace('-', '_')}=" for name in (*_READING_ONLY, "missing", "hash")},
    **{f"--missing {how}": f'linfold.read\'s missing="{how}"' for how in ("impute", "drop")},
    "missing, and --missing is error": "missing",
    "--target": "y",
    "--weight": "sample_weight=",
}
"""For arrays and frames, whose callers have arguments for some options and no way to give the rest."""
_OPPOSITES = {"raise": "lower", "increase": "decrease", "larger": "smaller", "higher": "lower"}


def keywords_for(estimator: Any, X: Any) -> Keywords:
    phrases = _penalty_phrases(estimator) | {"--max-passes": "max_iter="}
    if is_reading(X):
        paths = (name for source in X.table.sources for name in (source.location, source.name))
        return Keywords(phrases, [path for path in paths if "--" in path or "'" in path or '"' in path])
    return Keywords(phrases | _WITHOUT_READING)


def _penalty_phrases(estimator: Any) -> dict[str, str]:
    """Logistic models have the inverse of alpha, so that advice on its size turns round."""
    if hasattr(estimator, "estimator"):
        return _inverse("C") if estimator.estimator is None else _penalty_phrases(estimator.estimator)
    if inverse := next((name for name in ("C", "Cs") if hasattr(estimator, name)), None):
        return _inverse(inverse)
    if hasattr(estimator, "alphas"):
        return {"--alpha": "alphas="}
    return {} if hasattr(estimator, "alpha") else {"--alpha": "Ridge's alpha="}


@cache
def _inverse(name: str) -> dict[str, str]:
    pairs = [*((less, more) for more, less in _OPPOSITES.items()), *_OPPOSITES.items()]
    turned = {f"{case(a)} --alpha": f"{case(b)} {name}=" for a, b in reversed(pairs) for case in (str, str.capitalize)}
    return turned | {"--alpha above 0": f"a finite {name}=", "--alpha 0": f"{name}=np.inf", "--alpha": f"{name}="}
