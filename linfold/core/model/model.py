"""The fitted value and its file: a NumPy .npz archive of plain arrays and one JSON document. No pickle."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any
from uuid import uuid4
from zipfile import BadZipFile

import numpy as np

from linfold.core.model.encoder import Encoder
from linfold.core.model.predictor import Predictor
from linfold.core.model.rules import Anomaly, Classification, MultiLabel, Regression
from linfold.errors import InputError, LinfoldError

FORMAT_VERSION = 1
_RULES = {
    "regression": Regression,
    "classification": Classification,
    "multi-label": MultiLabel,
    "anomaly": Anomaly,
}


@dataclass(frozen=True, eq=False)
class Model:
    encoder: Encoder
    predictor: Predictor
    about: dict[str, Any] = field(default_factory=dict)
    """JSON values that describe how the model came to be."""

    def save(self, path: str | Path) -> None:
        """Replace `path` whole, or not at all."""
        rule = self.predictor.rule
        values = {f"rule.{f.name}": getattr(rule, f.name) for f in fields(rule)}
        values |= {f.name: getattr(self.predictor, f.name) for f in fields(Predictor)}
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        document = {
            "version": FORMAT_VERSION,
            "encoder": self.encoder.model_dump(mode="json"),
            "rule": next(name for name, kind in _RULES.items() if isinstance(rule, kind)),
            "values": {name: values[name] for name in values.keys() - arrays.keys() - {"layout", "rule"}},
            "about": self.about,
        }
        arrays["document"] = np.frombuffer(json.dumps(document, sort_keys=True).encode(), np.uint8)
        partial = Path(path).with_name(f".{Path(path).name}.{uuid4().hex}")
        try:
            with partial.open("wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
            partial.replace(path)
        except OSError as error:
            raise LinfoldError(f"Cannot write the model to {path}: {error.strerror}.") from None
        finally:
            partial.unlink(missing_ok=True)

    @staticmethod
    def load(path: str | Path) -> Model:
        try:
            with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                values = dict(archive)
            document = json.loads(values.pop("document").tobytes())
        except OSError as error:
            raise InputError(f"Cannot read the model {path}: {error.strerror}.") from None
        except (BadZipFile, KeyError, ValueError, AttributeError):
            raise InputError(f"{path} is not a linfold model, or is damaged: give a file written by --save.") from None
        if document["version"] > FORMAT_VERSION:
            raise InputError(f"{path} has model format {document['version']}, which needs a newer linfold.")
        values |= document["values"]
        settings = {name.removeprefix("rule."): values.pop(name) for name in list(values) if name.startswith("rule.")}
        encoder = Encoder.model_validate(document["encoder"])
        predictor = Predictor(layout=encoder.layout, rule=_RULES[document["rule"]](**settings), **values)
        return Model(encoder, predictor, document["about"])
