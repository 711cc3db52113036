"""The long differential run. It prints each fault with its seed, and fails if there is any."""

import argparse
import os
import sys
from collections import Counter

os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")  # idle threads would count as processor time

from tests.differential.judging import FALSELY_REFUSED, REFUSED, RIGHT, WRONG, judge

SLOW, SLOW_SECONDS = "over ten seconds", 10


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--cases", type=int, default=3000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    counts, slowest = Counter(dict.fromkeys([RIGHT, REFUSED, WRONG, FALSELY_REFUSED, SLOW], 0)), 0.0
    for seed in range(options.first, options.first + options.cases):
        verdict = judge(seed)
        if verdict.seconds > SLOW_SECONDS:  # the first time may have been compiling
            verdict = judge(seed)
        kinds = [verdict.kind, *[SLOW] * (verdict.seconds > SLOW_SECONDS)]
        counts.update(kinds)
        slowest = max(slowest, verdict.seconds)
        if set(kinds) - {RIGHT, REFUSED}:
            print(f"{', '.join(kinds)}: {verdict.reason}\n    {verdict.case.x.shape} {verdict.case}", flush=True)
    print(", ".join(f"{count:,} {kind}" for kind, count in counts.items()), f"(the slowest took {slowest:.1f} s)")
    return bool(counts[WRONG] or counts[FALSELY_REFUSED] or counts[SLOW])


sys.exit(main())
