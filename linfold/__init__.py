"""Exact linear models on data of any size."""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

# Names load on first use, so that `linfold --help` is quick and estimators never import Prefect or MLflow.
# The stub that editors and type checkers read is the one list of them.
_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_text())
_HOMES = {name.name: line.module for line in _STUB.body if isinstance(line, ast.ImportFrom) for name in line.names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'linfold' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
