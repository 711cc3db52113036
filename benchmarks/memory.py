"""Runs the command on data far larger than its memory limit, and on a tenth of that data, and prints a table."""

import argparse
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

FEATURES = 100
GROWTH = 10
SHAPE = {"task": "classes", "classes": 3, "imbalance": 300}
"""The rarest class has 0.3% of the rows, few enough for SMOTE's quadratic search to stay a small part."""
ROWS_PER_FILE = 125_000

SOURCES = {"parquet": "data.parquet", "large-groups": "data.parquet", "npy": "data.npy", "csv": "data.csv"}
"""A folder of 100 MB files; one file with four row groups; one array; one file with three decimals."""
USUAL = {
    "least-squares": "train --target y --model linear",
    "logistic": "train --target y --model logistic --save model",
    "ecoc": "train --target y --model logistic --multiclass ecoc --code exhaustive",
    "smote": "train --target y --model lda --resample smote --ratio 0.05",
    "predict": "predict model --out predictions.parquet",
}
WORKLOADS = USUAL | {
    "evaluate": "evaluate model",
    "lda": "train --target y --model lda --register memory",
    "lasso": "train --target y --model linear --alpha auto --l1-ratio 1",
    "poisson": "train --target y --model glm --family poisson",
    "anomaly": "train --target y --model anomaly --normal 0",
    **{
        method: f"train --target y --model lda --resample {method}"
        for method in ("under", "over", "easy-ensemble", "weights")
    },
}


@dataclass(frozen=True)
class Cost:
    seconds: float
    processor_seconds: float
    peak_megabytes: float


def write(source: str, rows: int, path: Path) -> None:
    from linfold import write_synthetic

    group_rows = -(-rows // 4) if source == "large-groups" else None
    files = -(-rows // ROWS_PER_FILE) if source == "parquet" else 1
    decimals = 3 if source == "csv" else None
    write_synthetic(path, rows, FEATURES, files=files, row_group_rows=group_rows, decimals=decimals, **SHAPE)


def linfold(arguments: Sequence[str], folder: Path) -> Cost:
    """The system counts the command's own process. The embedded Prefect server never sees the data."""
    start = time.perf_counter()
    with (folder / "log").open("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", "linfold", *arguments], cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"linfold {' '.join(arguments)} failed:\n{log.read()}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)


def measure(source: str, rows: int, workloads: Sequence[str], limit: str, folder: Path) -> list[Cost]:
    path = folder / SOURCES[source]
    with ProcessPoolExecutor(1) as writer:  # a command's peak would otherwise start at this process's
        writer.submit(write, source, rows, path).result()
    costs = []
    for name in workloads:
        labels = ["--target-file", "data.y.npy"] if source == "npy" and name != "predict" else []
        command, *options = WORKLOADS[name].split()
        model = [] if command == "train" else [options.pop(0)]
        costs.append(linfold([command, *model, path.name, *options, *labels, "--memory-limit", limit], folder))
    (shutil.rmtree if path.is_dir() else os.unlink)(path)
    return costs


def row(source: str, workload: str, small: Cost, large: Cost) -> str:
    return (
        f"| {source} | {workload} | {large.seconds:.0f} | {large.processor_seconds:.0f} "
        f"| {large.processor_seconds / small.processor_seconds:.1f}× | {large.peak_megabytes:.0f} "
        f"| {large.peak_megabytes / small.peak_megabytes:.2f}× |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=10, help="of float64 features (default: 10)")
    parser.add_argument("--memory-limit", default="512MB", help="(default: 512MB)")
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=[*SOURCES])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*USUAL])
    options = parser.parse_args()
    rows = int(options.gigabytes * 1e9) // (8 * FEATURES)
    saving = ["logistic"] if {"predict", "evaluate"} & {*options.workloads} else []
    workloads = [name for name in WORKLOADS if name in (*options.workloads, *saving)]

    print(f"{rows:,} rows of {FEATURES} features under --memory-limit {options.memory_limit}.")
    print(f"Growth is against {rows // GROWTH:,} rows.\n")
    print("| Source | Workload | Wall (s) | Processor (s) | Its growth | Peak memory (MB) | Its growth |")
    print("|---|---|--:|--:|--:|--:|--:|", flush=True)
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ |= {"LINFOLD_HOME": str(folder / "home"), "PREFECT_HOME": str(folder / "prefect")}
        try:
            # Starts the server and compiles. Fewer rows would skip the kernels that only large fits use.
            measure(options.sources[0], rows // GROWTH, workloads, options.memory_limit, folder)
            for source in options.sources:
                costs = (measure(source, n, workloads, options.memory_limit, folder) for n in (rows // GROWTH, rows))
                for name, small, large in zip(workloads, *costs, strict=True):
                    print(row(source, name, small, large), flush=True)
        finally:
            linfold(["stop"], folder)


if __name__ == "__main__":
    main()
