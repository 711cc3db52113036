"""Fits, predicts and evaluates from files, through an estimator, a two-worker cluster and the command."""

import argparse
import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import linfold
from benchmarks import script
from benchmarks.cluster import workers
from benchmarks.command import fresh_home, python
from benchmarks.data import REAL, real, synthetic
from benchmarks.harness import SECONDS_FOR_REPEATS, measured, once, relative_error, typical

TASKS = ("fit", "predict", "evaluate")
TOLERANCES = (1e-6, 1e-8, 1e-10)


@dataclass(frozen=True)
class Case:
    name: str
    file: str
    write: Callable[[Path], object]
    solver: str = "newton-cholesky"
    """The peer's. "cholesky" makes the model a ridge regression."""
    agreement: float = 1e-5
    """Of the predicted probabilities or means."""


def generated(*shape, **options):
    return lambda path: linfold.write_synthetic(path, *shape, **options)


def single_precision(path: Path) -> None:
    x, y = synthetic(1_000_000, 40, "classes")
    pd.DataFrame(x.astype(np.float32)).add_prefix("x").assign(y=y).to_parquet(path, use_dictionary=False)


def with_levels(path: Path) -> None:
    x, y = synthetic(2_000_000, 12, "classes")
    names = np.array([f"level {code}" for code in range(40)])
    levels = {f"c{index}": names[(5 * x[:, index] + 20).clip(0, 39).astype(int)] for index in range(6)}
    pd.DataFrame(x[:, 6:]).add_prefix("x").assign(**levels, y=y).to_parquet(path)


def public(name: str, target: str, **options):
    return lambda path: real(name, **options).rename(columns={target: "y"}).to_csv(path, index=False)


def libsvm(path: Path) -> None:
    path.write_bytes(gzip.decompress((REAL / "a9a.gz").read_bytes()))


CASES = [
    Case("1,000 × 10", "small.csv", generated(1000, 10, "classes")),
    Case("2M × 50", "tall.csv", generated(2_000_000, 50, "classes", decimals=5)),
    Case("2M × 100, ridge", "ridge.parquet", generated(2_000_000, 100), "cholesky"),
    Case("20M × 5", "narrow.parquet", generated(20_000_000, 5, "classes")),
    Case("20,000 × 2,000", "wide.parquet", generated(20_000, 2000, "classes")),
    Case("1M × 40, float32 (the peer to 1e-3)", "single.parquet", single_precision, agreement=1e-3),
    Case("2M × 12, half of 40 levels", "levels.parquet", with_levels),
    Case("1M × 30, 3 classes, 1 in 1,000 rare", "rare.parquet", generated(1_000_000, 30, "classes", 3, 1000)),
    Case("100k × 30, 200 classes", "classes.parquet", generated(100_000, 30, "classes", 200), "newton-cg"),
]
CASES += [
    Case("bank", "bank.csv", public("bank-full.csv.gz", "y", sep=";")),
    Case("letter", "letter.csv", public("letter.csv", "letter")),
    Case("shuttle", "shuttle.csv", public("shuttle_train.csv.gz", "class")),
    Case("a9a, sparse", "a9a.svm", libsvm),
] * REAL.is_dir()


def in_process(case: Case, path: str) -> tuple[list[float], np.ndarray]:
    """Each time includes reading the file."""
    model = linfold.Ridge() if case.solver == "cholesky" else linfold.LogisticRegression()
    rows = partial(linfold.read, path, target="y")
    model.fit(rows())  # compiles, and on a cluster imports
    runs = lambda: model.fit(rows()), lambda: script.predict(model, rows()).compute(), lambda: model.score(rows())
    seconds, answers = zip(*map(measured, runs), strict=True)
    return list(seconds), answers[1]


def peer_in_process(case: Case, path: str, expected: np.ndarray) -> tuple[list[float], float]:
    """Its times at the loosest tolerance that agrees, and that tolerance."""
    for tolerance in TOLERANCES:
        fit = partial(lambda tolerance: script.fit(case.solver, tolerance, *script.read(path)), tolerance)
        first, model = once(fit)
        predicting, answer = measured(lambda model=model: script.predict(model, script.read(path)[0]))
        if relative_error(answer, expected) <= case.agreement:
            scoring, _ = measured(lambda model=model: model.score(*script.read(path)))
            return [typical(fit, first), predicting, scoring], tolerance
    raise AssertionError(f"The peer's answer for {case.name} is off by {relative_error(answer, expected):.0e}.")


def warm(*arguments: object) -> tuple[float, str]:
    """A whole process's seconds and output. A short one is timed on its second run."""
    first, (_, printed) = once(run := partial(python, *arguments))
    return first if first > SECONDS_FOR_REPEATS else once(run)[0], printed


def by_command(case: Case, path: str, expected: np.ndarray) -> list[float]:
    model, out, run = f"{path}.model", f"{path}.out.parquet", partial(warm, "-m", "linfold")
    kind = ("--model", "linear", "--alpha", 1 / len(expected)) if case.solver == "cholesky" else ("--model", "logistic")
    train = "train", path, "--target", "y", *kind, "--no-standardize", "--test-size", 0, "--save", model, "--json"
    python("-m", "linfold", *train)  # starts the server, and compiles what only the command uses
    runs = run(*train), run("predict", model, path, "--out", out), run("evaluate", model, path, "--json")
    found = pd.read_parquet(out).filter(like="probability" if expected.ndim > 1 else "prediction")
    assert relative_error(found.to_numpy().squeeze(), expected) < 1e-5
    trained, evaluated = (json.loads(runs[at][1])["metrics"] for at in (0, 2))
    assert np.isclose(trained["train_deviance"], evaluated["test_deviance"])
    return [seconds for seconds, _ in runs]


def by_script(case: Case, path: str, tolerance: float) -> list[float]:
    rest = (case.solver, tolerance), (f"{path}.peer.parquet",), ()
    tasks = zip(TASKS, rest, strict=True)
    return [warm("-m", "benchmarks.script", task, path, f"{path}.peer", *own)[0] for task, own in tasks]


def compare(case: Case, folder: Path, with_peer: bool) -> None:
    case.write(file := folder / case.file)
    threads, expected = in_process(case, path := str(file))
    with workers(2):
        cluster, answer = in_process(case, path)
    assert relative_error(answer, expected) < 1e-5
    command = by_command(case, path, expected)
    peer = scripted = [np.nan] * len(TASKS)
    if with_peer:
        peer, tolerance = peer_in_process(case, path, expected)
        scripted = by_script(case, path, tolerance)
    for at, task in enumerate(TASKS):
        name = "" if at else f"{case.name}, {file.suffix[1:]}"
        cells = peer[at], (threads, peer), (cluster, peer), scripted[at], (command, scripted)
        shown = (
            f"{cell[0][at]:.3g} ({cell[1][at] / cell[0][at]:.1f}×)" if isinstance(cell, tuple) else f"{cell:.3g}"
            for cell in cells
        )
        print("|", " | ".join([name, task, *shown]), "|", flush=True)
    for written in folder.glob(f"{case.file}*"):
        written.unlink()


def main() -> None:
    by_file = {Path(case.file).stem: case for case in CASES}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(by_file)} (default: all)")
    parser.add_argument("--alone", action="store_true", help="time linfold only")
    options = parser.parse_args()
    print("| Input | Task | scikit-learn (s) | Estimator (s) | Two workers (s) | Script (s) | Command (s) |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with fresh_home() as folder:
        for name in options.names or by_file:
            compare(by_file[name], folder, not options.alone)


if __name__ == "__main__":
    main()
