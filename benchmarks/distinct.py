"""Time and peak memory for a column of millions of values: pooled, hashed, and as one of two ways of clustering."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import psutil

from benchmarks.harness import peak_memory

ROWS_PER_FILE = 500_000
MEMORY_LIMIT = "256MB"
OPTIONS = {
    "without the column": {"features": ["x"]},
    "--max-levels 200": {"features": ["x", "user"], "max_levels": 200},
    "--hash user=200": {"features": ["x", "user"], "hash": {"user": 200}},
    "--cluster user,day": {"features": ["x"], "cluster": ["user", "day"]},
}
_JOB = """
import json, sys, linfold
from linfold.core.engine import limits
folder, options, limit = sys.argv[1:]
with limits(limit):
    print(linfold.LinearRegression().fit(linfold.read(folder, "y", **json.loads(options))).passes_)
"""


def write_visits(folder: str, files: int) -> None:
    """A few users are regulars, and there are about half as many users as rows."""
    random, rows = np.random.default_rng(0), ROWS_PER_FILE
    for number in range(files):
        is_regular = random.random(rows) < 0.3
        user = np.where(is_regular, random.zipf(1.2, rows) % 5000, random.integers(0, files * rows, rows))
        x, noise = random.normal(size=(2, rows))
        columns = {"user": np.char.add("u", user.astype(str)), "day": random.integers(0, 365, rows), "x": x}
        frame = pd.DataFrame(columns | {"y": x + np.sin(user) + noise})
        frame.to_parquet(Path(folder, f"{number}.parquet"), row_group_size=125_000)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distinct", description=__doc__)
    parser.add_argument("files", nargs="*", type=int, default=[8, 24], help=f"of {ROWS_PER_FILE:,} rows each")
    options = parser.parse_args()
    print("| Options | Rows | Seconds | Passes | Peak memory (MB) |\n|---|--:|--:|--:|--:|")
    for files in options.files:
        with TemporaryDirectory() as folder:
            write_visits(folder, files)
            for name, roles in OPTIONS.items():
                command = [sys.executable, "-c", _JOB, folder, json.dumps(roles), MEMORY_LIMIT]
                start = time.perf_counter()
                with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as job, peak_memory(job) as peaks:
                    passes = job.stdout.read()
                seconds, rows = time.perf_counter() - start, files * ROWS_PER_FILE
                print(f"| {name} | {rows:,} | {seconds:.3g} | {passes.strip()} | {peaks[-1] / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
