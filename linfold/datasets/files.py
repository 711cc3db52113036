"""Finds the files that paths, folders, globs and URLs stand for, and opens them unchanged or not at all."""

from __future__ import annotations

import bz2
import gzip
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from itertools import takewhile
from pathlib import PurePosixPath
from typing import IO, Any, Protocol
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from linfold.credentials import MASK, conceal, secrets_in
from linfold.errors import ChangedError, InputError, LinfoldError, UnavailableError

READ_AHEAD = 1 << 14
"""Readers ask a server for the ranges that they need, to each of which s3fs would add 50 MB."""
STREAM_READ_AHEAD = 8 << 20
"""Decompressors ask for a few kilobytes at a time."""

_ZARR_MARKERS = ("zarr.json", ".zarray", ".zgroup")
_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


def _only_member(raw: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(raw)
    members = [name for name in archive.namelist() if not name.endswith("/") and not _is_hidden(name)]
    if len(members) != 1:
        raise zipfile.BadZipFile(f"the archive holds {len(members)} files, not one")
    return archive.open(members[0])


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
    ".zst": partial(pa.CompressedInputStream, compression="zstd"),
    ".lz4": partial(pa.CompressedInputStream, compression="lz4"),
}


@dataclass(frozen=True)
class File:
    """One version of a file, or of a Zarr folder."""

    name: str
    """The path within the folder or glob that found it. It identifies rows, wherever the folder is."""
    location: str
    """For messages: the whole path, without credentials."""
    size: int
    stamp: str
    """The ETag or time of last change."""
    system: Any = field(repr=False)
    path: str = field(repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)
    is_folder: bool = False

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, LocalFileSystem)

    @property
    def is_web(self) -> bool:
        """Many web servers send a file only from its start."""
        return self.path.startswith(("http://", "https://"))

    @property
    def is_compressed(self) -> bool:
        return _suffix(self.name) in _DECOMPRESSORS

    @property
    def keys(self) -> dict[str, str]:
        """The columns that Hive-style folders such as `day=2026-01-01/` stand for."""
        pairs = (folder.split("=", 1) for folder in self.name.split("/")[:-1] if "=" in folder)
        return {unquote(k): "" if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs}

    @contextmanager
    def open(self, in_order: bool = False) -> Iterator[Any]:
        """The decompressed bytes, to be read at any offset or only `in_order`. Failures are put down to the file."""
        ahead = 0 if in_order and self.is_web else STREAM_READ_AHEAD if self.is_compressed else READ_AHEAD
        remote = partial(self.system.open, mode="rb", block_size=ahead)
        with self.explained():
            self.check_unchanged()
            try:
                # Arrow reads its own files without the interpreter lock.
                with (pa.OSFile if self.is_local else remote)(self.path) as raw:
                    yield _DECOMPRESSORS[_suffix(self.name)](raw) if self.is_compressed else raw
            except Exception:
                self.check_unchanged()  # the likelier cause of any failure
                raise
            self.check_unchanged()

    def explained(self) -> AbstractContextManager[None]:
        return _explained(self.location, self.secrets, not self.is_local)

    def start(self, size: int) -> bytes:
        with self.open(in_order=True) as raw:
            return bytes(raw.read(size))

    def check_unchanged(self) -> None:
        self.system.invalidate_cache(self.path)
        try:
            version = _version(self.system, self.system.info(self.path))
        except FileNotFoundError:
            raise ChangedError(
                f"{self.location} is gone, or this machine cannot see it. Keep the data in place during a "
                "run, where every worker can read it."
            ) from None
        if version != (self.size, self.stamp):
            raise ChangedError(f"{self.location} changed during the run. Run again once it is fully written.")


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def location(self) -> str: ...


def find_files(patterns: Sequence[str]) -> list[File]:
    """Each file once, in the order of the patterns and then of the names."""
    files = (file for pattern in patterns for file in sorted(_expand(pattern), key=by_name))
    return list({(file.system, file.path): file for file in files}.values())


def by_name(file: Named) -> tuple[str, str, str]:
    """Numbers count by value, so that part.2 comes before part.10, as it did for Dask when it wrote them."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name), file.name, file.location


def _expand(pattern: str) -> list[File]:
    shown, secrets = conceal(pattern), tuple(secrets_in(pattern))
    with _explained(shown, secrets, "://" in pattern):
        system, path = _connect(pattern)
        system.invalidate_cache()
        if system.exists(path):
            root, matches = path, [system.info(path)]
        elif magic := re.search(r"[*?[]", path):
            root, matches = path[: magic.start()].rpartition("/")[0], system.glob(path, detail=True).values()
        else:
            raise FileNotFoundError
        found = [info for match in matches for info in _contents(system, match)]
        files = []
        for info in found:
            inside = info["name"].removeprefix(root).strip("/")
            if "_delta_log/" in inside:
                raise InputError(
                    f"{shown} is a Delta Lake table, whose folder keeps deleted rows. Export it as Parquet."
                )
            if not _is_hidden(inside):
                location = shown if not inside else f"{shown.rstrip('/')}/{inside}"
                if root != path:
                    location = re.split(r"[^/]*[*?[]", shown.replace(MASK, "\0"))[0].replace("\0", MASK) + inside
                name, is_folder = _name(info["name"], inside), info["type"] == "directory"
                size, stamp = _version(system, info)
                files.append(File(name, location, size, stamp, system, info["name"], secrets, is_folder))
    if not files:
        raise InputError(f"There are no data files at {shown}. Check the path.")
    return files


def _connect(url: str) -> tuple[Any, str]:
    options = {}
    if signed := re.fullmatch(r"(s3a?://)([^/:@]+):(.*)@([^@]*)", url):  # s3fs takes these only as options
        url, options = signed[1] + signed[4], {"key": unquote(signed[2]), "secret": unquote(signed[3])}
    try:
        return fsspec.core.url_to_fs(url, **options) if "://" in url else _local(url)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {conceal(url)}: {error}") from None


def _local(path: str) -> tuple[Any, str]:
    return LocalFileSystem(), os.path.abspath(os.path.expanduser(path))


def _contents(system: Any, info: dict[str, Any]) -> list[dict[str, Any]]:
    """The file itself, or the files and Zarr arrays within a folder."""
    if info["type"] != "directory" or any(system.exists(f"{info['name']}/{m}") for m in _ZARR_MARKERS):
        return [info]
    entries = (entry for entry in system.ls(info["name"], detail=True) if entry["name"] != info["name"])
    entries = (entry for entry in entries if not entry["name"].endswith("/"))
    return [inner for entry in entries for inner in _contents(system, entry)]


def _name(path: str, inside: str) -> str:
    """The path below the root, and any Hive folders above it, which are part of the data."""
    inside = inside or PurePosixPath(path.partition("?")[0] if "://" in path else path).name
    above = path.rpartition(inside)[0].rstrip("/").split("/")
    return "/".join([*reversed([*takewhile(lambda folder: "=" in folder, reversed(above))]), inside])


def _version(system: Any, info: dict[str, Any]) -> tuple[int, str]:
    if info["type"] == "directory":
        chunks = [_version(system, i) for _, i in sorted(system.find(info["name"], detail=True).items())]
        return sum(size for size, _ in chunks), sha256(repr(chunks).encode()).hexdigest()
    stamps = (info.get(key) for key in ("ETag", "etag", "mtime", "LastModified", "Last-Modified", "created"))
    return int(info["size"] or 0), str(next(filter(None, stamps), ""))


def _is_hidden(path: str) -> bool:
    """Markers such as _SUCCESS, dot files and a spreadsheet's lock files."""
    return any(part.startswith((".", "~$")) or re.fullmatch("_[^=]*", part) for part in path.split("/"))


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


@contextmanager
def _explained(location: str, secrets: Sequence[str], is_remote: bool) -> Iterator[None]:
    """Bad files become input errors. Faults of a disk or a server may be retried. Neither shows credentials."""
    try:
        yield
    except (LinfoldError, MemoryError):
        raise
    except FileNotFoundError:
        raise InputError(f"There is no file at {location}. Check the path.") from None
    except PermissionError:
        raise InputError(f"Access to {location} is denied. Check the permissions or credentials.") from None
    except Exception as error:
        reason = conceal(" ".join(str(error).split()))
        for secret in secrets:
            reason = reason.replace(secret, MASK)
        # Arrow and bz2 report damage as a bare OSError, where the system's own have a number.
        if isinstance(error, _DAMAGE) or (type(error) is OSError and error.errno is None):
            raise InputError(
                f"{location} is cut short or damaged ({reason.rstrip('.')}). Copy or write it again."
            ) from None
        if is_remote or isinstance(error, OSError):
            raise UnavailableError(f"Cannot read {location}: {reason}") from None
        raise
