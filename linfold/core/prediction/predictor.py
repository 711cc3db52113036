"""Coefficients and a decision rule: the one prediction path."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from linfold.core.block import Block
from linfold.core.data.checks import check_features, refuse
from linfold.core.design.design_info import DesignInfo
from linfold.core.linalg.tile import tiles
from linfold.core.prediction.rules import Anomaly, Classification, MultiLabel, Prediction, Regression, Rule
from linfold.core.types import Floats, Ints, Mask

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Predictor:
    design: DesignInfo
    coef: Floats
    """(width, predictors), in raw units."""
    intercept: Floats
    rule: Rule
    has_coefficient: Mask
    """The slots that have a coefficient of their own: not reference levels, nor levels absent from training."""
    feature_mean: Floats
    feature_variance: Floats
    projection: Floats | None = None
    """(1 + width, coordinates): LDA's discriminant directions, after a row of offsets."""
    is_rate: bool = False
    """The rule gives a rate, which exposure multiplies. In model format 1 its logarithm was an offset instead."""
    ignored: Sequence[str] = ()
    """Of "offset" and "exposure", those that rows may carry only for other models."""
    freedom: Mapping[str, float] | None = None
    """Each smooth term's effective degrees of freedom over all the predictors, where they are known."""

    @property
    def code(self) -> Ints | None:
        """The code matrix of a fan-out model."""
        return self.rule.code if isinstance(self.rule, Classification) and not self.rule.is_binary else None

    @property
    def has_probabilities(self) -> bool:
        return isinstance(self.rule, MultiLabel) or (isinstance(self.rule, Classification) and bool(self.rule.link))

    @property
    def predictor_names(self) -> list[str]:
        """What each coefficient vector predicts: a class, a target or a column of the code."""
        if isinstance(self.rule, Anomaly):
            return [f"coordinate {index}" for index in range(len(self.intercept))]
        labels, code = self.design.classes or self.design.targets, self.code
        if code is None:
            return list(map(str, labels))

        def named(index: int, column: Ints) -> str:
            sides = [np.flatnonzero(column == sign) for sign in (1, -1)]
            if min(map(len, sides)) > 1 or (max(map(len, sides)) > 1 and not column.all()):
                return f"column {index}"
            return " vs ".join(str(labels[side[0]]) if len(side) == 1 else "rest" for side in sides)

        return [named(index, column) for index, column in enumerate(code.T)]

    @property
    def is_listed(self) -> Mask:
        """The slots that have a row in a table of coefficients. A smooth term has one, and a fixed effect none."""
        return self.has_coefficient & ~self.design.is_in_smooth & ~self.design.is_fixed_effect

    @property
    def smooth_terms(self) -> dict[str, float | None]:
        """With their effective degrees of freedom."""
        return {name: (self.freedom or {}).get(name) for name in self.design.smooth_names.values()}

    @property
    def bases(self) -> list[tuple[slice, int]]:
        """The slots of each column of levels that are not shrunk, and that of its base level."""
        design = self.design
        spans = zip(design.level_slots, design.base_slots(self.feature_mean), strict=True)
        return [(slots, base) for slots, base in spans if not design.is_in_smooth[base]]

    def against_bases(self) -> Predictor:
        """The same predictions, with the effect of each base level moved to the intercept."""
        coef, intercept = self.coef.copy(), self.intercept.copy()
        for slots, base in self.bases:
            intercept += self.coef[base]
            coef[slots] -= self.coef[base]
        return replace(self, coef=coef, intercept=intercept)

    def table(self) -> pd.DataFrame:
        """The coefficients by term, with a column for each predictor. Smooth terms come last, with only an `edf`."""
        import pandas as pd

        slots, names = np.flatnonzero(self.is_listed), self.design.slot_names
        columns = self.predictor_names if len(self.intercept) > 1 else ["coef"]
        values = np.vstack([self.intercept, self.coef[slots]])
        return self.with_smooth_terms(pd.DataFrame(values, ["intercept", *(names[slot] for slot in slots)], columns))

    def with_smooth_terms(self, table: pd.DataFrame) -> pd.DataFrame:
        import pandas as pd

        smooths = pd.DataFrame({"edf": pd.Series(self.smooth_terms, dtype=float)})
        return (pd.concat([table, smooths]) if len(smooths) else table).rename_axis("term")

    def named_coefficients(self) -> tuple[float, dict[str, float]] | None:
        """The intercept and the slopes by term, where there is one coefficient vector."""
        if len(self.intercept) != 1 or not isinstance(self.rule, Classification | Regression):
            return None
        slopes: dict[str, float] = {}
        for slot in np.flatnonzero(self.has_coefficient):
            name = self.design.slot_names[slot]
            while name in slopes:  # a column may be called as a level or a product is
                name += "_"
            slopes[name] = float(self.coef[slot, 0])
        return float(self.intercept[0]), slopes

    def predict(self, block: Block, probabilities: bool = True) -> Prediction:
        pieces = [self.rule.apply(predictors, probabilities) for predictors in self.linear(block)]
        prediction = pieces[0] if len(pieces) == 1 else _joined(pieces)
        if self.is_rate and block.exposure is not None:
            return Prediction(prediction.value * block.exposure[:, None])
        return prediction

    def offset(self, block: Block) -> Floats | None:
        offset = None if "offset" in self.ignored else block.offset
        if offset is not None:
            refuse(block, self.design.offset, offset, ~np.isfinite(offset), "offsets must be finite")
        if block.exposure is None or self.is_rate or "exposure" in self.ignored:
            return offset
        return np.log(block.exposure) + (0 if offset is None else offset)

    def exposure(self, block: Block) -> Floats:
        """What each row's prediction is proportional to. With a log link, an offset is an exposure too."""
        exposure = block.exposure if self.is_rate and block.exposure is not None else np.ones(len(block))
        is_log = isinstance(self.rule, Regression) and self.rule.link == "log"
        return exposure * np.exp(offset) if is_log and (offset := self.offset(block)) is not None else exposure

    def linear(self, block: Block) -> Iterator[Floats]:
        """The linear predictors, offset included, a tile of rows at a time."""
        return self._products(block, self.coef, self.intercept, self.offset(block))

    def project(self, block: Block) -> Floats:
        assert self.projection is not None
        return np.concatenate(list(self._products(block, self.projection[1:], self.projection[0], None)))

    def _products(self, block: Block, coef: Floats, intercept: Floats, offset: Floats | None) -> Iterator[Floats]:
        if not len(block):
            yield np.empty((0, len(intercept)))
        block, coef = self.design.completed(block), np.ascontiguousarray(coef)
        for tile in tiles(block, self.design, np.arange(len(block)), outputs=len(intercept)):
            with np.errstate(over="ignore", invalid="ignore"):
                product = tile.times(coef)
            check_features(block, self.design, product[:, :1])
            product += intercept
            if offset is not None:
                product += offset[tile.rows, None]
            yield product


def _joined(pieces: list[Prediction]) -> Prediction:
    fields = zip(*pieces, strict=True)
    return Prediction(*(None if field[0] is None else np.concatenate(field) for field in fields))  # type: ignore[arg-type]
