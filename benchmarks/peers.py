"""The peers' quickest routes to an answer as accurate as linfold's."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from uuid import uuid4

import numpy as np
from sklearn import linear_model

from benchmarks.data import theta
from benchmarks.harness import Peer
from linfold.flows.home import LOOPBACK


def ladder(run: Callable[[float], object], *tolerances: float) -> list[Callable[[], object]]:
    return [partial(run, tolerance) for tolerance in tolerances]


def logistic(solver: str, tolerance: float, **options):
    return linear_model.LogisticRegression(solver=solver, tol=tolerance, max_iter=5000, **options)


def logistic_peers(fit: Callable, solvers=("newton-cholesky",), loosest: float = 1e-6) -> list[Peer]:
    """`fit` takes an unfitted model. L-BFGS is left out: it stops on the loss's rounding before 1e-6."""
    return [
        Peer(
            f"scikit-learn {solver}", ladder(lambda tol, s=solver: fit(logistic(s, tol)), loosest, loosest / 100, 1e-10)
        )
        for solver in solvers
    ]


def intel_logistic(x, y) -> Peer:
    def run(tolerance: float):
        from sklearnex.linear_model import LogisticRegression

        return theta(LogisticRegression(solver="newton-cg", tol=tolerance, max_iter=5000).fit(x, y))

    return Peer("Intel extension", ladder(run, 1e-8, 1e-10))  # 1e-6 leaves it off by 1e-5


def glum(x, y, fit_options: dict | None = None, **options) -> Peer:
    def run(tolerance: float):
        from glum import GeneralizedLinearRegressor

        model = GeneralizedLinearRegressor(gradient_tol=tolerance, max_iter=500, **options)
        return theta(model.fit(x, y, **(fit_options or {})))

    return Peer("glum", ladder(run, 1e-5, 1e-7, 1e-9, 1e-11))


def dask_ml(path, classify: bool, tolerance: float):
    import dask.dataframe as dd
    from dask_ml.linear_model import LinearRegression, LogisticRegression

    frame = dd.read_parquet(path).persist()  # or fused partitions would not match their lengths
    x, y = (part.to_dask_array(lengths=True).persist() for part in (frame.drop(columns="y"), frame["y"]))
    return theta((LogisticRegression if classify else LinearRegression)(solver="newton", tol=tolerance).fit(x, y))


def _lacking(name: str, module: str) -> Peer | None:
    """A peer that says why it cannot run, unless both its library and Java are here."""
    missing = "Java" if find_spec(module) else module

    def fail():
        raise ImportError(name=missing)

    return None if find_spec(module) and shutil.which("java") else Peer(name, [fail])


@contextmanager
def spark_least_squares(path) -> Iterator[Peer]:
    """Starting Java is not part of the time."""
    if lacking := _lacking("Spark", "pyspark"):
        yield lacking
        return
    from pyspark.ml import feature, regression
    from pyspark.sql import SparkSession

    def run():
        frame = session.read.parquet(str(path))
        frame = feature.VectorAssembler(inputCols=frame.columns[:-1], outputCol="features").transform(frame)
        model = regression.LinearRegression(labelCol="y").fit(frame)
        return np.r_[model.intercept, model.coefficients.toArray()][None]

    os.environ["SPARK_LOCAL_IP"] = LOOPBACK
    settings = {"driver.memory": "8g", "driver.host": LOOPBACK, "driver.bindAddress": LOOPBACK}
    settings |= {"ui.enabled": "false", "ui.showConsoleProgress": "false"}
    builder = SparkSession.builder.master("local[*]").config(map={f"spark.{k}": v for k, v in settings.items()})
    with builder.getOrCreate() as session:
        session.sparkContext.setLogLevel("ERROR")
        yield Peer("Spark", [run])


@contextmanager
def h2o_logistic(path) -> Iterator[Peer]:
    """Loading the files is part of the time, and starting Java is not."""
    if lacking := _lacking("H2O", "h2o"):
        yield lacking
        return
    import h2o
    from h2o.estimators import H2OGeneralizedLinearEstimator

    def run(tolerance: float):
        h2o.remove_all()
        frame = h2o.import_file(str(path), col_types={"y": "numeric"})
        frame["y"] = frame["y"].asfactor()
        stops = {"beta_epsilon": tolerance, "objective_epsilon": tolerance**2, "gradient_epsilon": tolerance**2}
        model = H2OGeneralizedLinearEstimator(family="binomial", lambda_=0, solver="IRLSM", **stops)
        coefficients = model.train(y="y", training_frame=frame).coef()
        return np.array([[coefficients[name] for name in ("Intercept", *frame.columns[:-1])]])

    with _h2o_node(Path(h2o.__file__).parent / "backend" / "bin" / "h2o.jar") as port:
        h2o.no_progress()
        with redirect_stdout(sys.stderr):  # it remarks on the age of its build
            connection = h2o.connect(ip=LOOPBACK, port=port, verbose=False, telemetry=False)
        with connection:
            yield Peer("H2O", ladder(run, 1e-3, 1e-6))


@contextmanager
def _h2o_node(jar: Path) -> Iterator[int]:
    """The port of a server of our own. `h2o.init` would join any that runs here, or look for others by multicast."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    with TemporaryDirectory() as folder:
        (members := Path(folder, "members")).write_text(f"{LOOPBACK}:{port}\n")
        options = {"ip": LOOPBACK, "web_ip": LOOPBACK, "port": port, "flatfile": members, "name": uuid4().hex}
        options |= {"ice_root": folder, "log_dir": folder}
        command = ["java", "-Xmx8g", "-Dsys.ai.h2o.telemetry.disabled=true", "-jar", jar, "-allow_unsupported_java"]
        command += [word for name, value in options.items() for word in (f"-{name}", str(value))]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as java:
            try:
                if not any("Cloud of size 1 formed" in line for line in java.stdout):
                    raise RuntimeError("H2O did not start.")
                Thread(target=java.stdout.read, daemon=True).start()  # or its log would fill the pipe
                yield port
            finally:
                java.kill()
