"""Fixed effects against pyfixest, and a click log against scikit-learn; or the peak memory of each as a job."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import psutil
from scipy.special import expit

import linfold
from benchmarks.harness import Benchmark, Peer, header, once, peak_memory, relative_error, run_benchmark

ROWS = 2_000_000
SLOPES = [f"x{index}" for index in range(5)]
FORMULA = f"y ~ {' + '.join(SLOPES)} | worker + firm + year"
CLICK_LEVELS = (4, 7, 24, 60, 250, 1_500, 8_000, 30_000, 100_000, 300_000)
MEMORY_LIMIT = "512MB"


def panel(scale: float, stay: float, counts: bool = False, seed: int = 0) -> pd.DataFrame:
    """A share `stay` of each worker's rows is in one firm. Only the rows change with the seed."""
    fixed, random, rows = np.random.default_rng(0), np.random.default_rng([1, seed]), int(ROWS * scale)
    workers, firms = int(200_000 * scale), int(8_700 * scale)
    worker, year = random.integers(0, workers, rows), random.integers(0, 10, rows)
    firm = np.where(
        random.random(rows) < stay, fixed.integers(0, firms, workers)[worker], random.integers(0, firms, rows)
    )
    effect = fixed.normal(size=workers)[worker] + fixed.normal(size=firms)[firm] + fixed.normal(size=10)[year]
    slopes = random.normal(size=(rows, len(SLOPES))) + 0.3 * effect[:, None]
    predictor = slopes @ np.linspace(-0.5, 1, len(SLOPES)) + effect
    y = random.poisson(np.exp(0.3 * predictor)) if counts else predictor + random.normal(size=rows)
    return pd.DataFrame(slopes, columns=SLOPES).assign(worker=worker, firm=firm, year=year, y=y)


def clicks(scale: float, seed: int = 0) -> pd.DataFrame:
    """Each column's levels follow Zipf's law, and the widest nearly determines two others, as an advert its seller."""
    fixed, random, rows = np.random.default_rng(0), np.random.default_rng([1, seed]), int(ROWS * scale)
    sizes = [max(int(size * scale), min(size, 250)) for size in CLICK_LEVELS]
    codes = [(size ** random.random(rows) * (1 + 1 / size)).astype(np.int64) - 1 for size in sizes]
    for at in (4, 6):
        codes[at] = np.where(
            random.random(rows) < 0.95, fixed.integers(0, sizes[at], sizes[-1] + 1)[codes[-1]], codes[at]
        )
    predictor = sum(fixed.normal(0, 0.3, size + 1)[column] for size, column in zip(sizes, codes, strict=True)) - 2.5
    frame = pd.DataFrame({f"c{at}": column for at, column in enumerate(codes)}).astype("category")
    return frame.assign(y=(random.random(rows) < expit(predictor)).astype(int))


def fixed_effects(name: str, frame: pd.DataFrame, family: str) -> Benchmark:
    """Both give the slopes and their errors, clustered by worker."""

    def ours() -> Any:
        model = linfold.GLM("poisson") if family == "poisson" else linfold.LinearRegression()
        table = model.fit(linfold.read(frame, formula=FORMULA, cluster="worker")).summary()
        return table[["coef", "std_err"]].to_numpy()

    def theirs(uses_lsmr: bool) -> Any:
        import pyfixest

        demeaner = {"demeaner": pyfixest.LsmrDemeaner()} if uses_lsmr else {}
        fit = pyfixest.fepois if family == "poisson" else pyfixest.feols
        model = fit(FORMULA, frame, vcov={"CRV1": "worker"}, **demeaner)
        return np.c_[model.coef(), model.se()]

    def distance(found: Any, expected: Any) -> float:
        return max(map(relative_error, found.T, expected.T))

    peers = [Peer("pyfixest", [partial(theirs, False)]), Peer("pyfixest, LSMR", [partial(theirs, True)])]
    return Benchmark(name, ours, peers, 1e-4, distance)


def click_log(name: str, frame: pd.DataFrame) -> Benchmark:
    """Both give the linear predictor of some rows."""
    features, y = frame.drop(columns="y"), frame.y

    def theirs(tolerance: float) -> Any:
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import OneHotEncoder

        model = make_pipeline(OneHotEncoder(), LogisticRegression(solver="newton-cg", tol=tolerance, max_iter=1000))
        return model.fit(features, y).decision_function(features[:10_000])

    def ours() -> Any:
        return linfold.LogisticRegression().fit(features, y).decision_function(features[:10_000])

    return Benchmark(name, ours, [Peer("scikit-learn", [partial(theirs, tol) for tol in (1e-8, 1e-10)])], 1e-5)


WORKLOADS: dict[str, tuple[Callable[..., pd.DataFrame], str]] = {
    "random": (partial(panel, stay=0), "gaussian"),
    "sticky": (partial(panel, stay=0.95), "gaussian"),
    "poisson": (partial(panel, stay=0.95, counts=True), "poisson"),
    "clicks": (clicks, "binomial"),
}
_JOB = """
import sys, linfold
from linfold.core.engine import limits
folder, family, formula, limit = sys.argv[1:]
with limits(limit):
    if family == "binomial":
        rows = linfold.read(folder, target="y", categorical=[f"c{at}" for at in range(10)])
        model = linfold.LogisticRegression().fit(rows)
    else:
        model = linfold.GLM(family).fit(linfold.read(folder, formula=formula, cluster="worker"))
        model.summary()
print(model.passes_)
"""


def memory(name: str, scale: float, times: int) -> str:
    """From Parquet, in a process of its own, with the same levels and `times` the rows."""
    make, family = WORKLOADS[name]
    with TemporaryDirectory() as folder:
        for seed in range(times):
            make(scale, seed=seed).to_parquet(Path(folder, f"{seed}.parquet"), row_group_size=250_000)
        command = [sys.executable, "-c", _JOB, folder, family, FORMULA, MEMORY_LIMIT]
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as job, peak_memory(job) as peaks:
            seconds, passes = once(job.stdout.read)
    return f"| {name} | {int(ROWS * scale) * times:,} | {seconds:.3g} | {passes.strip()} | {peaks[-1] / 1e6:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.levels", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(WORKLOADS)}")
    parser.add_argument("--scale", type=float, default=1, help=f"of the {ROWS:,} rows and of the levels")
    parser.add_argument("--alone", action="store_true", help="without the peers")
    parser.add_argument("--memory", type=int, metavar="TIMES", help=f"measure so many times the rows in {MEMORY_LIMIT}")
    options = parser.parse_args()
    if options.memory:
        print("| Workload | Rows | Seconds | Passes | Peak memory (MB) |\n|---|--:|--:|--:|--:|")
    else:
        header()
    for name in options.names or WORKLOADS:
        make, family = WORKLOADS[name]
        if options.memory:
            print(memory(name, options.scale, options.memory), flush=True)
        elif family == "binomial":
            run_benchmark(click_log(name, make(options.scale)), not options.alone)
        else:
            run_benchmark(fixed_effects(name, make(options.scale), family), not options.alone)


if __name__ == "__main__":
    main()
