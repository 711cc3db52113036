"""Summaries made of other summaries."""

from typing import Any


class Keyed[K, S](dict[K, S]):
    """A summary for each key. A block has only the keys that it has rows for."""

    def __add__(self, other: Keyed[K, Any]) -> Keyed[K, S]:
        merged = Keyed(self)
        for key, summary in other.items():
            merged[key] = merged[key] + summary if key in merged else summary
        return merged
