"""Cards from the scoring pass's summaries, which cover every scored row."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from linfold.core.design.design_info import DesignInfo
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly
from linfold.core.selection.metrics import ClassScores, Scores
from linfold.core.selection.ranking import Curve
from linfold.core.types import Floats
from linfold.flows.report.chart import PALETTE, Axis, Chart, colour
from linfold.flows.report.markup import Html, ReportTable, card, heat, name, number, part_of

PARTS = {"test": "test rows", "cv": "validation rows", "train": "training rows"}
"""The most telling first."""
MATRIX_CLASSES = 30
NARROW_CLASSES = 5
LISTED_MISTAKES = 12
CALIBRATION_ROWS = 10


def score_cards(scores: Mapping[str, Scores], predictor: Predictor) -> Iterator[Html]:
    part = next((part for part in PARTS if part in scores), "")
    if not isinstance(scored := scores.get(part), ClassScores):
        return
    rows = f"{scored.rows:,} {PARTS[part]}"
    if scored.confusion is not None:
        yield _confusion(scored.confusion, predictor.design.classes, rows)
    elif isinstance(predictor.rule, Anomaly):
        yield _confusion(scored.outcomes[0], ("normal", "anomaly"), rows)
    else:
        yield _labels(scored, predictor.design, rows)
    if curves := scored.ranked():
        yield from _curves(curves, CALIBRATION_ROWS * scored.weight / scored.rows, predictor, rows)


def _confusion(weights: Floats, classes: Sequence[object], rows: str) -> Html:
    shares = weights / np.maximum(weights.sum(axis=1, keepdims=True), np.finfo(float).tiny)
    signed = np.where(np.eye(len(classes)), shares, -shares)
    if len(classes) > MATRIX_CLASSES:
        worst = np.unravel_index(np.argsort(-weights * (signed < 0), axis=None)[:LISTED_MISTAKES], weights.shape)
        mistakes = [
            (name(classes[t]), name(classes[p]), weights[t, p]) for t, p in np.transpose(worst) if signed[t, p] < 0
        ]
        table = ReportTable(("true", "predicted", "rows"), mistakes)
        return card("Confusion matrix", f"The commonest mistakes on {rows}.", table.html())
    body = [
        (name(label), *(heat(number(n) if n else "", s, f"{abs(s):.1%}") for n, s in zip(row, tints, strict=True)))
        for label, row, tints in zip(classes, weights.tolist(), signed.tolist(), strict=True)
    ]
    table = ReportTable(("", *map(name, classes)), body)
    caption = f"On {rows}: true classes down, predicted across, shaded by share of the true class."
    return card(
        "Confusion matrix", caption, table.html("matrix"), table.size(16) if len(classes) > NARROW_CLASSES else ""
    )


def _labels(scores: ClassScores, design: DesignInfo, rows: str) -> Html:
    body = [
        (name(label), found, missed, alarms)
        for label, ((_, alarms), (missed, found)) in zip(design.targets, scores.outcomes.tolist(), strict=True)
    ]
    table = ReportTable(("label", "found", "missed", "false alarms"), body[:MATRIX_CLASSES])
    return card("Outcomes by label", f"On {rows}.{part_of(len(table.rows), len(body), 'labels')}", table.html())


def _curves(curves: dict[int, Curve], least: float, predictor: Predictor, rows: str) -> Iterator[Html]:
    design, is_anomaly = predictor.design, isinstance(predictor.rule, Anomaly)
    names = ("anomaly",) if is_anomaly else design.classes or design.targets
    areas = {question: curve.roc_auc for question, curve in curves.items()}
    weakest = sorted(sorted(areas, key=areas.__getitem__)[: len(PALETTE)])
    roc = Chart(Axis("false positive rate"), Axis("true positive rate"))
    precision = Chart(Axis("recall"), Axis("precision"))
    calibration = Chart(Axis("stated probability"), Axis("observed share"))
    roc.guide()
    calibration.guide()
    for question in weakest:
        curve, label, ink = curves[question], str(names[question]), colour(question)
        recall, fallout, exactness = curve.points()
        roc.line(np.r_[0, fallout], np.r_[0, recall], ink, f"{label} ({areas[question]:.3f})")
        steps = np.r_[0, recall.repeat(2)[:-1]], exactness.repeat(2)  # whose area is the average precision
        precision.line(*steps, ink, f"{label} ({curve.average_precision:.3f})")
        calibration.line(*(bins := curve.calibration(least)), ink, label)
        calibration.points(*bins, ink)
    scope = f"On {rows}"
    shown = part_of(len(weakest), len(curves), "curves, those of least ROC area")
    yield card("ROC curve", f"{scope}, with the area under each curve.{shown}", roc.html())
    yield card("Precision and recall", f"{scope}, with the average precision.{shown}", precision.html())
    if not is_anomaly:
        caption = f"{scope}. The diagonal is ideal.{shown}"
        yield card("Calibration", caption, calibration.html())
