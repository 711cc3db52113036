"""A folder of Parquet files that many tasks write, and that replaces an older one whole or not at all."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import pyarrow as pa
import pyarrow.compute as pc

from linfold.core.block import BLOCK_BYTES
from linfold.datasets.io.databases import is_database
from linfold.datasets.io.files import NULL_KEY, REQUEST_THREADS, is_hidden, is_web
from linfold.datasets.io.listing import INCOMPLETE
from linfold.datasets.io.writers import Destination, parquet_writer
from linfold.errors import InputError, LinfoldError

SUCCESS = "_SUCCESS"
HELD_BYTES = 2 * BLOCK_BYTES
"""By each task, which then writes a file to each partition that it has met."""
MOST_PARTITIONS = 5_000
"""Among the rows that a task holds."""

_DRAFT, _OLDER = "_linfold-draft-", ".older"
_OURS = re.compile(r"(?:[^/]*=[^/]*/)*part-\d+-\d+-[0-9a-f]{12}\.parquet")


def is_folder(out: object) -> bool:
    return str(out).endswith("/")


def check_outside(out: str, data: Iterable[str]) -> None:
    """Within a folder of data, predictions would be read as more of it, and a table's VACUUM would delete them."""
    for location in (place for place in data if not (is_web(place) or is_database(place))):
        ours, theirs = Destination.of(out), Destination.of(location)
        inside = ours.path.removeprefix(f"{theirs.path}/")
        if (
            type(ours.system) is type(theirs.system)
            and inside != ours.path
            and not any(map(is_hidden, inside.split("/")))
        ):
            raise InputError(f"{ours.location} is within the input, {theirs.location}. Choose an --out beside it.")


@dataclass(frozen=True)
class Draft:
    """Where the files wait, under names that no reader takes for data."""

    destination: Destination
    path: str
    schema: pa.Schema
    keys: tuple[str, ...]
    token: str
    names: list[str] = field(default_factory=list)
    """Within the result. The driver lists here what each task has written."""

    def place(self, name: str) -> str:
        return f"{self.path}/{name.removesuffix('.parquet')}"

    def write(self, task: int, batches: Iterable[pa.RecordBatch]) -> list[str]:
        """A task that is run again writes the same files again."""
        names, held, size, numbers = list[str](), [], 0, count()
        for batch in batches:
            held.append(batch)
            if (size := size + batch.nbytes) >= HELD_BYTES:
                names += self.write_rows(task, next(numbers), pa.Table.from_batches(held))
                held, size = [], 0
        return names + (self.write_rows(task, next(numbers), pa.Table.from_batches(held)) if held else [])

    def write_rows(self, task: int, number: int, rows: pa.Table) -> list[str]:
        system, names = self.destination.system, []
        with self.destination.explained():
            system.invalidate_cache()
            if not system.exists(f"{self.path}/{INCOMPLETE}"):
                raise LinfoldError(
                    f"Cannot write {self.destination.location}: either a worker cannot see that place, or a later run "
                    "is writing there. Give a URL or a folder that all workers share, to one run at a time."
                )
            for folder, part in self._partitions(rows):
                names.append(f"{folder}part-{task:06}-{number:04}-{self.token}.parquet")
                with self.destination.created(self.place(names[-1])) as file, parquet_writer(file, part.schema) as add:
                    add(part)
        return names

    def _partitions(self, rows: pa.Table) -> Iterator[tuple[str, pa.Table]]:
        """Hive's folders. Each keeps the order of its rows."""
        if not self.keys or not rows.num_rows:
            yield "", rows
            return
        names = [str(index) for index in range(len(self.keys))]
        keys = pa.table([*(rows[key].cast(pa.string()) for key in self.keys), pa.arange(0, len(rows))], [*names, "row"])
        groups = keys.group_by(names, use_threads=False).aggregate([("row", "list")])
        if groups.num_rows > MOST_PARTITIONS:
            raise InputError(f"--partition-by makes over {MOST_PARTITIONS:,} folders. Name columns with fewer values.")
        for values, positions in zip(groups.select(names).to_pylist(), groups["row_list"], strict=True):
            spelled = (NULL_KEY if value is None else quote(value, safe="") for value in values.values())
            folder = "".join(f"{quote(key, safe='')}={value}/" for key, value in zip(self.keys, spelled, strict=True))
            yield folder, pc.take(rows.drop_columns(list(self.keys)), positions.values)


@contextmanager
def replacing_folder(out: str, schema: pa.Schema, keys: Sequence[str]) -> Iterator[Draft]:
    """The draft's files take the place of an earlier result once the block has succeeded."""
    _check_keys(schema, keys)
    destination, token = Destination.of(out), uuid4().hex[:12]
    system, folder = destination.system, destination.path
    with destination.explained():
        has_others = _check_replaceable(destination)
        parent, name = os.path.split(folder)
        # A mount point cannot be renamed, and a store of objects has no folders to rename.
        can_rename = destination.is_local and not (has_others or os.path.ismount(folder) or folder == os.getcwd())
        if can_rename and not os.path.exists(folder):
            os.makedirs(parent, exist_ok=True)
        can_rename = can_rename and os.access(parent, os.W_OK)
        prefix = f"{parent}/.{name}{_DRAFT}" if can_rename else f"{folder}/{_DRAFT}"
        draft = Draft(destination, prefix + token, schema, tuple(keys), token)
        with destination.created(f"{draft.path}/{INCOMPLETE}"):
            pass
    try:
        with destination.explained():
            for left in _entries(system, os.path.dirname(prefix)):  # by runs that were killed
                if left.startswith(prefix) and left.endswith(_OLDER) and not system.exists(folder):
                    os.rename(left, folder)
                elif left.startswith(prefix) and left != draft.path:
                    destination.remove_folder(left)
        yield draft
        if not draft.names:  # readers still find the columns
            draft.names.extend(draft.write_rows(0, 0, schema.empty_table()))
        with destination.explained():
            can_rename = not _check_replaceable(destination) and can_rename
            (_commit_by_renaming if can_rename else _commit_in_place)(draft)
    finally:
        with suppress(Exception):  # the next run removes what is left
            destination.remove_folder(draft.path)


def _check_keys(schema: pa.Schema, keys: Sequence[str]) -> None:
    if len(set(keys)) < len(keys) or set(schema.names) <= set(keys):
        raise InputError("--partition-by must name each column once, and leave one for the files to hold.")
    for key in keys:
        if key.startswith(("_", ".")):
            raise InputError(f"Readers would skip folders named for the column {key!r}. Rename it.")
        if pa.types.is_nested(kind := schema.field(key).type) or pa.types.is_binary(kind):
            raise InputError(f"--partition-by cannot name folders for the {kind} values of the column {key!r}.")


def _entries(system: Any, folder: str) -> list[str]:
    system.invalidate_cache()
    return [path.rstrip("/") for path in system.ls(folder, detail=False)]


def _files(destination: Destination) -> list[str]:
    """By their names within the folder, without drafts."""
    destination.system.invalidate_cache()
    names = (path.removeprefix(destination.path + "/") for path in destination.system.find(destination.path))
    return [name for name in names if name and not name.endswith("/") and not name.startswith(_DRAFT)]


def _check_replaceable(destination: Destination) -> bool:
    """Nothing but an earlier result is ever removed. Gives whether there are hidden files, which must stay."""
    if destination.is_local and os.path.isfile(destination.path):
        raise InputError(f"{destination.location} is a file. Name a folder, or leave out the last slash.")
    others = [name for name in _files(destination) if name not in (SUCCESS, INCOMPLETE) and not _OURS.fullmatch(name)]
    if shown := [name for name in others if not os.path.basename(name).startswith(".")]:
        raise InputError(
            f"{destination.location} holds files that are not predictions, such as {shown[0]}. Name an empty folder."
        )
    return bool(others)


def _commit_by_renaming(draft: Draft) -> None:
    folder, older = draft.destination.path, draft.path + _OLDER
    for name in draft.names:
        os.rename(draft.place(name), f"{draft.path}/{name}")
    os.rename(f"{draft.path}/{INCOMPLETE}", f"{draft.path}/{SUCCESS}")
    if not os.path.exists(folder):
        os.rename(draft.path, folder)
        return
    os.chmod(draft.path, os.stat(folder).st_mode)
    try:
        os.rename(folder, older)
        os.rename(draft.path, folder)
    finally:
        if not os.path.exists(folder):
            os.rename(older, folder)
    os.rename(older, draft.path)  # and goes as a draft does


def _commit_in_place(draft: Draft) -> None:
    """_SUCCESS is absent while the folder holds parts of two results. The older goes only once the newer is whole."""
    destination, found = draft.destination, _files(draft.destination)
    system = destination.system

    def remove(names: Iterable[str]) -> None:
        destination.remove(f"{destination.path}/{name}" for name in names)

    def mark(present: str, absent: str) -> None:
        system.pipe_file(f"{destination.path}/{present}", b"")
        remove({absent}.intersection(_files(destination)))

    try:
        mark(INCOMPLETE, SUCCESS)
        with ThreadPoolExecutor(REQUEST_THREADS) as pool:
            list(pool.map(lambda name: destination.move(draft.place(name), f"{destination.path}/{name}"), draft.names))
    except BaseException:
        with suppress(Exception):
            remove(set(draft.names).intersection(_files(destination)))
            if SUCCESS in found:
                mark(SUCCESS, INCOMPLETE)
            elif INCOMPLETE not in found:
                remove([INCOMPLETE])
        raise
    remove(filter(_OURS.fullmatch, found))
    mark(SUCCESS, INCOMPLETE)
