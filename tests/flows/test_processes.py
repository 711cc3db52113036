"""The real command, its servers and its signals."""

import os
import signal
import socket
import stat
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import httpx
import pandas as pd
import psutil
import pytest

from linfold.errors import LinfoldError
from linfold.flows.servers.embedded import EmbeddedServer


def start(*arguments, **settings):
    words = [sys.executable, "-m", "linfold", *map(str, arguments)]
    return subprocess.Popen(words, stderr=subprocess.PIPE, text=True, start_new_session=True, **settings)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_train_then_predict(command, loans, tmp_path, experiment):
    model = tmp_path / "loans.model"
    trained = command("train", loans, "--target", "default", "--save", model, "--experiment", experiment, "--json")
    assert trained.json.keys() >= {"run_id", "flow_run_id", "model_uri", "passes", "metrics", "intercept"}
    assert trained.json["rows"] == {
        "read": 1000,
        "train": pytest.approx(800, abs=2),
        "test": pytest.approx(200, abs=2),
        "dropped": 0,
    }
    assert trained.json["coefficients"]["debt"] == pytest.approx(1.5, abs=0.4)
    assert "logistic" in trained.stderr

    out = tmp_path / "out.parquet"
    predicted = command("predict", model, loans, "--out", out, "--keep", "default", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in predicted.stderr.splitlines()}
    assert "pyarrow" in imported and not imported & {"prefect", "mlflow"}
    written = pd.read_parquet(out)
    accuracy = 0.8 * trained.json["metrics"]["train_accuracy"] + 0.2 * trained.json["metrics"]["test_accuracy"]
    assert (written["default"] == written["prediction"]).mean() == pytest.approx(accuracy, abs=1e-3)


def test_the_result_table_shows_users_text_as_it_is(command, loans, experiment):
    shown = command("train", loans, "--target", "default", "--model", "logistic,lda", "--experiment", experiment).stdout
    assert all(text in shown for text in ("city=[bold]Oslo", "city=好瓜", "winner", "balanced_accuracy", "models:/"))


def test_a_missing_file_is_one_line_and_status_2(command, tmp_path, experiment):
    done = command("train", tmp_path / "absent.csv", "--target", "y", "--experiment", experiment, status=2)
    [line] = done.stderr.splitlines()
    assert "absent.csv" in line and not done.stdout


@contextmanager
def stalled_run(loans, experiment):
    with socket.create_server(("127.0.0.1", 0)) as silent:  # the run waits for this "scheduler" to greet it
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        process = start("train", loans, "--target", "default", "--experiment", experiment, "--scheduler", address)
        silent.settimeout(120)
        with silent.accept()[0]:
            yield process


@pytest.fixture
def runs(mlflow, experiment):
    return lambda status: mlflow.search_runs(
        filter_string=f"status = '{status}'", experiment_names=[experiment], output_format="list"
    )


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_an_interrupted_run_is_marked(loans, runs, prefect, experiment, ending):
    with stalled_run(loans, experiment) as process:
        os.killpg(process.pid, ending)
        complaint = process.communicate(timeout=60)[1]
    [run] = wait_until(partial(runs, "KILLED"))
    assert prefect.flow_run(run.data.tags["prefect.flow_run_id"])["state_type"] == "CRASHED"
    if ending == signal.SIGINT:
        assert (process.returncode, complaint) == (1, "linfold: Interrupted.\n")


def test_after_a_power_cut_the_next_run_marks_the_lost_one_but_no_live_one(loans, runs, prefect, train, experiment):
    with stalled_run(loans, experiment) as process:
        family = [child for child in psutil.Process(process.pid).children() if "recorder" in str(child.cmdline())]
        process.send_signal(signal.SIGSTOP)
        try:
            train(loans, target="default", model="lda")
            [run] = runs("RUNNING")
        finally:
            for member in (*family, process):
                member.kill()
            process.communicate(timeout=60)
    psutil.wait_procs(family, timeout=5)
    assert runs("RUNNING")
    train(loans, target="default", model="lda")
    assert [killed.info.run_id for killed in runs("KILLED")] == [run.info.run_id] and not runs("RUNNING")
    assert prefect.flow_run(run.data.tags["prefect.flow_run_id"])["state_type"] == "CRASHED"


def test_credentials_in_a_url_are_stored_nowhere(train, loans, home, prefect, caplog):
    handler = partial(SimpleHTTPRequestHandler, directory=loans.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://reader:opensesame@127.0.0.1:{server.server_port}/{{}}?signature=abracadabra"
        with pytest.raises(LinfoldError) as failure:
            train(url.format("absent.csv"), target="default")
        result = train(url.format(loans.name), target="default")
        server.shutdown()
    prefect.task_states(result.flow_run_id, 6)
    stored = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file() and "ui" not in path.parts)
    stored += f"{failure.value}{result}{caplog.text}".encode()
    assert f"127.0.0.1:{server.server_port}/absent.csv".encode() in stored
    assert b"opensesame" not in stored and b"abracadabra" not in stored


def test_a_server_that_is_down_is_named(command, loans):
    url = f"http://127.0.0.1:{free_port()}/api"
    [line] = command("train", loans, "--target", "default", status=1, PREFECT_API_URL=url).stderr.splitlines()
    assert url in line


def test_ui_serves_both_pages_until_it_is_ended(mlflow):
    port = free_port()
    process = start("ui", "--port", port, stdout=subprocess.PIPE)
    try:
        lines = [process.stdout.readline().split() for _ in range(2)]
        urls, login = [line[1] for line in lines], Path(lines[0][-1].rstrip(")"))
        owner, runs = tuple(login.read_text().split(":")), f"{urls[0]}/api/2.0/mlflow/experiments/search?max_results=1"
        assert all("<html" in httpx.get(url, auth=owner, follow_redirects=True, timeout=60).text for url in urls)
        answers = [httpx.get(runs, auth=user, timeout=60).status_code for user in (owner, None, (owner[0], "other"))]
        assert answers == [200, 401, 401] and stat.S_IMODE(login.stat().st_mode) == 0o600
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.terminate()
        process.communicate(timeout=60)
    assert urls[0] == f"http://127.0.0.1:{port}" and family
    with pytest.raises(httpx.ConnectError):
        wait_until(lambda: not httpx.get(urls[0]))


def test_the_embedded_server_admits_only_its_owner_and_stops_when_told_or_idle(command, monkeypatch):
    server = EmbeddedServer.of_home()
    with server.running():
        assert httpx.get(f"{server.url}/api/admin/version").status_code == 401
        assert stat.S_IMODE(server.password_file.stat().st_mode) == 0o600
    url = server.url
    assert "Stopped" in command("stop").stdout
    assert "No server" in command("stop").stdout

    monkeypatch.setenv("LINFOLD_IDLE_SECONDS", "0.3")
    with server.running():
        time.sleep(1)
        assert httpx.get(f"{url}/api/health").json() is True
    wait_until(lambda: not server.is_alive())
