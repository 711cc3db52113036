"""Lists and counts, as messages put them."""

from collections.abc import Callable, Sequence
from typing import Any


def listed(names: Sequence[object], most: int = 10, spell: Callable[[Any], str] = repr) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(spell, names[:most])) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
