"""Terms of one slot: a slope, and the indicator of a missing value."""

from collections.abc import Hashable
from typing import Literal

from linfold.core.design.expression import Expression, columns_in, evaluate, spelled
from linfold.core.design.frame import Frame
from linfold.core.design.terms.term import DenseTerm
from linfold.core.types import Floats

MISSING_LEVEL = "(missing)"


class Number(DenseTerm):
    """Ordered levels and times are read as numbers, so this and every other numeric term takes them too."""

    kind: Literal["number"] = "number"
    of: Expression

    @property
    def name(self) -> str:
        return spelled(self.of)

    @property
    def key(self) -> Hashable:
        return self.kind, self.of

    @property
    def inputs(self) -> tuple[str, ...]:
        return columns_in(self.of)

    def encode(self, frame: Frame, out: Floats) -> None:
        out[:, 0] = evaluate(self.of, frame)


class Missing(DenseTerm):
    kind: Literal["missing"] = "missing"
    of: str

    is_standardized = False

    @property
    def name(self) -> str:
        return f"{self.of}={MISSING_LEVEL}"

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.of,)

    def encode(self, frame: Frame, out: Floats) -> None:
        out[:, 0] = frame.is_missing(self.of)
