"""How a cluster's partitions are grouped into tasks, and which worker gets each."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from linfold.core.engine.partition import Partition

FEWEST_QUICK_TASKS, FEWEST_SLOW_TASKS = 4, 8
"""For each thread. Threads end a task or two apart, which matters more where tasks are slow."""
LARGEST_BUNDLE = 8
"""A cached bundle is moved, spilled and lost whole."""


def bundle_size(partitions: Sequence[Partition[Any]], threads: int, will_be_cached: bool = False) -> int:
    """How many neighbours share a task, since the scheduler can take longer over a task than a worker over a partition.

    It is a power of two, so that the pairwise sum rounds as it does without bundles.
    """
    is_quick = will_be_cached or all(p.in_memory or p.is_light for p in partitions)
    most = len(partitions) // (threads * (FEWEST_QUICK_TASKS if is_quick else FEWEST_SLOW_TASKS))
    return min(1 << max(most.bit_length() - 1, 0), LARGEST_BUNDLE)


def share_inputs(partitions: Sequence[Partition[Any]]) -> bool:
    """Whether one task could read them all, and move no data."""
    return len({tuple(value.key for value in partition.inputs) for partition in partitions}) == 1


def moves(partitions: Sequence[Partition[Any]], threads: Mapping[str, int], client: Any) -> dict[Hashable, str]:
    """The cached bundles that should go to a worker with under half of its share, as one that joined late has.

    Dask would not move them, since it weighs the transfer against one pass alone.
    """
    cached = {value.key: value for p in partitions if p.in_memory for value in p.inputs}
    if len(cached) < 2 or len(threads) < 2:
        return {}
    held: dict[str, list[Hashable]] = {worker: [] for worker in threads}
    places: dict[Hashable, str] = {}

    def load(worker: str) -> float:
        return len(held[worker]) / threads[worker]

    for key, holders in sorted(client.who_has(list(cached.values())).items(), key=lambda item: len(item[1])):
        if not (present := held.keys() & holders):
            return {}  # it is still being read, or is being read again
        held[worker := min(present, key=load)].append(key)
        if len(present) > 1:
            places[key] = worker
    fair = len(cached) / sum(threads.values())
    for worker in [worker for worker in threads if load(worker) < fair / 2]:
        while load(donor := max(held, key=load)) > (len(held[worker]) + 1) / threads[worker] and load(worker) < fair:
            held[worker].append(key := held[donor].pop())
            places[key] = worker
    return places
