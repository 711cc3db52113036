"""Prints what bounds a fit's scaling on a Dask cluster, and what a pass sends over its network."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

import dask
import numpy as np
from distributed import Client
from distributed.comm.tcp import TCP

import linfold
from benchmarks.harness import once, relative_error
from linfold.core.engine import Meter, Partition
from linfold.core.engine.execute import FAN_IN
from linfold.core.engine.placement import bundle_size
from linfold.flows import predict as predicting

TALL, MANY_CLASSES = (8_000_000, 50, "classes"), (2_000_000, 50, "classes", 26)
FITS = {
    "LDA, 8M × 50": (linfold.LinearDiscriminantAnalysis(), TALL),
    "Logistic, 8M × 50": (linfold.LogisticRegression(), TALL),
    "OvO logistic, 2M × 50, 26 classes": (linfold.OneVsOneClassifier(linfold.LogisticRegression()), MANY_CLASSES),
    "Softmax, the same data": (linfold.LogisticRegression(), MANY_CLASSES),
}
FILES = 16

WIDTHS = (10, 100, 400)
WORKERS = (1, 2, 4)
TRAFFIC_CELLS = 32_000_000
TRAFFIC_FILES = 32


@contextmanager
def workers(count: int) -> Iterator[Client]:
    """The scheduler and each one-thread worker is a process of its own."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        file = str(Path(folder, "scheduler.json"))
        shared = "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard", "--scheduler-file", file
        worker = "worker", "--nthreads", "1", "--no-nanny", "--memory-limit", "0"
        for role in [("scheduler", "--port", "0"), *[worker] * count]:
            process = subprocess.Popen([sys.executable, "-m", "dask", *role, *shared], stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
        with Client(scheduler_file=file) as client:
            client.wait_for_workers(count)
            yield client


def fit(estimator, data: Path) -> np.ndarray:
    return estimator.fit(linfold.read(data, target="y")).model_.predictor.coef


def spent(run: Callable[[], object], client: Client) -> np.ndarray:
    """The seconds on the clock, and the processor seconds of the driver, the scheduler and all the workers."""

    def clocks() -> np.ndarray:
        on_workers = sum(client.run(time.process_time).values())
        return np.array(
            [time.perf_counter(), time.process_time(), client.run_on_scheduler(time.process_time), on_workers]
        )

    run()
    before = clocks()
    run()
    return clocks() - before


def shares(folder: Path) -> None:
    print("| From Parquet | Threads (s) | Two workers (s) | Driver | Scheduler | Both |\n|---|--:|--:|--:|--:|--:|")

    @cache
    def data(shape: tuple) -> Path:
        return linfold.write_synthetic(folder / f"{shape[0]}.parquet", *shape, files=FILES)

    def predict() -> int:
        FITS["Logistic, 8M × 50"][0].save(model := folder / "logistic.model")
        return predicting.predict(str(model), linfold.Job(data=data(TALL)), f"{folder}/out/", (), False).rows

    runs = {name: partial(fit, estimator, data(shape)) for name, (estimator, shape) in FITS.items()}
    with workers(2) as client:
        for name, run in (runs | {"`predict` into a folder, 8M × 50": predict}).items():
            with dask.config.set(scheduler="threads", num_workers=2):
                expected, (threads, _) = run(), once(run)
            answers = []
            seconds, *processors = spent(lambda run=run, answers=answers: answers.append(run()), client)
            assert relative_error(answers[-1], expected) < 2e-6
            driver, scheduler, _ = processors / np.sum(processors)
            percentages = " | ".join(f"{share:.1%}" for share in (driver, scheduler, driver + scheduler))
            print(f"| {name} | {threads:.3g} | {seconds:.3g} | {percentages} |", flush=True)


def bytes_sent() -> int:
    """By this process to any of Dask's sockets, since the first call."""
    if not hasattr(TCP, "sent"):
        write, TCP.sent = TCP.write, 0

        async def counting(*arguments, **options):
            size = await write(*arguments, **options)
            TCP.sent += size
            return size

        TCP.write = counting
    return TCP.sent


def last_pass(client: Client, data: Path) -> tuple[int, int, int, int]:
    """Of a least-squares fit: partitions, tasks, bytes from workers, and bytes from the driver and scheduler."""
    readings = []

    def read(purpose: str, done: int, total: int) -> None:
        tasks = client.run(lambda dask_worker: dask_worker.state.executed_count)
        to_workers = bytes_sent() + client.run_on_scheduler(bytes_sent)
        readings.append(np.array([done, sum(tasks.values()), sum(client.run(bytes_sent).values()), to_workers]))

    with Meter(read).running():
        fit(linfold.LinearRegression(), data)
    return tuple(readings[-1] - readings[-2])


def traffic(folder: Path) -> None:
    print("| Columns | Workers | Partitions | Tasks | Model | From workers (MB) | Model | To workers (MB) | Model |")
    print("|--:" * 9 + "|")
    files = {
        width: linfold.write_synthetic(folder / f"{width}.parquet", TRAFFIC_CELLS // width, width, files=TRAFFIC_FILES)
        for width in WIDTHS
    }
    rows = []
    for count in WORKERS:
        with workers(count) as client:
            rows += [(width, count, *last_pass(client, files[width])) for width in WIDTHS]
    for width, count, partitions, tasks, summaries, orders in sorted(rows):
        bundles = partitions / bundle_size([Partition(list)] * partitions, count)
        expected_tasks = 1 + bundles + (bundles - 1) / (FAN_IN - 1)
        expected_bytes = 8 * (width + 1) ** 2 * (1 + bundles * (1 - 1 / count)) + 2_000 * expected_tasks
        expected_orders = partitions * (4_000 + 300 * width)
        print(
            f"| {width} | {count} | {partitions} | {tasks} | {expected_tasks:.0f} "
            f"| {summaries / 1e6:.2f} | {expected_bytes / 1e6:.2f} | {orders / 1e6:.2f} | {expected_orders / 1e6:.2f} |"
        )


def main() -> None:
    tables = {table.__name__: table for table in (shares, traffic)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("table", nargs="?", choices=tables, help="(default: both)")
    chosen = parser.parse_args().table
    for name in [chosen] if chosen else tables:
        with tempfile.TemporaryDirectory() as folder:
            tables[name](Path(folder))
        print()


if __name__ == "__main__":
    main()
