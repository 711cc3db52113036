"""Scores each remedy for imbalance on held-out rows of public data: `python -m benchmarks.imbalance`."""

import os
from tempfile import TemporaryDirectory

import pandas as pd

import linfold
from benchmarks.data import REAL
from linfold.flows.servers.embedded import EmbeddedServer

DATA = {"mammography.csv": "class", "bank-full.csv.gz": "y"}
METHODS = ("none", "weights", "under", "over", "smote", "borderline-smote", "easy-ensemble")
REMEDIES = {f"`--resample {method}`": {"resample": method} for method in METHODS}
REMEDIES |= {f"`--threshold {rule}`": {"threshold": rule} for rule in ("prior", "f1")}
METRICS = ("balanced_accuracy", "f1", "average_precision", "brier")
SEEDS = 5


def mean_scores(name: str, options: dict[str, str]) -> list[float]:
    jobs = (linfold.Job(data=REAL / name, target=DATA[name], seed=seed, **options) for seed in range(SEEDS))
    means = pd.DataFrame(linfold.train(job).metrics for job in jobs).mean()
    return [means[f"test_{metric}"] for metric in METRICS]


def main() -> None:
    with TemporaryDirectory() as home:
        os.environ |= {"LINFOLD_HOME": home, "PREFECT_LOGGING_LEVEL": "ERROR"}
        try:
            for remedy, options in REMEDIES.items():
                scores = (f"{score:.3f}" for name in DATA for score in mean_scores(name, options))
                print("|", " | ".join([remedy, *scores]), "|", flush=True)
        finally:
            EmbeddedServer.of_home().stop()


if __name__ == "__main__":
    main()
