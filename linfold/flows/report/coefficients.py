"""The card of a model's coefficients: one vector with its intervals, or several side by side."""

from collections.abc import Iterator

import numpy as np

from linfold.core.inference import Inference
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly, Classification, Regression
from linfold.core.types import Floats, Ints
from linfold.flows.report.chart import BLUE, ORANGE
from linfold.flows.report.markup import Html, ReportTable, card, heat, name, number, part_of, tag

SHOWN_TERMS = 20
SHOWN_PREDICTORS = 12
RATIOS = {"logit": "odds ratio", "log": "rate ratio"}


def predictor_names(predictor: Predictor) -> list[str]:
    """What each coefficient vector predicts: a class, a target or a column of the code."""
    labels, code = predictor.design.classes or predictor.design.targets, predictor.code
    if code is None:
        return list(map(str, labels))

    def named(index: int, column: Ints) -> str:
        sides = [np.flatnonzero(column == sign) for sign in (1, -1)]
        if min(map(len, sides)) > 1 or (max(map(len, sides)) > 1 and not column.all()):
            return f"column {index}"
        return " vs ".join(str(labels[side[0]]) if len(side) == 1 else "rest" for side in sides)

    return [named(index, column) for index, column in enumerate(code.T)]


def ratios(predictor: Predictor) -> tuple[str, Floats] | None:
    """The name of the link's ratio, and its value for the intercept and then each slot, for one coefficient vector.

    A penalty spreads a column's effect over all its levels, so a level's ratio is against the base level, and the
    intercept's is the odds or the rate with every column at its base.
    """
    rule = predictor.rule
    if len(predictor.intercept) > 1 or not isinstance(rule, Classification | Regression) or rule.link not in RATIOS:
        return None
    coef = np.r_[predictor.intercept, predictor.coef[:, 0]]
    for slots, base in zip(
        predictor.design.level_slots, predictor.design.base_slots(predictor.feature_mean), strict=True
    ):
        coef[0] += coef[1 + base]
        coef[1:][slots] -= coef[1 + base]
    with np.errstate(over="ignore"):
        return RATIOS[rule.link], np.exp(coef)


def _with_base_levels(predictor: Predictor, shown: Ints) -> tuple[Ints, list[int]]:
    """The slots, with a column's base level before the first of its others; and those base levels."""
    spans = zip(predictor.design.level_slots, predictor.design.base_slots(predictor.feature_mean), strict=True)
    base_of = {slot: base for span, base in spans for slot in shown.tolist() if span.start <= slot < span.stop}
    slots = dict.fromkeys(listed for slot in shown.tolist() for listed in (base_of.get(slot, slot), slot))
    return np.array(list(slots), np.int64), list(base_of.values())


def coefficient_cards(predictor: Predictor, inference: Inference | None) -> Iterator[Html]:
    if isinstance(predictor.rule, Anomaly):
        return
    slots, deviation = np.flatnonzero(predictor.has_coefficient), np.sqrt(predictor.feature_variance)
    strength = np.abs(predictor.coef).max(axis=1)[slots] * deviation[slots]
    shown = slots[np.argsort(-strength, kind="stable")[:SHOWN_TERMS]]
    caption = "In raw units, ordered by the effect of one standard deviation."
    caption += part_of(len(shown), len(slots), "terms")
    if len(predictor.intercept) == 1:
        yield _vector(predictor, inference, shown, caption)
    else:
        yield _matrix(predictor, shown, caption)


def _vector(predictor: Predictor, inference: Inference | None, shown: Ints, caption: str) -> Html:
    design = predictor.design
    ratio = ratios(predictor)
    shown, bases = _with_base_levels(predictor, shown) if ratio else (shown, [])
    coef = np.r_[predictor.coef[shown, 0], predictor.intercept]
    low, high, p_values = _intervals(predictor, inference, shown)
    effects = np.array([coef, low, high])[:, :-1] * np.sqrt(predictor.feature_variance[shown])
    effects /= np.nanmax(np.abs(effects), initial=0) or 1
    columns: dict[str, list[str]] = {
        "term": [*(name(design.slot_names[slot]) for slot in shown), "(intercept)"],
        "effect of one standard deviation": [*(_effect(*effect) for effect in effects.T), ""],
        "coefficient": list(map(number, coef)),
    }
    if inference is not None:
        columns |= {"95% interval": list(map(_range, low, high)), "p": [number(p, 2) for p in p_values]}
    if ratio:
        title, values = ratio[0], ratio[1][[*(1 + shown), 0]]
        with np.errstate(over="ignore"):
            # Without an intercept, intervals are of each level's own odds or rate, and the values must match them.
            values = values if inference is None else np.exp(coef)
            columns[title] = [number(value, 5) for value in values]
            if inference is not None:
                columns["its interval"] = list(map(_range, np.exp(low), np.exp(high)))
        if bases and (values[:-1][np.isin(shown, bases)] == 1).all():
            caption += " A level's ratio is against the base level of its column, whose ratio is 1."
    if design.classes:
        caption += f" A positive one favours the class {design.classes[design.positive]}."
    table = ReportTable(list(columns), list(zip(*columns.values(), strict=True)))
    return card("Coefficients", caption, table.html("terms"), table.size(6))


def _intervals(predictor: Predictor, inference: Inference | None, shown: Ints) -> Floats:
    """The lower ends, upper ends and p-values of the shown terms, then the intercept. NaN where there are none."""
    found: Floats = np.full((1 + predictor.design.width, 3), np.nan)
    if inference is not None:
        values = inference.table[["ci_low", "ci_high", "p_value"]].to_numpy()
        found[np.r_[len(values) > predictor.has_coefficient.sum(), predictor.has_coefficient]] = values
    return found[[*(1 + shown), 0]].T


def _range(low: float, high: float) -> str:
    return "" if np.isnan(low) else f"{number(low)} to {number(high)}"


def _effect(value: float, low: float, high: float) -> Html:
    """A bar from the middle and a whisker over it, on a scale from −1 to 1."""
    marks = [
        tag("path", d=f"M0 0H{value:.3f}", stroke=BLUE if value > 0 else ORANGE, class_="effect"),
        tag("path", d="M0 -1V1", class_="whisker"),
    ]
    if not np.isnan(low):
        marks.append(tag("path", d=f"M{low:.3f} -.4v.8m0 -.4H{high:.3f}m0 -.4v.8", class_="whisker"))
    return tag("svg", *marks, viewBox="-1.01 -1 2.02 2", preserveAspectRatio="none", class_="strip")


def _matrix(predictor: Predictor, shown: Ints, caption: str) -> Html:
    names, coef = predictor_names(predictor), predictor.coef[shown, :SHOWN_PREDICTORS]
    effects = coef * np.sqrt(predictor.feature_variance[shown, None])
    effects /= np.abs(effects).max(initial=0) or 1
    body = [
        (name(predictor.design.slot_names[slot]), *(heat(number(c, 3), e) for c, e in zip(row, tints, strict=True)))
        for slot, row, tints in zip(shown, coef.tolist(), effects.tolist(), strict=True)
    ]
    body.append((name("(intercept)"), *(heat(number(c, 3), 0) for c in predictor.intercept[:SHOWN_PREDICTORS])))
    table = ReportTable(("", *map(name, names[:SHOWN_PREDICTORS])), body)
    return card(
        "Coefficients", caption + part_of(coef.shape[1], len(names), "columns"), table.html("matrix"), table.size(9)
    )
