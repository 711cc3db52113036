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

import linfold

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


def command(*arguments: object, repeats: int = 3, **environment: str) -> float:
    return median(python("-m", "linfold", *arguments, **environment)[0] for _ in range(repeats))


def show(name: str, seconds: float) -> None:
    print(f"| {name} | {seconds:.3g} |", flush=True)


def start_up(folder: Path) -> None:
    small = "train", linfold.write_synthetic(folder / "small.csv", 1000, 10, "classes"), "--target", "y"
    show("`linfold --help`", command("--help", repeats=5))
    show("First `train` ever, 1,000 × 10", command(*small, repeats=1, NUMBA_CACHE_DIR=str(folder / "compiled")))
    show("The same `train` again", command(*small))
    show("The same with `--workers 2`", command(*small, "--workers", 2))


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
    print("| Command | Seconds |\n|---|--:|")
    with fresh_home() as folder:
        for workload in (start_up, incremental):
            if workload.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                workload(folder)


if __name__ == "__main__":
    main()
