"""How a model turns raw columns into the columns of its layout. Everything here comes from training rows."""

from __future__ import annotations

from collections import Counter
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from linfold.core.layout import Categorical, Layout
from linfold.core.types import Label

Missing = Literal["impute", "drop", "error"]
TargetKind = Literal["text", "boolean", "integer", "float"]

MISSING_LEVEL = "(missing)"
POOLED_LEVEL = "(other)"


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def changed(self, **changes: object) -> Self:
        """Unlike `model_copy`, this leaves cached properties behind."""
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | changes)


class ReadOptions(_Value):
    """How to read text that has no header or is ambiguous. What is None is taken from each file."""

    columns: tuple[str, ...] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    quote: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    sheet: str | None = None
    na_values: tuple[str, ...] | None = None


class Dialect(_Value):
    """How the training text was written. It settles what a new file leaves open. What is None was not shown."""

    delimiter: str | None = None
    quote: str | None = None
    encoding: str | None = None
    """A legacy one, which a few accents are too little to detect."""
    decimal: str | None = None
    grouped: bool = False


class NumberColumn(_Value):
    name: str
    fill: float | None = None
    """The training mean, where training rows had missing values."""
    indicator: bool = False
    order: tuple[str, ...] = ()
    """Ordered levels, which count as 0, 1, 2, ..."""
    is_time: bool = False
    """Dates and times count as days since 1970."""


class LevelColumn(_Value):
    name: str
    levels: tuple[str, ...] = ()
    pooled: tuple[str, ...] = ()
    """Rare values that share `POOLED_LEVEL`."""
    is_numeric: bool = False
    """Values match as numbers, so that 7, 7.0 and 007 are one level."""
    is_time: bool = False
    """Values match as dates and times, whatever their precision."""
    is_literal: bool = False
    """NA and the like are values, as they are in a format that has nulls of its own."""
    literals: tuple[str, ...] = ()
    """Those of them that are values all the same, since blanks stood beside them."""


class TargetColumn(_Value):
    name: str
    kind: TargetKind = "float"
    labels: tuple[Label, ...] = ()
    """The sorted classes of a lone target; the labels for 0 and 1 of one among several; none for numbers."""
    is_literal: bool = False
    literals: tuple[str, ...] = ()


class Encoder(_Value):
    numbers: tuple[NumberColumn, ...] = ()
    categorical: tuple[LevelColumn, ...] = ()
    sparse: int = 0
    sparse_start: int = 0
    """The index that the source gives to the first sparse column."""
    sparse_numbers: tuple[int, ...] = ()
    """The sparse columns in use, counted from that index, where they are few among many."""
    degree: int = 1
    missing: Missing = "impute"
    targets: tuple[TargetColumn, ...] = ()
    positive: int = 1
    weight: str | None = None
    offset: str | None = None
    exposure: str | None = None
    options: ReadOptions = ReadOptions()
    dialect: Dialect = Dialect()
    units: dict[str, str] = {}
    """By column, the sign or unit that its numbers were written with."""

    @staticmethod
    def plain(layout: Layout) -> Encoder:
        """For arrays, whose columns are the layout's already."""
        kinds: dict[type, TargetKind] = {str: "text", bool: "boolean", int: "integer"}
        kind = kinds.get(type(layout.classes[0]), "float") if layout.classes else "float"
        return Encoder(
            numbers=tuple(NumberColumn(name=name) for name in layout.dense),
            categorical=tuple(LevelColumn(name=c.name, levels=c.levels) for c in layout.categorical),
            sparse=layout.sparse,
            targets=tuple(TargetColumn(name=n, kind=kind, labels=layout.classes) for n in layout.targets),
            positive=layout.positive,
        )

    @property
    def features(self) -> tuple[str, ...]:
        return (*(c.name for c in self.numbers), *(c.name for c in self.categorical))

    @property
    def inputs(self) -> tuple[str, ...]:
        """The columns that a prediction needs."""
        return (*self.features, *filter(None, (self.offset, self.exposure)))

    @property
    def is_multilabel(self) -> bool:
        return len(self.targets) > 1 and bool(self.targets[0].labels)

    @cached_property
    def products(self) -> tuple[tuple[tuple[int, int], ...], ...]:
        """The polynomial terms past the linear ones, each as (numeric column, power) pairs."""
        columns, degrees = range(len(self.numbers)), range(2, self.degree + 1)
        terms = (term for degree in degrees for term in combinations_with_replacement(columns, degree))
        return tuple(tuple(Counter(term).items()) for term in terms)

    @cached_property
    def layout(self) -> Layout:
        """Dense columns are the numbers, then their products, then the indicators of missing values."""
        names = [column.name for column in self.numbers]
        products = [
            "*".join(names[index] + (f"^{power}" if power > 1 else "") for index, power in term)
            for term in self.products
        ]
        indicators = [f"{column.name}={MISSING_LEVEL}" for column in self.numbers if column.indicator]
        return Layout(
            dense=(*names, *products, *indicators),
            indicators=len(indicators),
            categorical=tuple(Categorical(column.name, column.levels) for column in self.categorical),
            sparse=self.sparse,
            sparse_numbers=self.sparse_numbers,
            targets=tuple(target.name for target in self.targets),
            classes=self.targets[0].labels if len(self.targets) == 1 else (),
            positive=self.positive,
            weight=self.weight or Layout.weight,
            offset=self.offset or self.exposure or Layout.offset,
        )
