"""The unit of work: a recipe for reading some of the data, again and again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True, eq=False)
class Partition[T]:
    """`read(*inputs)` yields this partition's items one at a time, in the task that consumes them."""

    read: Callable[..., Iterable[T]]
    inputs: tuple[Any, ...] = ()
    """`dask.delayed` values, such as the chunks of a Dask array, which Dask computes first."""
    in_memory: bool = False
    """The items already live in this process, so keeping a copy would gain nothing."""
    is_light: bool = False
    """Reading it takes a few milliseconds, as when most of a file's columns are left out."""

    @staticmethod
    def of[U](*items: U) -> Partition[U]:
        return Partition(partial(iter, items), in_memory=True)

    @staticmethod
    def joined[U](partitions: Sequence[Partition[U]]) -> Partition[U]:
        """One partition that reads several in turn."""
        reads = tuple((partition.read, len(partition.inputs)) for partition in partitions)
        inputs = tuple(value for partition in partitions for value in partition.inputs)
        return Partition(partial(_in_turn, reads), inputs, all(partition.in_memory for partition in partitions))

    def then[U](self, step: Callable[[Iterable[T]], Iterable[U]]) -> Partition[U]:
        """Pass the stream of items through `step`, which may carry state from one item to the next."""
        return Partition(partial(_chain, self.read, step), self.inputs, self.in_memory, self.is_light)

    def map[U](self, function: Callable[[T], U]) -> Partition[U]:
        return self.then(partial(map, function))


def _in_turn[T](reads: Sequence[tuple[Callable[..., Iterable[T]], int]], *inputs: Any) -> Iterator[T]:
    for read, count in reads:
        yield from read(*inputs[:count])
        inputs = inputs[count:]


def _chain[T, U](
    read: Callable[..., Iterable[T]], step: Callable[[Iterable[T]], Iterable[U]], *inputs: Any
) -> Iterable[U]:
    return step(read(*inputs))
