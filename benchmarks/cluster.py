"""Prints how fits scale on a Dask cluster, and what a pass sends over its network."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import dask
import numpy as np
from distributed import Client, LocalCluster
from distributed.comm.tcp import TCP

import linfold
from benchmarks.harness import measured, relative_error
from linfold.core.engine import Meter
from linfold.core.engine.execute import FAN_IN

FITS = {
    "Least squares, 2M × 100": (linfold.LinearRegression, (2_000_000, 100)),
    "Logistic, 2M × 100": (linfold.LogisticRegression, (2_000_000, 100, "classes")),
    "Softmax, 500k × 50, 26 classes": (linfold.LogisticRegression, (500_000, 50, "classes", 26)),
}
SCALING_TARGET = 1.7
OVERHEAD_TARGET = 1.3

WIDTHS = (10, 100, 400)
WORKERS = (1, 2, 4)
TRAFFIC_CELLS = 32_000_000
TRAFFIC_FILES = 32


@contextmanager
def workers(count: int) -> Iterator[Client]:
    cluster = LocalCluster(
        n_workers=count,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        yield client


def fit(estimator: type, data: Path) -> np.ndarray:
    return estimator().fit(linfold.read(data, target="y")).coef_


def speed(folder: Path) -> None:
    print("| From Parquet | 2 threads (s) | 1 worker (s) | 2 workers (s) | 1 worker / 2 | 2 workers / threads |")
    print("|---|--:|--:|--:|--:|--:|")
    for index, (name, (estimator, shape)) in enumerate(FITS.items()):
        data = linfold.write_synthetic(folder / f"fit-{index}.parquet", *shape, files=8)
        with dask.config.set(num_workers=2):
            threads, expected = measured(partial(fit, estimator, data))
        seconds = []
        for count in (1, 2):
            with workers(count):
                taken, answer = measured(partial(fit, estimator, data))
            assert relative_error(answer, expected) < 2e-6
            seconds.append(taken)
        scaling, overhead = seconds[0] / seconds[1], seconds[1] / threads
        verdicts = (
            f"{scaling:.2f}×{' missed' * (scaling < SCALING_TARGET)}",
            f"{overhead:.2f}×{' missed' * (overhead > OVERHEAD_TARGET)}",
        )
        print(f"| {name} | {threads:.3g} | {seconds[0]:.3g} | {seconds[1]:.3g} | {' | '.join(verdicts)} |", flush=True)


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
        readings.append(np.array([done, sum(tasks.values()), sum(client.run(bytes_sent).values()), bytes_sent()]))

    with Meter(read).running():
        fit(linfold.LinearRegression, data)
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
        expected_tasks = 1 + partitions + (partitions - 1) / (FAN_IN - 1)
        expected_bytes = 8 * (width + 1) ** 2 * (1 + partitions * (1 - 1 / count)) + 2_000 * expected_tasks
        expected_orders = partitions * (4_000 + 300 * width)
        print(
            f"| {width} | {count} | {partitions} | {tasks} | {expected_tasks:.0f} "
            f"| {summaries / 1e6:.2f} | {expected_bytes / 1e6:.2f} | {orders / 1e6:.2f} | {expected_orders / 1e6:.2f} |"
        )


def main() -> None:
    tables = {table.__name__: table for table in (speed, traffic)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("table", nargs="?", choices=tables, help="(default: both)")
    chosen = parser.parse_args().table
    for name in [chosen] if chosen else tables:
        with tempfile.TemporaryDirectory() as folder:
            tables[name](Path(folder))
        print()


if __name__ == "__main__":
    main()
