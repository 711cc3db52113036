"""What linfold ships to shorten a first run agrees with what it stands for."""

import inspect
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pkgutil import resolve_name

import pytest

from linfold.flows import precompile
from linfold.flows.precompile import type_of, usual_kernels
from linfold.flows.servers.daemon import SCHEMA


def test_the_listed_kernels_exist_and_take_as_many_arguments():
    for name, arguments in usual_kernels():
        parameters = inspect.signature(resolve_name(name).py_func).parameters
        assert len(list(map(type_of, arguments))) == len(parameters), "Run `make kernels`."


def test_a_kernel_that_another_process_compiled_ahead_is_not_compiled_again(tmp_path):
    def python(*words):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, *words], env=environment, text=True)

    place = [name for name, _ in usual_kernels()].index("linfold.core.data.split:count_off")
    python("-m", "linfold.flows.precompile", str(place), "1000")
    call = (
        "import numpy as np; from linfold.core.data.split import count_off; "
        "print(*count_off(np.zeros(2, np.int32), np.zeros(1, np.int64)), len(count_off.stats.cache_hits))"
    )
    assert python("-c", call).split() == ["0", "1", "1"]


def test_first_runs_at_once_share_the_processes_that_compile(tmp_path, monkeypatch):
    started = []

    def start_module(*_, log, **settings):
        started.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=log))
        return started[-1]

    monkeypatch.setenv("LINFOLD_HOME", str(tmp_path))
    monkeypatch.setattr(precompile, "start_module", start_module)
    monkeypatch.setattr(precompile, "awaits_caching", lambda kernel: True)
    monkeypatch.setattr(precompile, "CPU_COUNT", 3)
    for expected in (2, 4):
        precompile.start_compiling()
        precompile.start_compiling()
        for process in started:
            process.stdin.close()
            process.wait()
        assert len(started) == expected


def statements(database):
    """Alembic writes a table's constraints in any order."""
    return sorted(sorted(line.strip(" \t,") for line in statement.splitlines()) for statement in database.iterdump())


@pytest.mark.slow
def test_the_shipped_schema_is_what_prefects_migrations_make(tmp_path):
    with closing(sqlite3.connect(":memory:")) as shipped:
        shipped.executescript(SCHEMA.read_text())
        [[revision]] = shipped.execute("SELECT * FROM alembic_version")
        others = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        upgrade = [sys.executable, "-m", "prefect", "server", "database", "upgrade", "-y", "-r", revision]
        settings = {"PREFECT_HOME": str(tmp_path), "PREFECT_SERVER_ANALYTICS_ENABLED": "false"}
        subprocess.run(upgrade, env=others | settings, check=True)
        with closing(sqlite3.connect(tmp_path / "prefect.db")) as migrated:
            assert statements(shipped) == statements(migrated)
