"""What each constructor parameter may be. A name means the same in every class, so one table serves them all."""

from collections.abc import Callable
from functools import cache
from inspect import signature
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np
from sklearn.utils import check_random_state

from linfold.core.recipe import CodeName, Decoding, FamilyName, LinkName, NeighborSearch
from linfold.errors import InputError

Constraint = tuple[Callable[[Any], bool], str]


def _number(low: float, high: float, words: str, kind: type = Real) -> Constraint:
    return lambda value: isinstance(value, kind) and low <= value <= high, words  # type: ignore[operator]


def _one_of(*choices: object) -> Constraint:
    words = ("one of " if len(choices) > 1 else "") + ", ".join(map(repr, choices))
    return lambda value: (value is None or np.isscalar(value)) and value in choices, words


def _either(*rules: Constraint) -> Constraint:
    return lambda value: any(allows(value) for allows, _ in rules), " or ".join(words for _, words in rules)


def _list_of(rule: Constraint) -> Constraint:
    def allows(values: Any) -> bool:
        return np.ndim(values) == 1 and len(values) > 0 and all(map(rule[0], values))

    return allows, f"a list, each {rule[1]}"


def _only(value: object, reason: str) -> Constraint:
    return _one_of(value)[0], f"{value!r}, since {reason}"


_NONE = _one_of(None)
_COUNT = _number(1, np.inf, "a whole number from 1", Integral)
_SHARE = _number(0, 1, "a number from 0 to 1")
_POSITIVE = _number(np.finfo(float).tiny, np.inf, "a number above 0")
_STRENGTH = _number(0, np.finfo(float).max, "a finite number from 0")
_FLAG = _one_of(True, False)

RULES: dict[str, Constraint] = {
    "alpha": _STRENGTH,
    "alphas": _either(_STRENGTH, _list_of(_STRENGTH)),
    "C": _POSITIVE,
    "Cs": _either(_COUNT, _list_of(_POSITIVE)),
    "l1_ratio": _either(_SHARE, _list_of(_SHARE), _NONE),
    "l1_ratios": _either(_list_of(_SHARE), _NONE),
    "penalty": _one_of("deprecated", "l1", "l2", "elasticnet", None),
    "eps": _POSITIVE,
    "tol": _STRENGTH,
    "max_iter": _either(_COUNT, _NONE),
    "fit_intercept": _FLAG,
    "class_weight": _either((lambda value: isinstance(value, dict), "a dict"), _one_of("balanced", None)),
    "family": _one_of(*get_args(FamilyName)),
    "link": _one_of(*get_args(LinkName), None),
    "power": _either(_number(-np.inf, np.inf, "a number"), _NONE),
    "shrinkage": _either(_SHARE, _one_of("auto", None)),
    "priors": _either(_list_of(_STRENGTH), _NONE),
    "n_components": _either(_COUNT, _NONE),
    "contamination": _number(0, 0.5, "a number from 0 to 0.5"),
    "code": _either(_one_of(*get_args(CodeName), None), (lambda value: np.ndim(value) == 2, "a matrix")),
    "code_size": _either(_POSITIVE, _NONE),
    "decode": _one_of(*get_args(Decoding), None),
    "n_estimators": _COUNT,
    "k_neighbors": _COUNT,
    "neighbor_search": _one_of(*get_args(NeighborSearch)),
    "positive": _only(False, "linfold does not constrain coefficients"),
    "alpha_per_target": _only(False, "all targets share one penalty"),
    "store_cv_results": _only(False, "penalties are scored by folds, not row by row"),
    "refit": _only(True, "the model is always the optimum on all rows"),
    "covariance_estimator": _only(None, "linfold offers shrinkage instead"),
    "replacement": _only(False, "rows are drawn without replacement"),
    "categorical_encoder": _only(None, "levels are compared as codes"),
    "m_neighbors": _only(10, "the border is found with 10 neighbours"),
    "kind": _only("borderline-1", "new rows lie between rows of one class"),
}


def check_parameters(estimator: Any) -> None:
    """A class's `_choices` lists those of parameters that differ between classes, such as `solver`."""
    choices = getattr(estimator, "_choices", {})
    kind: type = type(estimator)
    for name in _parameter_names(kind):
        value = getattr(estimator, name)
        allows, words = _one_of(*choices[name]) if name in choices else RULES.get(name, (lambda _: True, ""))
        if not allows(value):
            raise InputError(f"The {name!r} parameter of {type(estimator).__name__} is {value!r}: it must be {words}.")


@cache
def _parameter_names(kind: type) -> list[str]:
    """`get_params` would inspect the signature at each fit."""
    return sorted(signature(kind).parameters)


def one_ratio(l1_ratio: Any) -> float:
    if not isinstance(l1_ratio, Real):
        raise InputError(f"The 'l1_ratio' parameter is {l1_ratio!r}: it must be {_SHARE[1]}.")
    return float(l1_ratio)


def seed_of(random_state: Any) -> int:
    if isinstance(random_state, Integral):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31))
