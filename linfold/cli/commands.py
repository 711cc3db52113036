"""What each command does. Each imports only what it needs, and only once its options are found sound."""

import gc
import logging
import os
import signal
import sys
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json

from linfold.cli import display
from linfold.credentials import conceal
from linfold.flows import launch
from linfold.flows.loading import loading
from linfold.flows.tracking.recorder import open_store
from linfold.job import Job, Names

YOUNG_OBJECTS = 200_000
"""Between garbage collections. At Python's 700, much of a short run goes on scanning the libraries."""


def execute(command: str, options: dict[str, Any]) -> None:
    gc.set_threshold(YOUNG_OBJECTS)
    if command != "schedule":  # which has nothing else to show
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")  # its page has the full log
        os.environ.setdefault("PREFECT_LOGGING_INTERNAL_LEVEL", "CRITICAL")
        logging.raiseExceptions = False  # or Prefect prints each log line that a lost server does not take
    as_json = options.pop("json", False)
    with redirect_stdout(sys.stderr):
        result, show = _COMMANDS[command](**options)
    if as_json:
        is_utf8 = sys.stdout.encoding.lower() == "utf-8"
        print(to_json(result, exclude_none=True, inf_nan_mode="null", ensure_ascii=not is_utf8).decode())
    else:
        show(result)
    gc.freeze()  # spares the exit a last collection


Outcome = tuple[Any, Callable[[Any], None]]


@contextmanager
def _tracked(flow: str) -> Iterator[None]:
    """Starts the other processes of a run as early as it can, and imports the flow's module while they load."""
    open_store()
    with display.progress():
        with loading():
            from linfold.flows.servers.connect import start_prefect

            start_prefect()
            from linfold.flows.precompile import start_compiling

            start_compiling()
            import_module(flow)
        yield


def _train(job: str | None = None, **options: Any) -> Outcome:
    described = Job.from_file(job, **options) if job else Job.of(options)
    with _tracked("linfold.flows.train.flow"):
        return launch.train(described), display.training


def _evaluate(model: str, **options: Any) -> Outcome:
    job = Job.of(options)
    with _tracked("linfold.flows.evaluate"):
        return launch.evaluate(model, job), display.evaluation


def _predict(
    model: str,
    out: str,
    keep: str = "",
    partition_by: str = "",
    project: bool = False,
    explain: int | None = None,
    interval: float | None = None,
    interval_for: Any = None,
    **options: Any,
) -> Outcome:
    job = Job.of(options)
    with loading():
        from linfold.flows.predict import predict

    with display.progress():
        kept, keys = map(TypeAdapter(Names).validate_python, (keep, partition_by))
        written = predict(model, job, out, kept, project, keys, explain, interval, interval_for)
    display.tell(*written.notes)
    return written, lambda _: display.say(f"Wrote {written.rows:,} predictions to {conceal(out)}")


def _export(model: str, out: str, keep: str = "", **options: Any) -> Outcome:
    from linfold.export.files import export
    from linfold.flows.predict import open_model

    export(open_model(model), out, keep=TypeAdapter(Names).validate_python(keep), **options)
    return f"Wrote {conceal(out)}", display.say


def _show(**options: Any) -> Outcome:
    from linfold.flows.show import show

    shown = show(**options)
    display.tell(*shown.notes)
    return shown, display.shown


def _compare(**options: Any) -> Outcome:
    from linfold.flows.compare import leaderboard

    return leaderboard(**options), display.leaderboard


def _schedule(file: str, **options: Any) -> Outcome:
    job = Job.from_file(file)
    from linfold.flows.schedule import schedule

    display.show_notes()
    return schedule(job, file, **options), display.say


def _publish(**options: Any) -> Outcome:
    open_store()
    from linfold.flows.registry.delivery import publish_kept

    with display.progress():
        return {"published": publish_kept(**options)}, lambda result: display.published(result["published"])


def _ui(**options: Any) -> Outcome:
    open_store()
    from linfold.flows.servers.pages import pages

    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt), pages(**options) as served:
        lines = (f"{name:<9}{url}" + f"  (its login is in {at})" * bool(at) for name, (url, at) in served.items())
        display.say("\n".join([*lines, "Ctrl-C closes them."]))
        if sys.stderr.isatty():
            for url, _ in reversed(served.values()):
                webbrowser.open(url)
        signal.pause()
    return "Closed.", display.say


def _stop() -> Outcome:
    from linfold.flows.servers.embedded import EmbeddedServer

    was_running = EmbeddedServer.of_home().stop()
    return "Stopped the Prefect server." if was_running else "No server is running.", display.say


_RUNNERS: tuple[Callable[..., Outcome], ...] = (
    _train,
    _show,
    _evaluate,
    _predict,
    _export,
    _compare,
    _schedule,
    _publish,
    _ui,
    _stop,
)
_COMMANDS = {runner.__name__.removeprefix("_"): runner for runner in _RUNNERS}
