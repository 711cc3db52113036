"""The runs that have not been ended, so that none stays RUNNING whatever became of its process.

An ending that MLflow or Prefect could not take waits in the home for the next command that reaches it.
"""

import fcntl
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from hashlib import sha256
from typing import IO, Literal

from linfold.core.storage.records import atomic_write
from linfold.credentials import conceal
from linfold.flows.home import home
from linfold.flows.tracking.records import Entry, RunEnd

FORMAT_VERSION = 1
_FLOW_RUNS = "open-flow-runs"


class OpenRuns:
    """Each MLflow run is a file named by its id: empty, or holding the ending that MLflow could not take.

    The owner's lock on it is released however the owner ends, so an unlocked file is a run that nobody will end.
    """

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


@dataclass(frozen=True)
class FinalState:
    type: Literal["COMPLETED", "FAILED", "CRASHED"]
    message: str | None = None
    name: str | None = None
    is_correction: bool = False
    """It replaces a failure, once the run's model has been published after all."""


KILLED = FinalState("CRASHED", "Its process was killed.")


def postpone(flow_run_id: str, state: FinalState) -> None:
    with atomic_write(home(_FLOW_RUNS) / flow_run_id) as draft:
        draft.write_text(json.dumps({"version": FORMAT_VERSION, "state": asdict(state)}))


def postponed() -> Iterator[tuple[str, FinalState]]:
    """By flow run. Each is forgotten when the next is asked for."""
    for path in home(_FLOW_RUNS).glob("[!.]*"):
        try:
            state = FinalState(**json.loads(path.read_text())["state"])
        except FileNotFoundError:  # another run was quicker
            continue
        yield path.name, state
        path.unlink(missing_ok=True)


def has_postponed() -> bool:
    return any(home(_FLOW_RUNS).glob("[!.]*"))
