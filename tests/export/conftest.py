"""Real engines, each of which runs an exported model on a frame."""

import os
import shutil
import signal
import sqlite3
import subprocess
import tempfile
from contextlib import closing, suppress

import duckdb
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import psycopg2
import pyarrow as pa
import pytest
from psycopg2.extras import execute_values

from tests.operations.support import free_ports, program, wait_until


@pytest.fixture(scope="session")
def postgres_connection():
    initdb, postgres = (program(name, "postgresql") for name in ("initdb", "postgres"))
    owner, [port] = "nobody" if os.geteuid() == 0 else None, free_ports(1)  # it refuses to be root
    with tempfile.TemporaryDirectory() as folder:
        if owner:
            shutil.chown(folder, owner)
        quietly = {"user": owner, "cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run([initdb, "data", "-U", "linfold", "-E", "UTF8", "--no-sync"], check=True, **quietly)
        settings = ["-h", "127.0.0.1", "-p", str(port), "-k", "", "-F", "-c", "timezone=Asia/Kolkata"]

        def connected():
            with suppress(psycopg2.OperationalError):
                return psycopg2.connect(f"postgresql://linfold@127.0.0.1:{port}/postgres")

        with subprocess.Popen([postgres, "-D", "data", *settings], **quietly) as server:
            try:
                with closing(wait_until(connected)) as connection:
                    yield connection
            finally:
                server.send_signal(signal.SIGQUIT)


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


def in_duckdb(path, rows):
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as connection:
        connection.execute("SET TimeZone = 'Asia/Kolkata'")
        connection.register("data", rows)
        return connection.sql(path.read_text()).to_arrow_table().to_pandas()


def in_sqlite(path, rows):
    columns = [
        [cell and str(cell) for cell in c.to_pylist()] if pa.types.is_temporal(c.type) else c.to_pylist() for c in rows
    ]
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"CREATE TABLE data ({', '.join(map(quoted, rows.column_names))})")
        connection.executemany(f"INSERT INTO data VALUES ({', '.join('?' * len(columns))})", zip(*columns, strict=True))
        return pd.read_sql(path.read_text(), connection)


POSTGRES_TYPES = {
    "double": "float8",
    "float": "real",
    "int64": "bigint",
    "bool": "boolean",
    "date32[day]": "date",
    "timestamp[us]": "timestamp",
    "timestamp[us, tz=UTC]": "timestamptz",
    "time64[us]": "time",
}


def in_postgres(connection, path, rows):
    columns = (f"{quoted(field.name)} {POSTGRES_TYPES.get(str(field.type), 'text')}" for field in rows.schema)
    try:
        with connection.cursor() as cursor:
            cursor.execute(f"CREATE TABLE data ({', '.join(columns)})")
            execute_values(cursor, "INSERT INTO data VALUES %s", [tuple(row.values()) for row in rows.to_pylist()])
            cursor.execute(path.read_text())
            return pd.DataFrame(cursor.fetchall(), columns=[column.name for column in cursor.description])
    finally:
        connection.rollback()


def in_onnxruntime(path, rows):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    feed = {
        given.name: np.array(["" if cell is None else str(cell) for cell in rows[given.name].to_pylist()], object)
        if given.type == "tensor(string)"
        else rows[given.name].cast(pa.float64()).to_numpy()
        for given in session.get_inputs()
    }
    return pd.DataFrame(dict(zip((out.name for out in session.get_outputs()), session.run(None, feed), strict=True)))


@pytest.fixture(params=["duckdb", "postgres", "sqlite", "onnx"])
def engine(request):
    return request.param


@pytest.fixture
def exported(engine, request, tmp_path):
    """Exports a loaded model, and gives what the engine makes of some rows."""

    def run(model, rows, **options):
        rows = pa.table(rows)
        if engine == "onnx":
            model.export(path := tmp_path / "model.onnx")
            return in_onnxruntime(path, rows)
        model.export(path := tmp_path / "model.sql", engine, **options)
        if engine == "postgres":
            return in_postgres(request.getfixturevalue("postgres_connection"), path, rows)
        return {"duckdb": in_duckdb, "sqlite": in_sqlite}[engine](path, rows)

    return run
