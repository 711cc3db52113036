"""The cards on how a model does on rows, from the scoring pass.

Scores cover every scored row. Charts of where rows lie draw densities of that pass's sample, never a row of it.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from markupsafe import Markup

from linfold.core.block import Block
from linfold.core.design.design_info import DesignInfo
from linfold.core.design.encoder import Encoder
from linfold.core.design.frame import Frame
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly, Classification, Regression
from linfold.core.selection.metrics import ClassScores, RegressionScores, Scores
from linfold.core.selection.ranking import Curve
from linfold.core.types import Floats, Mask
from linfold.flows.report.chart import BLUE, FEWEST_ROWS, GREY, ORANGE, PALETTE, Axis, Chart, colour, extent
from linfold.flows.report.markup import ReportTable, card, heat, name, number, part_of

PARTS = {"test": "test rows", "cv": "validation rows", "train": "training rows"}
"""The most telling first."""
MATRIX_CLASSES = 30
NARROW_CLASSES = 5
LISTED_MISTAKES = 12
CALIBRATION_ROWS = 10
GRID = (147, 102)
"""The cells of a decision boundary, across and up."""
HISTOGRAM_BINS = 40
BANDS = 10

Groups = list[tuple[Mask, str, str]]
"""Each one's rows, colour and name."""


def score_cards(scores: Mapping[str, Scores], predictor: Predictor) -> Iterator[Markup]:
    part = next((part for part in PARTS if part in scores), "")
    if isinstance(scored := scores.get(part), RegressionScores) and scored.lorenz:
        yield _lorenz(scored.lorenz, predictor.design.targets[0], f"{scored.rows:,} {PARTS[part]}")
    if not isinstance(scored, ClassScores):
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


def _lorenz(curve: Curve, target: str, rows: str) -> Markup:
    totals, exposure, _ = curve.points()
    chart = Chart(Axis("share of the exposure"), Axis(f"share of {target}"))
    chart.guide()
    chart.line(1 - np.r_[0, exposure], 1 - np.r_[0, totals])
    caption = (
        f"On {rows}, from the lowest predicted rate up. Gini, twice the area to the diagonal, is {curve.gini:.3f}."
    )
    return card("Lorenz curve", caption, chart.html())


def _confusion(weights: Floats, classes: Sequence[object], rows: str) -> Markup:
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
    size = table.size(16) if len(classes) > NARROW_CLASSES else ""
    return card("Confusion matrix", caption, table.html("matrix"), size)


def _labels(scores: ClassScores, design: DesignInfo, rows: str) -> Markup:
    body = [
        (name(label), found, missed, alarms)
        for label, ((_, alarms), (missed, found)) in zip(design.targets, scores.outcomes.tolist(), strict=True)
    ]
    table = ReportTable(("label", "found", "missed", "false alarms"), body[:MATRIX_CLASSES])
    return card("Outcomes by label", f"On {rows}.{part_of(len(table.rows), len(body), 'labels')}", table.html())


def _curves(curves: dict[int, Curve], least: float, predictor: Predictor, rows: str) -> Iterator[Markup]:
    design, is_anomaly = predictor.design, isinstance(predictor.rule, Anomaly)
    names = ("anomaly",) if is_anomaly else design.classes or design.targets
    areas = {question: curve.roc_auc for question, curve in curves.items()}
    weakest = sorted(sorted(areas, key=areas.__getitem__)[: len(PALETTE)])
    roc = Chart(Axis("false positive rate"), Axis("true positive rate"))
    precision = Chart(Axis("recall"), Axis("precision"))
    calibration = Chart(Axis("stated probability"), Axis("observed share"))
    gains = Chart(Axis("share of the rows, likeliest first"), Axis("share of the class found"))
    gains.guide()
    roc.guide()
    calibration.guide()
    for question in weakest:
        curve, label, ink = curves[question], str(names[question]), colour(question)
        recall, fallout, exactness = curve.points()
        roc.line(np.r_[0, fallout], np.r_[0, recall], ink, f"{label} ({areas[question]:.3f})")
        taken = np.r_[0, recall * curve.true[-1] + fallout * curve.false[-1]] / (curve.true[-1] + curve.false[-1])
        lift = 10 * np.interp(0.1, taken, np.r_[0, recall])
        gains.line(taken, np.r_[0, recall], ink, f"{label} (lift {lift:.2f}, Gini {curve.gini:.3f})")
        steps = np.r_[0, recall.repeat(2)[:-1]], exactness.repeat(2)  # whose area is the average precision
        precision.line(*steps, ink, f"{label} ({curve.average_precision:.3f})")
        calibration.line(*(bins := curve.calibration(least)), ink, label)
        calibration.points(*bins, ink)
    scope = f"On {rows}"
    shown = part_of(len(weakest), len(curves), "curves, those of least ROC area")
    yield card("ROC curve", f"{scope}, with the area under each curve.{shown}", roc.html())
    yield card("Precision and recall", f"{scope}, with the average precision.{shown}", precision.html())
    yield card("Lift", f"{scope}, with the lift of the first tenth, and Gini as 2 AUC − 1.{shown}", gains.html())
    if not is_anomaly:
        yield card("Calibration", f"{scope}. The diagonal is ideal.{shown}", calibration.html())


def sample_cards(sample: Block, test_part: int, encoder: Encoder, predictor: Predictor) -> Iterator[Markup]:
    if sample.weight is not None:
        sample = sample[sample.weight > 0]
    if len(sample) < FEWEST_ROWS:
        return
    rule, groups, rows = predictor.rule, _groups(sample, test_part, predictor), f"Density of {len(sample):,} rows."
    # Only then is the model a function of the plotted columns alone.
    features = len(encoder.numbers) * (encoder.inputs == tuple(encoder.design.plain_slots) and not encoder.sparse)
    if isinstance(rule, Regression):
        if rule.family == "gaussian":  # the residuals of counts and skewed amounts show little but their family
            yield from _residuals(sample, predictor, groups, rows)
        if features == 1:
            yield _fitted_curve(sample, encoder, predictor, groups, rows)
    if isinstance(rule, Anomaly):
        distances = predictor.predict(sample).score
        assert distances is not None
        ends = 10 ** extent(np.log10(distances[distances > 0]))
        chart = _histogram(Axis.around("squared distance", np.r_[ends, rule.threshold], True), distances, groups)
        chart.guide(x=rule.threshold)
        yield card("Distances", f"Rows past the dashed line are flagged. {rows}", chart.html())
    if predictor.projection is not None and predictor.projection.shape[1]:
        yield _projection(predictor.project(sample), groups, rows)
    if isinstance(rule, Classification | Anomaly) and features == 2:
        yield _boundary(sample, encoder, predictor, groups, rows)


def _groups(sample: Block, test_part: int, predictor: Predictor) -> Groups:
    """By class, the commonest first so that it hides no other. Without classes, by part."""
    if sample.labels is not None:
        counts = np.bincount(sample.labels)
        present = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        return [(sample.labels == index, colour(index), str(predictor.design.classes[index])) for index in present]
    tested = np.zeros(len(sample), bool) if sample.part is None else sample.part == test_part
    return [(~tested, GREY if tested.any() else BLUE, "training"), (tested, BLUE, "test")]


def _shade(chart: Chart, x: Floats, y: Floats, groups: Groups) -> Chart:
    for rows, ink, label in groups:
        chart.density(x[rows], y[rows], ink, label)
    return chart


def _histogram(axis: Axis, values: Floats, groups: Groups) -> Chart:
    """Each group's outline has the same area, however rare the group."""
    shares, edges = axis.share(values), np.linspace(0, 1, HISTOGRAM_BINS + 1)
    groups = [group for group in groups if group[0].sum() >= FEWEST_ROWS]
    heights = [np.histogram(shares[rows], edges)[0] / max(int(rows.sum()), 1) for rows, _, _ in groups]
    chart = Chart(axis, Axis("share of the group", 0, 1.05 * np.max(heights, initial=0.01)))
    for (_, ink, label), height in zip(groups, heights, strict=True):
        chart.line(axis.at(edges).repeat(2), np.r_[0, height.repeat(2), 0], ink, label)
    return chart


def _residuals(sample: Block, predictor: Predictor, groups: Groups, rows: str) -> Iterator[Markup]:
    assert sample.target is not None
    actual, fitted, targets = sample.target[:, 0], predictor.predict(sample).value[:, 0], predictor.design.targets
    rows += part_of(1, len(targets), f"targets, {targets[0]}")
    weights = np.ones(len(sample)) if sample.weight is None else sample.weight
    bands = np.array_split(np.argsort(fitted), min(BANDS, max(len(sample) // BANDS, 1)))
    centres, means = np.transpose([np.average([fitted[band], actual[band]], 1, weights[band]) for band in bands])

    across, up = extent(fitted), np.r_[extent(actual - fitted), 0]
    chart = Chart(Axis.around("predicted", across), Axis.around("actual − predicted", up))
    _shade(chart, fitted, actual - fitted, groups).guide(y=0)
    chart.line(centres, means - centres, ORANGE, "mean")
    yield card("Residuals", f"Best without a trend. {rows}", chart.html())
    both = np.r_[extent(actual), across]
    chart = Chart(Axis.around("predicted", both), Axis.around(targets[0], both))
    _shade(chart, fitted, actual, groups).guide()
    yield card("Actual against predicted", f"The diagonal is ideal. {rows}", chart.html())


def _fitted_curve(sample: Block, encoder: Encoder, predictor: Predictor, groups: Groups, rows: str) -> Markup:
    assert sample.target is not None
    x, y = sample.dense[:, 0], sample.target[:, 0]
    ordered = np.sort(x)
    along = np.linspace(ordered[:FEWEST_ROWS].mean(), ordered[-FEWEST_ROWS:].mean(), GRID[0])
    curve = predictor.predict(_block_at(along[:, None], encoder)).value[:, 0]
    across = Axis.around(encoder.numbers[0].name, extent(x))
    chart = Chart(across, Axis.around(predictor.design.targets[0], np.r_[extent(y), curve]))
    _shade(chart, x, y, groups).line(along, curve, ORANGE, "model")
    return card("Fitted curve", rows, chart.html())


def _projection(coordinates: Floats, groups: Groups, rows: str) -> Markup:
    titles = "first discriminant", "second discriminant"
    axes = [Axis.around(title, extent(values)) for title, values in zip(titles, coordinates.T, strict=False)]
    if len(axes) == 1:
        chart = _histogram(axes[0], coordinates[:, 0], groups)
    else:
        chart = _shade(Chart(*axes), coordinates[:, 0], coordinates[:, 1], groups)
    return card("LDA projection", f"The view that best parts the classes. {rows}", chart.html())


def _boundary(sample: Block, encoder: Encoder, predictor: Predictor, groups: Groups, rows: str) -> Markup:
    x, y = sample.dense[:, 0], sample.dense[:, 1]
    axes = [Axis.around(column.name, extent(values)) for column, values in zip(encoder.numbers, (x, y), strict=True)]
    grid = np.meshgrid(*(axis.at((np.arange(n) + 0.5) / n) for axis, n in zip(axes, GRID, strict=True)))
    cells = _block_at(np.column_stack([values.ravel() for values in grid]), encoder)
    decided, chart = predictor.predict(cells, probabilities=False).value.reshape(GRID[::-1]), Chart(*axes)
    if isinstance(predictor.rule, Anomaly):
        chart.region(decided, ORANGE)
        caption = "Rows in the shade are flagged."
    else:
        for index in np.unique(decided):
            chart.region(decided == index, colour(index))
        caption = "Each region has the colour of the class predicted there."
    return card("Decision boundary", f"{caption} {rows}", _shade(chart, x, y, groups).html())


def _block_at(numbers: Floats, encoder: Encoder) -> Block:
    """Rows with these values in the numeric columns, none of them missing."""
    return encoder.design.encode(Frame(numbers, {column.name: at for at, column in enumerate(encoder.numbers)}))
