"""The web pages of MLflow and Prefect."""

import os
import secrets
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from prefect.settings import get_current_settings

from linfold.credentials import conceal
from linfold.errors import InputError, LinfoldError
from linfold.flows.home import LOOPBACK, MLFLOW_UI_PORT, home, start_module, tracking_uri
from linfold.flows.servers.connect import prefect_server
from linfold.flows.tracking.recorder import open_store


@contextmanager
def pages(port: int = MLFLOW_UI_PORT) -> Iterator[dict[str, tuple[str, Path | None]]]:
    """Serves whichever of the two is embedded. Gives each one's address and, if it is ours, the file of its login."""
    with ExitStack() as stack:
        mlflow, login = tracking_uri(), None
        if not mlflow.startswith("http"):
            mlflow = stack.enter_context(_mlflow_page(port, login := _login_file()))
        embedded = stack.enter_context(prefect_server())
        prefect = conceal(str(get_current_settings().ui_url))
        yield {"MLflow": (conceal(mlflow), login), "Prefect": (prefect, embedded.password_file if embedded else None)}


def _login_file() -> Path:
    """It lasts, so that a browser can remember it."""
    (path := home() / "mlflow.password").touch(mode=0o600)
    if not path.read_text():
        path.write_text(f"linfold:{secrets.token_urlsafe(24)}")
    return path


@contextmanager
def _mlflow_page(port: int, login: Path) -> Iterator[str]:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port}: {error}. Give another --port.") from None
    open_store().open()  # creates the store under our lock, which MLflow's server would not take
    log, (user, password) = home() / "mlflow-ui.log", login.read_text().strip().split(":", 1)
    options = f"--host={LOOPBACK}", f"--port={port}", f"--artifacts={home() / 'mlartifacts'}"
    settings = {"BACKEND_STORE_URI": tracking_uri(), "TRACKING_USERNAME": user, "TRACKING_PASSWORD": password}
    environment = os.environ | {f"MLFLOW_{name}": value for name, value in settings.items()}
    with log.open("w") as output:
        process = start_module("linfold.flows.servers.mlflow_server", *options, log=output, env=environment, cwd=home())
    try:
        while not _is_listening(port):
            if process.poll() is not None:
                raise LinfoldError(f"MLflow's page did not start. See {log}.")
            time.sleep(0.2)
        yield f"http://{LOOPBACK}:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
