"""The runs of a home that have not been ended, so that none stays RUNNING whatever became of its process.

Each is an empty file named by its id. The owner holds a lock on it, which the system releases however the
owner ends, so an unlocked file is a run that nobody will end.
"""

import fcntl
from hashlib import sha256
from typing import IO

from linfold.credentials import conceal
from linfold.flows.home import home


class OpenRuns:
    def __init__(self, tracking_uri: str) -> None:
        self.folder = home() / "open-runs" / sha256(conceal(tracking_uri).encode()).hexdigest()[:16]
        self.folder.mkdir(parents=True, exist_ok=True)
        self.held: dict[str, IO[bytes]] = {}

    def add(self, run_id: str) -> None:
        draft = self.folder / f".{run_id}"  # so that it is never seen unlocked
        self.held[run_id] = draft.open("wb")
        fcntl.flock(self.held[run_id], fcntl.LOCK_EX)
        draft.rename(self.folder / run_id)

    def abandon(self, run_id: str) -> None:
        if file := self.held.pop(run_id, None):
            file.close()

    def remove(self, run_id: str) -> None:
        (self.folder / run_id).unlink(missing_ok=True)
        self.abandon(run_id)

    def abandoned(self) -> list[str]:
        return [path.name for path in self.folder.glob("[!.]*") if self._is_unlocked(path.name)]

    def _is_unlocked(self, run_id: str) -> bool:
        try:
            with (self.folder / run_id).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError):
            return False
        return True
