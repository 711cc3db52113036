"""Each moment of a run crossed with each fault of each server. docs/operations.md has the outcomes as a table.

A seeded slice runs by default. `LINFOLD_ALL_FAULTS=1 pytest tests/operations/test_faults.py` runs them all.
"""

import json
import logging
import os
import random
import signal
import socket
import time
from contextlib import ExitStack
from itertools import cycle, product
from uuid import uuid4

import httpx
import pytest
from prefect.settings import temporary_settings

import linfold
from linfold.errors import LinfoldError, TransientError, UnpublishedError
from linfold.flows import launch
from linfold.flows.registry.delivery import publish_kept
from linfold.flows.runtime.run import Run
from linfold.flows.scheduled import Routine, scheduled_flow
from linfold.flows.servers.embedded import EmbeddedServer
from linfold.flows.tracking.recorder import _Recorder
from tests.operations.relay import Relay
from tests.operations.support import Machine, free_ports, wait_until

STAGES = ["load", "split", "resample", "fit", "evaluate", "candidate", "publish"]
DELIVERY = ["log_model", "start_child", "register", "download_version", "version_metrics", "set_champion"]
MOMENTS = ["start", *STAGES, *DELIVERY, "end"]
FAULTS = ["refusal", "hang", 503, 401, "kill"]
TIMEOUT = 5
LOGIN = {"MLFLOW_TRACKING_USERNAME": "linfold", "MLFLOW_TRACKING_PASSWORD": "opensesame"}


def cases():
    """The slice has every fault of each server, the two slow ones once, and every other moment."""
    if os.environ.get("LINFOLD_ALL_FAULTS"):
        return list(product(["mlflow", "prefect"], MOMENTS, FAULTS))
    chosen, rng = [], random.Random(0)
    for server in ("mlflow", "prefect"):
        quick = cycle(rng.sample(["refusal", 503, 401], 3))
        chosen += [(server, moment, next(quick)) for moment in MOMENTS[:: 2 if server == "mlflow" else 7]]
        chosen += [(server, rng.choice(MOMENTS[1:]), fault) for fault in ("hang", "kill")]
    return chosen


class Servers:
    def __init__(self, machine):
        self.machine, [self.port], self.process = machine, free_ports(1), None
        self.embedded = EmbeddedServer(machine.folder / "prefect")
        self.embedded.folder.mkdir()
        self.start()
        self.relays = {"mlflow": Relay(self.port), "prefect": Relay(int(self.embedded.url.rpartition(":")[2]))}

    def start(self):
        if self.process is None or self.process.poll() is not None:
            words = "-m", "linfold.flows.servers.mlflow_server", "--host=127.0.0.1", f"--port={self.port}"
            store = f"sqlite:///{self.machine.folder}/server.db"
            self.process = self.machine.start("python", *words, "--artifacts=files", MLFLOW_BACKEND_STORE_URI=store)
        with self.embedded.running():
            wait_until(self._is_listening)

    def _is_listening(self):
        assert self.process.poll() is None, self.process.output
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def fail(self, server, fault):
        if (fault, server) == ("kill", "mlflow"):
            self.process.stop()
        elif fault == "kill":
            os.kill(json.loads((self.embedded.folder / "server.json").read_text())["pid"], signal.SIGKILL)
            wait_until(lambda: not self.embedded.is_alive(), pause=0.02)
        else:
            self.relays[server].fail(fault)

    def mend(self):
        self.start()
        for relay in self.relays.values():
            relay.mend()

    def settings(self):
        login = self.embedded.password_file.read_text()
        return {"url": f"{self.relays['prefect'].url}/api", "auth_string": login, "request_timeout": TIMEOUT}

    def connected(self):
        storage = {"results.local_storage_path": self.machine.folder / "storage"}
        return temporary_settings({f"api.{name}": value for name, value in self.settings().items()} | storage)

    def mlflow(self, method, path, **body):
        url, given = f"http://127.0.0.1:{self.port}/api/2.0/mlflow/{path}", "params" if method == "GET" else "json"
        return httpx.request(method, url, auth=tuple(LOGIN.values()), timeout=60, **{given: body}).json()

    def runs(self, experiment):
        """The parent first."""
        found = self.mlflow("GET", "experiments/get-by-name", experiment_name=experiment).get("experiment")
        query = {"experiment_ids": [found and found["experiment_id"]], "order_by": ["start_time"]}
        runs = self.mlflow("POST", "runs/search", **query).get("runs", []) if found else []
        return [run["info"] | {e["key"]: e["value"] for part in run["data"].values() for e in part} for run in runs]

    def champion(self):
        return self.mlflow("GET", "registered-models/alias", name="faults", alias="champion")["model_version"]

    def prefect(self, path, **body):
        owner = tuple(self.embedded.password_file.read_text().split(":"))
        return httpx.post(f"{self.embedded.url}/api/{path}", json=body, auth=owner, timeout=60).json()

    def latest_state(self):
        return self.prefect("flow_runs/filter", sort="EXPECTED_START_TIME_DESC", limit=1)[0]["state_type"]


@pytest.fixture(scope="module")
def lasting_servers(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("faults"), **LOGIN) as machine, ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("LINFOLD_IDLE_SECONDS", "3600")
        servers = Servers(machine)
        stack.callback(servers.embedded.stop)
        for relay in servers.relays.values():
            stack.callback(relay.close)
        impatient = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": str(TIMEOUT)}
        machine.environment |= impatient | {"MLFLOW_TRACKING_URI": servers.relays["mlflow"].url}
        for name in ("LINFOLD_HOME", "MLFLOW_TRACKING_URI", *impatient, *LOGIN):
            patch.setenv(name, machine.environment[name])
        servers.data = linfold.write_synthetic(machine.folder / "rows.parquet", 500, 3)
        with servers.connected():
            linfold.train(linfold.Job(data=servers.data, target="y", alpha=1e3, register="faults", promote=True))
        yield servers


@pytest.fixture
def servers(lasting_servers):
    """With a weak champion."""
    lasting_servers.mlflow("POST", "registered-models/alias", name="faults", alias="champion", version="1")
    yield lasting_servers
    lasting_servers.mend()


@pytest.fixture
def at(monkeypatch):
    """Calls a function as the run comes to a moment: a stage, or a call to MLflow."""
    actions, stage, call = {}, Run.stage, _Recorder._call

    def staging(run, name, *arguments):
        actions.pop(name.split()[0], int)()
        return stage(run, name, *arguments)

    def calling(recorder, method, *arguments):
        is_last = method == "end_run" and "passes" in arguments[1].entry.metrics
        actions.pop("end" if is_last else method, int)()
        return call(recorder, method, *arguments)

    monkeypatch.setattr(Run, "stage", staging)
    monkeypatch.setattr(_Recorder, "_call", calling)
    return actions


@pytest.fixture
def job(servers, tmp_path):
    options = {"target": "y", "alpha": "0,1", "metric": "rmse", "register": "faults", "promote": True}
    return linfold.Job(data=servers.data, save=tmp_path / "saved.model", experiment=uuid4().hex, **options)


def assert_all_agree(servers, job):
    run, *children = servers.runs(job.experiment)
    assert [one["status"] for one in (run, *children)] == ["FINISHED"] * 3 and "linfold.error" not in run
    assert run["rows_train"] == 400 and run["test_rmse"] == children[0]["test_rmse"] and run["seconds_publish"] > 0
    files = {file["path"] for file in servers.mlflow("GET", "artifacts/list", run_id=run["run_id"])["files"]}
    assert files >= {"job.toml", "files.csv", "report.html", "leaderboard.csv", "coefficients.csv", "seen_rows.npz"}
    champion = servers.champion()
    assert champion["run_id"] == run["run_id"] and {"key": "promotion.promoted", "value": "true"} in champion["tags"]
    versions = servers.mlflow("GET", "model-versions/search", filter=f"run_id='{run['run_id']}'")["model_versions"]
    assert len(versions) == 1
    coefficients = [linfold.load(place).model.predictor.coef for place in ("models:/faults@champion", job.save)]
    assert (coefficients[0] == coefficients[1]).all()
    [flow_run] = servers.prefect("flow_runs/filter", flow_runs={"id": {"any_": [run["prefect.flow_run_id"]]}})
    assert flow_run["state_type"] == "COMPLETED"
    assert not list(servers.machine.folder.glob("home/unpublished/*"))


@pytest.mark.parametrize(("server", "moment", "fault"), cases())
def test_no_fit_is_lost_and_the_records_agree(servers, job, at, server, moment, fault, caplog):
    caplog.set_level(logging.INFO, "linfold")
    at[moment] = lambda: servers.fail(server, fault)
    started, error = time.monotonic(), None
    with servers.connected():
        at.pop("start", int)()
        try:
            linfold.train(job)
        except LinfoldError as failure:
            error = failure
    assert not at, error
    assert time.monotonic() - started < 60  # Prefect's client alone would retry for longer
    servers.mend()

    if moment == "start":
        assert server in str(error).lower() and isinstance(error, TransientError) == (fault != 401)
        assert not os.path.exists(job.save) and not servers.runs(job.experiment)
        assert server == "prefect" or servers.latest_state() == "FAILED"
        return
    if server == "mlflow" and moment != "end":
        assert isinstance(error, UnpublishedError) and f"linfold publish {error.run_id}" in str(error)
        assert linfold.load(servers.machine.folder / f"home/unpublished/{error.run_id}/linfold.model")
        assert (servers.champion()["version"], servers.latest_state()) == ("1", "FAILED")
    else:
        assert error is None and servers.champion()["version"] != "1"
        assert sum(f"{server} d" in line.lower() for name, _, line in caplog.record_tuples if name == "linfold") == 1
    with servers.connected():
        publish_kept()
    assert_all_agree(servers, job)


@pytest.mark.parametrize("server", ["mlflow", "prefect"])
def test_an_outage_that_passes_costs_nothing(servers, job, at, server):
    at.update(load=lambda: servers.fail(server, 503), evaluate=servers.mend)
    with servers.connected():
        linfold.train(job)
    assert_all_agree(servers, job)


def test_with_both_servers_lost_the_model_is_on_disk_before_either_is_called(servers, job, at):
    def lose_both():
        for server in servers.relays:
            servers.fail(server, "refusal")

    at["fit"] = lose_both
    with servers.connected():
        with pytest.raises(UnpublishedError):
            linfold.train(job)
        assert linfold.load(job.save)
        servers.mend()
        publish_kept()
    assert_all_agree(servers, job)


def test_a_failure_during_an_outage_is_recorded_by_the_next_run(servers, job, at):
    at["load"] = lambda: [servers.fail(server, 503) for server in servers.relays]
    with servers.connected():
        with pytest.raises(linfold.InputError, match="absent"):
            linfold.train(job.model_copy(update={"target": ("absent",)}))
        servers.mend()
        linfold.train(linfold.Job(data=servers.data, target="y"))
    [run] = servers.runs(job.experiment)
    [flow_run] = servers.prefect("flow_runs/filter", flow_runs={"id": {"any_": [run["prefect.flow_run_id"]]}})
    assert (run["status"], flow_run["state_type"]) == ("FAILED", "FAILED")
    assert "no column 'absent'" in run["linfold.error"] == flow_run["state"]["message"]


def test_a_run_that_is_interrupted_while_it_delivers_keeps_its_model(servers, job, at):
    at["register"] = lambda: signal.default_int_handler(signal.SIGINT, None)
    with servers.connected():
        with pytest.raises(KeyboardInterrupt):
            linfold.train(job)
        assert (servers.runs(job.experiment)[0]["status"], servers.latest_state()) == ("KILLED", "CRASHED")
        publish_kept()
    assert_all_agree(servers, job)


def test_a_scheduled_run_outlasts_a_restart_of_prefect(servers, job, at, monkeypatch):
    def train_then_mend(job):
        try:
            return train(job)
        finally:
            servers.mend()

    train, at["fit"] = launch.train, lambda: servers.fail("prefect", 503)
    monkeypatch.setattr(launch, "train", train_then_mend)
    with servers.connected():
        state = scheduled_flow(Routine(job=job, retries=0), return_state=True)
        publish_kept()
    assert state.is_completed() and "Promoted" in state.message
    assert_all_agree(servers, job)


def test_the_command_says_one_line_of_a_lost_prefect_and_does_not_wait(servers):
    settings = {f"PREFECT_API_{name.upper()}": str(value) for name, value in servers.settings().items()}
    settings.pop("PREFECT_API_REQUEST_TIMEOUT")
    options = ("--target", "y", "--register", "faults", "--promote", "--json")
    command = servers.machine.start("linfold", "train", servers.data, *options, **settings)
    wait_until(lambda: "load: done" in command.output or command.poll() is not None, pause=0.005)
    command.send_signal(signal.SIGSTOP)
    servers.fail("prefect", "refusal")
    command.send_signal(signal.SIGCONT)
    assert command.wait(45) == 0 and command.json["registration"]["promotion"]["promoted"]
    remarks = [line for line in command.err.read_text().splitlines() if ": done in" not in line]
    assert len(remarks) == 2 and remarks[1].startswith("Prefect does not answer"), remarks
    assert servers.runs("linfold")[-1]["status"] == "FINISHED"
