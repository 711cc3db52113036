"""The cards with a chart for each term: its effect, and how the model does along it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from markupsafe import Markup

from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly, Regression
from linfold.core.selection.breakdown import Breakdown, Column, commonest
from linfold.core.types import Floats
from linfold.flows.report.chart import BLUE, FEWEST_ROWS, ORANGE, Axis, Chart, colour
from linfold.flows.report.effects import Effect, Effects, Margin, merged
from linfold.flows.report.markup import card, figure, number, part_of
from linfold.flows.report.model_cards import ratio_name

BARS = 32
GROUPS = 12
LIFT_GROUPS = 10
SHADES = 8
SLIGHT = 0.2
"""Of the standard deviation of the largest effect: the least that a heat map's full colour stands for."""
WIDEST_RATIO = 12
"""In the logarithm. Past it, as where a level has no events, an axis of ratios would be unreadable."""


def effect_cards(effects: Effects) -> Iterator[Markup]:
    predictor = effects.predictor
    if isinstance(predictor.rule, Anomaly):
        return
    names, ratio = predictor.predictor_names[: len(predictor.intercept)], ratio_name(predictor)
    inks = [(colour(at), names[at]) for at in effects.outputs] if len(names) > 1 else [(BLUE, "")]
    has_intervals, scope = effects.variances is not None, part_of(len(inks), len(names), "linear predictors")
    if drawn := effects.of_columns():
        caption = f"How each column moves the {_subject(predictor)}, largest first"
        caption += ", with 95% intervals." if has_intervals else "."
        caption += " Grey bars show where the training rows lie." + part_of(len(drawn), effects.column_count, "columns")
        yield card("Effects", caption + scope, Markup().join(_curve(one, inks, ratio) for one in drawn), "full")
    # An interaction that is slight beside the columns' own effects must not look strong.
    slight = SLIGHT * float(np.sqrt(drawn[0].variance)) if drawn else 0
    drawn, count = effects.of_interactions()
    if drawn:
        caption = "What each adds to the effects of its columns. In a heat map blue is higher and orange lower, a cell"
        caption += (
            " without training rows is crossed" + ", and a dot marks a 95% interval clear of no effect" * has_intervals
        )
        figures = (
            _heat_map(one, inks, ratio, slight) if len(one.margins) == 2 else _curve(one, inks, ratio) for one in drawn
        )
        caption += "." + part_of(len(drawn), count, "interactions") + scope
        yield card("Interactions", caption, Markup().join(figures), "full")


def _subject(predictor: Predictor) -> str:
    design, ratio = predictor.design, ratio_name(predictor)
    if len(predictor.intercept) > 1:
        return "score of each class or code column" if design.classes else "linear predictor of each target"
    if design.classes:
        return f"{'odds' if ratio == 'odds ratio' else 'score'} of the class {design.classes[design.positive]}"
    is_plain = isinstance(predictor.rule, Regression) and predictor.rule.link in ("identity", "log")
    return "prediction" if is_plain else "odds" if ratio else "linear predictor"


def _axis(margin: Margin) -> Axis:
    if margin.labels:
        return Axis.of_levels("", margin.labels)
    low, high = margin.values[[0, -1]]
    median = margin.places[min(int(np.searchsorted(np.cumsum(margin.shares), 0.5)), len(margin.places) - 1)]
    return Axis.around(margin.name, [low, high], is_log=0 < 3 * low < median < low + (high - low) / 7)


def _add_weight(chart: Chart, margin: Margin) -> None:
    """A bar at each of a few values, or else a histogram."""
    places, shares = margin.places, margin.shares
    if margin.labels or len(places) < 2:
        return chart.bars(chart.x.share(places), shares, 0.8 / max(len(places), 3))
    along = chart.x.share(places, beyond=10)
    if len(places) <= BARS // 2 or (len(places) <= BARS and np.ptp(np.diff(places)) < 1e-6 * np.ptp(places)):
        return chart.bars(along, shares, float(np.clip(0.8 * np.diff(along).min(), 0.015, 0.06)))
    # Each share is spread to halfway between the places, or whole numbers would fall unevenly into the bars.
    reach = np.minimum(np.diff(along) / 2, 1 / BARS)
    ends = np.column_stack([along - np.r_[reach[0], reach], along + np.r_[reach, reach[-1]]])
    edges = np.linspace(max(ends[0, 0], 0), min(ends[-1, 1], 1), BARS + 1)
    reached = np.interp(edges, ends.ravel(), np.r_[0, np.cumsum(shares).repeat(2)[:-1]])
    return chart.bars((edges[1:] + edges[:-1]) / 2, np.diff(reached), 0.85 * (edges[1] - edges[0]))


def _curve(effect: Effect, inks: Sequence[tuple[str, str]], ratio: str | None) -> Markup:
    [margin], values, halves = effect.margins, effect.values, effect.half_widths
    # A level without a finite estimate, or a wide interval, must not flatten the rest.
    trusted = np.r_[0, values[np.isfinite(values + (halves if (halves > 0).any() else 0))]]
    room = max(np.ptp(trusted) / 2, 2 * np.median(halves[halves > 0])) if (halves > 0).any() else 0
    ends = np.r_[values - halves, values + halves].ravel().clip(trusted.min() - room, trusted.max() + room)
    span = np.r_[trusted, ends[np.isfinite(ends)]]
    is_ratio = ratio is not None and np.abs(span).max() < WIDEST_RATIO

    def scaled(linear: Floats) -> Floats:
        return np.exp(linear.clip(-50, 50)) if is_ratio else linear

    axis = Axis.around(ratio if ratio and is_ratio else "effect", scaled(span), is_ratio)
    chart = Chart(_axis(margin), axis.above_bars())
    _add_weight(chart, margin)
    chart.guide(y=float(is_ratio))
    for rank, (line, half, (ink, label)) in enumerate(zip(values, halves, inks, strict=True)):
        if margin.labels:
            places = margin.places + 0.6 * ((rank + 0.5) / len(inks) - 0.5)
            chart.whiskers(places, scaled(line - half), scaled(line + half), ink)
            chart.points(places, scaled(line), ink, label)
        else:
            chart.band(margin.values, scaled(line - half), scaled(line + half), ink)
            chart.line(margin.values, scaled(line), ink, label)
    return figure(effect.title, f"{effect.reference}." * bool(effect.reference) + _levels_shown(margin), chart.html())


def _levels_shown(margin: Margin) -> str:
    return part_of(len(margin.labels), margin.total, "levels")


def _heat_map(effect: Effect, inks: Sequence[tuple[str, str]], ratio: str | None, least_reach: float) -> Markup:
    """Of the linear predictor that it moves most. Knots are spaced evenly, as they follow the rows."""
    at = int(np.nansum(effect.values**2, axis=1).argmax())
    across, up = effect.margins
    values, halves = (cells[at].reshape(len(across.values), -1).T for cells in (effect.values, effect.half_widths))
    if len(up.values) > len(across.values):
        across, up, values, halves = up, across, values.T, halves.T
    axes = [Axis.of_levels(m.name, m.labels or _knot_labels(m.values)) for m in (across, up)]
    chart = Chart(*axes)
    trusted = np.isfinite(values + (halves if (halves > 0).any() else 0))
    reach = np.abs(values[trusted]).max(initial=0 if effect.reference else least_reach) or 1  # a slope has other units
    shades = np.rint(SHADES * (values / reach).clip(-1, 1))
    for shade in np.unique(shades[np.abs(shades) > 0]):
        chart.region(shades == shade, _shade(shade / SHADES), "cells")
    for style, cells in (("clear", np.abs(values) > halves), ("empty", np.isnan(values))):
        rows, columns = np.nonzero(cells)
        chart.flags(columns, rows, style)
    chart.margins(across.shares, up.shares)
    for share in (-1, -0.5, 0.5, 1):
        is_ratio = ratio is not None and reach < WIDEST_RATIO
        chart.legend[f"×{np.exp(share * reach):.3g}" if is_ratio else number(share * reach, 3)] = _shade(share)
    about = f"{effect.reference}. " * bool(effect.reference) + f"for {inks[at][1]}." * (len(inks) > 1)
    return figure(effect.title, about + _levels_shown(across) + _levels_shown(up), chart.html())


def _knot_labels(knots: Floats) -> list[str]:
    """The ends of many are not given, since each may be the value of one row."""
    labels = [number(knot) for knot in knots.tolist()]
    return [f"<{labels[1]}", *labels[1:-1], f">{labels[-2]}"] if len(labels) > FEWEST_ROWS else labels


def _shade(strength: float) -> str:
    return f"{BLUE if strength > 0 else ORANGE}{round(230 * abs(strength)):02x}"


def fit_cards(predictor: Predictor, columns: Sequence[Column], breakdown: Breakdown, rows: str) -> Iterator[Markup]:
    """Actual against expected, along each of the main columns."""
    design = predictor.design
    count = len(breakdown.outcomes)
    levels: Mapping[str, tuple[Sequence[str], Floats]] = {
        term.of: (term.levels, predictor.feature_mean[slots])
        for term, slots in zip(design.categorical, design.level_slots, strict=True)
    }
    figures = []
    for column in columns if count else ():
        if (cells := breakdown.by_column.get(column)) is None:
            continue
        if column.has_levels:
            known, shares = levels[column.name]
            is_shown = cells[:, 0] >= FEWEST_ROWS
            labels, groups = [known[slot] for slot in commonest(shares)[is_shown]], cells[is_shown]
            places = np.arange(len(groups), dtype=np.float64)
            margin = Margin(column.name, places, places, groups[:, 1], labels, int(np.count_nonzero(shares)))
        else:
            groups = merged(cells, GROUPS)
            places = groups[:, 2] / groups[:, 1]
            margin = Margin(column.name, places, places, groups[:, 1] / groups[:, 1].sum())
        if len(groups) > 1:
            chart = _actual_and_expected(margin, groups[:, 3:] / groups[:, 1, None], groups[:, 1], predictor, breakdown)
            figures.append(figure(column.name, _levels_shown(margin), chart.html()))
    if figures:
        caption = f"On {rows}. Lines are the model's means, and dots the actual ones"
        caption += ", with two standard errors each way." if count == 1 else "."
        caption += " Grey bars are the weight of each group."
        if len(design.classes) != 2:
            outcomes = design.classes or design.targets
            caption += part_of(count, len(outcomes), "classes" if design.classes else "targets")
        yield card("Actual against expected", caption, Markup().join(figures), "full")


def _mean_title(predictor: Predictor, outcomes: Sequence[int]) -> str:
    design, rule = predictor.design, predictor.rule
    if not isinstance(rule, Regression):
        return f"share of {design.classes[outcomes[0]]}" if len(design.classes) == 2 else "share"
    is_rate = predictor.is_rate or (rule.link == "log" and design.offset != type(design).offset)
    return design.targets[0] + " / exposure" * is_rate


def _actual_and_expected(
    margin: Margin, means: Floats, weights: Floats, predictor: Predictor, breakdown: Breakdown
) -> Chart:
    actual, expected, squares = np.split(means.T, 3)
    halves, names = 2 * np.sqrt(squares / weights), predictor.design.classes or predictor.design.targets
    reach = np.minimum(halves, 1.5 * np.median(halves)) * (len(actual) == 1)
    axis = Axis.around(_mean_title(predictor, breakdown.outcomes), [actual - reach, actual + reach, expected])
    chart = Chart(_axis(margin), axis.above_bars())
    _add_weight(chart, margin)
    if len(actual) == 1:
        chart.line(margin.places, expected[0], ORANGE, "expected")
        chart.whiskers(margin.places, actual[0] - halves[0], actual[0] + halves[0], BLUE)
        chart.points(margin.places, actual[0], BLUE, "actual")
        return chart
    for outcome, dots, line in zip(breakdown.outcomes, actual, expected, strict=True):
        chart.line(margin.places, line, colour(outcome), str(names[outcome]))
        chart.points(margin.places, dots, colour(outcome))
    return chart


def lift_cards(predictor: Predictor, breakdown: Breakdown, rows: str) -> Iterator[Markup]:
    """Of a regression."""
    if not breakdown.predictions:
        return
    weights, actual, expected = np.concatenate(breakdown.predictions).T
    cells = np.column_stack([np.ones(len(weights)), weights, actual, expected])
    order = np.argsort(rates := expected / weights)
    groups = merged(np.add.reduceat(cells[order], np.flatnonzero(np.diff(rates[order], prepend=-np.inf))), LIFT_GROUPS)
    if len(groups) < 2:
        return
    actual, expected = groups[:, 2:].T / groups[:, 1]
    places = np.arange(1, len(groups) + 1)
    across = Axis("group, by rising prediction", 0.5, max(len(groups), 4) + 0.5)
    chart = Chart(across, Axis.around(_mean_title(predictor, (0,)), [actual, expected]))
    chart.line(places, expected, ORANGE, "expected")
    chart.points(places, actual, BLUE, "actual")
    caption = f"On {rows}, in {len(groups)} groups of about equal weight."
    if actual.min() > 0:
        caption += f" The last has {actual[-1] / actual[0]:.3g} times the mean of the first."
    yield card("Lift", caption, chart.html())
