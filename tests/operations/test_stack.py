"""Schedules and outages, against Prefect and MLflow servers on PostgreSQL and a Dask cluster."""

import asyncio
import signal
import socket
from contextlib import closing, suppress
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

import adbc_driver_postgresql.dbapi
import deltalake
import httpx
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
import s3fs
import tomli_w
import yaml
from distributed import Security
from distributed.comm.core import FatalCommClosedError, connect
from moto.server import ThreadedMotoServer

import linfold
from tests.operations.stack import SECRETS, Stack, compose_config
from tests.operations.support import PATIENCE, PROJECT, Machine, free_ports, wait_until

EVERY_FEW_SECONDS = "* * * * * */4"
IMPATIENT = {
    "PREFECT_WORKER_QUERY_SECONDS": "1",
    "PREFECT_WORKER_PREFETCH_SECONDS": "1",
    "PREFECT_RUNNER_POLL_FREQUENCY": "1",
    "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "2",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    storage = {"AWS_ACCESS_KEY_ID": "someone", "AWS_SECRET_ACCESS_KEY": "s3cret", "AWS_DEFAULT_REGION": "us-east-1"}
    storage["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{free_ports(1)[0]}"
    with Machine(tmp_path_factory.mktemp("stack"), **IMPATIENT, **storage) as machine:
        stack = Stack(machine)
        with stack.postgres():
            stack.start("prefect", "mlflow", "dask-scheduler")
            stack.start("dask-worker", "prefect-worker")  # once those that they depend on are healthy
            wait_until(lambda: stack.prefect("work_pools/filter"))  # it is healthy a moment before it makes its pool
            yield stack


@pytest.fixture
def write_job(tmp_path):
    def write(name, **keys):
        (path := tmp_path / f"{name}.toml").write_text(tomli_w.dumps(keys))
        return path

    return write


def test_the_compose_file_keeps_secrets_out_and_ports_on_loopback():
    variables = SECRETS | {"LINFOLD_DATA": "/srv/data"}
    services = yaml.safe_load(compose_config(**variables).stdout)["services"]
    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert published.keys() == {"prefect", "mlflow"}
    assert all("127.0.0.1" in str(port) for ports in published.values() for port in ports)
    assert all("healthcheck" in service for service in services.values())
    assert "\nUSER 1000\n" in (PROJECT / "docker" / "Dockerfile").read_text()
    for name in SECRETS:
        refused = compose_config(**variables | {name: ""})
        assert refused.returncode and "set it in docker/.env" in refused.stderr


@pytest.mark.slow
def test_a_work_pool_trains_on_schedule_on_the_files_of_the_hour_and_never_twice_at_once(stack, write_job, tmp_path):
    scheduler = stack.local("tls://dask-scheduler:8786")
    job = write_job("nightly", data="day-*.parquet", target="y", scheduler=scheduler, experiment="nightly")
    timing = ("--cron", EVERY_FEW_SECONDS, "--timezone", "Asia/Tokyo")
    linfold.write_synthetic(tmp_path / "day-1.parquet", 300, 3)
    stack.prefect("work_pools/linfold", "PATCH", is_paused=True)
    stack.linfold("schedule", job, *timing, "--work-pool", "linfold").ends()
    linfold.write_synthetic(tmp_path / "day-2.parquet", 200, 3, seed=1)
    stack.prefect("work_pools/linfold", "PATCH", is_paused=False)

    [timing] = stack.deployment("nightly-train")["schedules"]
    assert timing["schedule"]["timezone"] == "Asia/Tokyo"
    [first, *_] = wait_until(lambda: stack.flow_runs("nightly-train", "COMPLETED", "FAILED", "CRASHED"))
    stack.pause("nightly-train")
    assert first["auto_scheduled"] and first["state_type"] == "COMPLETED", first["state"]
    run = stack.mlflow_runs("nightly")[0]
    assert (run["status"], run["rows_read"], run["scheduler"]) == ("FINISHED", 500, scheduler)

    wait_until(lambda: not stack.flow_runs("nightly-train", "PENDING", "RUNNING"))
    skipped = stack.flow_runs("nightly-train", "CANCELLED")
    assert skipped and all("concurrency limit" in run["state"]["message"] for run in skipped)
    assert all(a["end_time"] <= b["start_time"] for a, b in pairwise(stack.flow_runs("nightly-train", "COMPLETED")))

    (tmp_path / "other").mkdir()
    namesake = write_job("other/nightly", data="x.csv")
    replacing = stack.linfold("schedule", namesake, "--cron", "0 2 * * *", "--work-pool", "linfold")
    lost = stack.linfold("schedule", job, "--cron", "0 2 * * *", "--work-pool", "absent")
    assert f"was made from {job}" in replacing.ends(2).output and "no work pool 'absent'" in lost.ends(2).output


@pytest.mark.slow
def test_a_served_schedule_scores_and_does_not_retry_wrong_input(stack, write_job, tmp_path):
    data = linfold.write_synthetic(tmp_path / "rows.parquet", 300, 3)
    stack.linfold("train", data, "--target", "y", "--register", "scorer", "--promote", "--save", tmp_path / "m").ends()
    scoring = ("--predict", "models:/scorer@champion", "--out", f"{tmp_path}/{{time}}/", "--keep", "y")
    scoring += ("--partition-by", "shop", "--explain", 1, "--interval", 0.9)
    job = write_job("scores", data="shop=*/new-*.parquet", where="y > 0")
    (tmp_path / "shop=a").mkdir()
    server = stack.linfold("schedule", job, "--cron", EVERY_FEW_SECONDS, "--retry-delay", 0, *scoring)

    wait_until(lambda: stack.flow_runs("scores-predict", "FAILED") or server.poll() is not None)
    data = data.rename(tmp_path / "shop=a" / "new-1.parquet")
    failed = stack.flow_runs("scores-predict", "FAILED")[0]
    assert "no data files" in failed["state"]["message"] and stack.attempts(failed) == 1

    [done, *_] = wait_until(lambda: stack.flow_runs("scores-predict", "COMPLETED"))
    server.stop(signal.SIGTERM)
    written = pd.read_parquet(tmp_path / f"{pd.Timestamp(done['expected_start_time']):%Y%m%dT%H%M%SZ}" / "shop=a")
    rows = pd.read_parquet(data).query("y > 0")
    assert list(written["y"]) == pytest.approx(list(rows["y"]))
    expected = linfold.load(tmp_path / "m").predict_frame(rows, explain=1, interval=0.9)
    pd.testing.assert_frame_equal(written.drop(columns="y"), expected.reset_index(drop=True))
    assert "Paused" in server.ends().output and stack.deployment("scores-predict")["paused"]


@pytest.mark.slow
def test_killing_a_served_schedule_mid_run_leaves_nothing_running_and_frees_its_slot(stack, write_job):
    with socket.create_server(("127.0.0.1", 0)) as silent:  # the run waits for this "scheduler" to greet it
        address = f"tls://127.0.0.1:{silent.getsockname()[1]}"
        job = write_job("doomed", data="a.csv", experiment="doomed", scheduler=address)
        server = stack.linfold("schedule", job, "--cron", EVERY_FEW_SECONDS, "--evaluate", "a.model")
        silent.settimeout(PATIENCE)
        with silent.accept()[0]:
            family = psutil.Process(server.pid).children(recursive=True)
            server.stop()
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    if "prefect.engine" in str(member.cmdline()):
                        member.kill()
    stack.pause("doomed-evaluate")
    wait_until(lambda: stack.mlflow_runs("doomed")[0]["status"] == "KILLED")
    subflow = stack.prefect(f"flow_runs/{stack.mlflow_runs('doomed')[0]['prefect.flow_run_id']}", "GET")
    assert subflow["state_type"] == "CRASHED" and len(stack.flow_runs("doomed-evaluate", "CRASHED")) == 1
    assert stack.deployment("doomed-evaluate")["global_concurrency_limit"]["active_slots"] == 0


def test_models_outlast_an_mlflow_outage_and_are_published_later(stack, write_job, tmp_path):
    data = linfold.write_synthetic(tmp_path / "rows.parquet", 2000, 3, "classes")
    scheduler = stack.local("tls://dask-scheduler:8786")
    registering = ("--target", "y", "--register", "outage", "--promote", "--metric", "log_loss")
    weak = stack.linfold("train", data, *registering, "--features", "x0", "--json")
    job = write_job("retried", data=str(data), target="y", scheduler=scheduler, experiment="retried", register="again")
    stack.linfold(
        "schedule", job, "--cron", "0 0 1 1 *", "--work-pool", "linfold", "--retry-delay", 2, "--retries", 7
    ).ends()
    assert weak.json["registration"]["promotion"]["promoted"]

    stack.running["dask-worker"].stop()  # holds both runs between their start and their fit
    with stack.dask() as client:
        wait_until(lambda: not client.nthreads())
    stack.prefect(f"deployments/{stack.deployment('retried-train')['id']}/create_flow_run", name="now")
    comparing = ("--model", "logistic,lda", "--scheduler", scheduler, "--experiment", "by-hand")
    by_hand = stack.linfold("train", data, *registering, *comparing)
    with stack.dask() as client:
        wait_until(lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)) == 2)
    stack.running["mlflow"].stop()
    stack.start("dask-worker")

    assert "linfold publish" in by_hand.ends(1).output and "Traceback" not in by_hand.output
    waiting = stack.machine.folder / "home" / "unpublished"
    wait_until(lambda: len(list(waiting.glob("[!.]*"))) == 2)
    [kept] = [path for path in waiting.glob("*/linfold.model") if str(path) in by_hand.output]
    expected = linfold.load(kept).predict_proba(pd.read_parquet(data))
    stack.start("mlflow")

    [published] = stack.linfold("publish", kept.parent.name, "--json").json["published"]
    promotion = published["registration"]["promotion"]
    run, *children = stack.mlflow_runs("by-hand")
    assert {child["run_name"]: child["status"] for child in children} == {"logistic": "FINISHED", "lda": "FINISHED"}
    assert (run["status"], promotion["promoted"], promotion["champion"]) == ("FINISHED", True, 1)
    assert promotion["score"] == pytest.approx(run["test_log_loss"]) and promotion["rows"] == run["rows_test"]
    assert "x2" in stack.artifact(run, "coefficients.csv") and run["passes"] > 0
    stack.linfold("predict", "models:/outage@champion", data, "--out", tmp_path / "out.parquet").ends()
    assert pd.read_parquet(tmp_path / "out.parquet")["probability_1"].to_numpy() == pytest.approx(expected[:, 1])

    [retried] = wait_until(lambda: stack.flow_runs("retried-train", "COMPLETED", "FAILED", "CRASHED"))
    assert retried["state_type"] == "COMPLETED" and stack.attempts(retried) > 1
    assert [run["status"] for run in stack.mlflow_runs("retried")] == ["FINISHED"]  # published, not trained again
    assert not list(waiting.iterdir())


def test_every_service_admits_only_its_owner_and_links_open_from_the_host(stack):
    for url in ("http://mlflow:5000/api/2.0/mlflow/experiments/search", "http://prefect:4200/api/flow_runs/filter"):
        assert httpx.post(stack.local(url), json={"max_results": 1}).status_code == 401
    for scheme, security in (("tcp", None), ("tls", Security.temporary())):
        with pytest.raises((OSError, FatalCommClosedError)):
            asyncio.run(connect(f"{scheme}://127.0.0.1:{stack.ports['8786']}", 1, **_arguments(security)))
    stack.linfold("train", "sample:iris", "--model", "lda", LINFOLD_MLFLOW_UI_URL="http://localhost:1").ends()
    [link] = stack.prefect("artifacts/latest/filter", artifacts={"key": {"any_": ["mlflow-run"]}})
    assert "(http://localhost:1/#/experiments/" in link["data"]
    assert stack.services["prefect-worker"]["environment"]["LINFOLD_MLFLOW_UI_URL"] == "http://127.0.0.1:5000"


def _arguments(security):
    return security.get_connection_args("client") if security else {}


@pytest.fixture
def lake(stack):
    """An empty bucket, where the services expect S3."""
    endpoint = stack.machine.environment["AWS_ENDPOINT_URL"]
    (server := ThreadedMotoServer("127.0.0.1", int(endpoint.rpartition(":")[2]), verbose=False)).start()
    system = s3fs.S3FileSystem(key="someone", secret="s3cret", endpoint_url=endpoint, use_listings_cache=False)
    system.mkdir("lake")
    yield system
    system.rm("lake", recursive=True)
    server.stop()


def test_from_the_lake_to_scores(stack, lake, write_job, tmp_path):
    """The steps of docs/production.md."""
    random, today, ages = np.random.default_rng(0), datetime.now(UTC).date(), np.repeat([200, 95, 85, 40, 1, 0], 300)
    loans = pd.DataFrame({"loan_id": range(len(ages)), "dt": [today - timedelta(int(age)) for age in ages]})
    loans["income"] = np.where(random.random(len(loans)) < 0.05, np.nan, random.normal(size=len(loans)))
    loans["region"] = random.choice(["north", "l'est", "south"], len(loans))
    loans["loss"] = 2 * loans.income.fillna(0) + loans.region.str.count("s") + random.normal(size=len(loans))
    loans.loc[(ages > 90) | (loans.loan_id % 10 == 0), "loss"] = 1e6  # too old, or soon deleted
    deltalake.write_deltalake(tmp_path / "loans", loans, partition_by=["dt"])
    deltalake.DeltaTable(tmp_path / "loans").delete("loan_id % 10 = 0")
    lake.put(str(tmp_path / "loans"), "lake/loans", recursive=True)
    live = loans[loans.loan_id % 10 > 0]

    scheduler = stack.local("tls://dask-scheduler:8786")
    second = stack.machine.start(
        "dask",
        "worker",
        scheduler,
        "--nthreads=1",
        "--no-nanny",
        "--no-dashboard",
        "--host=127.0.0.1",
        "--dashboard-address=127.0.0.1:0",
        **stack.environment("dask-worker"),
    )
    data = {"data": "s3://lake/loans", "where": "dt >= current_date - 90", "target": "loss", "drop": ["loan_id"]}
    keys = {"scheduler": scheduler, "incremental": True, "register": "loans", "promote": True, "experiment": "loans"}
    job = write_job("loans", **data, **keys)
    stack.linfold("train", "--job", job, "--drop", "loan_id,income").ends()
    with stack.dask() as client:
        client.wait_for_workers(2, PATIENCE)
    stack.linfold("schedule", job, "--cron", EVERY_FEW_SECONDS, "--work-pool", "linfold").ends()
    wait_until(lambda: stack.flow_runs("loans-train", "RUNNING", "COMPLETED", "FAILED", "CRASHED"))
    stack.pause("loans-train")
    [ended, *_] = wait_until(lambda: stack.flow_runs("loans-train", "COMPLETED", "FAILED", "CRASHED"))
    assert ended["state_type"] == "COMPLETED", ended["state"]
    run = stack.mlflow_runs("loans")[1]
    assert (run["rows_read"], run["linfold.delta_version"], run["promotion.promoted"]) == (4 * 270, "1", "true")
    assert date.fromisoformat(run["linfold.where"].split("'")[1]) - today in (timedelta(-90), timedelta(-89))
    assert run["test_rmse"] < 1.2

    champion, recent = "models:/loans@champion", live[live.dt >= today - timedelta(1)]
    scoring = ("--where", f"dt >= '{recent.dt.min()}'", "--partition-by", "dt", "--keep", "loan_id")
    commands = [
        ("predict", champion, "s3://lake/loans", *scoring, "--out", "s3://lake/scores/", "--scheduler", scheduler),
        ("export", champion, "--out", tmp_path / "loans.sql", "--dialect", "postgres", "--from", "applications"),
    ]
    for process in [stack.linfold(*words) for words in commands]:
        process.ends()
    second.stop(signal.SIGTERM)
    assert lake.ls("lake/scores") == [
        f"lake/scores/{n}" for n in ("_SUCCESS", *(f"dt={d}" for d in recent.dt.unique()))
    ]
    scores = pd.read_parquet("lake/scores", filesystem=lake).sort_values("loan_id")
    assert scores.loan_id.tolist() == recent.loan_id.tolist()
    assert np.sqrt(np.mean((scores.prediction.to_numpy() - recent.loss) ** 2)) < 1.2

    with closing(adbc_driver_postgresql.dbapi.connect(stack.database_url)) as database, database.cursor() as cursor:
        cursor.adbc_ingest("applications", pa.Table.from_pandas(recent, preserve_index=False))
        cursor.execute((tmp_path / "loans.sql").read_text())
        np.testing.assert_allclose(cursor.fetch_arrow_table()["prediction"], scores.prediction, rtol=0, atol=1e-12)


def test_no_service_logs_a_secret(stack):
    assert not any(secret in process.output for process in stack.machine.processes for secret in SECRETS.values())
