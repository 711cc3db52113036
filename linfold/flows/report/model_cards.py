"""The cards on a model itself: its coefficients, and the classes, passes, penalty and code of its fit."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from markupsafe import Markup

from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly, Classification, Regression
from linfold.core.selection.metrics import ClassScores, Scores
from linfold.core.training import Fit, Path
from linfold.core.types import Array, Floats, Ints
from linfold.flows.report.chart import BLUE, GREY, ORANGE, PALETTE, Axis, Chart, colour
from linfold.flows.report.markup import TALL_ROWS, ReportTable, bar, card, heat, name, number, part_of, tag
from linfold.flows.report.row_cards import PARTS

SHOWN_TERMS = 20
SHOWN_PREDICTORS = 12
RATIOS = {"logit": "odds ratio", "log": "rate ratio"}
SHOWN_CLASSES = 12
_TESTS = ["ci_low", "ci_high", "p_value"]
SHOWN_PATHS = 40
CODE_WORDS, CODE_COLUMNS, NARROW_CODE = 40, 400, 30


def ratio_name(predictor: Predictor) -> str | None:
    """What the exponential of an effect is called, where there is one coefficient vector."""
    rule = predictor.rule
    has_link = len(predictor.intercept) == 1 and isinstance(rule, Classification | Regression)
    return RATIOS.get(str(rule.link)) if has_link else None  # type: ignore[union-attr]


def ratios(predictor: Predictor) -> tuple[str, Floats] | None:
    """The name of the link's ratio, and its value for the intercept and then each slot, for one coefficient vector.

    A penalty spreads a column's effect over all its levels, so a level's ratio is against the base level, and the
    intercept's is the odds or the rate with every column at its base.
    """
    if (title := ratio_name(predictor)) is None:
        return None
    moved = predictor.against_bases()
    with np.errstate(over="ignore"):
        return title, np.exp(np.r_[moved.intercept, moved.coef[:, 0]])


def _with_base_levels(predictor: Predictor, shown: Ints) -> tuple[Ints, list[int]]:
    """The slots, with a column's base level before the first of its others; and those base levels."""
    base_of = {
        slot: base for span, base in predictor.bases for slot in shown.tolist() if span.start <= slot < span.stop
    }
    slots = dict.fromkeys(listed for slot in shown.tolist() for listed in (base_of.get(slot, slot), slot))
    return np.array(list(slots), np.int64), list(base_of.values())


def main_slots(predictor: Predictor, most: int) -> Ints:
    """Those of the table with the largest effect of one standard deviation, largest first."""
    slots = np.flatnonzero(predictor.is_listed)
    strength = np.abs(predictor.coef).max(axis=1, initial=0)[slots] * np.sqrt(predictor.feature_variance[slots])
    return slots[np.argsort(-strength, kind="stable")[:most]]


def table_values(predictor: Predictor, table: pd.DataFrame | None, columns: list[str]) -> Floats:
    """Some columns of a coefficient table, for the intercept and then every slot. NaN where it has no row."""
    found: Floats = np.full((1 + predictor.design.width, len(columns)), np.nan)
    if table is not None:
        values = table[columns].to_numpy()[: len(table) - len(predictor.design.smooth_names)]
        found[np.r_[len(values) > predictor.is_listed.sum(), predictor.is_listed]] = values
    return found


def lists_intercept(predictor: Predictor) -> bool:
    """Beside fixed effects it means nothing alone."""
    return bool(predictor.intercept.any() and not predictor.design.is_fixed_effect.any())


def tabled_coefficients(predictor: Predictor, table: pd.DataFrame | None) -> Floats:
    """(1 + width, predictors). They are the table's if there is one, since it may measure levels against their base."""
    if table is None:
        return np.vstack([predictor.intercept, predictor.coef])
    return np.nan_to_num(table_values(predictor, table, ["coef"]))


def smooth_cards(predictor: Predictor) -> Iterator[Markup]:
    if not (terms := predictor.smooth_terms):
        return
    shown = sorted(terms.items(), key=lambda item: -(item[1] or 0))[: 2 * SHOWN_TERMS]
    rows = [
        (name(term), bar((edf or 0) / (shown[0][1] or 1), BLUE), f"{edf:.1f}" if edf is not None else "")
        for term, edf in shown
    ]
    caption = "Effective degrees of freedom: a straight line has 1, and a term that was smoothed away has 0."
    caption += " They are summed over the linear predictors." * (len(predictor.intercept) > 1)
    table = ReportTable(("term", "", "edf"), rows).html("terms")
    yield card(
        "Smooth terms", caption + part_of(len(shown), len(terms), "terms"), table, "tall" * (len(rows) > TALL_ROWS)
    )


def coefficient_cards(predictor: Predictor, tests: pd.DataFrame | None) -> Iterator[Markup]:
    yield from smooth_cards(predictor)
    slots, shown = np.flatnonzero(predictor.is_listed), main_slots(predictor, SHOWN_TERMS)
    if isinstance(predictor.rule, Anomaly) or (predictor.design.is_smooth and not len(slots)):
        return
    caption = "In raw units, ordered by the effect of one standard deviation."
    caption += part_of(len(shown), len(slots), "terms")
    if len(predictor.intercept) == 1:
        yield _vector(predictor, tests, shown, caption)
    else:
        yield _matrix(predictor, shown, caption)


def _vector(predictor: Predictor, tests: pd.DataFrame | None, shown: Ints, caption: str) -> Markup:
    design = predictor.design
    ratio = ratios(predictor)
    shown, bases = _with_base_levels(predictor, shown) if ratio else (shown, [])
    coef = tabled_coefficients(predictor, tests)[[*(1 + shown), 0], 0]
    low, high, p_values = table_values(predictor, tests, _TESTS)[[*(1 + shown), 0]].T
    effects = np.array([coef, low, high])[:, :-1] * np.sqrt(predictor.feature_variance[shown])
    effects /= np.nanmax(np.abs(effects), initial=0) or 1
    columns: dict[str, list[str]] = {
        "term": [*(name(design.slot_names[slot]) for slot in shown), "(intercept)"],
        "effect of one standard deviation": [*(_effect(*effect) for effect in effects.T), ""],
        "coefficient": list(map(number, coef)),
    }
    if tests is not None:
        columns |= {"95% interval": list(map(_range, low, high)), "p": [number(p, 2) for p in p_values]}
    if ratio:
        title, values = ratio[0], ratio[1][[*(1 + shown), 0]]
        with np.errstate(over="ignore"):
            # Without an intercept, intervals are of each level's own odds or rate, and the values must match them.
            values = values if tests is None else np.exp(coef)
            columns[title] = [number(value, 5) for value in values]
            if tests is not None:
                columns["its interval"] = list(map(_range, np.exp(low), np.exp(high)))
        if bases and (values[:-1][np.isin(shown, bases)] == 1).all():
            caption += " A level's ratio is against the base level of its column, whose ratio is 1."
    if design.classes:
        caption += f" A positive one favours the class {design.classes[design.positive]}."
    rows = list(zip(*columns.values(), strict=True))
    table = ReportTable(list(columns), rows if lists_intercept(predictor) else rows[:-1])
    return card("Coefficients", caption, table.html("terms"), table.size(6))


def _range(low: float, high: float) -> str:
    return "" if np.isnan(low) else f"{number(low)} to {number(high)}"


def _effect(value: float, low: float, high: float) -> Markup:
    """A bar from the middle and a whisker over it, on a scale from −1 to 1."""
    marks = [
        tag("path", d=f"M0 0H{value:.3f}", stroke=BLUE if value > 0 else ORANGE, class_="effect"),
        tag("path", d="M0 -1V1", class_="whisker"),
    ]
    if not np.isnan(low):
        marks.append(tag("path", d=f"M{low:.3f} -.4v.8m0 -.4H{high:.3f}m0 -.4v.8", class_="whisker"))
    return tag("svg", *marks, viewBox="-1.01 -1 2.02 2", preserveAspectRatio="none", class_="strip")


def _matrix(predictor: Predictor, shown: Ints, caption: str) -> Markup:
    names, coef = predictor.predictor_names, predictor.coef[shown, :SHOWN_PREDICTORS]
    effects = coef * np.sqrt(predictor.feature_variance[shown, None])
    effects /= np.abs(effects).max(initial=0) or 1
    body = [
        (name(predictor.design.slot_names[slot]), *(heat(number(c, 3), e) for c, e in zip(row, tints, strict=True)))
        for slot, row, tints in zip(shown, coef.tolist(), effects.tolist(), strict=True)
    ]
    body.append((name("(intercept)"), *(heat(number(c, 3), 0) for c in predictor.intercept[:SHOWN_PREDICTORS])))
    table = ReportTable(("", *map(name, names[:SHOWN_PREDICTORS])), body)
    caption += part_of(coef.shape[1], len(names), "columns")
    return card("Coefficients", caption, table.html("matrix"), table.size(9))


def balance_cards(fit: Fit) -> Iterator[Markup]:
    classes, rebalanced, method = fit.predictor.design.classes, fit.plan.rebalanced, fit.recipe.rebalance.method
    if not classes:
        return
    before, after = rebalanced.before, rebalanced.after
    counts = {"rows": before} if method == "none" else {"before": before, "after": after}
    most, by_size = max(sizes.max() for sizes in counts.values()), np.argsort(rebalanced.before, kind="stable")
    shown = np.union1d(by_size[: SHOWN_CLASSES // 2], by_size[-SHOWN_CLASSES // 2 :])
    inks = (GREY, BLUE)[-len(counts) :]
    body = []
    for index in shown:
        rows = [sizes[index] for sizes in counts.values()]
        bars = Markup().join(bar(count / most, ink) for count, ink in zip(rows, inks, strict=True))
        body.append((name(classes[index]), bars, *rows))
    caption = "Training rows" + ("." if method == "none" else f" before and after resampling ({method}).")
    caption += part_of(len(shown), len(classes), "classes, the largest and the smallest")
    yield card("Class balance", caption, ReportTable(("class", "", *counts), body).html("terms"))


def fitting_cards(fit: Fit) -> Iterator[Markup]:
    if len(losses := fit.losses) > 1:
        passes = np.arange(1, len(losses) + 1)
        chart = Chart(Axis("pass", 0, max(1.04 * len(losses), 5)), Axis.around("objective", losses))
        chart.line(passes, losses)
        chart.points(passes, losses)
        yield card("Loss per pass", "The mean loss plus the penalty, on the training rows.", chart.html())
    if (path := fit.path) is not None:
        # A logarithmic axis has no place for a penalty of 0.
        alphas = Axis.around("alpha", path.alphas, is_log=bool(path.alphas.all()))
        yield _validation_curve(path, alphas, fit.alpha)
        if fit.predictor.is_listed.any():
            yield _penalty_path(path, alphas, fit.alpha, fit.predictor)


def _validation_curve(path: Path, alphas: Axis, chosen: float) -> Markup:
    # An overfitted end may soar, and flatten the part where the choice is made.
    ceiling = max(1.1 * path.validation_loss[path.alphas.argmax()], 2 * np.nanmin(path.validation_loss))
    axis = Axis.around("half the mean deviance", [path.train_loss, *path.fold_losses])
    chart = Chart(alphas, axis.within(0, ceiling))
    for losses in path.fold_losses:
        chart.line(path.alphas, losses, "#f3d3b2", "each fold")
    chart.line(path.alphas, path.train_loss, BLUE, "training")
    chart.line(path.alphas, path.validation_loss, ORANGE, "validation")
    chart.guide(x=chosen)
    return card("Validation curve", f"The dashed line is the chosen penalty, {chosen:.4g}.", chart.html())


def _penalty_path(path: Path, alphas: Axis, chosen: float, predictor: Predictor) -> Markup:
    is_vector, slots = path.coef.shape[2] == 1, np.flatnonzero(predictor.is_listed)
    coef = path.coef[:, :, 0] if is_vector else np.linalg.norm(path.coef, axis=2)
    effects = coef[:, slots] * np.sqrt(predictor.feature_variance[slots])
    # The chosen penalty decides which terms get the colours, and how far the axis reaches.
    at_choice = np.abs(effects[path.alphas == chosen][0])
    shown = np.lexsort([-np.abs(effects).max(axis=0), -at_choice])[:SHOWN_PATHS]
    reach, named = 3 * at_choice.max(initial=0), len(PALETTE) - 2
    chart = Chart(alphas, Axis.around("effect of one deviation", effects[:, shown]).within(-reach, reach))
    for index in shown[named:]:
        chart.line(path.alphas, effects[:, index], "#d5dae2")
    for rank, index in enumerate(shown[:named]):
        chart.line(path.alphas, effects[:, index], colour(rank), predictor.design.slot_names[slots[index]])
    chart.guide(x=chosen)
    subject = "Each coefficient" if is_vector else "The norm of each term's coefficients"
    caption = f"{subject}, per standard deviation." + part_of(len(shown), len(slots), "terms")
    return card("Penalty path", caption, chart.html())


def code_cards(predictor: Predictor, scores: Mapping[str, Scores]) -> Iterator[Markup]:
    if predictor.code is None:
        return
    code = predictor.code[:CODE_WORDS, :CODE_COLUMNS]
    body = [
        (name(label), _strip({BLUE: word > 0, ORANGE: word < 0}))
        for label, word in zip(predictor.design.classes, code, strict=False)
    ]
    caption = "Each column is one binary fit: blue classes against orange ones."
    part = next((part for part in PARTS if part in scores), "")
    if isinstance(scored := scores.get(part), ClassScores) and scored.column_accuracy is not None:
        errors: Floats = 1 - scored.column_accuracy[:CODE_COLUMNS]
        body.append((name("(errors)"), _strip({GREY: errors / (errors.max() or 1)})))
        caption += f" Grey bars are its errors on {PARTS[part]}, up to {errors.max():.1%}."
    caption += part_of(len(code), len(predictor.code), "classes")
    caption += part_of(code.shape[1], predictor.code.shape[1], "columns")
    size = "full" if code.shape[1] > 3 * NARROW_CODE else "wide" if code.shape[1] > NARROW_CODE else ""
    yield card("Code matrix", caption, ReportTable((), body).html("terms code"), size)


def _strip(heights: Mapping[str, Array]) -> Markup:
    """A row of bars in each colour."""
    bars = (
        tag("path", d="".join(f"M{at} 1v-{row[at]:.2g}h.9V1z" for at in np.flatnonzero(row)), fill=ink)
        for ink, row in heights.items()
    )
    width = max(map(len, heights.values()))
    return tag("svg", *bars, viewBox=f"0 0 {width} 1", preserveAspectRatio="none", class_="strip")
