import pytest

from linfold.datasets.io import source, table


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a file, and gives its path."""

    def write(content, name="data.csv", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write


@pytest.fixture
def cut_into(monkeypatch):
    """Makes small data behave like large: partitions of so many bytes, and batches of a few rows."""

    def cut_into(size, rows=7):
        monkeypatch.setattr(table, "partition_bytes", lambda total: size)
        monkeypatch.setattr(source, "MOST_BATCH_ROWS", rows)

    return cut_into


@pytest.fixture
def bucket(monkeypatch):
    import fsspec
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    system = fsspec.filesystem("s3", key="someone", secret="s3cr/et")
    system.mkdir("loans")
    yield system
    system.rm("loans", recursive=True)  # moto keeps its buckets in the process
    server.stop()
