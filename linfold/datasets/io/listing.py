"""Finds the files that paths, folders, globs and URLs stand for, as a shell would."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Any, Protocol
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from linfold.credentials import conceal, secrets_in
from linfold.datasets.io.files import File, explained, info_of, is_hidden, is_web, version_of
from linfold.datasets.io.lakes import DELTA_LOG, refuse_lake_tables
from linfold.errors import ChangedError, InputError

Info = dict[str, Any]
"""fsspec's description of a file or folder."""

INCOMPLETE = "_INCOMPLETE"
"""Marks a folder of predictions while it holds parts of two results."""

_MAGIC = re.compile(r"[*?[]")
_ZARR_MARKERS = {"zarr.json", ".zarray", ".zgroup"}


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def location(self) -> str: ...


def find_files(patterns: Sequence[str]) -> list[File]:
    """Each file once, in the order of the patterns and then of the names."""
    return find_files_and_links(patterns)[0]


def find_files_and_links(patterns: Sequence[str]) -> tuple[list[File], list[File]]:
    """The files, and the links that were left out because they lead to one of them again."""
    found = (file for pattern in patterns for file in sorted(_expand(pattern), key=by_name))
    files = list({(file.system, file.path): file for file in found}.values())
    refuse_lake_tables(files)
    targets = {file: os.path.realpath(file.path) for file in files if file.is_local}
    # Of a file and a link such as `latest`, the file has the lasting name.
    chosen = {target: file for file, target in reversed(targets.items())}
    chosen |= {target: file for file, target in targets.items() if target == file.path}
    links = dict.fromkeys(file for file, target in targets.items() if chosen[target] is not file)
    return [file for file in files if file not in links], list(links)


def find_delta_table(location: str) -> File | None:
    """The folder, if it is that of a Delta Lake table."""
    shown, secrets = conceal(location).rstrip("/"), tuple(secrets_in(location))
    with explained(shown, secrets, "://" in location), suppress(PermissionError, FileNotFoundError):
        system, path = connect(location)
        system.invalidate_cache()
        if not is_web(path) and system.isdir(f"{path.rstrip('/')}/{DELTA_LOG}"):
            return File(PurePosixPath(path).name, shown, 0, "", system, path.rstrip("/"), secrets, is_folder=True)
    return None


def by_name(file: Named) -> tuple[str, str, str]:
    """Numbers count by value, so that part.2 comes before part.10, as it did for Dask when it wrote them."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name), file.name, file.location


def _expand(pattern: str) -> list[File]:
    shown, secrets = conceal(pattern), tuple(secrets_in(pattern))
    with explained(shown, secrets, "://" in pattern):
        system, path = connect(pattern)
        system.invalidate_cache()
        root, wildcards = _literal_start(system, path)
        top = {"name": root, "type": "directory"} if wildcards else info_of(system, root)
        # Masking changes only what comes before the path, so the wildcards are its last parts here too.
        start = shown.rstrip("/").split("/")[: -len(wildcards)] if wildcards else [shown.rstrip("/")]
        files = []
        for info in _matches(system, top, wildcards, ()):
            inside = info["name"].removeprefix(root).strip("/")
            location, is_folder = "/".join([*start, inside]) if inside else shown, info["type"] == "directory"
            version = version_of(system, info)
            files.append(
                File(_name(info["name"], inside), location, *version, system, info["name"], secrets, is_folder)
            )
    if not files:
        raise InputError(f"There are no data files at {shown}. Check the path.")
    return files


def connect(url: str) -> tuple[Any, str]:
    options = {}
    if signed := re.fullmatch(r"(s3a?://)([^/:@]+):(.*)@([^@]*)", url):  # s3fs takes these only as options
        url, options = signed[1] + signed[4], {"key": unquote(signed[2]), "secret": unquote(signed[3])}
    try:
        return fsspec.core.url_to_fs(url, **options) if "://" in url else (LocalFileSystem(), _absolute(url))
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {conceal(url)}: {error}") from None


def _absolute(path: str) -> str:
    """`link/..` is the folder above the link's target."""
    above, up, rest = (path := os.path.expanduser(path)).rpartition("/../")
    return os.path.abspath(os.path.join(os.path.realpath(above + up), rest) if up and os.path.isdir(above) else path)


def _literal_start(system: Any, path: str) -> tuple[str, list[str]]:
    """The part before the first wildcard, and the parts from there on. A name that exists is no wildcard."""
    parts = path.rstrip("/").split("/")
    for index, part in enumerate(() if is_web(path) else parts):
        if _MAGIC.search(part) and not system.exists("/".join(parts[: index + 1])):
            return "/".join(parts[:index]) or "/", parts[index:]
    return path, []


def _matches(system: Any, info: Info, wildcards: Sequence[str], above: tuple[str, ...]) -> Iterator[Info]:
    """The files and Zarr arrays that match below a folder, to any depth once the wildcards are used up."""
    if info["type"] != "directory":
        yield from () if set(wildcards) - {"**"} else [info]
        return
    folder = os.path.realpath(info["name"]) if isinstance(system, LocalFileSystem) else info["name"]
    if folder in above:  # a link back up
        return
    entries = _entries(system, info["name"])
    if INCOMPLETE in entries:
        raise ChangedError(f"The predictions in {info['name']} are being replaced. Wait, or write them again.")
    if not wildcards and not _ZARR_MARKERS.isdisjoint(entries):
        yield info
        return
    first, *rest = wildcards or ["*"]
    if first == "**":
        yield from _matches(system, info, rest, above)
        if not rest:
            return
    for name, entry in entries.items():
        # A marker such as _SUCCESS is data only where the pattern asks for its kind, as *.csv does for _old.csv.
        is_asked = first[0] == name[0] or (name[0] == "_" and "." in first[:-1] and not rest)
        if fnmatchcase(name, first.replace("[^", "[!")) and (is_asked or not is_hidden(name)):
            path = f"{info['name'].rstrip('/')}/{name}"
            if not (first == "**" or rest) or (entry["type"] == "directory" if entry else os.path.isdir(path)):
                inner = wildcards if first == "**" else rest
                yield from _matches(system, entry or system.info(path), inner, (*above, folder))


def _entries(system: Any, folder: str) -> dict[str, Info | None]:
    """By name. A local listing would describe links, and not what they lead to."""
    if isinstance(system, LocalFileSystem):
        return dict.fromkeys(os.listdir(folder))
    entries = (entry for entry in system.ls(folder, detail=True) if entry["name"] != folder)
    return {entry["name"].rpartition("/")[2]: entry for entry in entries if not entry["name"].endswith("/")}


def _name(path: str, inside: str) -> str:
    """The path below the root, and any Hive folders above it, which are part of the data."""
    inside = inside or PurePosixPath(path.partition("?")[0] if "://" in path else path).name
    above = path.rpartition(inside)[0].rstrip("/").split("/")
    return "/".join([*reversed([*takewhile(lambda folder: "=" in folder, reversed(above))]), inside])
