"""One home, with a real Prefect server and MLflow store, for all the tests of flows."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from uuid import uuid4

import httpx
import numpy as np
import pandas as pd
import pytest

import linfold
from linfold.flows.servers.embedded import EmbeddedServer


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs them all, so that only one server is started."""
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.xdist_group("flows"))


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("PREFECT_API", "PREFECT_PROFILE"))]:
            patch.delenv(name)
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        patch.setenv("LINFOLD_HOME", str(folder))
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect")))
        yield folder
        EmbeddedServer.of_home().stop()


@pytest.fixture(scope="session")
def mlflow(home):
    """MLflow itself, pointed at the embedded store."""
    import mlflow

    from linfold.flows.tracking.recorder import open_store

    open_store().open()
    mlflow.set_tracking_uri(f"sqlite:///{home / 'mlflow.db'}")
    os.environ.pop("MLFLOW_TRACKING_URI")  # which that call sets; linfold is to find the store by itself
    return mlflow


@pytest.fixture(scope="session")
def artifact(mlflow):
    def path_of(run_id, name):
        return Path(mlflow.get_run(run_id).info.artifact_uri.removeprefix("file://"), name)

    return path_of


class PrefectApi:
    """The embedded server, as its owner sees it over HTTP."""

    def request(self, method, path, **settings):
        server = EmbeddedServer.of_home()
        owner = tuple(server.password_file.read_text().split(":"))
        return httpx.request(method, f"{server.url}/api{path}", auth=owner, **settings).raise_for_status().json()

    def flow_run(self, flow_run_id):
        return self.request("GET", f"/flow_runs/{flow_run_id}")

    def task_states(self, flow_run_id, count):
        """By name, in the order they began. The server records them a moment after the run."""
        query = {"flow_runs": {"id": {"any_": [flow_run_id]}}, "sort": "EXPECTED_START_TIME_ASC"}
        deadline = time.monotonic() + 30
        while True:
            states = {t["name"]: t["state_type"] for t in self.request("POST", "/task_runs/filter", json=query)}
            is_settled = len(states) >= count and not {"PENDING", "RUNNING"} & set(states.values())
            if is_settled or time.monotonic() > deadline:
                return states
            time.sleep(0.2)


@pytest.fixture(scope="session")
def prefect(home):
    return PrefectApi()


@pytest.fixture
def experiment():
    return uuid4().hex


@pytest.fixture
def train(home, experiment):
    def run(data, **options):
        return linfold.train(linfold.Job(data=data, experiment=experiment, **options))

    return run


@pytest.fixture(scope="session")
def command(home):
    """Runs the real command. With --json, its result is in `.json`."""

    def run(*arguments, status=0, **environment):
        words = [sys.executable, "-m", "linfold", *map(str, arguments)]
        done = subprocess.run(words, capture_output=True, text=True, env=os.environ | environment, timeout=300)
        assert done.returncode == status, done.stderr
        done.json = json.loads(done.stdout) if "--json" in arguments and status == 0 else None
        return done

    return run


@pytest.fixture(scope="session")
def make_loans():
    def make(rows=1000, seed=0):
        rng = np.random.default_rng(seed)
        income, debt = rng.normal(size=(2, rows)).round(5)
        city = rng.choice(["Paris", "[bold]Oslo", "好瓜"], rows)
        risk = 1.5 * debt - income + (city == "Paris") - 2 + rng.logistic(size=rows)
        return pd.DataFrame({"income": income, "debt": debt, "city": city, "default": np.where(risk > 0, "yes", "no")})

    return make


@pytest.fixture(scope="session")
def loans(tmp_path_factory, make_loans):
    path = tmp_path_factory.mktemp("data") / "loans.csv"
    make_loans().to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def prices(tmp_path_factory):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.normal(size=(400, 3)) * [1, 10, 0.1], columns=["a", "b", "=c"])
    frame["price"] = 3 + frame["a"] - 0.2 * frame["b"] + rng.normal(size=400) * (1 + abs(frame["a"]))
    path = tmp_path_factory.mktemp("data") / "prices.parquet"
    frame.to_parquet(path)
    return path
