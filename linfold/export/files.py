"""Writes a model in the format that a file's name asks for."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from linfold.core.prediction.model import Model
from linfold.datasets.io.writers import replacing
from linfold.errors import InputError
from linfold.export.graph import Graph
from linfold.export.rating_table import to_rating_table


def export(
    model: Model, out: str | Path, dialect: str | None = None, table: str | None = None, keep: Sequence[str] = ()
) -> None:
    """`out` is replaced whole, or not at all."""
    suffix = Path(out).suffix.lower()
    if suffix not in (".sql", ".onnx", ".csv"):
        raise InputError(f"Cannot tell the format of {out}. End its name with .sql, .onnx or .csv.")
    if suffix != ".sql" and (dialect or table or keep):
        raise InputError("--dialect, --from and --keep apply only to SQL. Leave them out.")
    if suffix == ".sql":
        from linfold.export.sql import to_sql

        content = to_sql(Graph.of(model), dialect or "duckdb", "data" if table is None else table, keep).encode()
    elif suffix == ".csv":
        content = to_rating_table(model)
    elif find_spec("onnx") is None:
        raise InputError("Writing ONNX needs the onnx package: pip install 'linfold[onnx]'.")
    else:
        from linfold.export.onnx import to_onnx

        content = to_onnx(Graph.of(model))
    with replacing(out) as file:
        file.write(content)
