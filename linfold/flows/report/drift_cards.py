"""What an evaluation adds to a report: drift, and the scores of each group."""

from collections.abc import Iterator

from markupsafe import Markup

from linfold.flows.report.chart import BLUE
from linfold.flows.report.markup import ReportTable, bar, card, name, part_of
from linfold.flows.results import EvaluationResult, drift_table, group_table

SHOWN_DRIFTS = 12
SHOWN_GROUPS = 50
LARGE_PSI = 0.25


def drift_excerpt(result: EvaluationResult) -> ReportTable:
    header, rows = drift_table(result)
    return ReportTable(header, rows[:SHOWN_DRIFTS])


def drift_cards(result: EvaluationResult) -> Iterator[Markup]:
    header, rows = drift_table(result)
    has_psi = result.score_psi is not None
    sizes = [abs(float(row[-1 if has_psi else 1] or 0)) for row in rows[:SHOWN_DRIFTS]]
    largest = max([LARGE_PSI if has_psi else 1.0, *sizes])
    shown = [(name(row[0]), bar(size / largest, BLUE), *row[1:]) for row, size in zip(rows, sizes, strict=False)]
    caption = (
        "Shift is a number's change of mean in training standard deviations, or the share of rows that changed "
        "level. Spread is the standard deviation over that in training."
    )
    caption += f" By custom, a population stability index (psi) above {LARGE_PSI} is a large change." * has_psi
    table = ReportTable(("feature", "", *header[1:]), shown).html("terms")
    yield card("Drift", caption + part_of(len(shown), len(rows), "features"), table, "wide")
    if result.groups:
        header, rows = group_table(result)
        shown = [tuple(name(cell) if isinstance(cell, str) else cell for cell in row) for row in rows[:SHOWN_GROUPS]]
        caption = "The scores and drift of each group's own rows." + part_of(len(shown), len(rows), "groups")
        yield card("Groups", caption, ReportTable(header, shown).html("terms"), "full")
