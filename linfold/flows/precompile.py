"""Has spare cores compile the kernels of the usual jobs, so that a first run waits for only some of them.

`usual_kernels.jsonl`, which `make kernels` writes, has a kernel and the types of its arguments on each line. It begins
with what a training run needs last, so that the run and these processes meet halfway.
"""

import fcntl
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from threading import Thread
from typing import Any

from dask.system import CPU_COUNT
from numba import types

from linfold.core.jit import awaits_caching
from linfold.flows.home import home, start_module

LISTING = Path(__file__).with_name("usual_kernels.jsonl")
MOST_PROCESSES = 3


def usual_kernels() -> list[tuple[str, tuple[Any, ...]]]:
    """Each one's name, and the descriptions of its arguments."""
    return [(name, tuple(arguments)) for name, *arguments in map(json.loads, LISTING.read_text().splitlines())]


def describe(kind: Any) -> Any:
    """One of Numba's types, as JSON."""
    if isinstance(kind, types.BaseNamedTuple):
        return {f"{kind.instance_class.__module__}:{kind.instance_class.__name__}": list(map(describe, kind))}
    if isinstance(kind, types.BaseTuple):
        return list(map(describe, kind))
    if isinstance(kind, types.Array):
        return f"{kind.dtype} {kind.ndim} {kind.layout}" + " readonly" * (not kind.mutable)
    return str(kind)


def type_of(description: Any) -> Any:
    if isinstance(description, dict):
        [(name, fields)] = description.items()
        return types.BaseTuple.from_types(list(map(type_of, fields)), resolve_name(name))
    if isinstance(description, list):
        return types.BaseTuple.from_types(list(map(type_of, description)))
    match description.split():
        case [dtype, dimensions, layout, *readonly]:
            return types.Array(type_of(dtype), int(dimensions), layout, bool(readonly))
    return getattr(types, description)


def start_compiling() -> None:
    """Unless that has been done since linfold was installed. The processes may outlive the command by some seconds."""
    if awaits_caching(resolve_name(usual_kernels()[0][0])):
        processes = min(CPU_COUNT - 1, MOST_PROCESSES)
        with (home() / "compiler.log").open("a") as log, suppress(BlockingIOError):
            # The processes inherit this lock with their log, so runs that start meanwhile add no more of them.
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for share in range(processes):
                # Linux weighs priorities only within a session. Ctrl-C spares a process group too.
                process = start_module(__name__, share, processes, log=log, start_new_session=False, process_group=0)
                Thread(target=process.wait, daemon=True).start()


def _compile(share: int, processes: int) -> None:
    os.nice(10)
    for name, arguments in usual_kernels()[share::processes]:
        resolve_name(name).compile(tuple(map(type_of, arguments)))


if __name__ == "__main__":
    _compile(*map(int, sys.argv[1:]))
