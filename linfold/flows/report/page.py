"""A report, as a page that needs nothing else and as a summary in Markdown."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

from linfold import __version__
from linfold.datasets.io.writers import replacing
from linfold.errors import InputError
from linfold.flows.report.markup import ReportTable, as_markdown, card, number, tag
from linfold.flows.report.row_cards import PARTS
from linfold.flows.results import Metrics, by_part
from linfold.flows.tracking.records import Entry

FILE = "report.html"
HEADLINE_METRICS = ("balanced_accuracy", "accuracy", "roc_auc", "f1", "r2", "rmse", "mae", "deviance", "flagged")
GLM_HEADLINES = ("deviance", "gini", "mae")
HEADLINES = 4

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)
_STYLE = Markup("""
* { box-sizing: border-box }
body { margin: 0; background: #f4f6f9; color: #1c2430; font: 14px/1.45 system-ui, sans-serif }
header, main, footer { max-width: 1240px; margin: auto; padding: 0 20px }
header { display: flex; flex-wrap: wrap; gap: 12px 32px; justify-content: space-between; padding: 24px 20px 18px }
h1 { margin: 0; font-size: 26px; line-height: 1.25 }
h2 { margin: 0; font-size: 15px }
h1, p, li, dd { overflow-wrap: anywhere }
p, footer, dt, th, .legend { color: #5d6878 }
p { margin: 2px 0 10px; font-size: 12.5px }
header p { margin: 2px 0 0; font-size: 14px }
dl { display: flex; flex-wrap: wrap; gap: 8px 28px; margin: 0 }
dd { margin: 0 }
header dd { color: #2f6fd0; font-size: 26px; font-weight: 600; line-height: 1.25 }
header dl div { display: flex; flex-direction: column-reverse; justify-content: flex-end }
dt { font-size: 12.5px }
footer { padding: 16px 20px 24px; font-size: 12px }
main { display: grid; gap: 14px; grid: auto-flow dense / repeat(auto-fill, minmax(min(320px, 100%), 1fr)) }
section { min-width: 0; padding: 14px 16px; border: 1px solid #e1e5ec; border-radius: 10px; background: #fff }
@media (min-width: 720px) { .wide { grid-column: span 2 } .tall { grid-row: span 2 } }
.full { grid-column: 1 / -1; grid-row: auto }
.body { overflow-x: auto }
.notes { margin: 0; padding-left: 18px; font-size: 13px }
table { width: 100%; border-collapse: collapse; font-size: 12.5px; font-variant-numeric: tabular-nums }
th, td { padding: 3px 0 3px 12px; text-align: right; white-space: nowrap }
th { font-weight: 500 }
td { border-top: 1px solid #eef1f5 }
th:first-child, td:first-child { padding-left: 0; text-align: left }
.error { display: block; color: #d1435b; text-align: left; white-space: normal; overflow-wrap: anywhere }
.ranked tbody tr:first-child { font-weight: 600 }
.name { display: inline-block; max-width: 15em; overflow: hidden; text-overflow: ellipsis; vertical-align: bottom }
.terms td:nth-child(2) { width: 100%; min-width: 70px }
.terms th:nth-child(2) { text-align: center; white-space: normal }
.code td { border: 0; padding-top: 1px; padding-bottom: 1px }
.matrix td { width: 1%; padding: 1px; border: 0 }
.matrix td:first-child { width: .01%; padding-right: 10px }
.matrix th { padding: 3px 2px; text-align: center }
.matrix th .name { max-width: 8em; max-height: 4.4em; white-space: normal }
.heat { display: grid; place-items: center; min-height: 22px; padding: 0 3px; border-radius: 3px; font-size: 12px }
section:not([class]) .heat { aspect-ratio: 5 / 3; width: 100% }
.wide .terms .name { max-width: 20em }
.full .terms .name { max-width: 32em }
.bar { display: block; min-width: 1px; height: 7px; margin: 2px 0; border-radius: 2px }
.bar:only-child { height: 11px }
.chart, .strip { display: block; width: 100% }
.strip { height: 16px }
.strip path { vector-effect: non-scaling-stroke }
.effect { stroke-width: 10; opacity: .65 }
.whisker { fill: none; stroke: #1c2430 }
.chart { max-width: 480px; margin: auto; overflow: visible }
.chart text { fill: #5d6878; font-size: 10px; text-anchor: middle }
.chart .end { text-anchor: end }
.chart .title { fill: #1c2430; font-size: 11px }
.chart rect { fill: none; stroke: #c9d0db }
.body:has(> figure) {
  display: grid; gap: 14px 22px; grid: auto-flow / repeat(auto-fill, minmax(min(290px, 100%), 1fr))
}
figure { min-width: 0; margin: 0 }
figcaption { margin-bottom: 2px; color: #5d6878; font-size: 12px; overflow-wrap: anywhere }
figcaption strong { color: #1c2430; font-size: 13px; font-weight: 600 }
figcaption .name { max-width: 100%; white-space: nowrap }
.band { opacity: .18 }
.interval { stroke-width: 1.4; opacity: .55 }
.weight { fill: #cdd3dd }
.cells { shape-rendering: crispEdges }
.clear { stroke: #1c2430; stroke-width: 2.2; stroke-linecap: round }
.empty { stroke: #a7b0be; stroke-width: .7 }
.grid { stroke: #eef1f5 }
.line { fill: none; stroke-width: 1.7; stroke-linejoin: round }
.points { stroke-width: 5; stroke-linecap: round }
.density { fill-opacity: .22; fill-rule: evenodd; stroke-opacity: .7; stroke-width: .8; stroke-linejoin: round }
.inner { stroke-opacity: .15 }
.guide { stroke: #5d6878; stroke-dasharray: 4 3 }
.region { opacity: .13; shape-rendering: crispEdges }
.legend { display: flex; flex-wrap: wrap; gap: 0 12px; justify-content: center; margin: 4px 0 0; padding: 0 }
.legend li { list-style: none; font-size: 12px; white-space: nowrap }
.legend i { display: inline-block; width: 9px; height: 9px; margin-right: 5px; border-radius: 50% }
""")


@dataclass(frozen=True)
class Report:
    title: str
    subtitle: str
    facts: Mapping[str, str]
    metrics: Metrics
    notes: Sequence[str]
    cards: Sequence[Markup]
    excerpts: Sequence[ReportTable] = ()
    """The tables that the summary repeats, beside the facts and scores."""
    family: str | None = None
    """Of a GLM that its deviance judges better than squared errors do."""

    def entry(self) -> Entry:
        return Entry(files={FILE: self.html()})

    def html(self) -> str:
        heading = tag("div", tag("h1", self.title), tag("p", self.subtitle))
        header = tag("header", heading, _definitions(self._headlines()))
        notes = [card("Notes", "", tag("ul", *(tag("li", note) for note in self.notes), class_="notes"), "full")]
        facts = card("Data and run", "", _definitions(self.facts), "full")
        scores = [card("Scores", "", ReportTable(*by_part(self.metrics)).html())]
        main = tag("main", *scores * bool(self.metrics), *self.cards, facts, *notes * bool(self.notes))
        head = tag("head", _HEAD, tag("title", f"{self.title}: {self.subtitle}"), tag("style", _STYLE))
        body = tag("body", header, main, tag("footer", f"linfold {__version__}"))
        return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"

    def markdown(self) -> str:
        facts = (f"- {as_markdown(name)}: {as_markdown(value)}" for name, value in self.facts.items())
        tables = (table.markdown() for table in (*self.excerpts, ReportTable(*by_part(self.metrics))) if table.rows)
        parts = (f"## {as_markdown(self.title)}", as_markdown(self.subtitle), "\n".join(facts), *tables)
        return "\n\n".join((*parts, *map(as_markdown, self.notes)))

    def _headlines(self) -> dict[str, str]:
        part = next((part for part in PARTS if any(key.startswith(part) for key in self.metrics)), "")
        names = HEADLINE_METRICS if self.family is None else GLM_HEADLINES
        titles = {f"{part}_{name}": f"{part} {name.replace('_', ' ')}" for name in names}
        titles |= {f"{part}_deviance": f"{part} {self.family} deviance"} if self.family else {}
        keys = [key for key in titles if key in self.metrics][:HEADLINES]
        return {titles[key]: number(self.metrics[key]) for key in keys}


def check_destination(option: str, location: str, inputs: Iterable[Path]) -> None:
    """Of a report or a model, before the work that it is to hold."""
    path = Path(location)
    if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise InputError(f"{option} {path} must name a file in a folder that exists and can be written.")
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise InputError(f"{option} {path} would overwrite the data or model that it comes from. Name another file.")


def write_page(path: str, page: str) -> None:
    with replacing(path) as file:
        file.write(page.encode())


def _definitions(values: Mapping[str, str]) -> Markup:
    return tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in values.items()))
