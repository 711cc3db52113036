"""How linfold stores things: a NumPy .npz archive of plain arrays, with all else in one JSON document."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

Record = dict[str, Any]
"""Arrays and JSON values, by name."""


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """The name of a file that takes the place of `path`, or of what it links to, once the block has succeeded."""
    final = path.resolve()
    unfinished = final.with_name(f".{final.name}.{uuid4().hex}")
    try:
        yield unfinished
        unfinished.replace(final)
    finally:
        unfinished.unlink(missing_ok=True)


def write_record(path: Path, record: Record) -> None:
    """Replace `path` whole, or not at all."""
    arrays: Record = {name: value for name, value in record.items() if isinstance(value, np.ndarray)}
    document = {name: value for name, value in record.items() if name not in arrays}
    arrays["document"] = np.frombuffer(json.dumps(document, sort_keys=True).encode(), np.uint8)
    with atomic_write(path) as unfinished, unfinished.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_record(path: Path) -> Record:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        arrays = dict(archive)
    return {**json.loads(arrays.pop("document").tobytes()), **arrays}
