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
from linfold.flows.results import EvaluationResult, Leaderboard, Published, Tracked, TrainingResult, by_part

SHOWN_TERMS = 12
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
    if result.coefficients and len(result.coefficients) <= SHOWN_TERMS:
        _table(("term", "coefficient"), [("(intercept)", result.intercept), *result.coefficients.items()])
    _table(*by_part(result.metrics))
    facts = {"model": result.model + (f", alpha {result.alpha:.4g}" if result.alpha else "")}
    _list(facts | _facts(result) | _whereabouts(result))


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
    _table(("drift of", "shift", "spread"), [(d.feature, d.shift, d.spread) for d in result.drift[:SHOWN_DRIFTS]])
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


def _table(header: Sequence[str], rows: Iterable[Row]) -> None:
    if not (rows := list(rows)):
        return
    table = TextTable(box=None, pad_edge=False)
    for title, cell in zip(header, rows[0], strict=True):
        table.add_column(title, justify="left" if isinstance(cell, str) else "right", overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else cell if isinstance(cell, str) else f"{cell:#.5g}" for cell in row))
    _results.print(table, soft_wrap=False)
    _results.print()
