"""Holds the `Store` in a helper process.

MLflow takes as long to load as everything else together, so it loads on another core. The helper also
outlives its parent: when the line closes, however the parent ended, it marks the runs left open as killed,
and their flow runs as crashed.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import count
from multiprocessing.connection import Connection, Pipe
from threading import Lock, Thread
from typing import TYPE_CHECKING, Any, cast

from linfold.credentials import conceal
from linfold.errors import LinfoldError, UnavailableError
from linfold.flows.home import bypass_proxies_on_loopback, home, start_module, tracking_uri
from linfold.flows.loading import loading

if TYPE_CHECKING:
    from linfold.flows.tracking.store import Store

_MLFLOW_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # MLflow's own default waits four minutes for a dead server
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "60",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "OPENBLAS_NUM_THREADS": "1",  # idle ones spin
}
_NOT_NEEDED = ("polars", "pyspark", "scipy")
"""MLflow imports these if it finds them, for kinds of data that we never give it."""


def open_store() -> Store:
    """Returns at once; the first call on the store waits for it to load. Later runs reuse the helper."""
    recorder = _recorder(tracking_uri(), home())
    if recorder.process.poll() is not None:
        _recorder.cache_clear()
        return open_store()
    return cast("Store", recorder)


class _Recorder:
    """Forwards method calls."""

    def __init__(self) -> None:
        bypass_proxies_on_loopback()
        self.line, theirs = Pipe()
        with theirs, (home() / "mlflow.log").open("a") as log:
            handle, environment = theirs.fileno(), _MLFLOW_DEFAULTS | dict(os.environ)
            self.process = start_module(__name__, handle, log=log, env=environment, pass_fds=[handle])
        Thread(target=self.process.wait, daemon=True).start()
        self.tickets = count()
        self.turn = Lock()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with self.turn:
            ticket = next(self.tickets)
            try:
                self.line.send((ticket, method, args, kwargs))
                answered = None
                while answered != ticket:  # an interrupted call leaves its answer on the line
                    answered, answer = self.line.recv()
            except EOFError, ConnectionError:
                raise LinfoldError(f"MLflow's process has ended. See {home() / 'mlflow.log'}.") from None
        if isinstance(answer, LinfoldError):
            raise answer
        return answer


@lru_cache(maxsize=1)
def _recorder(*_settings: object) -> _Recorder:
    return _Recorder()


def _serve(line: Connection) -> None:
    with loading(without=_NOT_NEEDED):
        from linfold.flows.tracking.store import Store, is_outage
    with loading():
        store = Store(tracking_uri())
        with suppress(Exception):  # the first call meets the same error, and can report it
            store.open()
    with suppress(EOFError, ConnectionError):
        while True:
            ticket, method, args, kwargs = line.recv()
            try:
                answer = getattr(store, method)(*args, **kwargs)
            except LinfoldError as error:
                answer = error
            except Exception as error:
                kind, fault = (UnavailableError, "does not answer") if is_outage(error) else (LinfoldError, "failed")
                reason = " ".join(str(error).partition("Response body:")[0].split())  # which may be a whole page
                answer = kind(conceal(f"MLflow at {store.uri} {fault}: {reason}"))
            line.send((ticket, answer))
    for flow_run_id, connection in store.guarded.items():
        if connection:
            _mark_crashed(flow_run_id, connection)
    with suppress(Exception):
        store.end_open_runs()
    os._exit(0)


def _mark_crashed(flow_run_id: str, connection: dict[str, Any]) -> None:
    from prefect.client.orchestration import SyncPrefectClient

    from linfold.flows.tracking.flow_runs import end_flow_run
    from linfold.flows.tracking.open_runs import KILLED, postpone

    try:
        with SyncPrefectClient(**connection) as client:
            end_flow_run(client, flow_run_id, KILLED)
    except Exception:  # a server that is down must not keep the other from hearing
        postpone(flow_run_id, KILLED)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
