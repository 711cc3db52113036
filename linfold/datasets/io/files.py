"""Opens a file, here or on a server, unchanged or not at all, and puts its failures down to their true cause."""

import bz2
import gzip
import io
import lzma
import os
import re
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from linfold.credentials import masked
from linfold.errors import ChangedError, InputError, LinfoldError, UnavailableError

NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
REQUEST_THREADS = 16
RETRY_SECONDS = (0.25, 1.0, 2.0)
READ_AHEAD = 1 << 14
"""Readers ask a server for the ranges that they need, to each of which s3fs would add 50 MB."""
STREAM_READ_AHEAD = 8 << 20
"""Decompressors ask for a few kilobytes at a time."""

_DAMAGE = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


def _only_member(raw: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(raw)
    members = [name for name in archive.namelist() if not name.endswith("/") and not is_hidden(name)]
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
        return is_web(self.path)

    @property
    def is_compressed(self) -> bool:
        return _suffix(self.name) in _DECOMPRESSORS

    @property
    def keys(self) -> dict[str, str]:
        """The columns that Hive-style folders such as `day=2026-01-01/` stand for."""
        pairs = (folder.split("=", 1) for folder in self.name.split("/")[:-1] if "=" in folder)
        return {unquote(k): "" if v == NULL_KEY else unquote(v) for k, v in pairs}

    @contextmanager
    def open(self, in_order: bool = False) -> Iterator[Any]:
        """The decompressed bytes, to be read at any offset or only `in_order`. Failures are put down to the file."""
        with self.explained():
            self.check_unchanged()
            try:
                with self._raw(in_order) as raw:
                    yield _DECOMPRESSORS[_suffix(self.name)](raw) if self.is_compressed else raw
            except Exception:
                self.check_unchanged()  # the likelier cause of any failure
                raise
            self.check_unchanged()

    def _raw(self, in_order: bool) -> Any:
        if self.is_local:
            return pa.OSFile(os.fsencode(self.path))  # Arrow reads its own files without the interpreter lock
        ahead = 0 if in_order and self.is_web else STREAM_READ_AHEAD if self.is_compressed else READ_AHEAD
        remote = partial(self.system.open, self.path, mode="rb", block_size=ahead)
        if not self.is_web:
            return remote()
        return _asked(remote) if ahead else io.BufferedReader(_asked(remote))  # a stream gives a packet at a time

    def explained(self) -> AbstractContextManager[None]:
        return explained(self.location, self.secrets, not self.is_local)

    def start(self, size: int) -> bytes:
        with self.open(in_order=True) as raw:
            return bytes(raw.read(size))

    def check_unchanged(self) -> None:
        self.system.invalidate_cache(self.path)
        try:
            version = version_of(self.system, info_of(self.system, self.path))
        except FileNotFoundError:
            raise ChangedError(
                f"{self.location} is gone, or this machine cannot see it. Keep the data in place during a "
                "run, where every worker can read it."
            ) from None
        if version != (self.size, self.stamp):
            raise ChangedError(f"{self.location} changed during the run. Run again once it is fully written.")


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def info_of(system: Any, path: str) -> dict[str, Any]:
    return _asked(partial(system.info, path)) if is_web(path) else system.info(path)  # type: ignore[no-any-return]


def _asked[T](request: Callable[[], T], tries: int = 0) -> T:
    """A web server's answer, asking again while its failure may pass. fsspec calls every failure a missing file."""
    try:
        return request()
    except Exception as error:
        cause = error.__cause__ or error if isinstance(error, FileNotFoundError) else error
        status = getattr(cause, "status", None)
        if status in (404, 410) or isinstance(cause, FileNotFoundError):
            raise FileNotFoundError from None
        answer = f"the server answered {status} {getattr(cause, 'message', '')}" if status else str(cause)
        if status and status < 500 and status not in (408, 425, 429):
            raise PermissionError(answer) from None
        if tries == len(RETRY_SECONDS):
            raise ConnectionError(answer or type(cause).__name__) from None
    time.sleep(RETRY_SECONDS[tries])
    return _asked(request, tries + 1)


def version_of(system: Any, info: dict[str, Any]) -> tuple[int, str]:
    if info["type"] == "directory":
        chunks = [version_of(system, i) for _, i in sorted(system.find(info["name"], detail=True).items())]
        return sum(size for size, _ in chunks), sha256(repr(chunks).encode()).hexdigest()
    stamps = (info.get(key) for key in ("ETag", "etag", "mtime", "LastModified", "Last-Modified", "created"))
    return int(info["size"] or 0), str(next(filter(None, stamps), ""))


def is_hidden(path: str) -> bool:
    """Markers such as _SUCCESS, dot files and a spreadsheet's lock files."""
    return any(part.startswith((".", "~$")) or re.fullmatch("_[^=]*", part) for part in path.split("/"))


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


@contextmanager
def explained(location: str, secrets: Sequence[str], is_remote: bool) -> Iterator[None]:
    """Bad files become input errors. Faults of a disk or a server may be retried. Neither shows credentials."""
    try:
        yield
    except LinfoldError, MemoryError:
        raise
    except Exception as error:
        reason = masked(str(error), secrets)
        # Within a folder or glob, the file or folder that is at fault.
        place = location if is_remote else getattr(error, "filename", None) or location
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            place = place if os.path.islink(place) else location
            fault = f"The link {place} leads nowhere" if os.path.islink(place) else f"There is no file at {place}"
            raise InputError(f"{fault}. Check the path.") from None
        if isinstance(error, PermissionError):
            raise InputError(
                f"Access to {place} is denied{f' ({reason})' * is_remote}. Check the permissions or credentials."
            ) from None
        # Arrow and bz2 report damage as a bare OSError, where the system's own have a number.
        if isinstance(error, _DAMAGE) or (type(error) is OSError and error.errno is None):
            raise InputError(
                f"{location} is cut short or damaged ({reason.rstrip('.')!r}). Copy or write it again."
            ) from None
        if is_remote or isinstance(error, OSError):
            raise UnavailableError(f"Cannot read {location}: {reason}") from None
        raise
