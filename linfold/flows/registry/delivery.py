"""A finished model waits in the home, with all its records, until MLflow and its registry have taken it."""

import json
import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from linfold.core.data.rows import Rows
from linfold.core.prediction.model import Model
from linfold.core.storage.migrations import delivery_from_version_1
from linfold.errors import InputError, LinfoldError
from linfold.flows.home import home, locked
from linfold.flows.registry.promotion import Challenger, decide_promotion
from linfold.flows.registry.row_hashes import ROW_HASHES_FILE, RowHashes
from linfold.flows.report import artifacts
from linfold.flows.results import CandidateResult, Promotion, Published, Registration
from linfold.flows.runtime.cluster import resources, watching
from linfold.flows.tracking.open_runs import FinalState, has_postponed, postpone
from linfold.flows.tracking.recorder import open_store
from linfold.flows.tracking.records import ERROR_TAG, MODEL_FILE, Entry, RunEnd, as_params
from linfold.job import Job

FORMAT_VERSION = 2
_WAITING = "unpublished"
_DOCUMENT = "delivery.json"
_CHALLENGER_FILE = "challenger.model"


@dataclass(frozen=True)
class ChildRun:
    """One candidate of a comparison. It has no model if it failed."""

    name: str
    entry: Entry
    model: Model | None

    def result(self, run_id: str = "", model_uri: str | None = None) -> CandidateResult:
        scores = {key: value for key, value in self.entry.metrics.items() if key.startswith(("train_", "cv_", "test_"))}
        return CandidateResult(self.name, run_id, scores, model_uri, self.entry.tags.get(ERROR_TAG))


@dataclass(frozen=True)
class Delivery:
    run_id: str
    flow_run_id: str | None
    job: Job
    model: Model
    entry: Entry
    """What its run has yet to record."""
    challenger: Challenger | None
    """What stands for the model in a promotion, if the job asks for one."""
    children: Sequence[ChildRun]

    def send(self, rows: Rows | None) -> tuple[Published, list[CandidateResult]]:
        """Each step may be repeated, and the alias moves last.

        `rows` has the test rows for a promotion; without it they are read from the job's data.
        """
        store = open_store()
        store.log(self.run_id, self.entry)
        uri = _log_model(self.run_id, self.model)
        if candidates := list(map(self._send_child, self.children)):
            store.log(self.run_id, artifacts.of_candidates(candidates))
        if not (name := self.job.register):
            return Published(self.run_id, uri, None), candidates
        version = store.register(name, uri, self.run_id)
        promotion = self._promote(name, version, self.challenger, rows) if self.challenger else None
        return Published(self.run_id, uri, Registration(name, version, promotion)), candidates

    def _send_child(self, child: ChildRun) -> CandidateResult:
        store = open_store()
        run_id = store.start_child(self.run_id, child.name)
        store.log(run_id, child.entry)
        uri = _log_model(run_id, child.model) if child.model else None
        store.end_run(run_id, RunEnd("FINISHED" if child.model else "FAILED"))
        return child.result(run_id, uri)

    def _promote(self, name: str, version: int, challenger: Challenger, rows: Rows | None) -> Promotion:
        store = open_store()
        while True:  # another run may move the alias while we judge
            champion = store.champion(name)
            if champion == version:
                return Promotion(True, "Promoted before publishing was interrupted.")
            with watching():
                promotion = decide_promotion(self.job, challenger, version, champion, rows)
            if not promotion.promoted or store.set_champion(name, version, champion):
                return promotion

    @contextmanager
    def kept(self) -> Iterator[Path]:
        """Store it, whole or not at all, and give the model's file. It stays unless the block succeeds."""
        draft = Path(tempfile.mkdtemp(prefix=".", dir=home(_WAITING)))
        with locked(draft):
            try:
                self._write(draft)
                folder = draft.rename(home(_WAITING) / self.run_id)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            yield folder / MODEL_FILE
            shutil.rmtree(folder)

    def _write(self, folder: Path) -> None:
        children = [
            {"name": child.name, "entry": _write_run(folder / f"child-{number}", child.entry, child.model)}
            for number, child in enumerate(self.children)
        ]
        document = {
            "version": FORMAT_VERSION,
            "job": self.job.options(),
            "flow_run_id": self.flow_run_id,
            "entry": _write_run(folder, self.entry, self.model),
            "children": children,
        }
        if challenger := self.challenger:
            challenger.model.save(folder / _CHALLENGER_FILE)
            (folder / ROW_HASHES_FILE).write_bytes(challenger.trained_on.to_bytes())
            document |= {"metric": challenger.metric, "unmet": challenger.unmet, "files": challenger.files}
        (folder / _DOCUMENT).write_text(json.dumps(document, default=float))

    @staticmethod
    def read(folder: Path) -> Delivery:
        document = json.loads((folder / _DOCUMENT).read_text())
        if document["version"] > FORMAT_VERSION:
            raise InputError(f"{folder} needs a newer linfold. Publish it with the one that wrote it.")
        if document["version"] == 1:
            document = delivery_from_version_1(document)
        challenger = None
        if metric := document.get("metric"):
            trained_on, files = RowHashes.from_bytes((folder / ROW_HASHES_FILE).read_bytes()), document["files"]
            unmet, files = tuple(document["unmet"]), None if files is None else tuple(files)
            challenger = Challenger(Model.load(folder / _CHALLENGER_FILE), trained_on, metric, unmet, files)
        children = []
        for number, child in enumerate(document["children"]):
            path = folder / f"child-{number}" / MODEL_FILE
            model = Model.load(path) if path.exists() else None
            children.append(ChildRun(child["name"], _read_entry(path.parent, child["entry"]), model))
        job, entry = Job.of(document["job"]), _read_entry(folder, document["entry"])
        model = Model.load(folder / MODEL_FILE)
        return Delivery(folder.name, document["flow_run_id"], job, model, entry, challenger, children)


def _write_run(folder: Path, entry: Entry, model: Model | None) -> dict[str, Any]:
    """Returns the part of the entry that is no file."""
    folder.mkdir(exist_ok=True)
    if model:
        model.save(folder / MODEL_FILE)
    entry.write_files(folder / "artifacts")
    return asdict(replace(entry, files={}))


def _read_entry(folder: Path, values: dict[str, Any]) -> Entry:
    return replace(Entry(**values), files={path.name: path.read_bytes() for path in folder.glob("artifacts/*")})


def _log_model(run_id: str, model: Model) -> str:
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder, MODEL_FILE))
        return open_store().log_model(run_id, path.read_bytes(), artifacts.signature_of(model))


def promotion_entry(promotion: Promotion | None) -> Entry:
    if promotion is None:
        return Entry()
    scores = {"promotion_score": promotion.score, "promotion_champion_score": promotion.champion_score}
    tags = as_params({f"promotion.{key}": value for key, value in asdict(promotion).items()})
    return Entry(tags=tags, metrics={key: value for key, value in scores.items() if value is not None})


def final_state(registration: Registration | None) -> FinalState:
    """A held promotion needs someone's attention, so its run stands out in Prefect by the name of its state."""
    is_held = registration and registration.promotion and registration.promotion.held
    return FinalState("COMPLETED", registration.describe() if registration else None, "Held" if is_held else None)


def waiting_runs() -> list[str]:
    """Oldest first, without those that a process is delivering. The drafts of killed processes are removed."""
    times = {}
    for folder in home(_WAITING).iterdir():
        with suppress(OSError), locked(folder, wait=False):
            if not folder.name.startswith("."):
                times[folder.name] = (folder / _DOCUMENT).stat().st_mtime
            elif any(folder.iterdir()):  # an empty one may be about to be locked
                shutil.rmtree(folder)
    return sorted(times, key=times.__getitem__)


def publish_kept(run_ids: Sequence[str] = (), **running: Any) -> list[Published]:
    """Finish these runs, or all whose models are waiting, oldest first. One that fails does not hold up the rest.

    `running` holds the options that say where a promotion is judged, since the job's own cluster may be long gone.
    """
    waiting = waiting_runs()
    for run_id in run_ids:
        if run_id not in waiting:
            others = ", ".join(waiting) or "none"
            raise InputError(f"No model of run {run_id} waits in {home(_WAITING)}. Waiting: {others}.")
    open_store().end_abandoned_runs()
    published, errors = [], []
    for run_id in (run_id for run_id in waiting if run_id in run_ids or not run_ids):
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(home(_WAITING) / run_id))
            except FileNotFoundError:  # another process has published it
                continue
            try:
                published.append(_finish(home(_WAITING) / run_id, running))
            except LinfoldError as error:
                errors.append(error)
    _tell_prefect()
    if errors:
        for one in published:
            logging.getLogger("linfold").info("Published run %s as %s.", one.run_id, one.model_uri)
        raise errors[0]
    return published


def _finish(folder: Path, running: dict[str, Any]) -> Published:
    delivery = Delivery.read(folder)
    with resources(Job.of({"data": delivery.job.data} | running)):
        published, _ = delivery.send(None)
    registration = published.registration
    version = (registration.name, registration.version) if registration else None
    entry = promotion_entry(registration.promotion if registration else None)
    if delivery.flow_run_id:
        postpone(delivery.flow_run_id, replace(final_state(registration), is_correction=True))
    with suppress(LinfoldError):  # the ending is kept, and the next run sends it
        open_store().end_run(delivery.run_id, RunEnd("FINISHED", entry, version))
    shutil.rmtree(folder)
    return published


def _tell_prefect() -> None:
    if has_postponed():
        from prefect import get_client

        from linfold.flows.servers.connect import explaining, prefect_server
        from linfold.flows.tracking.flow_runs import end_postponed

        with suppress(LinfoldError), prefect_server(), explaining(), get_client(sync_client=True) as client:
            end_postponed(client)
