"""The file layer, on a disk and behind a web server that fails as it is told to."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import zarr

import distmmf
from distmmf import InputError, TryAgainError
from distmmf.store import redact, retries
from distmmf.store.folder import open_folder
from tests.sources.reading import whole

DATA = np.random.default_rng(0).bytes(50_000)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.server.folder / self.path.lstrip("/")
        fault = server.faults.pop() if server.faults and server.failing in self.path else None
        if fault == "hang up":
            return
        if isinstance(fault, int) or not path.is_file():
            self.send_error(fault if isinstance(fault, int) else 404)
            return
        data, wanted = path.read_bytes(), re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if wanted := server.has_ranges and wanted:
            first, last = wanted.groups()
            data = data[int(first) : int(last) + 1 if last else None] if first else data[-int(last) :]
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0, 0, 0, 0))
    (tmp_path / "data").write_bytes(DATA)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.faults, server.failing, server.has_ranges = tmp_path, [], "", True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("where", ["disk", "web", "web without ranges"])
def test_every_way_of_reading_gives_the_same_bytes(server, tmp_path, where):
    server.has_ranges = where == "web"
    folder = open_folder(tmp_path if where == "disk" else server.url)
    for offset, length in [
        (0, None),
        (0, 0),
        (7, 100),
        (49_990, None),
        (-20, None),
        (-20, 5),
        (-90_000, None),
    ]:
        assert folder.read("data", offset, length) == DATA[offset:][:length]
    with folder.open("data") as file:
        file.read_into(80, target := np.empty(10, np.int64))
        assert target.tobytes() == DATA[80:160]
        with pytest.raises(EOFError):
            file.read_into(len(DATA) - 8, target)
        stream = file.stream(1000)
        stream.seek(-3000, 2)
        assert (stream.read(10), stream.read()) == (DATA[-3000:-2990], DATA[-2990:])
    assert {name: mark.size for name, mark in folder.listing(["data", "absent"]).items()} == {
        "data": len(DATA)
    }


@pytest.mark.parametrize("fault", [429, 503, "hang up", "cut"])
def test_a_passing_fault_is_retried_and_a_lasting_one_asks_to_try_again(server, fault):
    server.faults = [fault] * 3
    assert open_folder(server.url).read("data") == DATA
    server.faults = [fault] * 100
    with pytest.raises(TryAgainError, match="keeps failing"):
        open_folder(server.url).read("data")


def test_a_busy_server_is_not_taken_for_a_missing_file(server):
    server.faults = [503] * 100
    with pytest.raises(TryAgainError):
        open_folder(f"{server.url}/data").exists()
    server.faults = [403] * 100
    with pytest.raises(InputError, match="no access"):
        open_folder(f"{server.url}/data").exists()


@pytest.mark.parametrize(
    ("name", "failing"), [("t.npy", ""), ("t.csv", ""), ("t.zarr", ""), ("t.zarr", "/c/")]
)
def test_an_input_outlasts_passing_faults(server, tmp_path, name, failing):
    values = np.arange(24.0).reshape(6, 4) ** 1.5
    np.save(tmp_path / "t.npy", values)
    np.savetxt(tmp_path / "t.csv", values, delimiter=",")
    zarr.create_array(tmp_path / "t.zarr", data=values, chunks=(3, 4))
    server.faults, server.failing = [503, "hang up", 429], failing
    np.testing.assert_array_equal(whole(distmmf.open_table(f"{server.url}/{name}")), values)
    server.faults = [503] * 1000
    with pytest.raises(TryAgainError):
        whole(distmmf.open_table(f"{server.url}/{name}"))


def test_an_azure_container_is_no_secret():
    url = "abfss://container@account.dfs.core.windows.net/matrix.zarr"
    assert open_folder(url).url == url
    assert redact("abfss://key:secret@account/x https://token@host/x") == "abfss://account/x https://host/x"


def test_two_colons_in_a_local_path_mean_nothing(tmp_path):
    folder, values = tmp_path / "run::1", np.cov(np.random.default_rng(0).random((5, 9)))
    distmmf.convert(values, folder / "m.zarr")
    distmmf.factorize(folder / "m.zarr", folder / "f.zarr", core_size=5).to_zarr(folder / "r.zarr")
    np.testing.assert_allclose(whole(distmmf.open_matrix(folder / "r.zarr")), values)
    model = distmmf.PPCA(2).fit(values)
    np.testing.assert_allclose(model.transform(values, out=folder / "l.zarr"), model.transform(values))
