"""The runs of a home that have not been ended, so that none stays RUNNING whatever became of its process.

Each is a file named by its id. The owner holds a lock on it, which the system releases however the owner ends,
so an unlocked file is a run that nobody will end. It is empty, or holds the ending that MLflow could not take.
"""

import fcntl
import json
from dataclasses import asdict, replace
from hashlib import sha256
from typing import IO

from linfold.core.storage.records import atomic_write
from linfold.credentials import conceal
from linfold.flows.home import home
from linfold.flows.tracking.records import Entry, RunEnd

FORMAT_VERSION = 1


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

    def postpone(self, run_id: str, ending: RunEnd) -> None:
        texts = {name: content for name, content in ending.entry.files.items() if isinstance(content, str)}
        document = asdict(replace(ending, entry=replace(ending.entry, files=texts)))
        with atomic_write(self.folder / run_id) as draft:
            draft.write_text(json.dumps({"version": FORMAT_VERSION, "ending": document}, default=float))
        self._release(run_id)

    def remove(self, run_id: str) -> None:
        (self.folder / run_id).unlink(missing_ok=True)
        self._release(run_id)

    def _release(self, run_id: str) -> None:
        if file := self.held.pop(run_id, None):
            file.close()

    def abandoned(self) -> dict[str, RunEnd | None]:
        """With None for those whose process was killed."""
        endings: dict[str, RunEnd | None] = {}
        for path in self.folder.glob("[!.]*"):
            try:
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    stored = json.loads(file.read() or "{}").get("ending")
            except BlockingIOError, FileNotFoundError:
                continue
            endings[path.name] = stored and RunEnd(**stored | {"entry": Entry(**stored["entry"])})
        return endings
