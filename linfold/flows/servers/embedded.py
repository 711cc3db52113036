"""Starts, finds and stops the background Prefect server of a home.

Three file locks, which the system releases however their holders end, are all the coordination there is:
`start` admits one launcher, the server holds `alive` for life, and its users share `used`.
"""

import fcntl
import json
import os
import secrets
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from threading import Thread
from typing import IO, Any

from linfold.errors import LinfoldError
from linfold.flows.home import LOOPBACK, home, start_module

FORMAT_VERSION = 1
START_SECONDS = 180
STOP_SECONDS = 10
_LOG = "server.log"


@dataclass(frozen=True)
class EmbeddedServer:
    folder: Path

    @staticmethod
    def of_home() -> EmbeddedServer:
        folder = home() / "prefect"
        folder.mkdir(mode=0o700, exist_ok=True)
        return EmbeddedServer(folder)

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self._address()['port']}"

    @property
    def password_file(self) -> Path:
        return self.folder / "password"

    def start(self) -> None:
        """Unless it is up. It loads in the background."""
        with self.lock("start"):
            if not self.is_alive():
                self._launch()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Start the server, wait for it, and keep it from going idle meanwhile."""
        with self.lock("used", fcntl.LOCK_SH) as used:
            self.start()
            self._await_health()
            try:
                yield
            finally:
                os.utime(used.fileno())

    def stop(self) -> bool:
        """Whether there was a server to stop."""
        with self.lock("start"):
            if not self.is_alive():
                return False
            pid = self._address()["pid"]
            for request in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError):
                    os.kill(pid, request)
                deadline = time.monotonic() + STOP_SECONDS
                while time.monotonic() < deadline:
                    if not self.is_alive():
                        return True
                    time.sleep(0.05)
        raise LinfoldError(f"The Prefect server, process {pid}, does not stop.")

    def is_alive(self) -> bool:
        try:
            with self.lock("alive", fcntl.LOCK_SH | fcntl.LOCK_NB):
                return False
        except BlockingIOError:
            return True

    @contextmanager
    def lock(self, name: str, mode: int = fcntl.LOCK_EX) -> Iterator[IO[str]]:
        with (self.folder / f"{name}.lock").open("a") as file:
            fcntl.flock(file, mode)
            yield file

    def _address(self) -> dict[str, Any]:
        path = self.folder / "server.json"
        return json.loads(path.read_text()) if path.exists() else {"port": 0}

    def _launch(self) -> None:
        """The server inherits a listening socket and its lock, so it is found before it has loaded."""
        password = f"linfold:{secrets.token_urlsafe(24)}"
        self.password_file.touch(mode=0o600)
        self.password_file.write_text(password)
        with self._listen() as listener, self.lock("alive") as alive, (self.folder / _LOG).open("w") as log:
            port = listener.getsockname()[1]
            handles = listener.fileno(), alive.fileno()
            settings = {"env": self._environment(port, password), "cwd": self.folder, "pass_fds": handles}
            process = start_module("linfold.flows.servers.daemon", listener.fileno(), log=log, **settings)
            address = {"version": FORMAT_VERSION, "pid": process.pid, "port": port}
            (self.folder / "server.json").write_text(json.dumps(address))
        Thread(target=process.wait, daemon=True).start()

    def _listen(self) -> socket.socket:
        try:
            return socket.create_server((LOOPBACK, self._address()["port"]))  # keeps recorded links alive
        except OSError:
            return socket.create_server((LOOPBACK, 0))

    def _environment(self, port: int, password: str) -> dict[str, str]:
        """Without the user's own Prefect settings, which could name another database."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        return inherited | {
            "PREFECT_HOME": str(self.folder),
            "PREFECT_SERVER_API_AUTH_STRING": password,
            "PREFECT_API_AUTH_STRING": password,
            "PREFECT_API_URL": f"http://{LOOPBACK}:{port}/api",
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://{LOOPBACK}:{port}",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(self.folder / "ui"),
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
            # In memory, a restart would forget which run holds a schedule's only slot.
            "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
            "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        }

    def _await_health(self) -> None:
        """The request waits in the socket's backlog until the server answers, or dies."""
        connection = HTTPConnection(LOOPBACK, self._address()["port"], timeout=START_SECONDS)
        try:
            connection.request("GET", "/api/health")
            connection.getresponse().read()
        except OSError as error:
            raise LinfoldError(f"The Prefect server did not start ({error}). See {self.folder / _LOG}.") from None
        finally:
            connection.close()
