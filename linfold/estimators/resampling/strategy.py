"""imbalanced-learn's `sampling_strategy`."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from linfold.core.types import Array, Mask
from linfold.errors import InputError


def rows_wanted(strategy: Any, classes: Array, counts: Array, grow: bool) -> Array:
    """The rows, or the weight, of each class after over-sampling (`grow`) or under-sampling."""
    if len(classes) < 2:
        raise InputError(f"The target y needs more than 1 class to be resampled, and has {len(classes)} class.")
    wanted, chosen = counts.copy(), targeted(strategy, classes, counts, grow)
    if isinstance(strategy, dict):
        wanted[chosen] = [strategy[label] for label in classes[chosen]]
    elif isinstance(strategy, str):
        wanted[chosen] = counts.max() if grow else counts.min()
    else:
        goal = counts.max() * strategy if grow else counts.min() / strategy
        # Rows are rounded down as imbalanced-learn does, but 0.29 × 100 is 29.
        wanted[chosen] = goal if counts.dtype.kind == "f" else int(round(goal, 6))
    for index in np.flatnonzero(wanted < counts if grow else wanted > counts)[:1]:
        raise InputError(
            f"sampling_strategy asks for {wanted[index]} rows of class {classes.tolist()[index]!r}, which has "
            f"{counts[index]}: {'over-sampling only adds' if grow else 'under-sampling only removes'} rows."
        )
    return wanted


def targeted(strategy: Any, classes: Array, counts: Array, grow: bool) -> Mask:
    """Which classes the strategy names."""
    is_most, is_least = (np.arange(len(counts)) == index for index in (counts.argmax(), counts.argmin()))
    named = {"auto": ~is_most if grow else ~is_least, "not majority": ~is_most, "not minority": ~is_least}
    named |= {"all": is_most | ~is_most} | ({"minority": is_least} if grow else {"majority": is_most})
    if isinstance(strategy, str) and strategy in named:
        return named[strategy]  # type: ignore[no-any-return]
    if isinstance(strategy, Real) and 0 < float(strategy) <= 1 and len(classes) == 2:
        return named["auto"]  # type: ignore[no-any-return]
    if isinstance(strategy, dict) and all(isinstance(count, Integral) and count >= 0 for count in strategy.values()):  # type: ignore[operator]
        if unknown := strategy.keys() - set(classes):
            raise InputError(f"sampling_strategy names the class {unknown.pop()!r}, which y does not have.")
        return np.array([label in strategy for label in classes])
    raise InputError(
        f"sampling_strategy is {strategy!r}: give one of {', '.join(map(repr, named))}, a dict of row counts or, "
        "for two classes, a ratio above 0 and up to 1."
    )
