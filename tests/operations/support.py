"""Starting and watching real processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parents[2]
PATIENCE = 240
_OWN_SETTINGS = ("PREFECT_", "MLFLOW_TRACKING", "LINFOLD_", "DASK_", "AWS_", "PG", "POSTGRES_", "COMPOSE_")


def lacking(what):
    """Skips the test, except in CI, whose script installs everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name, package):
    folders = [os.environ["PATH"], "/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    return shutil.which(name, path=os.pathsep.join(folders)) or lacking(f"{name} (Debian's {package})")


def free_ports(count):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def wait_until(condition, pause=0.25):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return value


class Process(subprocess.Popen):
    """In a group of its own, with its output in files."""

    def __init__(self, words, log, **settings):
        self.out, self.err = log.with_suffix(".out"), log.with_suffix(".err")
        with self.out.open("w") as out, self.err.open("w") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            super().__init__(list(map(str, words)), start_new_session=True, **streams, **settings)

    @property
    def output(self):
        return self.out.read_text() + self.err.read_text()

    @property
    def json(self):
        return json.loads(self.ends().out.read_text())

    def ends(self, status=0):
        assert self.wait(PATIENCE) == status, self.output
        return self

    def says(self, text):
        wait_until(lambda: text in self.output or self.poll() is not None)
        assert text in self.output, self.output

    def stop(self, request=signal.SIGKILL):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, request)
        self.wait(PATIENCE)


class Machine:
    """A folder and an environment, without the user's own servers or keys. It stops what it starts."""

    def __init__(self, folder, **environment):
        self.folder, self.processes = folder, []
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(_OWN_SETTINGS)}
        self.environment |= {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "LINFOLD_HOME": str(folder / "home"),
            "PREFECT_HOME": str(folder / "prefect-home"),
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
            "AWS_EC2_METADATA_DISABLED": "true",
            "DASK_TEMPORARY_DIRECTORY": str(folder),
            **environment,
        }

    def start(self, *words, user=None, **environment):
        log = self.folder / f"process-{len(self.processes)}"
        self.processes.append(Process(words, log, cwd=self.folder, env=self.environment | environment, user=user))
        return self.processes[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            process.stop()
        if (self.folder / "home" / "prefect").exists():
            self.start("linfold", "stop").ends()
