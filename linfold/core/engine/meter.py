"""Counts passes over the data and reports their progress."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

_active: ContextVar[tuple[Meter, ...]] = ContextVar("meters", default=())


@dataclass
class Meter:
    """Records the passes made inside `with meter.running():`."""

    on_progress: Callable[[str, int, int], None] = lambda purpose, done, total: None
    """Called, from any thread, with a pass's purpose and its finished and total partitions."""
    purposes: list[str] = field(default_factory=list)

    @property
    def passes(self) -> int:
        return len(self.purposes)

    @contextmanager
    def running(self) -> Iterator[Meter]:
        token = _active.set((*_active.get(), self))
        try:
            yield self
        finally:
            _active.reset(token)


def begin_pass(purpose: str | None, total: int) -> Callable[[int], None]:
    """Count a pass, unless it has no purpose to report, and return the function that tells its progress."""
    meters = () if purpose is None else _active.get()

    def report(done: int) -> None:
        for meter in meters:
            meter.on_progress(str(purpose), done, total)

    for meter in meters:
        meter.purposes.append(str(purpose))
    report(0)
    return report
