"""Runs a function over partitions on whichever Dask scheduler is active.

Each call is one pass, which meters record under its `purpose`. Work that does not scan the data (a held
sample, say) passes `purpose=None`.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import count, takewhile
from threading import Event
from typing import Any
from uuid import uuid4

import dask
import dask.threaded
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, List, Task, TaskRef

from linfold.core.engine.meter import begin_pass
from linfold.core.engine.partition import Partition
from linfold.core.engine.placement import bundle_size, moves, share_inputs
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
FAN_IN = 8
"""How many tasks' summaries a cluster merges at once. Threads merge half as many, to hold fewer."""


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
    return reduce(_add, map(summarize, items), None)


def _as_list[T, R](consume: Callable[[Iterable[T]], R], items: Iterable[T]) -> list[R]:
    return [consume(items)]


def _add(first: Any, second: Any) -> Any:
    """None stands for a partition without items."""
    return second if first is None else first if second is None else first + second


def _pairwise_sum(summaries: Iterable[Any]) -> Any:
    """Runs of 2ᵏ may be summed apart and then together, and round just the same."""
    stack: list[Any] = []
    for number, summary in enumerate(summaries, 1):
        for _ in range((number & -number).bit_length() - 1):
            summary = _add(stack.pop(), summary)
        stack.append(summary)
    return reduce(lambda later, earlier: _add(earlier, later), reversed(stack))


def _run[T](
    partitions: Sequence[Partition[T]], consume: Callable[[Iterable[T]], Any], purpose: str | None, local: bool
) -> Any:
    report = begin_pass(purpose, len(partitions))
    client = None if local else cluster()
    is_one_task = client is None and len(partitions) == 1 and not partitions[0].inputs
    scheduler = dask.threaded.get if local or is_one_task else active_scheduler() or dask.threaded.get
    watch = _Watch(report) if scheduler is dask.threaded.get and not is_one_task else None
    work = _Work(consume, watch)
    try:
        if is_one_task:
            total = work({0: partitions[0].read})  # a graph would cost more than a small fit
        else:
            with one_blas_thread():
                total = scheduler(*_graph(partitions, work, client, purpose is not None)) if partitions else None
    except InputError as error:
        # Tasks fail in any order, but the message should cite the first bad row.
        _run(partitions[: getattr(error, "partition", 0)], consume, None, local)
        raise
    finally:
        if watch is not None:
            watch.stopped.set()
    report(len(partitions))
    return total


def _graph[T](partitions: Sequence[Partition[T]], work: _Work[T], client: Any, may_move: bool) -> tuple[Any, Any]:
    """A Dask graph that consumes each partition and merges neighbours, and the key of its root."""
    token = uuid4().hex
    # The tasks that compute the partitions' delayed inputs. Chunks of one collection share a graph.
    graphs = {id(value.dask): value.dask for partition in partitions for value in partition.inputs}
    graph = {key: task for tasks in graphs.values() for key, task in tasks.items()}
    shared = f"work-{token}"
    graph[shared] = DataNode(shared, work)
    threads = {} if client is None else client.nthreads()
    size = bundle_size(partitions, sum(threads.values())) if threads else 1
    moved = moves(partitions, threads, client) if threads and may_move else {}
    fan_in, workers = FAN_IN if threads else FAN_IN // 2, {}

    def add(name: str, *call: Any) -> Any:
        key = (f"{name}-{token}", len(graph))
        graph[key] = Task(key, *call)
        return key

    def summed(run: range) -> Any:
        if len(run) > size or not share_inputs(partitions[run.start : run.stop]):
            step = size if len(run) > size else 1
            while step * fan_in < len(run):
                step *= fan_in
            parts = [summed(run[at : at + step]) for at in range(0, len(run), step)]
            return add("merge", _pairwise_sum, List(*map(TaskRef, parts)))
        inputs = [value.key for value in partitions[run.start].inputs]
        reads = {index: partitions[index].read for index in run}
        key = add("summarize", _Work.__call__, TaskRef(shared), reads, *map(TaskRef, inputs))
        workers[key] = next(filter(None, map(moved.get, inputs)), None)
        return key

    root = summed(range(len(partitions)))
    if client is None:
        return graph, root
    # Given a plain dictionary, the client would hash all of it, at more cost than sending it.
    layer = MaterializedLayer(graph, {"workers": workers.get, "allow_other_workers": True} if moved else None)
    return HighLevelGraph({token: layer}, {token: set()}), root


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
        return _pairwise_sum(self._consume(index, read, inputs) for index, read in reads.items())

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
