"""The kinds of term. A new one is a file here, and a member of `AnyTerm`."""

from typing import Annotated

from pydantic import Field

from linfold.core.design.terms.hashed import Hashed
from linfold.core.design.terms.interaction import Interaction
from linfold.core.design.terms.levels import POOLED_LEVEL, Levels
from linfold.core.design.terms.number import MISSING_LEVEL, Missing, Number
from linfold.core.design.terms.polynomial import Polynomial
from linfold.core.design.terms.sparse import SparseColumns
from linfold.core.design.terms.spline import Spline

AnyTerm = Annotated[
    Number | Polynomial | Missing | Levels | Hashed | Spline | Interaction | SparseColumns, Field(discriminator="kind")
]

__all__ = [
    "MISSING_LEVEL",
    "POOLED_LEVEL",
    "AnyTerm",
    "Hashed",
    "Interaction",
    "Levels",
    "Missing",
    "Number",
    "Polynomial",
    "SparseColumns",
    "Spline",
]
