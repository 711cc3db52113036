"""Rewrites the list of the kernels that are compiled ahead, by running the usual jobs: `make kernels`."""

import json
import os
from contextlib import chdir
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

JOBS = (
    {"target": "outcome"},
    {"target": "outcome", "resample": "smote"},
    {"target": "amount"},
    {"target": "region"},
    {"target": "outcome", "alpha": 0},
)


def write_data(path, rows=40_000):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 6))).add_prefix("x")
    frame["amount"] = frame.x0 + random.normal(size=rows)
    frame["region"] = random.choice(["north", "south", "east, far"], rows)
    frame["channel"] = random.choice(["shop", "web"], rows)
    frame["outcome"] = np.where(frame.x1 + random.logistic(size=rows) > 2, "yes", "no")
    frame.to_csv(path, index=False)


def compiled_by(work, *arguments):
    """The lines for the kernels that Python calls; what those call is compiled with them."""
    from numba.core import event

    from linfold.flows.precompile import describe, type_of

    with event.install_recorder("numba:compile") as recorder:
        work(*arguments)
    lines, depth = [], 0
    for _, happened in recorder.buffer:
        function = happened.data["dispatcher"].py_func
        if happened.is_start and not depth and "<locals>" not in function.__qualname__:
            name, kinds = f"{function.__module__}:{function.__qualname__}", happened.data["args"]
            assert tuple(type_of(describe(kind)) for kind in kinds) == kinds, name
            lines.append(json.dumps([name, *map(describe, kinds)]) + "\n")
        depth += 1 if happened.is_start else -1
    return lines


def main():
    with TemporaryDirectory() as folder, chdir(folder):
        os.environ.update(NUMBA_CACHE_DIR=f"{folder}/compiled", LINFOLD_HOME=f"{folder}/home")
        from linfold.flows import launch, precompile
        from linfold.flows.servers.embedded import EmbeddedServer
        from linfold.job import Job

        write_data("data.csv")
        try:
            first, *others = (compiled_by(launch.train, Job.of({"data": "data.csv"} | job)) for job in JOBS)
        finally:
            EmbeddedServer.of_home().stop()
    precompile.LISTING.write_text("".join([*reversed(first), *(line for lines in others for line in lines)]))


if __name__ == "__main__":
    main()
