"""Times the command itself, start-up and tracking included: `python -m benchmarks.command`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import linfold

PEER = """
import sys, pandas, sklearn.linear_model, sklearn.metrics, sklearn.model_selection
frame = pandas.read_csv(sys.argv[1], engine="pyarrow")
y = frame.pop("y")
x, x_test, y, y_test = sklearn.model_selection.train_test_split(frame, y, test_size=0.2, stratify=y)
model = sklearn.linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-7).fit(x, y)
for features, labels in ((x, y), (x_test, y_test)):
    sklearn.metrics.roc_auc_score(labels, model.predict_proba(features)[:, 1])
"""
WORK = ("load", "split", "resample", "fit", "evaluate")


def timed(*arguments: object, **environment: str) -> tuple[float, str]:
    start = time.perf_counter()
    words = [sys.executable, *map(str, arguments)]
    done = subprocess.run(words, check=True, capture_output=True, text=True, env=os.environ | environment)
    return time.perf_counter() - start, done.stdout


def command(*arguments: object, repeats: int = 3, **environment: str) -> float:
    return median(timed("-m", "linfold", *arguments, **environment)[0] for _ in range(repeats))


def show(name: str, seconds: float) -> None:
    print(f"| {name} | {seconds:.3g} |", flush=True)


def start_up(folder: Path) -> None:
    small = "train", linfold.write_synthetic(folder / "small.csv", 1000, 10, "classes"), "--target", "y"
    show("`linfold --help`", command("--help", repeats=5))
    show("First `train` ever, 1,000 × 10", command(*small, repeats=1, NUMBA_CACHE_DIR=str(folder / "compiled")))
    show("The same `train` again", command(*small))


def large(folder: Path) -> None:
    data, model = linfold.write_synthetic(folder / "large.csv", 2_000_000, 50, "classes", decimals=5), folder / "model"
    train = "train", data, "--target", "y", "--save", model
    command(*train, repeats=1)
    show("`train`, logistic, 2M × 50 CSV", command(*train, repeats=1))
    show("The same with `--workers 2`", command(*train, "--workers", 2, repeats=1))
    show("The same in pandas and scikit-learn, untracked", timed("-c", PEER, data)[0])
    show("`evaluate`", command("evaluate", model, data, repeats=1))
    show("`predict` to Parquet", command("predict", model, data, "--out", folder / "out.parquet", repeats=1))


def incremental(folder: Path) -> None:
    days = linfold.write_synthetic(folder / "days.csv", 101 * 100_000, 30, files=101, decimals=5)

    def work(*options: str) -> float:
        result = json.loads(timed("-m", "linfold", "train", days, "--target", "y", "--json", *options)[1])
        return sum(result["seconds"][stage] for stage in WORK)

    newest = max(Path(days).iterdir())
    aside = newest.rename(folder / newest.name)
    work("--incremental")
    aside.rename(newest)
    show("Least squares on 101 CSV files of 100,000 × 30, loading to scoring", work())
    show("The same with `--incremental`, one file being new", work("--incremental"))


def main() -> None:
    print("| Command | Seconds |\n|---|--:|")
    with TemporaryDirectory() as folder:
        os.environ["LINFOLD_HOME"] = str(Path(folder, "home"))
        try:
            for workload in (start_up, large, incremental):
                if workload.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                    workload(Path(folder))
        finally:
            command("stop", repeats=1)


if __name__ == "__main__":
    main()
