"""Holds BLAS to one thread, since tasks already fill the cores."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock

from threadpoolctl import ThreadpoolController

_deciding = Lock()


@cache
def _blas() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401  SciPy brings its own BLAS, which must be loaded to be found

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread(wanted: bool = True) -> Iterator[None]:
    """OpenBLAS's limit is process-wide, and only the thread that set it can lift it. So others leave it be."""
    with ExitStack() as stack:
        with _deciding:
            if wanted and any(library.num_threads > 1 for library in _blas().lib_controllers):
                stack.enter_context(_blas().limit(limits=1))
        yield
