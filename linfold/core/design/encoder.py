"""All that a model knows about its data: how to read the columns, and which terms to compute from them."""

from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Literal

from pydantic import Field

from linfold.core.design.design_info import DesignInfo
from linfold.core.design.expression import Expression, columns_in
from linfold.core.design.terms import AnyTerm, SparseColumns
from linfold.core.design.value import Value
from linfold.core.types import Label

MissingRule = Literal["impute", "drop", "error"]
TargetKind = Literal["text", "boolean", "integer", "float"]


class ReadOptions(Value):
    """How to read text that has no header or is ambiguous. What is None is taken from each file."""

    columns: tuple[str, ...] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    quote: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    sheet: str | None = None
    na_values: tuple[str, ...] | None = None


class Dialect(Value):
    """How the training text was written. It settles what a new file leaves open. What is None was not shown."""

    delimiter: str | None = None
    quote: str | None = None
    encoding: str | None = None
    """A legacy one, which a few accents are too little to detect."""
    decimal: str | None = None
    grouped: bool = False


class NumberColumn(Value):
    name: str
    order: tuple[str, ...] = ()
    """Ordered levels, which count as 0, 1, 2, ..."""
    is_time: bool = False
    """Dates and times count as days since 1970."""


class LevelColumn(Value):
    name: str
    is_numeric: bool = False
    """Values match as numbers, so that 7, 7.0 and 007 are one level."""
    is_time: bool = False
    """Values match as dates and times, whatever their precision."""
    is_literal: bool = False
    """NA and the like are values, as they are in a format that has nulls of its own."""
    literals: tuple[str, ...] = ()
    """Those of them that are values in text too, since blanks stood beside them or training had them as levels."""
    is_counted: bool = True
    """False where it may have any number of values, so that a profile does not list them."""


class TargetColumn(Value):
    name: str
    kind: TargetKind = "float"
    labels: tuple[Label, ...] = ()
    """The sorted classes of a lone target; the labels for 0 and 1 of one among several; none for numbers."""
    is_literal: bool = False
    literals: tuple[str, ...] = ()


class Encoder(Value):
    numbers: tuple[NumberColumn, ...] = ()
    categorical: tuple[LevelColumn, ...] = ()
    expressions: dict[str, Expression] = Field(default_factory=dict)
    """For each feature, target or offset that is not a column of the data, how it is computed from the operands."""
    operands: tuple[NumberColumn, ...] = ()
    text_operands: tuple[LevelColumn, ...] = ()
    has_intercept: bool = True
    terms: tuple[AnyTerm, ...] = ()
    """Empty until they have been learned from the training rows."""
    fills: dict[str, float] = Field(default_factory=dict)
    """The training mean of each numeric column that had missing values."""
    missing: MissingRule = "impute"
    targets: tuple[TargetColumn, ...] = ()
    positive: int = 1
    weight: str | None = None
    offset: str | None = None
    exposure: str | None = None
    options: ReadOptions = ReadOptions()
    dialect: Dialect = Dialect()
    units: dict[str, str] = Field(default_factory=dict)
    """By column, the sign or unit that its numbers were written with."""

    @staticmethod
    def plain(design: DesignInfo) -> Encoder:
        """For arrays, whose columns are the design's already."""
        kinds: dict[type, TargetKind] = {str: "text", bool: "boolean", int: "integer"}
        kind = kinds.get(type(design.classes[0]), "float") if design.classes else "float"
        return Encoder(
            numbers=tuple(NumberColumn(name=name) for name in design.dense),
            categorical=tuple(LevelColumn(name=term.name) for term in design.categorical),
            terms=design.terms,
            targets=tuple(TargetColumn(name=n, kind=kind, labels=design.classes) for n in design.targets),
            positive=design.positive,
        )

    @property
    def features(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*(c.name for c in self.numbers), *(c.name for c in self.categorical)]))

    def without_counts(self, names: Collection[str]) -> Encoder:
        columns = [column.changed(is_counted=False) if column.name in names else column for column in self.categorical]
        return self.changed(categorical=columns) if names else self

    def raw(self, names: Iterable[str]) -> tuple[str, ...]:
        """The columns of the data that these are, or are computed from."""
        return tuple(dict.fromkeys(raw for name in names for raw in columns_in(self.expressions.get(name, name))))

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that a prediction needs."""
        return self.raw([*self.features, *filter(None, (self.offset, self.exposure))])

    @property
    def is_multilabel(self) -> bool:
        return len(self.targets) > 1 and bool(self.targets[0].labels)

    @property
    def sparse(self) -> SparseColumns | None:
        """The term of a model that takes sparse rows."""
        return next((term for term in self.terms[-1:] if isinstance(term, SparseColumns)), None)

    @cached_property
    def design(self) -> DesignInfo:
        return DesignInfo(
            self.terms,
            self.fills,
            targets=tuple(target.name for target in self.targets),
            classes=self.targets[0].labels if len(self.targets) == 1 else (),
            positive=self.positive,
            weight=self.weight or DesignInfo.weight,
            offset=self.offset or self.exposure or DesignInfo.offset,
            has_intercept=self.has_intercept,
            label_pairs=tuple(target.labels for target in self.targets if self.is_multilabel),
        )
