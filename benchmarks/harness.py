"""Runs one workload through linfold and its peers, and reports a ratio only where the answers agree."""

import gc
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import median
from threading import Event, Thread
from typing import Any

import numpy as np
import psutil

from linfold.core.engine import Meter

Run = Callable[[], Any]

REPEATS = 5
SECONDS_FOR_REPEATS = 10
"""A run that takes longer than this is its own warm-up, and is timed once."""


def relative_error(found: Any, expected: Any) -> float:
    return float(np.max(np.abs(np.asarray(found) - expected)) / np.max(np.abs(expected)))


def share_differing(found: Any, expected: Any) -> float:
    return float(np.mean(np.asarray(found) != expected))


@dataclass(frozen=True)
class Peer:
    name: str
    settings: Sequence[Run]
    """From the loosest to the tightest. The first whose answer agrees is the one that is timed."""


@dataclass(frozen=True)
class Benchmark:
    name: str
    ours: Run
    peers: Sequence[Peer] = field(default_factory=list)
    tolerance: float = 2e-6
    distance: Callable[[Any, Any], float] = relative_error

    def against(self, peer: Peer) -> Benchmark:
        return replace(self, peers=[*self.peers, peer])


@contextmanager
def peak_memory(process: psutil.Process) -> Iterator[list[int]]:
    """Samples the resident size while the block runs; the peak is the list's last item."""
    peaks, done = [process.memory_info().rss], Event()

    def watch() -> None:
        while not done.wait(0.02):
            try:
                peaks[1:] = [max(peaks[-1], process.memory_info().rss)]
            except psutil.NoSuchProcess:
                return

    watcher = Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()


def once(run: Run) -> tuple[float, Any]:
    """A long run that waited on the system is made again: a virtual machine can be slow to get memory back."""
    before = _system_seconds()
    seconds, answer = _timed(run)
    if seconds > SECONDS_FOR_REPEATS and _system_seconds() - before > seconds / 5:
        seconds = min(seconds, _timed(run)[0])
    return seconds, answer


def _system_seconds() -> float:
    return os.times().system + os.times().children_system


def _timed(run: Run) -> tuple[float, Any]:
    gc.collect()
    time.sleep(0.1)  # lets the last run's BLAS threads stop spinning
    with warnings.catch_warnings(action="ignore"):
        start = time.perf_counter()
        answer = run()
        return time.perf_counter() - start, answer


def typical(run: Run, first: float) -> float:
    """The median after a warm-up that took `first` seconds."""
    if first > SECONDS_FOR_REPEATS:
        return first
    return median(once(run)[0] for _ in range(REPEATS if first < 1 else 3 if first < 4 else 1))


def measured(run: Run) -> tuple[float, Any]:
    first, answer = once(run)
    return typical(run, first), answer


def header() -> None:
    print("| Workload | linfold (s) | Passes | Extra memory (MB) | Peer | Peer (s) | Ratio |")
    print("|---|--:|--:|--:|---|--:|--:|")


def run_benchmark(benchmark: Benchmark, with_peers: bool = True) -> None:
    once(benchmark.ours)  # compiles
    with peak_memory(psutil.Process()) as memory, Meter().running() as meter:
        first, answer = once(benchmark.ours)
    ours = typical(benchmark.ours, first)
    left = f"| {benchmark.name} | {ours:.3g} | {meter.passes} | {(memory[-1] - memory[0]) / 1e6:.0f} "
    if not (with_peers and benchmark.peers):
        print(left + "| | | |", flush=True)
    for peer in benchmark.peers if with_peers else ():
        print(left + _versus(benchmark, peer, ours, answer), flush=True)
        left = "| | | | "


def _versus(benchmark: Benchmark, peer: Peer, ours: float, answer: Any) -> str:
    for run in peer.settings:
        try:
            seconds, theirs = once(run)
        except ImportError as error:
            return f"| {peer.name} | not installed: {error.name} | |"
        except ValueError as error:
            return f"| {peer.name} | fails: {str(error)[:60]} | |"
        if (distance := benchmark.distance(theirs, answer)) <= benchmark.tolerance:
            seconds = typical(run, seconds)
            return f"| {peer.name} | {seconds:.3g} | {seconds / ours:.1f}× |"
    return f"| {peer.name} | {seconds:.3g} | none: off by {distance:.0e} |"
