"""The fitted value and its file: a NumPy .npz archive of plain arrays and one JSON document. No pickle."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from linfold.core.model.encoder import Encoder
from linfold.core.model.predictor import Predictor
from linfold.core.model.rules import Anomaly, Classification, MultiLabel, Regression
from linfold.core.records import read_record, write_record
from linfold.errors import InputError, LinfoldError

FORMAT_VERSION = 2
_RULES = {"regression": Regression, "classification": Classification, "multi-label": MultiLabel, "anomaly": Anomaly}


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
        values |= {f.name: getattr(self.predictor, f.name) for f in fields(Predictor) if f.name != "layout"}
        record = {
            **values,
            "version": FORMAT_VERSION,
            "encoder": self.encoder.model_dump(mode="json"),
            "rule": next(name for name, kind in _RULES.items() if isinstance(rule, kind)),
            "about": self.about,
        }
        try:
            write_record(Path(path), record)
        except OSError as error:
            raise LinfoldError(f"Cannot write the model to {path}: {error.strerror}.") from None

    @staticmethod
    def load(path: str | Path) -> Model:
        try:
            values = read_record(Path(path))
            version, encoding, rule, about = map(values.pop, ("version", "encoder", "rule", "about"))
        except OSError as error:
            raise InputError(f"Cannot read the model {path}: {error.strerror}.") from None
        except (BadZipFile, KeyError, ValueError, AttributeError):
            raise InputError(f"{path} is not a linfold model, or is damaged: give a file written by --save.") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has model format {version}, which needs a newer linfold.")
        settings = {name.removeprefix("rule."): values.pop(name) for name in list(values) if name.startswith("rule.")}
        encoder = Encoder.model_validate(encoding if version > 1 else _from_version_1(encoding))
        predictor = Predictor(layout=encoder.layout, rule=_RULES[rule](**settings), **values)
        return Model(encoder, predictor, about)


def _from_version_1(encoding: dict[str, Any]) -> dict[str, Any]:
    """It knew of the training text only what the options said, and took NA for a value wherever its training did."""
    given = {name: encoding["options"][name] for name in ("delimiter", "encoding", "decimal")}
    markers = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "?", "#N/A", "<NA>", "\\N")
    levels = [column | {"literals": markers if column["is_literal"] else ()} for column in encoding["categorical"]]
    return encoding | {"dialect": given | {"grouped": given["decimal"] is not None}, "categorical": levels}
