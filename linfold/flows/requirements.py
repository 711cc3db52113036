"""The conditions of `--require`, such as `test_rmse<20`."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence

from linfold.core.selection.metrics import HIGHER_IS_BETTER
from linfold.errors import InputError
from linfold.job import CONDITION

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_ROW_COUNTS = ("rows_read", "rows_train", "rows_test", "rows_dropped")


def _parse(condition: str) -> tuple[str, str, float]:
    found = re.fullmatch(CONDITION, condition)
    assert found is not None  # the job has checked it
    name, comparison, bound = found.groups()
    return f"test_{name}" if name in HIGHER_IS_BETTER else name, comparison, float(bound)


def check_names(conditions: Sequence[str]) -> None:
    for name, _, _ in map(_parse, conditions):
        part, _, metric = name.partition("_")
        if name not in _ROW_COUNTS and not (part in ("train", "cv", "test") and metric in HIGHER_IS_BETTER):
            raise InputError(
                f"--require names {name}, which no run records. Use one of {', '.join(_ROW_COUNTS)}, or train_, cv_ "
                f"or test_ before one of: {', '.join(HIGHER_IS_BETTER)}."
            )


def unmet(conditions: Sequence[str], metrics: Mapping[str, float]) -> Iterator[str]:
    """Why each condition that fails does."""
    for name, comparison, bound in map(_parse, conditions):
        if name not in metrics:
            yield f"--require needs {name}{comparison}{bound:g}, and this run has no {name}."
        elif not _COMPARISONS[comparison](metrics[name], bound):
            yield f"--require needs {name}{comparison}{bound:g}, and it is {metrics[name]:.6g}."
