"""The services of docker/compose.yaml as plain processes, with its commands, settings and health checks.

Only what a container would have to itself is changed: its host becomes loopback, its ports free ones, and its
volumes folders.
"""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import httpx
import yaml
from distributed import Client, Security

from linfold import tls
from tests.operations.support import PROJECT, free_ports, program, wait_until

SECRETS = {"POSTGRES_PASSWORD": "p@ss/of:postgres", "PREFECT_PASSWORD": "password-of-prefect"}
PORTS = ("4200", "5000", "5432", "8080", "8786", "8787", "8790")
OWNER = {"auth": ("linfold", SECRETS["PREFECT_PASSWORD"]), "timeout": 60}


def compose_config(**variables):
    words = [program("docker-compose", "docker-compose"), "--env-file", PROJECT / "docker" / ".env.example"]
    words += ["--file", PROJECT / "docker" / "compose.yaml", "config"]
    return subprocess.run(words, env={"PATH": os.environ["PATH"], **variables}, capture_output=True, text=True)


class Stack:
    def __init__(self, machine):
        self.machine, self.running = machine, {}
        self.ports = dict(zip(PORTS, map(str, free_ports(len(PORTS))), strict=True))
        self.services = yaml.safe_load(compose_config(**SECRETS, LINFOLD_DATA="/srv/data").stdout)["services"]

    def local(self, text):
        text = re.sub(rf"0\.0\.0\.0|\b({'|'.join(self.services)})(?=:\d)", "127.0.0.1", text)
        text = re.sub(rf"\b({'|'.join(PORTS)})\b", lambda port: self.ports[port[0]], text)
        return text.replace("/var/lib", str(self.machine.folder))

    def environment(self, name):
        given = self.services[name].get("environment", {})
        return {key: self.local(value) for key, value in given.items() if value is not None}

    def start(self, *names, **environment):
        for name in names:
            words = map(self.local, self.services[name]["command"])
            self.running[name] = self.machine.start(*words, **self.environment(name) | environment)
        for name in names:
            self.await_health(name)

    def await_health(self, name):
        _, *check = map(self.local, self.services[name]["healthcheck"]["test"])

        def is_healthy():
            assert self.running[name].poll() is None, self.running[name].output
            return not subprocess.run(check, env=self.machine.environment, capture_output=True).returncode

        wait_until(is_healthy, pause=1)

    @contextmanager
    def postgres(self):
        """What the official image does with the same settings and script."""
        initdb, postgres, psql = (program(name, "postgresql") for name in ("initdb", "postgres", "psql"))
        settings, port = self.environment("postgres"), self.ports["5432"]
        user, password = settings["POSTGRES_USER"], settings["POSTGRES_PASSWORD"]
        owner = "nobody" if os.geteuid() == 0 else None  # it refuses to be root
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "password").write_text(password)
            if owner:
                shutil.chown(folder, owner)
            data, secret = f"{folder}/data", f"--pwfile={folder}/password"
            self.machine.start(initdb, data, "-U", user, "--auth=scram-sha-256", secret, "--no-sync", user=owner).ends()
            server = self.machine.start(postgres, "-D", data, "-h", "127.0.0.1", "-p", port, "-k", "", "-F", user=owner)
            self.running["postgres"] = server
            try:
                self.await_health("postgres")
                creating = ("-c", f"CREATE DATABASE {settings['POSTGRES_DB']}", "-f", PROJECT / "docker/databases.sql")
                self.machine.start(
                    psql, f"postgresql://{user}@127.0.0.1:{port}/postgres", *creating, PGPASSWORD=password
                ).ends()
                yield
            finally:
                server.stop(signal.SIGQUIT)

    @property
    def database_url(self):
        password = quote(SECRETS["POSTGRES_PASSWORD"], safe="")
        return f"postgresql://linfold:{password}@127.0.0.1:{self.ports['5432']}/postgres"

    def linfold(self, *arguments, **environment):
        """As `docker compose exec prefect-worker linfold ...` would run it."""
        return self.machine.start("linfold", *arguments, **self.environment("prefect-worker") | environment)

    def dask(self):
        certificate = self.environment("prefect-worker")["DASK_DISTRIBUTED__COMM__TLS__CA_FILE"]
        tls.dask_setup()
        security = Security(tls_ca_file=certificate, tls_client_cert=certificate)
        return Client(self.local("tls://dask-scheduler:8786"), security=security, set_as_default=False)

    def prefect(self, path, method="POST", **body):
        url = self.local(f"http://prefect:4200/api/{path}")
        answer = httpx.request(method, url, json=body or None, **OWNER).raise_for_status()
        return answer.content and answer.json()

    def deployment(self, name):
        return next(iter(self.prefect("deployments/filter", deployments={"name": {"any_": [name]}})), None)

    def flow_runs(self, deployment, *states):
        query = {"deployments": {"name": {"any_": [deployment]}}, "flow_runs": {"state": {"type": {"any_": states}}}}
        return self.prefect("flow_runs/filter", **query, sort="START_TIME_ASC")

    def attempts(self, flow_run):
        """Their number, once the server has heard that the task which makes them has ended."""
        query = {"flow_runs": {"id": {"any_": [flow_run["id"]]}}, "task_runs": {"subflow_runs": {"exists_": False}}}
        query["task_runs"]["state"] = {"type": {"any_": ["COMPLETED", "FAILED"]}}
        [task] = wait_until(lambda: self.prefect("task_runs/filter", **query))
        return task["run_count"]

    def pause(self, deployment):
        self.prefect(f"deployments/{self.deployment(deployment)['id']}/pause_deployment")

    def mlflow_runs(self, experiment):
        """Oldest first, with metrics, parameters and tags as dictionaries."""
        api = self.local("http://mlflow:5000/api/2.0/mlflow")
        found = httpx.get(f"{api}/experiments/get-by-name", params={"experiment_name": experiment}, **OWNER).json()
        query = {"experiment_ids": [found["experiment"]["experiment_id"]], "order_by": ["start_time"]}
        runs = httpx.post(f"{api}/runs/search", json=query, **OWNER).json().get("runs", [])
        return [run["info"] | {e["key"]: e["value"] for part in run["data"].values() for e in part} for run in runs]

    def artifact(self, run, name):
        url = self.local("http://mlflow:5000/get-artifact")
        return httpx.get(url, params={"run_id": run["run_id"], "path": name}, **OWNER).raise_for_status().text
