"""What a fit may use: memory, scratch disk, cores and a cluster. Settings live in Dask's configuration."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from threading import Lock
from typing import Any

import dask.config
from dask.base import get_scheduler
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from threadpoolctl import ThreadpoolController

DEFAULT_MEMORY_SHARE = 0.4
SUMMARY_SHARE = 0.5
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
BYTES_PER_THREAD = 250_000_000
"""Of a memory limit. Reading takes about 100 MB a thread whatever the limit, and caches may take half of it."""


@contextmanager
def limits(memory: int | str | None = None, scratch: str | None = None) -> Iterator[None]:
    """Bound the working memory for data in this process (such as "512MB"), and say where the rest goes."""
    settings = {"linfold.memory-limit": memory, "linfold.scratch": scratch}
    if memory is not None and not dask.config.get("num_workers", None):
        settings["num_workers"] = min(CPU_COUNT, max(2, parse_bytes(memory) // BYTES_PER_THREAD))
    with dask.config.set({key: value for key, value in settings.items() if value is not None}):
        yield


def has_limits() -> bool:
    return any(dask.config.get(f"linfold.{name}", None) for name in ("memory-limit", "scratch"))


def memory_limit() -> int:
    limit = dask.config.get("linfold.memory-limit", None)
    return int(DEFAULT_MEMORY_SHARE * _machine_memory()) if limit is None else parse_bytes(limit)


@cache
def _machine_memory() -> int:
    """`distributed.system` knows cgroups. It is run alone, since its package takes longer to import than many fits."""
    spec = find_spec("distributed")
    assert spec is not None and spec.origin is not None
    return int(run_path(str(Path(spec.origin).with_name("system.py")))["MEMORY_LIMIT"])


@cache
def reuse_freed_memory() -> None:
    """Dask starts workers with a setting that makes glibc map every array afresh, so that each tile faults anew.

    These are the thresholds that glibc reaches by itself without it.
    """
    if "MALLOC_TRIM_THRESHOLD_" in os.environ and platform.libc_ver()[0] == "glibc":
        for option, nbytes in ((_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 64 << 20)):
            ctypes.CDLL(None).mallopt(option, nbytes)


def scratch_directory() -> str | None:
    directory: str | None = dask.config.get("linfold.scratch", None)
    return directory


def active_scheduler() -> Any:
    """The function that Dask would compute with, or None. Asking Dask imports `distributed`, which is slow."""
    return get_scheduler() if "distributed" in sys.modules or dask.config.get("scheduler", None) else None


def cluster() -> Any:
    """The `distributed.Client` that Dask would compute on, or None."""
    return getattr(active_scheduler(), "__self__", None)


def local_threads() -> int:
    return int(dask.config.get("num_workers", None) or CPU_COUNT)


def parallelism() -> int:
    """How many tasks run at once."""
    client = cluster()
    return local_threads() if client is None else max(sum(client.nthreads().values()), 1)


def summary_budget() -> int:
    """The bytes that one summary may take: each thread holds about three, and a few await their merge."""
    return int(SUMMARY_SHARE * memory_limit() / (3 * local_threads() + 2))


_deciding = Lock()


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  SciPy brings its own BLAS, which must be loaded to be found

    return ThreadpoolController().select(user_api="blas")


def one_blas_thread(wanted: bool = True) -> AbstractContextManager[object]:
    """OpenBLAS's limit is process-wide, and only the thread that set it can lift it. So others leave it be."""
    with _deciding:
        is_due = wanted and any(library.num_threads > 1 for library in _blas().lib_controllers)
        return _blas().limit(limits=1) if is_due else nullcontext()
