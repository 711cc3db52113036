"""Times the command's start-up, and an incremental run: `python -m benchmarks.command`."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pandas as pd

import linfold
from benchmarks.data import REAL

WORK = ("load", "split", "resample", "fit", "evaluate")


def python(*arguments: object, **environment: str) -> tuple[float, str]:
    """The seconds that a whole process takes, and what it prints."""
    start = time.perf_counter()
    words = [sys.executable, *map(str, arguments)]
    done = subprocess.run(words, check=True, capture_output=True, text=True, env=os.environ | environment)
    return time.perf_counter() - start, done.stdout


@contextmanager
def fresh_home() -> Iterator[Path]:
    """A temporary folder, in which the commands keep their stores."""
    with TemporaryDirectory() as folder:
        os.environ["LINFOLD_HOME"] = str(Path(folder, "home"))
        try:
            yield Path(folder)
        finally:
            python("-m", "linfold", "stop")


def command(*arguments: object) -> float:
    return python("-m", "linfold", *arguments)[0]


def show(name: str, seconds: float, ratio: str = "") -> None:
    print(f"| {name} | {seconds:.3g} | {ratio} |", flush=True)


def start_up(folder: Path) -> None:
    """Each first run follows the last at once, with nothing compiled but what that one left."""
    os.environ["NUMBA_CACHE_DIR"] = str(folder / "compiled")
    data, name = REAL / "bank-full.csv.gz", "bank-full"
    if not data.exists():
        data, name = linfold.write_synthetic(folder / "small.csv", 45_000, 16, "classes"), "45,000 × 16"
    plain, model, stored = folder / "plain.csv", folder / "small.model", folder / "small.joblib"
    pd.read_csv(data, sep=None, engine="python").to_csv(plain, index=False)
    train, out = ("train", data, "--target", "y"), folder / "out.parquet"
    first, first_smote = command(*train), command(*train, "--resample", "smote")
    command(*train, "--save", model)
    python("-m", "benchmarks.script", "fit", plain, stored, "newton-cholesky", 1e-4)
    workloads = {
        "help": ("-m", "linfold", "--help"),
        "import": ("-c", "from prefect import flow"),
        "train": ("-m", "linfold", *train),
        "evaluate": ("-m", "linfold", "evaluate", model, plain),
        "script": ("-m", "benchmarks.script", "predict", plain, stored, out),
        "predict": ("-m", "linfold", "predict", model, plain, "--out", out),
    }
    rounds = [{key: python(*words)[0] for key, words in workloads.items()} for _ in range(3)]
    took = {key: median(seconds[key] for seconds in rounds) for key in workloads}
    show("`linfold --help`", took["help"])
    show('`python -c "from prefect import flow"`', took["import"])
    show(f"A repeated `train` on {name}", took["train"], f"{took['train'] / took['import']:.1f}× that import")
    show("The first `train` ever", first, f"{first / took['train']:.1f}× a repeated one")
    show("Then the first with SMOTE", first_smote, f"{first_smote / took['train']:.1f}× a repeated one")
    show("A repeated `train` with `--workers 2`", command(*train, "--workers", 2))
    show("`evaluate`", took["evaluate"], f"{took['evaluate'] / took['import']:.1f}× that import")
    show("`predict`", took["predict"], f"{took['predict'] / took['script']:.1f}× a scikit-learn script")


def incremental(folder: Path) -> None:
    days = linfold.write_synthetic(folder / "days.csv", 101 * 100_000, 30, files=101, decimals=5)

    def work(*options: str) -> float:
        result = json.loads(python("-m", "linfold", "train", days, "--target", "y", "--json", *options)[1])
        return sum(result["seconds"][stage] for stage in WORK)

    newest = max(Path(days).iterdir())
    aside = newest.rename(folder / newest.name)
    work("--incremental")
    aside.rename(newest)
    show("Least squares on 101 CSV files of 100,000 × 30, loading to scoring", work())
    show("The same with `--incremental`, one file being new", work("--incremental"))


def main() -> None:
    print("| Command | Seconds | Ratio |\n|---|--:|---|")
    with fresh_home() as folder:
        for workload in (start_up, incremental):
            if workload.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                workload(folder)


if __name__ == "__main__":
    main()
