"""Times tasks on files through an estimator, a two-worker cluster and the command. Each time includes reading."""

import argparse
import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import linfold
from benchmarks import peers, script
from benchmarks.cluster import workers
from benchmarks.command import fresh_home, python
from benchmarks.harness import Run, once, relative_error

AGREEMENT = 1e-5
SECONDS_FOR_REPEAT = 3
ORDERS = 300_000
FIRST_ROWS = 1000
"""Fits are compared by their predictions for these."""
LOGISTIC = "--model logistic --no-standardize --test-size 0"
LINEAR = "--model linear --alpha 0 --test-size 0"


@dataclass(frozen=True)
class Task:
    name: str
    command: str
    estimator: Run | None = None
    peer: Sequence[Run] = ()
    """From the loosest setting to the tightest. The first whose answer agrees is the one that is timed."""
    script: str | None = None
    """The peer as a process of its own, which is worth timing only where starting is most of the work."""


def plain(name: str, path: str, with_script: bool = False) -> Iterator[Task]:
    """A logistic model of all the columns."""
    ours, theirs, head = linfold.LogisticRegression(), [], script.read(path)[0].head(FIRST_ROWS).copy()
    rows = partial(linfold.read, path, "y")

    def fit(tolerance: float) -> np.ndarray:
        theirs[:] = [script.fit("newton-cholesky", tolerance, *script.read(path))]
        return theirs[0].predict_proba(head)

    def scripted(task: str, rest: str = "") -> str | None:
        return f"{task} {path} peer.model {rest}" if with_script else None

    yield Task(
        f"{name}: fit",
        f"train {path} --target y {LOGISTIC} --save {path}.model",
        lambda: ours.fit(rows()).predict_proba(head),
        peers.ladder(fit, 1e-6, 1e-8, 1e-10),
        scripted("fit", "newton-cholesky 1e-6"),
    )
    yield Task(
        "predict",
        f"predict {path}.model {path} --out out.parquet",
        lambda: ours.predict_proba(rows()).compute(),
        [lambda: theirs[0].predict_proba(script.read(path)[0])],
        scripted("predict", "out.parquet"),
    )
    yield Task(
        "evaluate",
        f"evaluate {path}.model {path}",
        lambda: ours.score(rows()),
        [lambda: theirs[0].score(*script.read(path))],
        scripted("evaluate"),
    )


def small() -> Iterator[Task]:
    linfold.write_synthetic("small.csv", 1000, 10, "classes")
    yield from plain("1,000 × 10, CSV", "small.csv", with_script=True)


def text() -> Iterator[Task]:
    linfold.write_synthetic("text.csv", 500_000, 50, "classes", decimals=5)
    yield from plain("500k × 50, CSV", "text.csv")


def parquet() -> Iterator[Task]:
    linfold.write_synthetic("tall.parquet", 2_000_000, 50, "classes")
    yield from plain("2M × 50, Parquet", "tall.parquet")


def orders() -> pd.DataFrame:
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(ORDERS, 6)).round(4)).add_prefix("x")
    frame["price"] = random.lognormal(6, 1, ORDERS).round(2)
    for name, levels in {"region": 12, "brand": 40, "shop": 1000, "customer": 30_000}.items():
        frame[name] = name[0] + pd.Series((levels * random.random(ORDERS) ** 2).astype(int)).astype(str)
    frame["placed"] = np.datetime64("2026-01-01T00:00:00") + random.integers(0, 365 * 86_400, ORDERS)
    effect = frame.x0 + np.sin(2 * frame.x1) + frame.x2 * frame.x3 / 2 + (frame.region == "r0")
    return frame.assign(amount=effect + random.normal(size=ORDERS), y=1 * (effect + random.logistic(size=ORDERS) > 1))


def features() -> Iterator[Task]:
    """The first three are the plain counterparts of the rest."""
    frame = orders()
    head, columns = frame.head(FIRST_ROWS), [*frame.columns[: frame.columns.get_loc("shop")]]
    frame[[*columns, "y"]].to_parquet("plain.parquet", row_group_size=50_000)
    frame.to_parquet("orders.parquet", row_group_size=50_000)
    prices = frame.price.map("{:,.2f} €".format).str.translate(str.maketrans(",.", ".,"))
    frame[[*columns, "y"]].assign(price=prices).to_csv("euros.csv", sep=";", decimal=",", index=False)
    rows, read = partial(linfold.read, "orders.parquet"), partial(pd.read_parquet, "orders.parquet")
    train, linear = "train orders.parquet", f"amount ~ {' + '.join(columns)}"
    chosen = f"--target y --features {','.join(columns)}"

    def logistic(data: Any, **options: Any) -> np.ndarray:
        return linfold.LogisticRegression(**options).fit(data).predict_proba(head)[:, 1]

    def euros(tolerance: float) -> np.ndarray:
        x = pd.read_csv("euros.csv", sep=";", decimal=",")
        x["price"] = x.price.str.replace(r"[. €]", "", regex=True).str.replace(",", ".").astype(float)
        return script.fit("newton-cholesky", tolerance, x[columns], x.y).predict_proba(head[columns])[:, 1]

    def errors_of_numbers(errors: pd.Series) -> np.ndarray:
        return errors[columns[:7]].to_numpy()

    def clustered() -> np.ndarray:
        groups = {"groups": pd.factorize((x := read()).customer)[0]}
        return errors_of_numbers(smf.ols(linear, x).fit(cov_type="cluster", cov_kwds=groups).bse)

    yield from plain("300k × 9, 2 of levels, Parquet", "plain.parquet")
    yield Task(
        "fit, from CSV with `1.234,50 €`",
        f"train euros.csv --target y {LOGISTIC}",
        lambda: logistic(linfold.read("euros.csv", "y")),
        peers.ladder(euros, 1e-6, 1e-8, 1e-10),
    )
    formula = "y ~ x0 * x1 + log(price) + region:x3 + brand + C(weekday(placed))"
    in_patsy = "y ~ x0 * x1 + np.log(price) + region:x3 + brand + C(placed.dt.weekday)"
    yield Task(
        "fit a formula with a date",
        f"{train} --formula '{formula}' --model logistic --alpha 0 --test-size 0",
        lambda: logistic(rows(formula=formula), C=np.inf),
        [lambda: smf.logit(in_patsy, read()).fit(disp=False).predict(head)],
    )
    yield Task(
        "`--terms smooth`",
        f"{train} {chosen} --model logistic --test-size 0 --terms smooth",
        lambda: logistic(rows("y", features=columns, terms="smooth")),
    )
    yield Task(
        "`--hash` 30,000 levels",
        f"{train} {chosen},customer {LOGISTIC} --hash customer=4096",
        lambda: logistic(rows("y", features=[*columns, "customer"], hash={"customer": 4096})),
    )
    yield Task(
        "fixed effects of 1,000 and 30,000 levels",
        f"{train} --formula '{linear} | shop + customer' {LINEAR}",
        lambda: linfold.LinearRegression().fit(rows(formula=f"{linear} | shop + customer")).predict(head),
    )
    model, outside = linfold.LinearRegression(), smf.ols(linear, frame).fit()
    yield Task(
        "least squares with `--cluster`",
        f"{train} --formula '{linear}' {LINEAR} --cluster customer --save linear.model",
        lambda: errors_of_numbers(model.fit(rows(formula=linear, cluster="customer")).summary()["std_err"]),
        [clustered],
    )
    linfold.LinearRegression().fit(rows(formula=linear)).save("interval.model")
    yield Task(
        "`predict --interval`",
        "predict interval.model orders.parquet --out out.parquet --interval 0.95",
        lambda: linfold.load("interval.model").predict_frame(rows(), interval=0.95)[["lower", "upper"]].to_numpy(),
        [lambda: outside.get_prediction(read()).conf_int()],
    )
    yield Task(
        "`predict --explain 3`",
        "predict interval.model orders.parquet --out out.parquet --explain 3",
        lambda: linfold.load("interval.model").predict_frame(rows(), explain=3).contribution_1.to_numpy(),
    )
    yield Task("`evaluate --by`, 12 groups", "evaluate plain.parquet.model plain.parquet --by region")
    yield Task("`export` as SQL", "export plain.parquet.model --out model.sql")


INPUTS: list[Callable[[], Iterator[Task]]] = [small, text, parquet, features]


def second(run: Run) -> tuple[float, Any]:
    """The first run imports and compiles."""
    run()
    return once(run)


def process(module: str, words: str) -> float:
    return python("-m", module, *shlex.split(words))[0]


def peer_seconds(task: Task, expected: Any) -> float | None:
    for run in task.peer:
        seconds, answer = once(run)
        if relative_error(answer, expected) <= AGREEMENT:
            return seconds if seconds > SECONDS_FOR_REPEAT else once(run)[0]
    assert not task.peer, f"The peer's answer for {task.name} is off by {relative_error(answer, expected):.0e}."
    return None


def shown(seconds: float | None, peer: float | None = None) -> str:
    return "" if seconds is None else f"{seconds:.3g}" + (f" ({peer / seconds:.1f}×)" if peer else "")


def compare(tasks: Sequence[Task], with_peers: bool) -> None:
    runs = {at: task.estimator for at, task in enumerate(tasks) if task.estimator}
    on_threads = {at: second(run) for at, run in runs.items()}
    with workers(2):
        on_cluster = {at: second(run) for at, run in runs.items()}
    for at, task in enumerate(tasks):
        (threads, expected), (cluster, answer) = (found.get(at, (None, None)) for found in (on_threads, on_cluster))
        assert threads is None or relative_error(answer, expected) <= AGREEMENT, task.name
        peer = peer_seconds(task, expected) if with_peers else None
        scripted = process("benchmarks.script", task.script) if with_peers and task.script else None
        command = shown(process("linfold", task.command), scripted)
        cells = task.name, shown(peer), shown(threads, peer), shown(cluster, peer), shown(scripted), command
        print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    inputs = {tasks.__name__: tasks for tasks in INPUTS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(inputs)} (default: all)")
    parser.add_argument("--alone", action="store_true", help="time linfold only")
    options = parser.parse_args()
    print("| Task | Peer (s) | Estimator (s) | Two workers (s) | Peer's script (s) | Command (s) |")
    print("|---|--:|--:|--:|--:|--:|")
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])  # the peer's script starts in the new folder
    with fresh_home() as folder, chdir(folder):
        process("linfold", next(small()).command)  # starts the server, and compiles what only the command uses
        for name in options.names or inputs:
            compare(list(inputs[name]()), not options.alone)


if __name__ == "__main__":
    main()
