"""The folder that holds the embedded servers' state, and the processes that work in it."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import IO, Any
from urllib.request import getproxies

from linfold.errors import InputError

LOOPBACK = "127.0.0.1"
MLFLOW_UI_PORT = 4300


def home(subfolder: str = "") -> Path:
    folder = Path(os.environ.get("LINFOLD_HOME") or "~/.linfold").expanduser().absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / subfolder).mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder / subfolder}: {error.strerror}. Set LINFOLD_HOME elsewhere.") from None
    return folder / subfolder


def start_module(module: str, *arguments: object, log: IO[str], **settings: Any) -> Popen[bytes]:
    """In a session of its own: Ctrl-C must not reach it, or the interrupted run is never marked."""
    command = [sys.executable, "-P", "-m", module, *map(str, arguments)]
    settings.setdefault("start_new_session", True)
    return Popen(command, stdin=DEVNULL, stdout=log, stderr=log, **settings)


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Locks a folder itself, so that no lock file outlives it. Raises an `OSError` if it is taken or has gone."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        if not os.path.samestat(os.fstat(handle), folder.stat()):
            raise FileNotFoundError(folder)
        yield
    finally:
        os.close(handle)


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}"


def bypass_proxies_on_loopback() -> None:
    """A proxy cannot reach this machine's own servers, and would be sent their passwords."""
    proxies = getproxies()
    if proxies.keys() - {"no"} and proxies.get("no") != "*":
        spared = ",".join([proxies.get("no", ""), os.environ.get("NO_PROXY", ""), LOOPBACK, "localhost", "::1"])
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(dict.fromkeys(filter(None, spared.split(","))))
