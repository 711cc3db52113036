"""The stored folders as `stored://1/...`, with addresses and stamps that are the same in every checkout."""

from pathlib import Path

import fsspec

HERE = Path(__file__).parent


class Archive(fsspec.AbstractFileSystem):
    protocol = "stored"

    def ls(self, path, detail=True, **_):
        entries = [self.info(entry.relative_to(HERE).as_posix()) for entry in sorted((HERE / path).iterdir())]
        return entries if detail else [entry["name"] for entry in entries]

    def info(self, path, **_):
        local = HERE / (name := self._strip_protocol(path))
        kind = "directory" if local.is_dir() else "file"
        return {"name": name, "size": local.stat().st_size, "type": kind, "ETag": "1"}

    def _open(self, path, mode="rb", **_):
        return (HERE / path).open(mode)


fsspec.register_implementation("stored", Archive, clobber=True)
