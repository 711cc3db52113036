"""Imports take most of a short command's time, so the processes that we own spare them what they can."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading(without: tuple[str, ...] = ()) -> Iterator[None]:
    """Pauses the garbage collector, since imports make much to scan and little to collect.

    Meanwhile the packages in `without` appear not to be installed, for libraries that import whatever they could use.
    """
    hidden = [name for name in without if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]
