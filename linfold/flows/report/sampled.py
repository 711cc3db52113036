"""Cards that show where rows lie. They draw densities of the scoring pass's sample, never a row of it."""

from collections.abc import Iterator

import numpy as np

from linfold.core.block import Block
from linfold.core.design.encoder import Encoder
from linfold.core.design.frame import Frame
from linfold.core.prediction.predictor import Predictor
from linfold.core.prediction.rules import Anomaly, Classification, Regression
from linfold.core.types import Floats, Mask
from linfold.flows.report.chart import BLUE, FEWEST_ROWS, GREY, ORANGE, Axis, Chart, colour, extent
from linfold.flows.report.markup import Html, card, part_of

GRID = (147, 102)
"""The cells of a decision boundary, across and up."""
HISTOGRAM_BINS = 40
BANDS = 10

Groups = list[tuple[Mask, str, str]]
"""Each one's rows, colour and name."""


def sample_cards(sample: Block, test_part: int, encoder: Encoder, predictor: Predictor) -> Iterator[Html]:
    if sample.weight is not None:
        sample = sample[sample.weight > 0]
    if len(sample) < FEWEST_ROWS:
        return
    rule, groups, rows = predictor.rule, _groups(sample, test_part, predictor), f"Density of {len(sample):,} rows."
    # Only then is the model a function of the plotted columns alone.
    features = len(encoder.numbers) * (len(encoder.inputs) == len(encoder.numbers) and not encoder.sparse)
    if isinstance(rule, Regression):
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


def _residuals(sample: Block, predictor: Predictor, groups: Groups, rows: str) -> Iterator[Html]:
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


def _fitted_curve(sample: Block, encoder: Encoder, predictor: Predictor, groups: Groups, rows: str) -> Html:
    assert sample.target is not None
    x, y = sample.dense[:, 0], sample.target[:, 0]
    ordered = np.sort(x)
    along = np.linspace(ordered[:FEWEST_ROWS].mean(), ordered[-FEWEST_ROWS:].mean(), GRID[0])
    curve = predictor.predict(_block_at(along[:, None], encoder)).value[:, 0]
    across = Axis.around(encoder.numbers[0].name, extent(x))
    chart = Chart(across, Axis.around(predictor.design.targets[0], np.r_[extent(y), curve]))
    _shade(chart, x, y, groups).line(along, curve, ORANGE, "model")
    return card("Fitted curve", rows, chart.html())


def _projection(coordinates: Floats, groups: Groups, rows: str) -> Html:
    titles = "first discriminant", "second discriminant"
    axes = [Axis.around(title, extent(values)) for title, values in zip(titles, coordinates.T, strict=False)]
    if len(axes) == 1:
        chart = _histogram(axes[0], coordinates[:, 0], groups)
    else:
        chart = _shade(Chart(*axes), coordinates[:, 0], coordinates[:, 1], groups)
    return card("LDA projection", f"The view that best parts the classes. {rows}", chart.html())


def _boundary(sample: Block, encoder: Encoder, predictor: Predictor, groups: Groups, rows: str) -> Html:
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
