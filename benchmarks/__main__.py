"""Prints Markdown tables of linfold's times beside its peers'."""

import argparse

from benchmarks import features, grid, harness, headline

SUITES = {"headline": headline.WORKLOADS, "features": features.WORKLOADS, "grid": grid.WORKLOADS}


def main() -> None:
    workloads = {workload.__name__: workload for suite in SUITES.values() for workload in suite}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"suites ({', '.join(SUITES)}) or workloads ({', '.join(workloads)})")
    parser.add_argument("--alone", action="store_true", help="time linfold only")
    options = parser.parse_args()
    harness.header()
    for name in options.names or SUITES:
        for workload in SUITES.get(name) or [workloads[name]]:
            for benchmark in workload():
                harness.run_benchmark(benchmark, not options.alone)


main()
