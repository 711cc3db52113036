"""The background process: Prefect's server on an inherited socket, until nobody has used it for a while."""

import fcntl
import os
import socket
import sqlite3
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from threading import Thread

import uvicorn

from linfold.flows.loading import loading
from linfold.flows.servers.embedded import EmbeddedServer

IDLE_SECONDS = float(os.environ.get("LINFOLD_IDLE_SECONDS", 600))
SCHEMA = Path(__file__).with_name("prefect_schema.sql")


def stop_when_idle(server: uvicorn.Server, embedded: EmbeddedServer, held: ExitStack) -> None:
    while not server.should_exit:
        time.sleep(min(IDLE_SECONDS, 5))
        try:
            with ExitStack() as attempt:
                used = attempt.enter_context(embedded.lock("used", fcntl.LOCK_EX | fcntl.LOCK_NB))
                if time.time() - os.fstat(used.fileno()).st_mtime >= IDLE_SECONDS:
                    held.push(attempt.pop_all())  # newcomers wait until we are gone, then start afresh
                    server.should_exit = True
        except BlockingIOError:
            with suppress(FileNotFoundError):
                os.utime(embedded.folder / "used.lock")
        except FileNotFoundError:  # the home was deleted
            server.should_exit = True


def create_tables() -> None:
    """Prefect would replay every migration of its history, which takes seconds. It now runs those after `SCHEMA`."""
    with closing(sqlite3.connect("prefect.db")) as database:
        if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
            database.executescript(SCHEMA.read_text())


def main() -> None:
    create_tables()
    with loading():
        from prefect.server.api.server import create_app
    with loading():  # `create_app` collects garbage, and so would scan all that is not frozen yet
        config = uvicorn.Config(create_app(final=True), log_level="warning", timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    held = ExitStack()
    Thread(target=stop_when_idle, args=(server, EmbeddedServer(Path.cwd()), held), daemon=True).start()
    server.run([socket.socket(fileno=int(sys.argv[1]))])
    os._exit(0)  # releases both locks at once


if __name__ == "__main__":
    main()
