"""The fitted value and its file: a NumPy .npz archive of plain arrays and one JSON document. No pickle."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

from linfold.core.design.design_info import DesignInfo
from linfold.core.design.encoder import Encoder
from linfold.core.prediction.intervals import Interval, IntervalFor, Uncertainty
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly, Classification, MultiLabel, Regression
from linfold.core.storage.migrations import model_from_version_1
from linfold.core.storage.records import read_record, write_record
from linfold.errors import InputError, LinfoldError

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 2
_RULES = {"regression": Regression, "classification": Classification, "multi-label": MultiLabel, "anomaly": Anomaly}


@dataclass(frozen=True, eq=False)
class Model:
    encoder: Encoder
    predictor: Predictor
    about: dict[str, Any] = field(default_factory=dict)
    """JSON values that describe how the model came to be."""
    uncertainty: Uncertainty | None = None
    interval: Interval | None = None
    """The one that its predictions are to have. It is not saved."""

    def __post_init__(self) -> None:
        """A fit may have added automatic terms."""
        if self.predictor.design.is_smooth:
            object.__setattr__(self, "encoder", self.encoder.changed(terms=self.predictor.design.terms))

    @cached_property
    def design(self) -> DesignInfo:
        """For new rows, in which a column that was complete in training may have gaps too. Those get its mean."""
        design, means = self.encoder.design, self.predictor.feature_mean
        return replace(
            design, fills={name: means[slot] for name, slot in design.plain_slots.items()} | {**design.fills}
        )

    def with_interval(self, level: float | None, around: IntervalFor | None = None) -> Model:
        if level is None:
            if around is not None:
                raise InputError("--interval-for needs a level, such as --interval 0.95.")
            return self
        if self.uncertainty is None:
            why = self.about.get("no_intervals", "it was saved without its covariance. Train it again")
            raise InputError(f"This model gives no intervals, since {why}.")
        return replace(self, interval=Interval(self.uncertainty, level, around or "mean"))

    def stored_table(self) -> pd.DataFrame | None:
        """The coefficients with their errors and tests, if training found any. `attrs` holds the fit's statistics."""
        import pandas as pd

        if (stored := self.about.get("summary")) is None:
            return None
        table = pd.DataFrame(**stored["table"]).rename_axis("term")
        table.attrs = dict(stored["statistics"])
        return table

    def with_table(self, table: pd.DataFrame, statistics: dict[str, float]) -> Model:
        return replace(
            self, about=self.about | {"summary": {"table": table.to_dict("split"), "statistics": statistics}}
        )

    def save(self, path: str | Path) -> None:
        """Replace `path` whole, or not at all."""
        rule = self.predictor.rule
        values = {f"rule.{f.name}": getattr(rule, f.name) for f in fields(rule)}
        values |= {f.name: getattr(self.predictor, f.name) for f in fields(Predictor) if f.name != "design"}
        if self.uncertainty is not None:
            values |= {f"uncertainty.{name}": value for name, value in vars(self.uncertainty).items()}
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
            values = model_from_version_1(values) if values["version"] == 1 else values
            version, encoding, rule, about = map(values.pop, ("version", "encoder", "rule", "about"))
        except OSError as error:
            raise InputError(f"Cannot read the model {path}: {error.strerror}.") from None
        except BadZipFile, KeyError, ValueError, AttributeError:
            raise InputError(f"{path} is not a linfold model, or is damaged: give a file written by --save.") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has model format {version}, which needs a newer linfold.")
        settings, uncertainty = (
            {name.removeprefix(part): values.pop(name) for name in list(values) if name.startswith(part)}
            for part in ("rule.", "uncertainty.")
        )
        encoder = Encoder.model_validate(encoding)
        predictor = Predictor(design=encoder.design, rule=_RULES[rule](**settings), **values)
        return Model(encoder, predictor, about, Uncertainty(**uncertainty) if uncertainty else None)
