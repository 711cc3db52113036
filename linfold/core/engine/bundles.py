"""Groups partitions into tasks. A cluster's scheduler can take longer over a task than a worker over a partition."""

from collections.abc import Sequence
from typing import Any

from linfold.core.engine.partition import Partition
from linfold.core.engine.resources import parallelism

FAN_IN = 4
"""How many neighbours are merged at once. A bundle is one such merge, so bundling changes no rounding."""
FEWEST_QUICK_TASKS, FEWEST_SLOW_TASKS = 4, 16
"""For each thread. Threads end a task or two apart, which matters more where tasks are slow."""


def bundles(partitions: Sequence[Partition[Any]], tasks_per_thread: int | None) -> list[list[range]]:
    """For each group of neighbours, its tasks: one for all, if that moves no data and leaves enough tasks.

    Without a number of `tasks_per_thread`, nothing is bundled.
    """
    indices = range(len(partitions))
    threads_fed = len(indices) // (FAN_IN * tasks_per_thread) if tasks_per_thread else 0
    are_plenty = threads_fed > 0 and threads_fed >= parallelism()

    def tasks(group: range) -> list[range]:
        needs = {tuple(value.key for value in partitions[index].inputs) for index in group}
        return [group] if are_plenty and len(needs) == 1 else [range(index, index + 1) for index in group]

    return [tasks(indices[start : start + FAN_IN]) for start in indices[::FAN_IN]]
