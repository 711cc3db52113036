"""The final states that Prefect could not take. They wait in the home for the next command that reaches it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from linfold.core.storage.records import atomic_write
from linfold.flows.home import home

FORMAT_VERSION = 1


@dataclass(frozen=True)
class FinalState:
    type: Literal["COMPLETED", "FAILED", "CRASHED"]
    message: str | None = None
    name: str | None = None
    is_correction: bool = False
    """It replaces a failure, once the run's model has been published after all."""


KILLED = FinalState("CRASHED", "Its process was killed.")


def postpone(flow_run_id: str, state: FinalState) -> None:
    with atomic_write(_folder() / flow_run_id) as draft:
        draft.write_text(json.dumps({"version": FORMAT_VERSION, "state": asdict(state)}))


def postponed() -> Iterator[tuple[str, FinalState]]:
    """By flow run. Each is forgotten when the next is asked for."""
    for path in _folder().glob("[!.]*"):
        try:
            state = FinalState(**json.loads(path.read_text())["state"])
        except FileNotFoundError:  # another run was quicker
            continue
        yield path.name, state
        path.unlink(missing_ok=True)


def has_postponed() -> bool:
    return any(_folder().glob("[!.]*"))


def _folder() -> Path:
    (folder := home() / "open-flow-runs").mkdir(exist_ok=True)
    return folder
