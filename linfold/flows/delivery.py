"""Takes a finished model to MLflow and its registry, or keeps it in the home until that can be done."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from linfold.core.model.model import Model
from linfold.datasets.prepare import Dataset
from linfold.errors import InputError
from linfold.flows.cluster import resources, watching
from linfold.flows.home import home
from linfold.flows.promotion import Challenger, judge
from linfold.flows.results import Promotion, Published, Registration
from linfold.flows.seen import SEEN_FILE, Seen
from linfold.flows.tracking.recorder import open_store
from linfold.flows.tracking.records import MODEL_FILE, Entry, as_params
from linfold.job import Job

FORMAT_VERSION = 1
_DOCUMENT = "delivery.json"
_CHALLENGER_FILE = "challenger.model"


@dataclass(frozen=True)
class Delivery:
    run_id: str
    job: Job
    model: Model
    challenger: Challenger | None
    """What stands for the model in a promotion, if the job asks for one."""

    def send(self, dataset: Dataset | None) -> Published:
        """`dataset` has the test rows for a promotion; without it they are read from the job's data."""
        uri = log_model(self.run_id, self.model)
        if not (name := self.job.register):
            return Published(self.run_id, uri, None)
        version = open_store().register(name, uri, self.run_id)
        promotion = self._promote(name, version, self.challenger, dataset) if self.challenger else None
        return Published(self.run_id, uri, Registration(name, version, promotion))

    def _promote(self, name: str, version: int, challenger: Challenger, dataset: Dataset | None) -> Promotion:
        store = open_store()
        while True:  # another run may move the alias while we judge
            champion = store.champion(name)
            if champion is None:
                promotion = Promotion(True, "Promoted: there was no champion.")
            elif champion == version:
                promotion = Promotion(True, "Promoted before publishing was interrupted.")
            else:
                promotion = judge(self.job, challenger, champion, dataset)
            if not promotion.promoted or store.crown(name, version, champion):
                break
        record = as_params({f"promotion.{key}": value for key, value in asdict(promotion).items()})
        store.tag_version(name, version, record)
        scores = {"promotion_score": promotion.score, "promotion_champion_score": promotion.champion_score}
        metrics = {key: value for key, value in scores.items() if value is not None}
        store.log(self.run_id, Entry(tags=record, metrics=metrics))
        return promotion

    def keep(self, unlogged: Entry) -> Path:
        """Store it, with what its run has yet to record, whole or not at all. Returns the model's file."""
        draft = Path(tempfile.mkdtemp(prefix=".", dir=_waiting()))
        self.model.save(draft / MODEL_FILE)
        if self.challenger:
            self.challenger.model.save(draft / _CHALLENGER_FILE)
            (draft / SEEN_FILE).write_bytes(self.challenger.seen.to_bytes())
        unlogged.write_files(draft / "artifacts")
        document = {
            "version": FORMAT_VERSION,
            "job": self.job.options(),
            "metric": self.challenger and self.challenger.metric,
            "entry": asdict(replace(unlogged, files={})),
        }
        (draft / _DOCUMENT).write_text(json.dumps(document, default=float))
        return draft.rename(_waiting() / self.run_id) / MODEL_FILE

    @staticmethod
    def kept(folder: Path) -> tuple[Delivery, Entry]:
        document = json.loads((folder / _DOCUMENT).read_text())
        if document["version"] != FORMAT_VERSION:
            raise InputError(f"{folder} was written by another version of linfold. Publish it with that one.")
        challenger = None
        if metric := document["metric"]:
            seen = Seen.from_bytes((folder / SEEN_FILE).read_bytes())
            challenger = Challenger(Model.load(folder / _CHALLENGER_FILE), seen, metric)
        files = {path.name: path.read_bytes() for path in (folder / "artifacts").iterdir()}
        delivery = Delivery(folder.name, Job.of(document["job"]), Model.load(folder / MODEL_FILE), challenger)
        return delivery, Entry(**document["entry"] | {"files": files})


def log_model(run_id: str, model: Model) -> str:
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, MODEL_FILE))
        return open_store().log_model(run_id, path.read_bytes(), () if model.encoder.sparse else model.encoder.inputs)


def publish_kept(run_ids: Sequence[str] = (), **running: Any) -> list[Published]:
    """Finish these runs, or all whose models are waiting, oldest first.

    `running` holds the options that say where a promotion is judged, since the job's own cluster may be long gone.
    """
    folders = {folder.name: folder for folder in sorted(_waiting().glob("[!.]*"), key=lambda f: f.stat().st_mtime)}
    for run_id in run_ids:
        if run_id not in folders:
            raise InputError(
                f"No model of run {run_id} waits in {_waiting()}. Waiting: {', '.join(folders) or 'none'}."
            )
    return [_finish(folder, running) for run_id, folder in folders.items() if run_id in run_ids or not run_ids]


def _finish(folder: Path, running: dict[str, Any]) -> Published:
    delivery, unlogged = Delivery.kept(folder)
    store = open_store()
    store.log(delivery.run_id, unlogged)
    with resources(Job.of({"data": delivery.job.data} | running)), watching():
        published = delivery.send(None)
    store.end_run(delivery.run_id, "FINISHED")
    shutil.rmtree(folder)
    return published


def _waiting() -> Path:
    (folder := home() / "unpublished").mkdir(exist_ok=True)
    return folder
