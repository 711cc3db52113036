"""Keeps partitions that are costly to read: in memory, then on scratch disk, or on a cluster's workers."""

import os
import pickle
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from operator import call, methodcaller
from threading import Lock, RLock
from typing import IO, Any, ClassVar, Protocol
from uuid import uuid4

import numpy as np
from dask.base import compute, persist
from dask.delayed import delayed
from dask.sizeof import sizeof

from linfold.core.engine.execute import each
from linfold.core.engine.partition import Partition
from linfold.core.engine.placement import bundle_size, share_inputs
from linfold.core.engine.resources import cluster, has_limits, memory_limit, parallelism, scratch_directory
from linfold.errors import InputError, ScratchError

CACHE_SHARE = 0.5
"""Of the memory limit, shared by all caches; the rest is for blocks in flight and summaries."""


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


def cache[T: Sized](partitions: Sequence[Partition[T]]) -> list[Partition[T]]:
    """The same partitions, read from their source once. The space is freed with the last reference.

    Locally the first pass fills the cache as it goes. On a cluster Dask holds each partition with its
    lineage, so a lost worker costs only time. Limits that are set here hold on each worker too.
    """
    if cluster() is not None:
        return _hold(partitions, _Room.on_workers())
    if all(partition.in_memory for partition in partitions):
        return list(partitions)
    store = _Store(_Room.here())
    kept = {p: _Kept(p, store) for p in partitions if not p.in_memory}
    # In one graph, or each partition would compute again what they share, such as a join.
    if computed := [Partition(cached.fill, p.inputs) for p, cached in kept.items() if p.inputs]:
        each(computed, partial(deque, maxlen=0), None)
    return [Partition(kept[p], in_memory=True) if p in kept else p for p in partitions]


def keep[T: Sized](items: Iterable[T]) -> list[Partition[T]]:
    """A partition for each of the items that the driver makes, cached before the next one is made."""
    if cluster() is not None:
        room = _Room.on_workers()
        return [_hold([Partition.of(item)], room)[0] for item in items]
    store = _Store(_Room.here())
    return [Partition(partial(map, call, [store.put(item)]), in_memory=True) for item in items]


def _hold[T: Sized](partitions: Sequence[Partition[T]], room: _Room) -> list[Partition[T]]:
    """The partitions of a bundle are held as one value, so that later passes find them on one worker."""
    loose = [p for p in partitions if not (p.in_memory and p.inputs)]
    runs = batched(loose, bundle_size(loose, parallelism(), will_be_cached=True), strict=False)
    groups = [group for run in runs for group in ([run] if share_inputs(run) else zip(run))]
    loads = [(partial(_load, [p.read for p in group], room), group[0].inputs) for group in groups]
    loaders = (delayed(load, name=f"hold-{uuid4().hex}")(*inputs) for load, inputs in loads)
    held = {
        partition: Partition(methodcaller("read", place), (value,), in_memory=True)
        for group, value in zip(groups, persist(*loaders), strict=True)
        for place, partition in enumerate(group)
    }
    return [held.get(partition, partition) for partition in partitions]


@dataclass(frozen=True)
class _Room:
    """Where the items of one cache go, in whichever process."""

    budget: float
    directory: str | None
    name: str = field(default_factory=lambda: uuid4().hex)

    @staticmethod
    def here() -> _Room:
        return _Room(CACHE_SHARE * memory_limit(), scratch_directory())

    @staticmethod
    def on_workers() -> _Room:
        """Without limits of ours, Dask spills by each worker's own."""
        return _Room.here() if has_limits() else _Room(np.inf, None)


class _Held[T: Sized]:
    """Some partitions on a worker. Dask places and spills them by their size."""

    stores: ClassVar[weakref.WeakValueDictionary[_Room, _Store]] = weakref.WeakValueDictionary()
    """A cache's partitions share one, since a file for each would use up the descriptors."""

    def __init__(self, partitions: Iterable[Iterable[T]], room: _Room) -> None:
        self.store = _Held.stores.setdefault(room, _Store(room))
        self.entries: list[list[tuple[int, Callable[[], T]]]] = []
        self.faults: dict[int, InputError] = {}
        """Left for the pass that reads them to raise, since it knows which partition comes first."""
        for place, items in enumerate(partitions):
            self.entries.append([])
            try:
                self.entries[place] = [(item.nbytes, self.store.put(item)) for item in items]
            except InputError as fault:
                self.faults[place] = fault.with_traceback(None)

    def read(self, place: int) -> Iterator[T]:
        if place in self.faults:
            raise self.faults[place]
        return (fetch() for _, fetch in self.entries[place])

    def __reduce__(self) -> tuple[Any, ...]:
        # A store of its own, or the shared file would grow each time Dask spills it and reads it back.
        items = [[fetch() for _, fetch in entries] for entries in self.entries]
        return _Held, (items, replace(self.store.room, name=uuid4().hex)), {"faults": self.faults}


sizeof.register(_Held, lambda held: sum(nbytes for entries in held.entries for nbytes, _ in entries))


def _load[T: Sized](reads: Sequence[Callable[..., Iterable[T]]], room: _Room, *inputs: Any) -> _Held[T]:
    return _Held((_lazily(read, inputs) for read in reads), room)


def _lazily[T: Sized](read: Callable[..., Iterable[T]], inputs: tuple[Any, ...]) -> Iterator[T]:
    yield from read(*inputs)


class _Kept[T: Sized]:
    """Reads through to the source until one reading has run to the end."""

    def __init__(self, source: Partition[T], store: _Store) -> None:
        self.source = source
        self.store = store
        self.fetchers: list[Callable[[], T]] | None = None

    def __call__(self) -> Iterator[T]:
        if self.fetchers is not None:
            yield from (fetch() for fetch in self.fetchers)
            return
        yield from self.fill(*(compute(*self.source.inputs, scheduler="sync") if self.source.inputs else ()))

    def fill(self, *inputs: Any) -> Iterator[T]:
        fetchers = []
        for item in self.source.read(*inputs):
            fetchers.append(self.store.put(item))
            yield item
        self.fetchers = fetchers

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, (self.source, _Store(self.store.room))  # another process reads the source for itself


class _Store:
    """Items in memory while the process's share lasts, and their raw buffers in one file after that.

    The file has no name, so the system reclaims it however the process ends.
    """

    resident = 0
    accounts = RLock()  # re-entrant, since a finaliser may run at any allocation

    def __init__(self, room: _Room) -> None:
        self.room = room
        self.lock = Lock()
        self.file: IO[bytes] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Store, (self.room,)

    def put[T: Sized](self, item: T) -> Callable[[], T]:
        def fetch() -> T:
            return item

        if self._reserve(item.nbytes, self.room.budget):
            weakref.finalize(fetch, self._reserve, -item.nbytes, np.inf)
            return fetch
        buffers: list[pickle.PickleBuffer] = []
        skeleton = pickle.dumps(item, protocol=5, buffer_callback=buffers.append)  # stays in memory
        return partial(self._load, skeleton, [self._write(buffer.raw()) for buffer in buffers])

    @staticmethod
    def _reserve(nbytes: int, budget: float) -> bool:
        with _Store.accounts:
            fits = _Store.resident + nbytes <= budget
            _Store.resident += nbytes if fits else 0
            return fits

    def _write(self, data: memoryview) -> tuple[int, int]:
        try:
            with self.lock:
                if self.file is None:
                    self.file = tempfile.TemporaryFile(dir=self.room.directory)  # noqa: SIM115
                    weakref.finalize(self, self.file.raw.close)
                start = self.file.tell()
                self.file.write(data)
                self.file.flush()
        except OSError as error:
            raise ScratchError(
                f"Cannot write to the scratch directory {self.room.directory or tempfile.gettempdir()}: "
                f"{error.strerror}. Free some space, or point --scratch at a larger disk."
            ) from None
        return start, data.nbytes

    def _load(self, skeleton: bytes, spans: list[tuple[int, int]]) -> Any:
        buffers = [np.empty(size, np.uint8) for _, size in spans]
        for buffer, (start, _) in zip(buffers, spans, strict=True):
            assert self.file is not None
            os.preadv(self.file.fileno(), [buffer.data], start)
        return pickle.loads(skeleton, buffers=buffers)
