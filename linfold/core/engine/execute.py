"""Runs a function over partitions on whichever Dask scheduler is active.

Each call is one pass, which meters record under its `purpose`. Work that does not scan the data (a held
sample, say) passes `purpose=None`.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile
from threading import Event
from typing import Any
from uuid import uuid4

import dask
import dask.threaded
from dask.task_spec import DataNode, List, Task, TaskRef

from linfold.core.engine.meter import begin_pass
from linfold.core.engine.partition import Partition
from linfold.core.engine.resources import (
    active_scheduler,
    cluster,
    local_threads,
    one_blas_thread,
    parallelism,
    reuse_freed_memory,
    summary_budget,
)
from linfold.errors import InputError

# A worker would log each of our tasks that fails, with any cell that the error quotes. The driver raises the first.
logging.getLogger("distributed.worker").addFilter(
    lambda record: not (str(record.msg).startswith("Compute Failed") and os.path.dirname(__file__) in str(record.args))
)
FAN_IN = 4
"""How many neighbours are merged at once. A bundle is one such merge, so bundling changes no rounding."""
FEWEST_QUICK_TASKS, FEWEST_SLOW_TASKS = 4, 16
"""For each thread. Threads end a task or two apart, which matters more where tasks are slow."""


def fold[T, R](
    partitions: Sequence[Partition[T]], summarize: Callable[[T], R], purpose: str | None, local: bool = False
) -> R:
    """The sum of `summarize` over every item, merged in a fixed tree so that rounding is reproducible.

    `local` keeps the work off any cluster, for items that the driver holds.
    """
    total = _run(partitions, partial(_summarize_all, summarize), purpose, local)
    if total is None:
        raise InputError("The data has no rows.")
    return total  # type: ignore[no-any-return]


def fold_in_waves[T, R](
    partitions: Sequence[Partition[T]],
    summarize: Callable[[T], R],
    purpose: str,
    size_of: Callable[[R], int],
    most_bytes: int,
) -> Iterator[R]:
    """One pass for a summary that may grow with the rows, up to `most_bytes`: its sum over each run of partitions.

    The runs are as long as memory allows, going by the size of the last.
    """
    report, budget, done = begin_pass(purpose, len(partitions)), summary_budget(), 0
    wave = len(partitions) * budget // max(most_bytes, 1)
    while done < len(partitions):
        wave = max(wave, local_threads())
        total = _run(partitions[done : done + wave], partial(_summarize_all, summarize), None, local=False)
        report(done := min(done + wave, len(partitions)))
        if total is not None:
            wave = min(wave * budget // max(size_of(total), 1), 4 * wave)
            yield total


def each[T, R](partitions: Sequence[Partition[T]], consume: Callable[[Iterable[T]], R], purpose: str | None) -> list[R]:
    """`consume(items)` for each partition, in order. The results must be small."""
    return _run(partitions, partial(_as_list, consume), purpose, local=False) or []


def stream[T](partitions: Sequence[Partition[T]], purpose: str | None) -> Iterator[T]:
    """Every item, in order, on the driver. Holds the items of one wave of partitions at a time."""
    report = begin_pass(purpose, len(partitions))
    wave = parallelism()
    for start in range(0, len(partitions), wave):
        for items in each(partitions[start : start + wave], list, None):
            yield from items
        report(min(start + wave, len(partitions)))


def _summarize_all[T](summarize: Callable[[T], Any], items: Iterable[T]) -> Any:
    return _add_all(map(summarize, items))


def _as_list[T, R](consume: Callable[[Iterable[T]], R], items: Iterable[T]) -> list[R]:
    return [consume(items)]


def _add_all(summaries: Iterable[Any]) -> Any:
    """The sum, where None stands for a partition without items."""
    total = None
    for summary in summaries:
        if summary is not None:
            total = summary if total is None else total + summary
    return total


def _run[T](
    partitions: Sequence[Partition[T]], consume: Callable[[Iterable[T]], Any], purpose: str | None, local: bool
) -> Any:
    report = begin_pass(purpose, len(partitions))
    scheduler = dask.threaded.get if local else active_scheduler() or dask.threaded.get
    watch = _Watch(report) if scheduler is dask.threaded.get else None
    work, is_remote = _Work(consume, watch), not local and cluster() is not None
    try:
        if len(partitions) == 1 and not partitions[0].inputs and not is_remote:
            return work({0: partitions[0].read})  # a graph would cost more than a small fit
        with one_blas_thread():
            total = scheduler(*_tree(partitions, work, is_remote)) if partitions else None
    except InputError as error:
        # Tasks fail in any order, but the message should cite the first bad row.
        _run(partitions[: getattr(error, "partition", 0)], consume, None, local)
        raise
    finally:
        if watch is not None:
            watch.stopped.set()
    report(len(partitions))
    return total


def _tree[T](partitions: Sequence[Partition[T]], work: _Work[T], is_remote: bool) -> tuple[dict[Any, Any], Any]:
    """A Dask graph that consumes each partition and merges neighbours, and the key of its root."""
    token = uuid4().hex
    # The tasks that compute the partitions' delayed inputs. Chunks of one collection share a graph.
    graphs = {id(value.dask): value.dask for partition in partitions for value in partition.inputs}
    graph = {key: task for tasks in graphs.values() for key, task in tasks.items()}
    shared = f"work-{token}"
    graph[shared] = DataNode(shared, work)

    def add(name: str, *call: Any) -> Any:
        key = (f"{name}-{token}", len(graph))
        graph[key] = Task(key, *call)
        return key

    def summarized(bundle: range) -> Any:
        reads = {index: partitions[index].read for index in bundle}
        inputs = (TaskRef(value.key) for value in partitions[bundle.start].inputs)
        return add("summarize", _Work.__call__, TaskRef(shared), reads, *inputs)

    def merged(keys: list[Any]) -> Any:
        return keys[0] if len(keys) == 1 else add("merge", _add_all, List(*map(TaskRef, keys)))

    fewest = FEWEST_QUICK_TASKS if all(p.in_memory or p.is_light for p in partitions) else FEWEST_SLOW_TASKS
    level = [merged(list(map(summarized, tasks))) for tasks in bundles(partitions, fewest if is_remote else None)]
    while len(level) > 1:
        level = [merged(level[start : start + FAN_IN]) for start in range(0, len(level), FAN_IN)]
    return graph, level[0]


@dataclass
class _Watch:
    """Lets threads report progress, and stop between items once the driver has been interrupted."""

    report: Callable[[int], None]
    stopped: Event = field(default_factory=Event)
    finished: Iterator[int] = field(default_factory=lambda: count(1))


@dataclass(frozen=True, eq=False)
class _Work[T]:
    consume: Callable[[Iterable[T]], Any]
    watch: _Watch | None

    def __call__(self, reads: dict[int, Callable[..., Iterable[T]]], *inputs: Any) -> Any:
        reuse_freed_memory()
        return _add_all(self._consume(index, read, inputs) for index, read in reads.items())

    def _consume(self, index: int, read: Callable[..., Iterable[T]], inputs: tuple[Any, ...]) -> Any:
        watch = self.watch
        try:
            with one_blas_thread():
                if watch is None:
                    return self.consume(read(*inputs))
                result = self.consume(takewhile(lambda _: not watch.stopped.is_set(), read(*inputs)))
        except InputError as error:
            error.partition = index  # type: ignore[attr-defined]
            raise
        if not watch.stopped.is_set():
            watch.report(next(watch.finished))
        return result


def bundles(partitions: Sequence[Partition[Any]], tasks_per_thread: int | None) -> list[list[range]]:
    """For each group of neighbours, its tasks: one for all, if that moves no data and leaves enough tasks.

    A cluster's scheduler can take longer over a task than a worker over a partition.
    Without a number of `tasks_per_thread`, nothing is bundled.
    """
    indices = range(len(partitions))
    threads_fed = len(indices) // (FAN_IN * tasks_per_thread) if tasks_per_thread else 0
    are_plenty = threads_fed > 0 and threads_fed >= parallelism()

    def tasks(group: range) -> list[range]:
        needs = {tuple(value.key for value in partitions[index].inputs) for index in group}
        return [group] if are_plenty and len(needs) == 1 else [range(index, index + 1) for index in group]

    return [tasks(indices[start : start + FAN_IN]) for start in indices[::FAN_IN]]
