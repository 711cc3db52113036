"""The rows that are read are those of the source: none lost, none invented, and each with its own label."""

import io
import os
import tempfile
import time
import tracemalloc
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import fsspec
import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy.sparse import csr_array

import linfold
from linfold import InputError
from linfold.datasets.io import files
from linfold.datasets.io.listing import find_files
from linfold.datasets.io.table import open_for
from linfold.datasets.predictions import predict_frame, write_predictions
from linfold.errors import UnavailableError
from tests.datasets.support import assert_same_rows, load, people

PEOPLE = people()
CLEAN = PEOPLE.to_csv(index=False)


def with_stray_quotes(delimiter, first, last):
    notes = ["ok"] * 40
    notes[first], notes[last] = '"as said', 'size 5"'
    return "".join(
        delimiter.join(map(str, row)) + "\n"
        for row in [("x", "note", "y"), *zip(range(40), notes, range(40), strict=True)]
    )


@pytest.mark.parametrize("size", [60, 10**6])
@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize(("first", "last"), [(5, 30), (0, 1), (20, 39)])
def test_two_stray_quotes_swallow_no_rows(write, cut_into, size, delimiter, first, last):
    cut_into(size)
    path = write(with_stray_quotes(delimiter, first, last))
    with pytest.raises(
        InputError, match=rf"line {first + 2}: a quote makes one field of {last - first + 1} lines.*none"
    ):
        load(path)
    assert load(path, quote='"').dataset.counts["read"] == 40 - (last - first)
    loaded = load(path, quote="none")
    assert (loaded.frame.x.tolist(), loaded.frame.note[first]) == (list(range(40)), '"as said')
    model = loaded.model()
    assert len(predict_frame(model, open_for(model.encoder, path))) == 40


def test_fields_of_several_lines_are_no_stray_quotes(write):
    frame = pd.DataFrame({"address": ["1 High St, Flat 2\nLeeds, UK", "Rue A, 3\nLyon, FR"] * 3, "y": range(6)})
    assert_same_rows(load(write(frame.to_csv(index=False))), frame)
    assert load(write("c,y\n'a,b',1\nc,2\n"), quote="'").frame.c.tolist() == ["a,b", "c"]


@pytest.mark.parametrize("size", [150, 10**6])
@pytest.mark.parametrize(
    "save",
    [
        lambda frame: frame.to_csv(index=False).encode(),
        lambda frame: frame.to_csv(index=False, quoting=1).encode("utf-8-sig"),
        lambda frame: frame.to_csv(index=False).encode("utf-16"),
        lambda frame: frame.to_csv().encode(),
        lambda frame: frame.to_csv(sep=" ", index_label=False, quoting=2).encode(),
    ],
    ids=["plain", "marked and quoted", "utf-16", "index", "row names"],
)
def test_the_headers_of_joined_files_are_skipped(write, tmp_path, cut_into, size, save):
    cut_into(size)
    path = write(b"".join(save(PEOPLE[start : start + 20]) for start in (0, 20, 40)))
    loaded = load(path)
    assert_same_rows(loaded, PEOPLE)
    assert "Skipped 2 repeats of the header" in loaded.notes
    written = write_predictions(model := loaded.model(), open_for(model.encoder, path), tmp_path / "out.csv")
    assert (written.rows, written.notes) == (60, ("Skipped 2 repeats of the header.",))


def test_joined_files_with_other_columns_are_refused(write):
    frame = PEOPLE[["city", "y"]].assign(kind="city")
    assert_same_rows(load(write(frame[["kind", "city", "y"]].to_csv(index=False))), frame)
    with pytest.raises(InputError, match="a second header"):
        load(write(frame.to_csv(index=False) + frame.iloc[:, ::-1].to_csv(index=False)))


@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
@pytest.mark.parametrize("rows", [1, 60])
def test_the_row_names_of_r(write, delimiter, rows):
    text = PEOPLE[:rows].rename(str).to_csv(sep=delimiter, index_label=False, quoting=2)
    assert_same_rows(load(write(text)), PEOPLE[:rows])


def test_a_header_that_lacks_a_name_is_no_sign_of_row_names(write):
    with pytest.raises(InputError):
        load(write(CLEAN.replace("age,", "", 1)))
    with pytest.raises(InputError, match="4 fields, not 3"):
        load(write("id,x,y\n1,0.5,2,a\n2,1.5,3,b\n3,2.5,5,c\n"))


def test_records_may_hold_the_names_of_columns(write):
    baskets = load(write("bread,milk\nbread,none\nnone,milk\nbread,milk\nnone,none\n"), "milk")
    assert baskets.dataset.counts["read"] == 4
    header, rows = "male,smoker,y\n", "female,no,1\n" * 150 + "male,smoker,2\nmale,smoker,3\n"
    assert load(write(header + rows + header + rows)).dataset.counts["read"] == 304


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


CELLS = [list(PEOPLE), *PEOPLE.values.tolist()]


def test_a_workbook_is_read_from_the_sheet_that_names_the_target(tmp_path):
    notes, titled = [["column", "meaning"], ["age", "years"], ["y", "outcome"]], [["Export"], [], *CELLS]
    path = workbook(tmp_path / "book.xlsx", Notes=notes, Empty=[], Data=[[None, *row] for row in titled])
    loaded = load(path)
    assert_same_rows(loaded, PEOPLE)
    model = loaded.model()
    assert len(predict_frame(model, open_for(model.encoder, path))) == 60

    path = workbook(tmp_path / "two.xlsx", January=CELLS[:31], February=[CELLS[0], *CELLS[31:]])
    with pytest.raises(InputError, match=r"'January', 'February'.*sheet="):
        load(path)
    assert_same_rows(load(path, sheet="January"), PEOPLE[:30])


def test_the_cells_of_a_workbook(tmp_path):
    rows = [["x", "text", "zip", "y"], [1.234, "1.234,5", "007", True], [2e-7, "2,5", "010", False]]
    frame = load(workbook(tmp_path / "a.xlsx", Data=rows), categorical="zip").frame
    assert frame.values.tolist() == [[1.234, 1234.5, "7", True], [2e-7, 2.5, "10", False]]
    with pytest.raises(InputError, match="row 61, column 'income': '#DIV/0!'"):
        load(workbook(tmp_path / "b.xlsx", Data=[*CELLS, ["#DIV/0!", 1, "Paris", "no"]]))


def test_a_workbook_is_read_as_the_models_text_was(tmp_path, write):
    model = load(write("km;rate;y\n1.500,5;10%;1500,5\n12.000;20%;12000\n30.000;15%;30000\n9;1%;9\n")).model()

    def predicted(*row):
        return predict_frame(model, open_for(model.encoder, workbook(tmp_path / "a.xlsx", Data=[["km", "rate"], row])))

    assert predicted("12.500", "37%").prediction[0] == pytest.approx(12_500)
    assert predicted(12.125, "37%").prediction[0] == pytest.approx(12.125)
    with pytest.raises(InputError, match="a percentage or its hundredth"):
        predicted(1, 0.37)


@pytest.fixture
def put(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def put(*paths):
        for path in paths:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            PEOPLE.to_parquet(path)

    return put


def found(pattern):
    return [os.path.relpath(file.path) for file in find_files([pattern])]


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/hoodie.properties", "metadata/v1.metadata.json"])
@pytest.mark.parametrize(
    "pattern", ["t", ".", "t/data", "t/data/day=1", "t/*/*/*.parquet", "**/*.parquet", "t/data/day=1/a.parquet", "link"]
)
def test_the_files_of_a_lakehouse_table_are_refused(put, write, log, pattern):
    put("t/data/day=1/a.parquet")
    os.symlink("t/data/day=1", "link")
    assert load(pattern).dataset.counts["read"] == 60
    write("{}", f"t/{log}")
    with pytest.raises(InputError, match=r"(Delta Lake|Hudi|Iceberg) table 't'.*deleted|log of the Delta Lake table t"):
        load(pattern)


def test_globs_and_folders_follow_links(put):
    put("lake/2026/a.parquet", "cold/2025/a.parquet", "lake/2026/_old.parquet", "lake/_temporary/a.parquet")
    os.symlink("../cold/2025", "lake/2025")
    os.symlink("..", "lake/2026/up")
    both = ["lake/2025/a.parquet", "lake/2026/a.parquet"]
    assert found("lake") == found("lake/*/a.parquet") == found("lake/**/a.parquet") == found("lake/**") == both
    assert sorted(found("lake/*/*.parquet")) == sorted([*both, "lake/2026/_old.parquet"])
    assert found("lake/202[^5]/a.parquet") == found("lake/202[!5]/a.parquet") == both[1:]
    assert found("lake/2025/../2025") == ["cold/2025/a.parquet"]

    os.mkdir("links")
    os.symlink("../cold/2025/a.parquet", "links/a.parquet")
    os.utime("cold/2025/a.parquet", (1, 1))
    assert_same_rows(load("links"), PEOPLE)
    os.symlink("gone.parquet", "links/b.parquet")
    with pytest.raises(InputError, match=r"links/b\.parquet leads nowhere"):
        load("links/*.parquet")


def test_a_file_is_read_once_whatever_links_to_it(put):
    put("lake/2026/a.parquet")
    os.symlink("2026", "lake/00-latest")
    assert found("lake") == ["lake/2026/a.parquet"]
    assert "Left out 1 link" in load("lake").notes


def test_brackets_in_a_folder_that_exists_are_no_wildcard(put, monkeypatch):
    put("run[1]/a.parquet", "run1/b.parquet", "run2/c.parquet")
    assert found("run[12]/*.parquet") == ["run1/b.parquet", "run2/c.parquet"]
    monkeypatch.chdir("run[1]")
    assert found("*.parquet") == found(os.path.abspath("*.parquet")) == ["a.parquet"]


@pytest.mark.parametrize("pattern", ["lake", "lake/*/*.parquet", "lake/**/a.parquet", "lake/*/a.parquet"])
def test_an_unreadable_folder_is_an_error(pattern):
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o755)
        for year, mode in (("2025", 0), ("2026", 0o755)):
            os.makedirs(f"{top}/lake/{year}")
            PEOPLE.to_parquet(f"{top}/lake/{year}/a.parquet")
            os.chmod(f"{top}/lake/{year}", mode)
        user = os.geteuid()
        os.seteuid(user or 65534)  # root reads anything
        try:
            with pytest.raises(InputError, match=r"lake/2025 is denied"):
                find_files([f"{top}/{pattern}"])
        finally:
            os.seteuid(user)


def test_a_further_column_is_left_out(tmp_path):
    for day, frame in enumerate([PEOPLE[:20], PEOPLE[20:40].assign(bonus=1), PEOPLE[40:].assign(bonus=2)]):
        frame.to_parquet(tmp_path / f"{day}.parquet")
    loaded = load(tmp_path)
    assert_same_rows(loaded, PEOPLE)
    assert "Left out 'bonus': absent from some files" in loaded.notes
    with pytest.raises(InputError, match=r"0\.parquet has no column 'bonus'"):
        load(tmp_path, features=["age", "bonus"])


@pytest.fixture
def web(monkeypatch):
    """Serves `web.body` in two packets, after the `web.failures`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if server.failures:
                return self.send_error(server.failures.pop())
            self.send_response(200)
            self.send_header("Content-Length", str(len(server.body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(server.body[: server.packet])
                time.sleep(0.02)
                self.wfile.write(server.body[server.packet :])
            return None

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    monkeypatch.setattr(files, "RETRY_SECONDS", (0.01,) * 3)
    monkeypatch.setitem(fsspec.config.conf, "http", {"retry_wait": 0.001})
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.packet, server.failures, server.handle_error = CLEAN.encode(), 10, [], lambda *_: None
        server.url = f"http://127.0.0.1:{server.server_port}/a.csv"
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [
        (503, UnavailableError, "503"),
        (429, UnavailableError, "429"),
        (401, InputError, "denied.*401"),
        (404, InputError, "no file"),
    ],
)
def test_a_web_servers_failure_is_told_truly(web, status, kind, message):
    web.failures = [status] * 99
    with pytest.raises(kind, match=message):
        load(web.url)


def test_a_web_server_is_asked_again(web):
    web.failures = [503] * 3
    assert_same_rows(load(web.url), PEOPLE)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_short_first_packet_changes_no_text(web, encoding):
    web.body = CLEAN.encode(encoding)
    for packet in (1, web.body.index("ç".encode(encoding)[-2:]) + 1):
        web.packet = packet
        assert_same_rows(load(web.url), PEOPLE)
    PEOPLE.to_excel(book := io.BytesIO(), index=False)
    web.body = book.getvalue()
    assert_same_rows(load(web.url), PEOPLE)


def test_memory_follows_the_sparse_columns_in_use(write):
    random = np.random.default_rng(0)
    indices, x = [3, 70_000, 900_000_001], random.integers(1, 9, (50, 3))
    y = x @ [1, -2, 3]
    lines = (f"{label} " + " ".join(map("{}:{}".format, indices, row)) for label, row in zip(y, x, strict=True))
    reading = linfold.read(write("\n".join(lines)))
    linfold.LinearRegression().fit(linfold.read(write("1 1:2\n2 1:3\n", "compile")))
    tracemalloc.start()
    model = linfold.LinearRegression().fit(reading)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6
    assert dict(zip(model.terms_, model.coef_, strict=True)) == pytest.approx({"x2": 1, "x69999": -2, "x900000000": 3})
    assert model.predict(linfold.read(write("0 5:9 70000:1 999999999:9\n", "new"))).compute() == pytest.approx([-2])
    assert model.predict(csr_array(([1.0], [69_999], [0, 1]), (1, 900_000_001))) == pytest.approx([-2])
