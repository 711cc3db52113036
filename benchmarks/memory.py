"""Runs the command on data far larger than its memory limit, and on a tenth of that data, and prints a table."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory

FEATURES, PANEL_FEATURES = 100, 20
GROWTH = 10
SHAPE = {"task": "classes", "classes": 3, "imbalance": 300}
"""The rarest class has 0.3% of the rows, few enough for SMOTE's exact search to stay a small part."""
ROWS_PER_FILE = 125_000

SOURCES = dict.fromkeys(("parquet", "panel", "large-groups"), "data.parquet") | {"npy": "data.npy", "csv": "data.csv"}
"""A folder of 100 MB files; see `write_panel`; a file of four row groups; an array; a file with three decimals."""
WIDE = {
    "least-squares": "train --target y --model linear",
    "logistic": "train --target y --model logistic --save model",
    "ecoc": "train --target y --model logistic --multiclass ecoc --code exhaustive",
    "lda": "train --target y --model lda --register memory",
    "lasso": "train --target y --model linear --alpha auto --l1-ratio 1",
    "poisson": "train --target y --model glm --family poisson",
    "anomaly": "train --target y --model anomaly --normal 0",
    "smote": "train --target y --model logistic --resample smote --ratio 0.05",
    **{
        method: f"train --target y --model lda --resample {method}"
        for method in ("under", "over", "easy-ensemble", "weights")
    },
    "predict": "predict model --out predictions.parquet",
    "predict-folder": "predict model --out predictions/",
    "explain": "predict model --out predictions.parquet --explain 3",
    "evaluate": "evaluate model",
}
PANEL = {
    "smooth": "train --target y --drop shop --terms smooth --save model",
    "pairs": "train --target y --drop shop --terms pairs",
    "approximate-smote": "train --target y --drop shop --resample smote --neighbor-search approximate",
    "fixed-effects": "train --formula 'x0 ~ x1 + x2 + x3 | shop + region' --cluster shop",
    "evaluate-by": "evaluate model --by region",
}
WORKLOADS = {source: PANEL if source == "panel" else WIDE for source in SOURCES}
"""The first that saves a model comes before those that use it."""
USUAL = {
    "parquet": [name for name in WIDE if name not in ("under", "over", "weights")],
    "panel": [*PANEL],
    "large-groups": ["least-squares"],
    "npy": ["logistic"],
    "csv": ["logistic"],
}


@dataclass(frozen=True)
class Cost:
    seconds: float
    processor_seconds: float
    peak_megabytes: float


def write_panel(rows: int, path: Path) -> None:
    """Fewer numbers, a shop of 100,000 and a region of 20. One row in twenty is positive."""
    import numpy as np
    import pandas as pd

    from linfold.datasets.io.synthetic import Synthetic

    path.mkdir()
    random = np.random.default_rng(0)
    for number, (x, y) in enumerate(Synthetic(PANEL_FEATURES, "classes", imbalance=19).blocks(0, rows)):
        shop, region = random.integers(100_000, size=len(y)), random.choice(list(ascii_lowercase[:20]), len(y))
        frame = pd.DataFrame(x).add_prefix("x").assign(shop=shop, region=region, y=y)
        frame.to_parquet(path / f"part-{number:05}.parquet", use_dictionary=["region"])


def write(source: str, rows: int, path: Path) -> None:
    from linfold import write_synthetic

    if source == "panel":
        write_panel(rows // 2, path)
        return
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
        command, *options = shlex.split(WORKLOADS[source][name])
        labels = ["--target-file", "data.y.npy"] if source == "npy" and command != "predict" else []
        model = [] if command == "train" else [options.pop(0)]
        costs.append(linfold([command, *model, path.name, *options, *labels, "--memory-limit", limit], folder))
        shutil.rmtree(folder / "predictions", ignore_errors=True)
    (shutil.rmtree if path.is_dir() else os.unlink)(path)
    return costs


def chosen(source: str, names: Sequence[str] | None) -> list[str]:
    """Those that suit the source, and the one that saves a model if another needs it."""
    jobs = WORKLOADS[source]
    wanted = [name for name in names or USUAL[source] if name in jobs]
    needs_model = any(not jobs[name].startswith("train") for name in wanted)
    return [name for name, job in jobs.items() if name in wanted or (needs_model and "--save" in job)]


def row(source: str, workload: str, small: Cost, large: Cost) -> str:
    return (
        f"| {source} | {workload} | {large.seconds:.0f} | {large.processor_seconds:.0f} "
        f"| {large.processor_seconds / small.processor_seconds:.1f}× | {large.peak_megabytes:.0f} "
        f"| {large.peak_megabytes / small.peak_megabytes:.2f}× |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4, help="of float64 features (default: 4)")
    parser.add_argument("--memory-limit", default="512MB", help="(default: 512MB)")
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=[*SOURCES])
    parser.add_argument("--workloads", nargs="+", choices=WIDE | PANEL, help="(default: some for each source)")
    options = parser.parse_args()
    rows = int(options.gigabytes * 1e9) // (8 * FEATURES)
    plan = {source: names for source in options.sources if (names := chosen(source, options.workloads))}

    print(f"{rows:,} rows of {FEATURES} features under --memory-limit {options.memory_limit}.")
    print(f"The panel has half as many rows, of {PANEL_FEATURES} numbers and two columns of levels.")
    print(f"Growth is against {rows // GROWTH:,} rows.\n")
    print("| Source | Workload | Wall (s) | Processor (s) | Its growth | Peak memory (MB) | Its growth |")
    print("|---|---|--:|--:|--:|--:|--:|", flush=True)
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ |= {"LINFOLD_HOME": str(folder / "home"), "PREFECT_HOME": str(folder / "prefect")}
        try:
            for source, workloads in plan.items():
                # Starts the server and compiles. Fewer rows would skip the kernels that only large fits use.
                measure(source, rows // GROWTH, workloads, options.memory_limit, folder)
                costs = (measure(source, n, workloads, options.memory_limit, folder) for n in (rows // GROWTH, rows))
                for name, small, large in zip(workloads, *costs, strict=True):
                    print(row(source, name, small, large), flush=True)
        finally:
            linfold(["stop"], folder)


if __name__ == "__main__":
    main()
