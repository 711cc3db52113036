"""Lines, densities and regions on two axes, as inline SVG. It needs no script, and no plotting library to load.

Where rows lie is drawn as smooth contours, in which no single row can be made out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from contourpy import contour_generator
from markupsafe import Markup
from numpy.typing import ArrayLike

from linfold.core.types import Floats, Mask
from linfold.flows.report.markup import name, tag

WIDTH, HEIGHT = 360, 250
LEFT, RIGHT, TOP, BOTTOM = 54, 348, 8, 212
TICKS = 5
LEGEND_ENTRIES = 12
LONGEST_TITLE = 36
LONGEST_LABEL, LETTER = 16, 5.4
"""In letters, and the width of one."""
BAR_SHARE = 0.2
"""Of a chart's height."""
FEWEST_ROWS = 5
"""A smaller group is not drawn."""
LOWEST_LEVEL = 2.5
"""In rows. A kernel peaks at 1, so a contour needs three rows close together."""
SHARES = (0.95, 0.8, 0.55, 0.25)
CELLS = 80
NARROWEST = 0.012
"""A kernel's least standard deviation, as a share of an axis."""

PALETTE = ("#2f6fd0", "#e07b1a", "#2a9d6b", "#d1435b", "#8659c4", "#8c6239", "#d864b4", "#1aa7b8", "#a3a521", "#4b5563")
BLUE, ORANGE, GREY = PALETTE[0], PALETTE[1], "#a7b0be"


def colour(index: int) -> str:
    """Past the palette, hues a golden angle apart."""
    return PALETTE[index] if index < len(PALETTE) else f"hsl({137.5 * index % 360:.0f},55%,48%)"


@dataclass(frozen=True)
class Axis:
    title: str
    low: float = 0.0
    high: float = 1.0
    is_log: bool = False
    """Then `low` and `high` are powers of ten."""
    labels: Sequence[str] = ()
    """Of levels, which stand at 0, 1, 2, ..."""
    floor: float = -math.inf
    """Below it there are bars, and no ticks."""

    @staticmethod
    def of_levels(title: str, labels: Sequence[str]) -> Axis:
        return Axis(title, -0.5, len(labels) - 0.5, labels=labels)

    def above_bars(self) -> Axis:
        return replace(self, low=self.low - (self.high - self.low) * BAR_SHARE / (1 - BAR_SHARE), floor=self.low)

    @staticmethod
    def around(title: str, values: ArrayLike, is_log: bool = False) -> Axis:
        """With a margin round the finite values."""
        scaled = _scaled(values, is_log).ravel()
        finite = scaled[np.isfinite(scaled)]
        low, high = (finite.min(), finite.max()) if len(finite) else (0, 1)
        size = max(abs(low), abs(high))
        margin = 0.05 * (high - low if high - low > 1e-12 * size else size or 1)
        return Axis(title, float(low - margin), float(high + margin), is_log)

    def share(self, values: ArrayLike, beyond: float = 0) -> Floats:
        """How far along each value lies, from 0 to 1. What is more than `beyond` past an end is put there."""
        return np.clip((_scaled(values, self.is_log) - self.low) / (self.high - self.low), -beyond, 1 + beyond)

    def at(self, shares: Floats) -> Floats:
        """The inverse of `share`."""
        scaled = self.low + shares * (self.high - self.low)
        return 10**scaled if self.is_log else scaled

    def within(self, low: float, high: float) -> Axis:
        return replace(self, low=max(self.low, low), high=min(self.high, high)) if low < high else self

    def ticks(self) -> dict[float, str]:
        """Round values, with the digits that tell them apart."""
        if self.labels:
            return {float(at): label for at, label in enumerate(self.labels)}
        if self.low < self.floor:
            return Axis(self.title, self.floor, self.high, self.is_log).ticks()
        is_decades = self.is_log and self.high - self.low > 2
        low, high = (10**self.low, 10**self.high) if self.is_log and not is_decades else (self.low, self.high)
        if self.is_log and not is_decades and high > 6 * low:
            rounds = (
                step * 10.0**power for power in range(int(self.low) - 1, int(self.high) + 1) for step in (1, 2, 5)
            )
            return {value: _tick(value, 6) for value in rounds if low <= value <= high}
        rough = (high - low) / TICKS
        unit = 10.0 ** math.floor(math.log10(rough))
        step = max(next(unit * factor for factor in (1, 2, 5, 10) if unit * factor > 0.9 * rough), is_decades)
        values = [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
        if is_decades:
            return {10.0**power: _tick(10.0**power, 6) for power in values}
        digits = 2 + int(math.log10(max(abs(low), abs(high)) / step + 1))
        return {value: _tick(value, max(digits, 6)) for value in values}


def _tick(value: float, digits: int) -> str:
    return f"{value:,.{digits}g}".replace("-", "−")


def _scaled(values: ArrayLike, is_log: bool) -> Floats:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log10(values) if is_log else np.asarray(values, np.float64)


class Chart:
    def __init__(self, x: Axis, y: Axis) -> None:
        self.x, self.y = x, y
        self.marks: list[Markup] = []
        self.outside: list[Markup] = []
        self.legend: dict[str, str] = {}

    def line(self, x: ArrayLike, y: ArrayLike, colour: str = BLUE, label: str = "") -> None:
        self._mark("line", "M" + " ".join(_pixels(self.x.share(x, 100), self.y.share(y, 100))), colour, label)

    def points(self, x: ArrayLike, y: ArrayLike, colour: str = BLUE, label: str = "") -> None:
        """A dot is a stroke of no length with a round cap. Far ones sit on the edge."""
        places = _pixels(self.x.share(x), self.y.share(y))
        self._mark("points", "".join(f"M{place}h0" for place in places), colour, label)

    def band(self, x: Floats, low: Floats, high: Floats, colour: str) -> None:
        places = _pixels(self.x.share(np.r_[x, x[::-1]]), self.y.share(np.r_[low, high[::-1]]))
        self._mark("band", "M" + " ".join(places), "", "", fill=colour)

    def whiskers(self, x: Floats, low: Floats, high: Floats, colour: str) -> None:
        ends = (_pixels(self.x.share(x[high > low]), self.y.share(end[high > low])) for end in (low, high))
        self._mark("interval", "".join(map("M{} {}".format, *ends)), colour, "")

    def bars(self, along: Floats, weights: Floats, width: float) -> None:
        """At the foot of the chart. Their places and width are shares of the axis."""
        heights, size = (BOTTOM - TOP) * 0.9 * BAR_SHARE * _relative(weights), (RIGHT - LEFT) * width
        bars = zip((LEFT + (RIGHT - LEFT) * along - size / 2).tolist(), heights.tolist(), strict=True)
        self._mark(
            "weight", "".join(f"M{x:.1f} {BOTTOM}v-{h:.1f}h{size:.1f}V{BOTTOM}" for x, h in bars if h > 0), "", ""
        )

    def margins(self, across: Floats, up: Floats) -> None:
        """The weight of a heat map's columns above it, and of its rows beside it."""
        wide, tall = (RIGHT - LEFT) / len(across), (BOTTOM - TOP) / len(up)
        bars = [
            f"M{LEFT + wide * (at + 0.1):.1f} {TOP - 2}v-{14 * size:.1f}h{0.8 * wide:.1f}V{TOP - 2}"
            for at, size in enumerate(_relative(across).tolist())
        ]
        bars += [
            f"M{RIGHT + 2} {BOTTOM - tall * (at + 0.1):.1f}h{14 * size:.1f}v-{0.8 * tall:.1f}H{RIGHT + 2}"
            for at, size in enumerate(_relative(up).tolist())
        ]
        self.outside.append(tag("path", d="".join(bars), class_="weight"))

    def flags(self, x: ArrayLike, y: ArrayLike, style: str) -> None:
        """A small dot, or for the style "empty" a cross, at each place."""
        stroke = "m-2-2l4 4m0-4l-4 4" if style == "empty" else "h0"
        self._mark(style, "".join(f"M{place}{stroke}" for place in _pixels(self.x.share(x), self.y.share(y))), "", "")

    def density(self, x: ArrayLike, y: ArrayLike, colour: str = BLUE, label: str = "") -> None:
        """Nested contours, whose shades add up towards the densest part."""
        for rank, rings in enumerate(contours(self.x.share(x, 1), self.y.share(y, 1))):
            outline = "".join(f"M{' '.join(_pixels(*ring[:: 1 + (len(ring) > 40)].T))}z" for ring in rings)
            self._mark("density inner" if rank else "density", outline, colour, label, fill=colour)

    def guide(self, x: float | None = None, y: float | None = None) -> None:
        """A dashed line: upright at `x`, level at `y`, or else the diagonal."""
        across = np.array([0.0, 1.0]) if x is None else self.x.share([x, x])
        up = np.array([0.0, 1.0]) if y is None else self.y.share([y, y])
        self._mark("guide", "M" + " ".join(_pixels(across, up)), "", "")

    def region(self, inside: Mask, colour: str, style: str = "region") -> None:
        """Shades the cells of a grid whose first row is the lowest, as one rectangle for each run of a row."""
        rows, columns = np.nonzero(np.diff(inside, axis=1, prepend=False, append=False))
        runs = zip(rows[::2].tolist(), columns[::2].tolist(), columns[1::2].tolist(), strict=True)
        outline = "".join(f"M{start} {row}H{end}v1H{start}z" for row, start, end in runs)
        scale = f"{(RIGHT - LEFT) / inside.shape[1]:.5f} 0 0 {(TOP - BOTTOM) / inside.shape[0]:.5f}"
        transform = f"matrix({scale} {LEFT} {BOTTOM})"
        self.marks.append(tag("path", d=outline, fill=colour, class_=style, transform=transform))

    def _mark(self, style: str, outline: str, colour: str, label: str, fill: str = "") -> None:
        if outline.removeprefix("M"):
            hint = tag("title", label) if label else ""
            self.marks.append(tag("path", hint, d=outline, stroke=colour, fill=fill, class_=style))
            self.legend |= {label: colour} if label else {}

    def html(self) -> Markup:
        window = {"x": LEFT - 2, "y": TOP - 2, "width": RIGHT - LEFT + 4, "height": BOTTOM - TOP + 4}
        clipped = tag("svg", *self.marks, viewBox=" ".join(map(str, window.values())), **window)
        top, right, left = 14 * bool(self.outside), 6 * bool(self.outside), self._indent
        below = self._drop - 14 * (not self.x.title)
        box = f"{-left:.0f} {-top} {WIDTH + left + right:.0f} {HEIGHT + top + below:.0f}"
        svg = tag("svg", *self._frame(), clipped, *self.outside, viewBox=box, role="img", class_="chart")
        entries = [tag("li", tag("i", style=f"background:{ink}"), name(label)) for label, ink in self.legend.items()]
        return Markup().join([svg, tag("ul", *entries[:LEGEND_ENTRIES], class_="legend")])

    @property
    def _drop(self) -> float:
        """The further height of the names of levels, which slant where they would not fit side by side."""
        longest = LETTER * min(max(map(len, self.x.labels), default=0), LONGEST_LABEL)
        return 0.8 * longest if (longest + 3) * len(self.x.labels) > RIGHT - LEFT else 0

    @property
    def _indent(self) -> float:
        return max(LETTER * min(max(map(len, self.y.labels), default=0), LONGEST_LABEL) - LEFT + 22, 0)

    def _frame(self) -> list[Markup]:
        across = {LEFT + (RIGHT - LEFT) * float(self.x.share(at)): text for at, text in self.x.ticks().items()}
        up = {BOTTOM + (TOP - BOTTOM) * float(self.y.share(at)): text for at, text in self.y.ticks().items()}
        grid = "".join(f"M{x:.1f} {TOP}V{BOTTOM}" for x in across) + "".join(f"M{LEFT} {y:.1f}H{RIGHT}" for y in up)
        is_crowded = any(right - left < 6 * len(across[right]) + 4 for left, right in pairwise(across))
        upright = f"translate({9 - self._indent:.0f} {(TOP + BOTTOM) / 2}) rotate(-90)"
        if self._drop:
            slant = f"translate({{:.1f}} {BOTTOM + 9}) rotate({-45 if len(across) < 16 else -60})".format
            ticks = [
                _label(across[x], transform=slant(x + 2), class_="end") for x in list(across)[:: 1 + len(across) // 26]
            ]
        else:
            step = 1 + (is_crowded and not self.x.labels)
            ticks = [_label(across[x], x=f"{x:.1f}", y=BOTTOM + 14) for x in list(across)[::step]]
        return [
            tag("path", d="" if self.y.labels else grid, class_="grid"),
            tag("rect", x=LEFT, y=TOP, width=RIGHT - LEFT, height=BOTTOM - TOP),
            *ticks,
            *(_label(up[y], x=LEFT - 4, y=f"{y + 3:.1f}", class_="end") for y in list(up)[:: 1 + len(up) // 21]),
            tag("text", _cut(self.x.title), x=(LEFT + RIGHT) / 2, y=f"{HEIGHT - 5 + self._drop:.0f}", class_="title"),
            tag("text", _cut(self.y.title), transform=upright, class_="title"),
        ]


def _label(text: str, **attributes: object) -> Markup:
    """A long one is shown whole under the pointer."""
    whole = tag("title", text) if len(text) > LONGEST_LABEL else ""
    return tag("text", _cut(text, LONGEST_LABEL), whole, **attributes)


def _relative(weights: Floats) -> Floats:
    return weights / (weights.max(initial=0) or 1)


def _pixels(x: Floats, y: Floats) -> list[str]:
    places = np.column_stack([LEFT + (RIGHT - LEFT) * x, BOTTOM + (TOP - BOTTOM) * y])
    return [f"{across:.1f},{up:.1f}" for across, up in places[~np.isnan(places).any(axis=1)].tolist()]


def _cut(text: str, longest: int = LONGEST_TITLE) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"


def extent(values: Floats) -> Floats:
    """Two values for an axis to span, each from a mean of several rows near that end."""
    ordered = np.sort(values[np.isfinite(values)])
    ordered = ordered[(wild := len(ordered) // 200) : len(ordered) - wild]
    if not len(ordered):
        return ordered
    low, high = ordered[:FEWEST_ROWS].mean(), ordered[-FEWEST_ROWS:].mean()
    margin = (high - low) / np.sqrt(len(ordered) + 20)  # fewer rows have wider kernels
    return np.array([low - margin, high + margin])


def contours(x: Floats, y: Floats) -> list[list[Floats]]:
    """Of points in the unit square: for each of `SHARES`, the (n, 2) rings round that share of their density."""
    points = np.array([x, y])[:, (np.abs(x - 0.5) <= 0.5) & (np.abs(y - 0.5) <= 0.5)]
    if points.shape[1] < FEWEST_ROWS:
        return []
    density = _density(points)
    falling = np.sort(density, axis=None)[::-1]
    levels = falling[np.searchsorted(np.cumsum(falling), np.multiply(SHARES, falling.sum()))]
    centres = (np.arange(-1, CELLS + 1) + 0.5) / CELLS
    tracer = contour_generator(centres, centres, np.pad(density, 1).T)  # the border closes every ring
    return [list(map(np.asarray, tracer.lines(level))) for level in np.unique(np.maximum(levels, LOWEST_LEVEL))]


def _density(points: Floats) -> Floats:
    """A Gaussian kernel estimate with Scott's bandwidth, as a convolution of the binned points."""
    counts = np.histogram2d(points[0], points[1], CELLS, [(0, 1), (0, 1)])[0]
    precision = np.linalg.inv(np.cov(points) * points.shape[1] ** (-1 / 3) + NARROWEST**2 * np.eye(2))
    steps = np.fft.fftfreq(2 * CELLS) * 2
    offsets = np.array(np.meshgrid(steps, steps, indexing="ij"))
    kernel = np.exp(-np.einsum("ixy,ij,jxy->xy", offsets, precision, offsets) / 2)
    return np.fft.irfft2(np.fft.rfft2(counts, kernel.shape) * np.fft.rfft2(kernel))[:CELLS, :CELLS].clip(min=0)
