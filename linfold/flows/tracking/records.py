"""What goes to the store and comes back, as plain values."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

Status = Literal["FINISHED", "FAILED", "KILLED"]

PARENT_TAG = "mlflow.parentRunId"
FLOW_RUN_TAG = "prefect.flow_run_id"
ERROR_TAG = "linfold.error"
METRIC_TAG = "linfold.metric"
ROWS_TAG = "linfold.{}_rows"
"""For train, cv and test: runs with the same value were scored on the same rows."""
MODEL_FILE = "linfold.model"


@dataclass(frozen=True)
class Entry:
    """Some things to add to a run. Keys are our own words, never a user's: MLflow restricts their letters."""

    params: Mapping[str, str] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    series: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """Metrics with one value for each step."""
    files: Mapping[str, str | bytes] = field(default_factory=dict)
    """Artifacts, by name."""

    def __add__(self, later: Entry) -> Entry:
        return Entry(*({**getattr(self, part.name), **getattr(later, part.name)} for part in fields(Entry)))

    def write_files(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for name, content in self.files.items():
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


@dataclass(frozen=True)
class RunEnd:
    """A run's status, with its last records."""

    status: Status
    entry: Entry = Entry()
    version: tuple[str, int] | None = None
    """The name and number of the registered version that gets the entry's `promotion.*` tags too."""


@dataclass(frozen=True)
class PastRun:
    run_id: str
    name: str
    params: dict[str, str]
    tags: dict[str, str]
    metrics: dict[str, float]
    model_uri: str | None = None


def as_params(options: Mapping[str, Any]) -> dict[str, str]:
    return {name: _as_param(value) for name, value in options.items() if value not in (None, [])}


def _as_param(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_as_param, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
