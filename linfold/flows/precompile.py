"""Has spare cores compile the kernels of the usual jobs, so that a first run waits for only some of them.

`usual_kernels.txt`, which `make kernels` writes, has a kernel and the types of its arguments on each line. It begins
with what a training run needs last, so that the run and these processes meet halfway.
"""

import os
import sys
from pathlib import Path
from pkgutil import resolve_name
from threading import Thread

from linfold.core.jit import awaits_caching, compile_for
from linfold.flows.home import home, start_module

LISTING = Path(__file__).with_name("usual_kernels.txt")
MOST_PROCESSES = 3


def usual_kernels() -> list[list[str]]:
    return [line.split(" ", 1) for line in LISTING.read_text().splitlines()]


def start_compiling() -> None:
    """Unless that has been done since linfold was installed. The processes may outlive the command by some seconds."""
    from dask.system import CPU_COUNT

    if awaits_caching(resolve_name(usual_kernels()[0][0])):
        processes = min(CPU_COUNT - 1, MOST_PROCESSES)
        with (home() / "compiler.log").open("w") as log:
            for share in range(processes):
                Thread(target=start_module(__name__, share, processes, log=log).wait, daemon=True).start()


def _compile(share: int, processes: int) -> None:
    os.nice(10)
    for name, types in usual_kernels()[share::processes]:
        compile_for(resolve_name(name), types)


if __name__ == "__main__":
    _compile(*map(int, sys.argv[1:]))
