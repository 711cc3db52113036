"""A scheduler and workers that are started as an operator would start them, over TLS."""

import datetime
import signal
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Client
from sklearn.linear_model import LogisticRegression

import linfold
from linfold.core import engine
from linfold.core.engine import Meter
from linfold.datasets.io.table import open_table
from linfold.errors import ChangedError, InputError, LinfoldError, UnavailableError
from linfold.flows.runtime.cluster import require_visible, resources, watching
from tests.operations.support import Machine, wait_until

WITHOUT_LINFOLD = "import sys; sys.modules['linfold'] = None"
OLD_LINFOLD = "import linfold; linfold.__version__ = '0.0.1'"
DYING_MID_PASS = """
import os, signal
from distributed import WorkerPlugin

class Doom(WorkerPlugin):
    passes = []
    def transition(self, key, start, finish, **_):
        if finish == "executing" and key[0].startswith("summarize"):
            self.passes.append(key[0])
            if len(set(self.passes)) == 3:
                os.kill(os.getpid(), signal.SIGKILL)

async def dask_setup(worker):
    await worker.plugin_add(Doom())
"""


def write_certificate(path):
    """Signed by itself, and followed by its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=linfold"), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem) + secret)
    return str(path)


class Cluster:
    def __init__(self, machine):
        self.machine, self.file = machine, machine.folder / "scheduler.json"
        certificate = write_certificate(machine.folder / "tls.pem")
        self.tls = {"distributed.comm.tls.ca-file": certificate, "distributed.comm.tls.client.cert": certificate}
        machine.environment["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"] = certificate
        for role in ("SCHEDULER", "WORKER"):
            machine.environment[f"DASK_DISTRIBUTED__COMM__TLS__{role}__CERT"] = certificate
        self.scheduler = self._start("scheduler", "--port=0")
        self.scheduler.says("Scheduler at")

    def add_worker(self, preload="pass"):
        (script := self.machine.folder / f"preload_{len(self.machine.processes)}.py").write_text(preload)
        worker = self._start("worker", "--nthreads=1", "--no-nanny", f"--preload={script}")
        worker.says("Registered to")
        return worker

    def _start(self, *words):
        place = ("--protocol=tls", "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0")
        return self.machine.start("dask", *words, *place, f"--scheduler-file={self.file}")

    def used(self, **options):
        return resources(linfold.Job(data="unused", scheduler=self.file, **options))


@pytest.fixture(scope="module")
def lasting_cluster(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("cluster")) as machine:
        cluster = Cluster(machine)
        cluster.add_worker()
        with dask.config.set(cluster.tls):
            yield cluster


@pytest.fixture
def cluster(lasting_cluster):
    """With one sound worker."""
    yield lasting_cluster
    for process in lasting_cluster.machine.processes[2:]:
        process.stop()
    with Client(scheduler_file=lasting_cluster.file) as client:
        wait_until(lambda: len(client.nthreads()) == 1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return linfold.write_synthetic(tmp_path_factory.mktemp("data") / "rows.csv", 24_000, 20, "classes", files=12)


@pytest.fixture(scope="module")
def optimum(data):
    frame = pd.concat(map(pd.read_csv, data.iterdir()))
    return LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(frame.drop(columns="y"), frame["y"]).coef_


def fit(data):
    return linfold.LogisticRegression().fit(linfold.read(data, target="y")).coef_


def test_the_model_is_the_same_though_one_worker_joins_and_another_is_killed_mid_pass(cluster, data, optimum):
    def join_after_the_first_pass(purpose, done, total):
        if done == total and meter.passes == 1:
            cluster.add_worker()

    with cluster.used(), watching():
        undisturbed = fit(data)
        doomed = cluster.add_worker(DYING_MID_PASS)
        with (meter := Meter(join_after_the_first_pass)).running():
            disturbed = fit(data)
        tasks_done = engine.cluster().run(lambda dask_worker: dask_worker.state.executed_count)
    assert doomed.poll() == -signal.SIGKILL
    assert len(tasks_done) == 2 and all(tasks_done.values())
    assert disturbed == pytest.approx(undisturbed, abs=1e-12)
    assert disturbed == pytest.approx(optimum, abs=1e-6)


@pytest.mark.parametrize(("preload", "has"), [(WITHOUT_LINFOLD, "no linfold"), (OLD_LINFOLD, "linfold 0.0.1")])
def test_a_worker_without_this_linfold_is_named_whenever_it_joins(cluster, preload, has):
    message = f"worker tls://127.0.0.1:.* has {has}. Install linfold {linfold.__version__}"
    with cluster.used(), pytest.raises(LinfoldError, match=message), watching():
        cluster.add_worker(preload)
    with pytest.raises(LinfoldError, match=message), cluster.used():
        pytest.fail("the work began")


def test_a_worker_that_cannot_see_the_data_or_the_scratch_folder_is_named(cluster, data, monkeypatch):
    monkeypatch.chdir(data.parent)
    ours_alone = Path("/proc/self/cwd", data.name)  # the worker is in another folder
    with cluster.used():
        require_visible(open_table(data))
        with pytest.raises(InputError, match=f"worker tls://.* cannot read {ours_alone}/part-00000.csv"):
            require_visible(open_table(ours_alone))
    with pytest.raises(InputError, match="not a folder on the Dask worker"), cluster.used(scratch=ours_alone):
        pytest.fail("the work began")


def test_the_memory_limit_and_the_scratch_folder_hold_on_workers(cluster, data, optimum, tmp_path):
    def room_taken():
        from linfold.core.engine.cache import _Store

        files = [path for path in Path("/proc/self/fd").iterdir() if str(path.resolve()).startswith(str(tmp_path))]
        return _Store.resident, sum(path.stat().st_size for path in files), len(files)

    taken = []
    watch = Meter(lambda *_: taken.extend(engine.cluster().run(room_taken).values()))
    with cluster.used(memory_limit="2MB", scratch=tmp_path), watch.running():
        assert fit(data) == pytest.approx(optimum, abs=1e-6)
    in_memory, on_disk, files = np.max(taken, axis=0)
    assert 0 < in_memory <= 2e6 / 2 and in_memory + on_disk >= 24_000 * 20 * 8 and files <= 2


def test_a_file_that_changes_between_passes_is_named(cluster, tmp_path):
    data = linfold.write_synthetic(tmp_path / "rows.parquet", 1000, 3, "classes", files=2)

    def rewrite(purpose, done, total):
        if done == total:
            linfold.write_synthetic(data / "part-00001.parquet", 500, 3, "classes", seed=1)

    with cluster.used(), Meter(rewrite).running(), pytest.raises(ChangedError, match=r"part-00001\.parquet changed"):
        fit(data)


def test_a_scheduler_that_cannot_be_used_is_named(cluster, tmp_path):
    without_tls = dict.fromkeys(cluster.tls)
    for scheduler, message in ((cluster.file, "distributed.comm.tls"), (tmp_path / "absent.json", "neither")):
        job = linfold.Job(data="unused", scheduler=scheduler)
        with dask.config.set(without_tls), pytest.raises(InputError, match=message), resources(job):
            pytest.fail("the work began")


def test_a_lost_scheduler_is_a_transient_fault(machine, data, monkeypatch):
    monkeypatch.setattr("linfold.flows.runtime.cluster.CONNECT_SECONDS", 2)
    cluster = Cluster(machine)
    cluster.add_worker()

    def crash(purpose, done, total):
        if done == total:
            cluster.scheduler.stop()

    with dask.config.set(cluster.tls):
        with cluster.used(), Meter(crash).running(), pytest.raises(UnavailableError, match="lost"), watching():
            fit(data)
        with pytest.raises(UnavailableError, match="No Dask scheduler answers"), cluster.used():
            pytest.fail("the work began")
