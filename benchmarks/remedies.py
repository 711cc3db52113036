"""Scores codes, decodings and remedies for imbalance on public data: `python -m benchmarks.remedies`."""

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
FAN_OUTS = [{"multiclass": "native"}, {"multiclass": "ovr"}, {"multiclass": "ecoc", "code": "dense"}]
FAN_OUTS += [{"multiclass": m, "decode": d} for m in ("ovo", "ecoc") for d in ("loss", "hamming", "euclidean")]


def mean_scores(name: str, options: dict[str, str]) -> list[float]:
    jobs = (linfold.Job(data=REAL / name, target=DATA[name], seed=seed, **options) for seed in range(SEEDS))
    means = pd.DataFrame(linfold.train(job).metrics for job in jobs).mean()
    return [means[f"test_{metric}"] for metric in METRICS]


def main() -> None:
    with TemporaryDirectory() as home:
        os.environ |= {"LINFOLD_HOME": home, "PREFECT_LOGGING_LEVEL": "ERROR"}
        try:
            for options in FAN_OUTS:
                result = linfold.train(linfold.Job(data=REAL / "letter.csv", target="letter", **options))
                print(f"| {' '.join(options.values())} | {result.metrics['test_accuracy']:.3f} |", flush=True)
            for remedy, options in REMEDIES.items():
                scores = (f"{score:.3f}" for name in DATA for score in mean_scores(name, options))
                print("|", " | ".join([remedy, *scores]), "|", flush=True)
        finally:
            EmbeddedServer.of_home().stop()


if __name__ == "__main__":
    main()
