"""What `--where` skips, what a table costs to read, and a folder of predictions against one file.

python -m benchmarks.lake [ROWS]
"""

import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import deltalake
import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import linfold
from linfold.flows.predict import predict

DAYS, FEATURES = 100, [f"x{index}" for index in range(10)]


def timed(name, work):
    work()  # compiles, and fills the page cache
    wall, processor = time.perf_counter(), time.process_time()
    work()
    print(f"| {name} | {time.perf_counter() - wall:.2f} | {time.process_time() - processor:.2f} |", flush=True)


def main(folder, count):
    random = np.random.default_rng(0)
    columns = dict(zip(FEATURES, random.normal(size=(len(FEATURES), count)), strict=True))
    days = np.datetime64("2026-01-01") + np.arange(count) * DAYS // count
    rows = pa.table({**columns, "y": columns["x0"] + random.normal(size=count), "dt": days})
    pq.write_table(rows, folder / "rows.parquet", row_group_size=count // DAYS)
    deltalake.write_deltalake(folder / "delta", rows, partition_by=["dt"])
    pq.write_to_dataset(rows, folder / "hive", ["dt"])
    with duckdb.connect(folder / "rows.duckdb") as connection:
        connection.from_arrow(rows).create("t")
    with closing(sqlite3.connect(folder / "rows.db")) as connection:
        rows.to_pandas().astype({"dt": str}).to_sql("t", connection, index=False, chunksize=50_000)

    def fit(data, **options):
        return linfold.LinearRegression().fit(linfold.read(data, "y", features=FEATURES, **options))

    sources = {"Parquet": (folder / "rows.parquet", None), "Hive folders": (folder / "hive", None)}
    sources |= {"Delta Lake": (folder / "delta", None)}
    sources |= {"DuckDB": (f"duckdb:///{folder}/rows.duckdb", "t"), "SQLite": (f"sqlite:///{folder}/rows.db", "t")}
    conditions = {"all rows": None, "the last 10 of 100 days": "dt >= DATE '2026-04-01'", "x1 > 0": "x1 > 0"}
    print("| Task | Seconds | Processor seconds |\n|---|--:|--:|")
    for name, (data, table) in sources.items():
        # Every cell of SQLite is read whatever the condition.
        for label, where in islice(conditions.items(), 1 if name == "SQLite" else None):
            timed(f"fit, {name}, {label}", lambda d=data, t=table, w=where: fit(d, table=t, where=w))
    fit(folder / "rows.parquet").save(model := str(folder / "model"))
    job = linfold.Job(data=folder / "rows.parquet")
    for label, out, keys in (("one file", "a.parquet", ()), ("a folder", "b/", ()), ("100 partitions", "c/", ("dt",))):
        timed(f"predict, {label}", lambda o=out, k=keys: predict(model, job, f"{folder}/{o}", ("dt",), False, k))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
