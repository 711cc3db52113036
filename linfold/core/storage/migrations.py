"""Turns what release 0.1.0 stored, which is version 1 of every format, into today's. Nothing else knows those forms."""

import json
from typing import Any

import numpy as np

from linfold.core.design.encoder import Encoder
from linfold.core.storage.records import Record

_NA_SPELLINGS = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "?", "#N/A", "<NA>", "\\N")


def model_from_version_1(record: Record) -> Record:
    return {"encoder": _encoder(record.pop("encoder")), "has_coefficient": record.pop("terms"), **record}


def _encoder(stored: dict[str, Any]) -> Encoder:
    """Its columns held their own levels and fills, and it knew of the training text only what the options said."""
    old = dict(stored)
    numbers, levels = ([dict(column) for column in old.get(kind, ())] for kind in ("numbers", "categorical"))
    names, degree, sparse = [column["name"] for column in numbers], old.pop("degree", 1), old.pop("sparse", 0)
    terms: list[dict[str, Any]] = [{"kind": "number", "of": name} for name in names]
    terms += [{"kind": "polynomial", "of": names, "degree": degree}] * (degree > 1)
    terms += [{"kind": "missing", "of": column["name"]} for column in numbers if column.pop("indicator", False)]
    for column in levels:
        learned = {name: column.pop(name, ()) for name in ("levels", "pooled")}
        terms.append({"kind": "levels", "of": column["name"], "is_numeric": column.get("is_numeric", False), **learned})
        column["literals"] = _NA_SPELLINGS if column.get("is_literal") else ()
    terms += [{"kind": "sparse", "count": sparse, "start": old.pop("sparse_start", 0)}][: bool(sparse)]
    fills = {column["name"]: fill for column in numbers if (fill := column.pop("fill", None)) is not None}
    dialect = {name: old.get("options", {}).get(name) for name in ("delimiter", "encoding", "decimal")}
    dialect["grouped"] = dialect["decimal"] is not None
    new = {"numbers": numbers, "categorical": levels, "terms": terms, "fills": fills, "dialect": dialect}
    return Encoder.model_validate(old | new)


def summary_from_version_1(kind: str, record: Record) -> Record:
    """A profile lacked some counts, and moments the number of their rows."""
    if kind == "profile":
        return record | {"sparse_indices": None, "distinct": (), "markers": (), "headers": 0}
    if kind == "profile training rows":
        return record | {"histograms": {}}
    if "encoder" in record:
        record["design"] = _encoder(json.loads(record["encoder"])).design.as_json()
    return record | ({"row_sums": np.full((len(record["groups"]), 2), np.nan)} if kind == "moments" else {})


def row_hashes_from_version_1(record: Record) -> Record:
    """It kept the lowest 2²⁰, of values by their position. A hash cannot be undone, so new rows are hashed alike."""
    hashes = record["hashes"]
    return {"hashes": hashes, "limit": hashes[-1] if len(hashes) == 1 << 20 else 2**64 - 1, "by_position": True}


def delivery_from_version_1(document: Record) -> Record:
    """It had no child runs, and knew neither its flow run nor the conditions and files of its promotion."""
    return {"flow_run_id": None, "children": [], "unmet": [], "files": None} | document
