"""No row of data and no secret reaches MLflow, Prefect, a report or a proxy."""

import asyncio
import re
import socket

import pytest
from distributed import Security
from distributed.comm.core import FatalCommClosedError, connect
from distributed.system import MEMORY_LIMIT

import linfold
from linfold.core import engine
from linfold.errors import InputError
from linfold.flows.runtime.cluster import resources
from linfold.flows.runtime.redaction import Redactor
from linfold.flows.scheduled import Routine, scheduled_flow
from linfold.flows.servers.connect import prefect_server

ROWS = "".join(f"{n},{n % 7}.5,patient,{2 * n + n % 3}.25\n" for n in range(300))


def stored_in(home):
    return b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file() and "ui" not in path.parts)


@pytest.mark.parametrize(
    ("text", "secret", "place"),
    [
        (f"a,b,name,y\n{ROWS}1,2,Zebedee O'Hara,3,4\n{ROWS}", "Zebedee", "line 302"),
        (f'a,b,name,y\n{ROWS}1,"7 Quincy\'s ""Lane""",x,3\n{ROWS}', "Quincy", "column 'b'"),
        (f"1,2,Xanthippe,3\n{ROWS}", "Xanthippe", "rows.txt"),
        ('{"a": 1, "b": 2, "name": "x", "y": 1}\n' * 50 + '{"a": Yolanda}\n', "Yolanda", "rows.txt"),
    ],
    ids=["fields", "cell", "headless", "json"],
)
def test_a_stored_error_cites_the_place_but_not_the_row(train, home, mlflow, experiment, tmp_path, text, secret, place):
    (tmp_path / "rows.txt").write_text(text)
    with pytest.raises(InputError) as failure:
        train(tmp_path / "rows.txt", target="y", drop="name")
    [error] = mlflow.search_runs(experiment_names=[experiment])["tags.linfold.error"]
    assert place in error and "rows.txt" in error
    assert secret in str(failure.value) or secret == "Yolanda"
    assert secret.encode() not in stored_in(home)


def test_a_scheduled_run_stores_neither_a_row_nor_an_unexpected_message(home, loans, prefect, monkeypatch):
    def failing(*_):
        raise KeyError("Wilhel" + "mina")

    monkeypatch.setattr("linfold.core.search.score", failing)
    job = linfold.Job(data=loans, target="default")
    with pytest.raises(KeyError, match="Wilhelmina"):
        linfold.train(job)
    with prefect_server():
        state = scheduled_flow(Routine(job=job), return_state=True)
    assert state.is_failed() and "Unexpected KeyError" in state.message and "in failing" in state.message
    prefect.task_states(str(state.state_details.flow_run_id), 2)
    assert b"Wilhelmina" not in stored_in(home)


@pytest.mark.parametrize("cell", ["a'b", 'a"b', "a'b\"c", "a\\", "a\nb", b"a'b", "x column 'a"])
def test_any_quoted_text_is_masked_but_names(cell):
    error = InputError(f"The file's line 3, column 'age': {cell!r} is not one of 'y', {cell!r}. Quote any ','.")
    expected = "The file's line 3, column 'age': '***' is not one of 'y', '***'. Quote any ','."
    assert Redactor(linfold.Job(data="a.csv", target="y")).stored(error) == expected


def test_no_proxy_is_asked_for_loopback(command, prices, experiment):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        settings = {"HTTP_PROXY": url, "all_proxy": url, "NO_PROXY": "example.org"}
        command("train", prices, "--target", "price", "--experiment", experiment, **settings)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_workers_leave_a_bad_cell_to_the_one_line_of_the_driver(command, tmp_path, experiment):
    (tmp_path / "rows.csv").write_text(f"a,b,name,y\n{ROWS * 40}1,Ignatius,x,3\n")
    done = command(
        "train", tmp_path / "rows.csv", "--target", "y", "--workers", 2, "--experiment", experiment, status=2
    )
    *earlier, last = done.stderr.splitlines()
    assert "column 'b': 'Ignatius'" in last and not re.search("Ignatius|Compute Failed|Traceback", "".join(earlier))


def test_local_workers_admit_only_their_run_and_share_the_memory():
    with resources(linfold.Job(data="unused", workers=1)):
        client = engine.cluster()
        [(address, worker)] = client.scheduler_info()["workers"].items()
        assert worker["memory_limit"] == MEMORY_LIMIT
        stranger = Security.temporary().get_connection_args("client")
        for place in (client.scheduler.address, address, worker["nanny"]):
            with pytest.raises((OSError, FatalCommClosedError)):
                asyncio.run(connect(place, 1, **stranger))
