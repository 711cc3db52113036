"""Refuses the files of lakehouse tables, whose folders keep the rows that were deleted or replaced."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import PurePosixPath

from linfold.datasets.io.files import REQUEST_THREADS, File
from linfold.errors import InputError

DELTA_LOG = "_delta_log"
_NEVER_THEIRS = {".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".xlsx", ".npy"}
_AS_A_TABLE = "Name the table's own folder and nothing else, and choose its rows with --where."
_BY_EXPORT = "Export its rows as Parquet to another folder, or read it with its own library and pass the data frame."


def refuse_lake_tables(files: Sequence[File]) -> None:
    """A table is known by its log, which lies in some folder above its files, however those were named."""
    folders: dict[str, File] = {}
    for file in files:
        if not file.is_web and _NEVER_THEIRS.isdisjoint(PurePosixPath(file.name).suffixes):
            for path in {file.path, os.path.realpath(file.path)} if file.is_local else [file.path]:
                # Each look at a server is a request, and partitions are many.
                parents = (p for p in PurePosixPath(path).parents if p.name and (file.is_local or "=" not in p.name))
                folders |= dict.fromkeys(map(str, parents), file)
    with ThreadPoolExecutor(1 if all(file.is_local for file in files) else REQUEST_THREADS) as pool:
        for (folder, file), kind in zip(folders.items(), pool.map(_table_kind, folders, folders.values()), strict=True):
            if kind:
                raise InputError(
                    f"{file.location} is part of the {kind} table {PurePosixPath(folder).name!r}, whose files keep "
                    f"deleted and replaced rows. {_AS_A_TABLE if kind == 'Delta Lake' else _BY_EXPORT}"
                )


def _table_kind(folder: str, file: File) -> str | None:
    with file.explained(), suppress(PermissionError, FileNotFoundError):  # a user may have rights to the data alone
        for kind, log in (("Delta Lake", DELTA_LOG), ("Hudi", ".hoodie"), ("Iceberg", "metadata")):
            if file.system.isdir(path := f"{folder}/{log}") and (
                kind != "Iceberg" or any(".metadata.json" in name for name in file.system.ls(path, detail=False))
            ):
                return kind
    return None
