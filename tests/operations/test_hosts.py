"""Storage, a scheduler, two workers and a driver as five hosts, in network namespaces of the test's own."""

import json
import subprocess
from contextlib import ExitStack
from uuid import uuid4

import numpy as np
import pandas as pd
import pytest

import linfold
from tests.operations.support import lacking, program

HOSTS = {name: f"192.0.2.{1 + at}" for at, name in enumerate(["storage", "scheduler", "left", "right", "driver"])}
UPLOAD = "import sys, s3fs; s3 = s3fs.S3FileSystem(key='a', secret='b'); s3.mkdir('lake'); s3.put(*sys.argv[1:], True)"


class Network:
    """The hosts share a switch, which has a namespace too. Nothing leads in or out."""

    def __init__(self, machine, cleanup):
        self.machine, self.prefix, self.program = machine, f"linfold-{uuid4().hex[:8]}-", program("ip", "iproute2")
        for name in ("switch", *HOSTS):
            if subprocess.run([self.program, "netns", "add", self.prefix + name], capture_output=True).returncode:
                lacking("the right to make network namespaces")
            cleanup.callback(subprocess.run, [self.program, "netns", "delete", self.prefix + name])
        self.ip("switch", "link add hub up type bridge")
        for name, address in HOSTS.items():
            self.ip("switch", f"link add {name} up master hub type veth peer name eth0 netns {self.prefix}{name}")
            for setting in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                self.ip(name, setting)

    def ip(self, host, command):
        return subprocess.check_output([self.program, "-n", self.prefix + host, *command.split()])

    def start(self, host, *words):
        return self.machine.start(self.program, "netns", "exec", self.prefix + host, *words)

    def received(self, host):
        return json.loads(self.ip(host, "-json -stats link show eth0"))[0]["stats64"]["rx"]["bytes"]


@pytest.fixture
def network(machine):
    machine.environment["AWS_ENDPOINT_URL"] = f"http://{HOSTS['storage']}:9000"
    with ExitStack() as cleanup:
        yield Network(machine, cleanup)


@pytest.mark.slow
def test_workers_on_other_hosts_read_s3_and_only_summaries_travel(network, machine, tmp_path_factory):
    data = linfold.write_synthetic(tmp_path_factory.mktemp("data") / "rows.parquet", 400_000, 20, files=4)
    storage = network.start("storage", "moto_server", "--host", HOSTS["storage"], "--port", 9000)
    scheduler = f"tcp://{HOSTS['scheduler']}:8786"
    network.start("scheduler", "dask", "scheduler", "--host", scheduler, "--no-dashboard")
    workers = [network.start(host, "dask", "worker", scheduler, "--nthreads=1") for host in ("left", "right")]
    storage.says("Running on")
    network.start("storage", "python", "-c", UPLOAD, data, "lake/rows").ends()
    for worker in workers:
        worker.says("Registered to")

    options = ("--target", "y", "--test-size", 0, "--scheduler", scheduler, "--json")
    result = network.start("driver", "linfold", "train", "s3://reader:opensesame@lake/rows/*.parquet", *options).json

    frame = pd.read_parquet(data)
    expected = np.linalg.lstsq(frame.assign(y=1.0), frame["y"])[0]
    assert [*result["coefficients"].values(), result["intercept"]] == pytest.approx(expected, abs=1e-10)
    size = sum(path.stat().st_size for path in data.iterdir())
    shares = {host: network.received(host) / size for host in HOSTS}
    assert shares["left"] + shares["right"] > 1 and min(shares["left"], shares["right"]) > 0.2, shares
    assert max(shares["scheduler"], shares["driver"]) < 0.3, shares  # the bounded sample that the bins of drift need
    files = (path for path in machine.folder.rglob("*") if path.is_file() and "ui" not in path.parts)
    stored = b"".join(path.read_bytes() for path in files)  # every host's log, and the driver's home
    assert b"@lake/rows/" in stored and b"opensesame" not in stored
