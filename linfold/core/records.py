"""How linfold stores things: a NumPy .npz archive of plain arrays, with all else in one JSON document."""

import json
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

Record = dict[str, Any]
"""Arrays and JSON values, by name."""


def write_record(path: Path, record: Record) -> None:
    """Replace `path` whole, or not at all."""
    arrays: Record = {name: value for name, value in record.items() if isinstance(value, np.ndarray)}
    document = {name: value for name, value in record.items() if name not in arrays}
    arrays["document"] = np.frombuffer(json.dumps(document, sort_keys=True).encode(), np.uint8)
    partial = path.with_name(f".{path.name}.{uuid4().hex}")
    try:
        with partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_record(path: Path) -> Record:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        arrays = dict(archive)
    return {**json.loads(arrays.pop("document").tobytes()), **arrays}
