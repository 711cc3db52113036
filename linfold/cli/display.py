"""Progress on standard error, and results as short tables. Users' text is never read as markup."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table as TextTable

from linfold.credentials import conceal
from linfold.flows.results import (
    Description,
    EvaluationResult,
    Leaderboard,
    Published,
    Shown,
    Tracked,
    TrainingResult,
    by_part,
    drift_table,
    group_table,
)
from linfold.wording import listed

SHOWN_SMOOTHS = 30
SHOWN_DRIFTS = 10
UNWRAPPED = 10_000
QUIET_SECONDS = 30

Row = Sequence[str | float | None]

_LITERAL: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "soft_wrap": True}
_results = Console(file=sys.stdout, width=None if sys.stdout.isatty() else UNWRAPPED, **_LITERAL)
_remarks = Console(file=sys.stderr, **_LITERAL)


def say(text: str) -> None:
    _results.print(conceal(text))


def tell(*notes: str) -> None:
    for note in notes:
        _remarks.print(note, style="dim")


class _Teller(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage())


def show_notes() -> None:
    logger = logging.getLogger("linfold")
    logger.addHandler(_Teller())
    logger.setLevel(logging.INFO)
    logger.propagate = False


@contextmanager
def progress() -> Iterator[None]:
    """Shows a run's notes as they come, and the pass in hand: on a terminal always, and in a log now and then."""
    show_notes()
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    logging.getLogger("linfold.progress").disabled = _remarks.is_terminal
    with Progress(*columns, console=_remarks, transient=True, disable=not _remarks.is_terminal) as bar:
        line = bar.add_task("starting", total=None)
        from linfold.core.engine import Meter

        def advance(purpose: str, done: int, total: int) -> None:
            # One more than there is, or the clock would stop at the end of the first pass.
            bar.update(line, description=f"pass {meter.passes}: {purpose}", completed=done, total=total + 1)

        def tell_now_and_then() -> None:
            while not ended.wait(QUIET_SECONDS):
                [task] = bar.tasks
                done = f", {task.completed:,.0f} of {task.total - 1:,.0f} partitions" if task.total else ""
                tell(f"after {task.elapsed:,.0f} s, {task.description}{done}")

        meter, ended = Meter(advance), Event()
        if not _remarks.is_terminal:
            Thread(target=tell_now_and_then, daemon=True).start()
        try:
            with meter.running():
                yield
        finally:
            ended.set()


def training(result: TrainingResult) -> None:
    if result.candidates:
        keys = [f"{part}_{result.metric}" for part in ("cv", "test") if f"{part}_{result.metric}" in result.metrics]
        rows: list[Row] = [
            (one.name, *(one.metrics.get(key) for key in keys), "failed" if one.error else "winner" * (not rank))
            for rank, one in enumerate(result.candidates)
        ]
        _table(("candidate", *keys, ""), rows)
    _terms(result, f"`linfold show {result.run_id[:8]}` has more")
    _table(*by_part(result.metrics))
    facts = {"model": result.model + (f", alpha {result.alpha:.4g}" if result.alpha else "")} | _decisions(result)
    if result.overdispersion is not None:
        facts["dispersion"] = f"{result.overdispersion:.4g}, by Pearson's chi-square; above 1 is overdispersion"
    _list(facts | _facts(result) | _whereabouts(result) | {"report": result.report})


def shown(result: Shown) -> None:
    _terms(result, "its run's coefficients.csv has the rest")
    _table(*by_part(result.metrics))
    facts = {"model": result.model, "target": listed(result.targets, spell=str), **_decisions(result)}
    facts |= {"run": result.run_id, "model URI": result.model_uri, "report": result.report}
    _list({name: value for name, value in facts.items() if value})


def _terms(model: Description, where: str) -> None:
    main = model.main_coefficients
    titles, count = max([[], *map(list, main.values())], key=len), len(main.keys() - {"(intercept)"})
    cuts = [f"the {count} of {model.terms:,} terms with the largest effects"] * (0 < count < model.terms)
    cuts += [f"{len(titles)} of {model.predictors:,} columns"] * (0 < len(titles) < model.predictors)
    rows: list[Row] = [(term, *map(cells.get, titles)) for term, cells in main.items()]
    _table(("term", *titles), rows, f"Shown: {', and '.join(cuts)}; {where}." * bool(cuts))
    smooths = sorted(model.smooth_terms.items(), key=lambda item: -(item[1] or 0))
    rows = [(term, "" if edf is None else f"{edf:5.1f}") for term, edf in smooths[:SHOWN_SMOOTHS]]
    _table(("smooth term", "  edf"), rows, f"Shown: {len(rows)} of {len(smooths):,}." * (len(rows) < len(smooths)))


def _decisions(model: Description) -> dict[str, str]:
    facts = {"base": listed([f"{column}={level}" for column, level in model.base_levels.items()], 20, str)}
    facts["positive"] = model.positive or ""
    if (threshold := model.threshold) is not None:
        facts["threshold"] = listed(threshold if isinstance(threshold, list) else [threshold], spell="{:.4g}".format)
    return {name: value for name, value in facts.items() if value}


def published(runs: Sequence[Published]) -> None:
    for run in runs:
        _list({"run": run.run_id} | _whereabouts(run))
    if not runs:
        say("No model is waiting to be published.")


def _whereabouts(result: TrainingResult | Published) -> dict[str, str]:
    facts = {"model URI": result.model_uri}
    if registration := result.registration:
        facts["registry"] = registration.describe()
    return facts


def evaluation(result: EvaluationResult) -> None:
    _table(*by_part(result.metrics))
    header, drifts = drift_table(result)
    _table(header, drifts[:SHOWN_DRIFTS])
    header, groups = group_table(result)
    _table(header, [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in groups])
    _list(_facts(result))


def leaderboard(board: Leaderboard) -> None:
    rows: list[Row] = [
        (run.run_id[:8], run.name, run.score, "*" * (not run.same_rows), *run.params.values()) for run in board.runs
    ]
    _table(("run", "name", board.metric, "", *board.runs[0].params), rows)
    if not all(run.same_rows for run in board.runs):
        say("* Scored on different rows than the first, so the scores do not compare.")
    if board.unranked:
        say(f"Runs left out for lack of {board.metric}: {board.unranked}")


def _facts(result: Tracked) -> dict[str, str]:
    return {
        "rows": ", ".join(f"{count:,} {kind}" for kind, count in result.rows.items()),
        "passes": f"{result.passes}, in {sum(result.seconds.values()):.1f} s",
        "run": result.run_id,
    }


def _list(facts: dict[str, str]) -> None:
    say("\n".join(f"{name:<11}{value}" for name, value in facts.items()))


def _number(value: float) -> str:
    return "0" if value == 0 else f"{value:#.5g}"


def _table(header: Sequence[str], rows: Iterable[Row], remark: str = "") -> None:
    if not (rows := list(rows)):
        return
    table = TextTable(box=None, pad_edge=False)
    for title, cell in zip(header, rows[0], strict=True):
        table.add_column(title, justify="left" if isinstance(cell, str) else "right", overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else cell if isinstance(cell, str) else _number(cell) for cell in row))
    _results.print(table, soft_wrap=False)
    _results.print(f"{remark}\n" * bool(remark))
