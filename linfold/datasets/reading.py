"""`linfold.read`: files and the roles of their columns, as one value that estimators take."""

import os
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, get_args

from linfold.core.design.encoder import MissingRule, ReadOptions
from linfold.datasets.io.selection import Selection
from linfold.datasets.io.table import Table, open_table
from linfold.datasets.schema.roles import Roles
from linfold.errors import InputError
from linfold.keywords import Keywords
from linfold.wording import listed

_LISTS = ("target", "features", "drop", "categorical", "cluster", "columns", "na_values")
_LEAST = {"degree": 1, "min_level_count": 1, "max_levels": 1, "skip_rows": 0}
_CHOICES = {"missing": get_args(MissingRule), "decimal": (".", ",")}


@dataclass(frozen=True)
class Reading:
    table: Table
    roles: Roles

    def __repr__(self) -> str:
        sources, columns = len(self.table.sources), len(self.table.columns)
        return f"<linfold.read: {sources} sources, {columns} columns, target {list(self.roles.target)}>"


def read(
    data: Any,
    target: str | list[str] | None = None,
    *,
    target_file: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Reading:
    """Open files, folders, globs, URLs, a table or a frame for `fit` and `predict`. Only headers are read now.

    The options are those of a job's data: `formula`, `terms`, `base`, `features`, `drop`,
    `categorical`, `ordinal`, `hash`, `cluster`, `min_level_count`,
    `max_levels`, `weight`, `offset`, `exposure`, `missing`, `degree`, `columns`, `delimiter`, `decimal`,
    `quote`, `encoding`, `skip_rows`, `sheet`, `na_values`, `where`, `table` and `query`.
    """
    paths = [*(data if isinstance(data, list | tuple) else [data]), target_file]
    with Keywords(paths=[os.fspath(path) for path in paths if isinstance(path, str | os.PathLike)]).in_errors():
        return _read(data, target_file, {"target": target, **options})


def _read(data: Any, target_file: str | os.PathLike[str] | None, options: dict[str, Any]) -> Reading:
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() & _LISTS:
        given[name] = tuple(map(str, [given[name]] if isinstance(given[name], str | int | float) else given[name]))
    for name, value in given.items():
        _check(name, value)
    text = ReadOptions(**{name: given.pop(name) for name in given.keys() & ReadOptions.model_fields})
    selection = Selection(**{key.name: given.pop(key.name, None) for key in fields(Selection)})
    if unknown := given.keys() - {field.name for field in fields(Roles)}:
        raise TypeError(f"read() got an unexpected keyword argument {min(unknown)!r}")
    roles = Roles(**given)
    table = open_table(data, text, roles.target, target_file, roles.named_features, selection=selection)
    roles = replace(roles, target=roles.target or table.target)
    table.require(roles.reserved)
    return Reading(table, roles)


def _check(name: str, value: Any) -> None:
    if name in _LEAST and not (isinstance(value, Real) and float(value).is_integer() and float(value) >= _LEAST[name]):
        raise InputError(f"{name} cannot be {value!r}. Give a whole number from {_LEAST[name]}.")
    if name in _CHOICES and value not in _CHOICES[name]:
        raise InputError(f"{name} cannot be {value!r}. Give one of {listed(_CHOICES[name])}.")
    if name in ("delimiter", "quote", "encoding", "sheet", "where", "table", "query") and not isinstance(value, str):
        raise InputError(f"{name} cannot be {value!r}. Give text.")
