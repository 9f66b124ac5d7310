"""Every download here names its mirror, which is a server that the test has started."""

import errno
import fcntl
import gzip
import hashlib
import pickle
import runpy
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from singa import datasets
from singa.datasets import cifar, download, mnist, transfer
from singa.errors import ArgumentError, DataError

EXAMPLES = Path(__file__).parents[2] / "examples" / "autograd"
FIRST = "train-images-idx3-ubyte.gz"


class Handler(BaseHTTPRequestHandler):
    """`server.cuts` has the number of bytes after which each of the next responses breaks off."""

    def do_GET(self):
        server = self.server
        server.asked.append(name := self.path.lstrip("/"))
        if name not in server.files:
            return self.send_error(404)
        asked = self.headers.get("Range", "bytes=0-")[6:-1]
        server.starts.append(start := int(asked) if server.has_ranges else 0)
        if not (data := server.files[name][start:]):
            return self.send_error(416)
        server.on_request()
        self.send_response(206 if start else 200)
        sent = data[: server.cuts.pop(0)] if server.cuts else data
        if server.framing == "length":
            self.send_header("Content-Length", len(data))
        elif server.framing == "chunks":
            self.send_header("Transfer-Encoding", "chunked")
            sent = b"%x\r\n%b%b" % (len(data), sent, b"\r\n0\r\n\r\n" * (sent == data))
        self.end_headers()
        self.wfile.write(sent)
        server.on_sent()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, digits, idx, tar):
    """It has a tiny MNIST and CIFARs, whose checksums stand in for the real ones."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.files, server.asked = f"http://127.0.0.1:{server.server_port}", {}, []
        server.cuts, server.starts, server.has_ranges, server.framing = [], [], True, "length"
        server.on_request = server.on_sent = lambda: None
        for name, array in digits.items():
            data = idx(array)
            server.files[f"{name}.gz"] = gzip.compress(data)
            content = mnist.Content(len(data), hashlib.sha256(data).hexdigest())
            monkeypatch.setitem(mnist.FILES, name, content)
        for edition in cifar.CIFAR10, cifar.CIFAR100:
            batch = pickle.dumps({"data": np.zeros((1, 3072), np.uint8), edition.label_key: [4]})
            names = *edition.batches, edition.meta, "../stray"
            data = tar((f"{edition.folders[0]}/{name}", batch) for name in names)
            server.files[f"{edition.name}-python.tar.gz"] = data
            archive = cifar.Archive(len(data), hashlib.md5(data).hexdigest())
            monkeypatch.setattr(cifar, f"CIFAR{edition.classes}", edition._replace(archive=archive))
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def test_mnist_is_fetched_once(server, downloads):
    lines = []
    for _ in range(2):
        datasets.download_mnist(downloads, [server.url + "/"], lines.append)
    urls = [f"{server.url}/{name}.gz" for name in mnist.FILES]
    assert lines == [f"{it} {url}" for it in ("Downloading", "Already Downloaded:") for url in urls]
    assert len(server.asked) == 4
    assert datasets.load_mnist().train_labels.tolist() == [3, 9, 0]


def test_a_damaged_file_is_fetched_again(server, downloads):
    datasets.download_mnist(downloads, [server.url])
    (downloads / FIRST).write_bytes(server.files[FIRST][:-20])
    datasets.download_mnist(downloads, [server.url])
    assert server.asked[4:] == [FIRST]
    assert (downloads / FIRST).read_bytes() == server.files[FIRST]


def test_a_file_that_a_browser_has_unzipped_is_fetched_again(server, downloads):
    (downloads / FIRST).write_bytes(gzip.decompress(server.files[FIRST]))
    datasets.download_mnist(downloads, [server.url])
    assert (downloads / FIRST).read_bytes() == server.files[FIRST]


def test_another_data_set_of_the_same_name_is_kept(server, downloads, idx):
    (downloads / FIRST).write_bytes(other := gzip.compress(idx(np.ones((2, 28, 28), np.uint8))))
    with pytest.raises(DataError, match="holds other data"):
        datasets.download_mnist(downloads, [server.url])
    assert (downloads / FIRST).read_bytes() == other


def test_the_first_mirror_that_works_serves(server, downloads):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        refusing = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        datasets.download_mnist(downloads, [refusing, f"{server.url}/absent", server.url])
    assert server.asked[:2] == [f"absent/{FIRST}", FIRST]
    assert not datasets.load_mnist().is_sample


@pytest.mark.parametrize("get", [datasets.download_mnist, datasets.download_cifar10])
@pytest.mark.parametrize(
    "spoil",
    [lambda data: data[:-20], lambda _: gzip.compress(b"other"), lambda _: b"<html></html>"],
    ids=["cut", "other", "html"],
)
def test_a_wrong_download_leaves_nothing(server, downloads, get, spoil):
    server.files = {name: spoil(data) for name, data in server.files.items()}
    with pytest.raises(DataError, match="the checksum is wrong"):
        get(downloads, [server.url])
    assert not list(downloads.iterdir())


def test_every_mirror_s_problem_is_told(server, downloads):
    with pytest.raises(DataError, match=r"404.*; no-scheme/.*unknown url type"):
        datasets.download_mnist(downloads, [f"{server.url}/absent", "no-scheme"])


@pytest.mark.parametrize("framing", ["length", "chunks", None])
def test_a_cut_connection_is_named_and_the_next_call_resumes(server, downloads, framing):
    server.framing, server.cuts = framing, [100, 200, 0]
    of = f" of {len(server.files[FIRST]):,}" if framing == "length" else ""
    with pytest.raises(DataError, match=f"connection was cut after 300{of} bytes.*run it again"):
        datasets.download_mnist(downloads, [server.url])
    assert not (downloads / FIRST).exists()
    datasets.download_mnist(downloads, [server.url])
    assert server.starts[:4] == [0, 100, 300, 300]
    assert {each.name: each.read_bytes() for each in downloads.iterdir()} == {
        f"{name}.gz": server.files[f"{name}.gz"] for name in mnist.FILES
    }


def test_a_stalled_connection_is_named(server, downloads, monkeypatch):
    monkeypatch.setattr(transfer, "_TIMEOUT_SECONDS", 0.5)
    server.cuts, server.on_sent = [0], (given_up := threading.Event()).wait
    try:
        with pytest.raises(DataError, match=r"connection stalled for 0\.5 s after 0 of"):
            datasets.download_mnist(downloads, [server.url])
    finally:
        given_up.set()


def test_a_server_without_ranges_sends_it_all_again(server, downloads):
    server.has_ranges, server.cuts = False, [100]
    datasets.download_mnist(downloads, [server.url])
    assert (downloads / FIRST).read_bytes() == server.files[FIRST]


@pytest.mark.parametrize(
    ("same", "cut"),
    [(True, 100), (False, 100), (False, -1)],
    ids=["same copy", "packed differently", "longer copy"],
)
def test_a_second_mirror_goes_on_where_the_first_broke_off(server, downloads, same, cut):
    whole = server.files[FIRST]
    # A name in the header makes the copy longer, and moves every byte after it.
    padded = whole[:3] + b"\x08" + whole[4:10] + b"n" * 20 + b"\0" + whole[10:]
    server.files[f"first/{FIRST}"] = whole if same else padded
    server.cuts = [cut, 0]
    datasets.download_mnist(downloads, [f"{server.url}/first", server.url])
    assert server.asked.count(FIRST) == (1 if same else 2)
    assert server.starts[2:4] == [len(padded[:cut]), 0]
    assert (downloads / FIRST).read_bytes() == whole


def test_progress_is_shown(server, downloads, monkeypatch, capsys):
    for name in "_LOG_SECONDS", "_TERMINAL_SECONDS":
        monkeypatch.setattr(transfer, name, 0)
    datasets.download_cifar10(downloads, [server.url], (lines := []).append)
    assert lines[-1].startswith("100%|") and not capsys.readouterr().out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    datasets.download_cifar100(downloads, [server.url])
    assert "\r100%|" in capsys.readouterr().out


def test_jobs_that_start_together_download_once(server, downloads):
    waiting = threading.Semaphore(0)

    def job(_):
        def report(line):
            if line.startswith("Waiting"):
                waiting.release()

        datasets.download_cifar10(downloads, [server.url], report)
        return datasets.load_cifar10(downloads).train_labels.tolist()

    server.on_request = lambda: [waiting.acquire(timeout=20) for _ in range(3)]
    with ThreadPoolExecutor(4) as pool:  # Each opens the lock's file anew, as a process would.
        assert list(pool.map(job, range(4))) == [[4] * 5] * 4
    assert server.asked == ["cifar-10-python.tar.gz"]
    assert len(list(downloads.iterdir())) == 2


def test_a_job_can_load_while_another_unpacks(server, downloads, monkeypatch):
    def replacing(path, original=download.replacing):
        if path.suffix != ".gz":
            loaded.append(len(datasets.load_cifar10(downloads).train_labels))
        return original(path)

    loaded = []
    monkeypatch.setattr(download, "replacing", replacing)
    for _ in range(2):  # The second writes nothing.
        datasets.download_cifar10(downloads, [server.url])
    assert loaded == [5] * 7


def test_a_file_system_without_locks_serves(server, downloads, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    datasets.download_mnist(downloads, [server.url])
    assert len(list(downloads.iterdir())) == 4


def test_mirrors_are_a_list(server, downloads):
    for mirrors in server.url, []:
        with pytest.raises(ArgumentError, match="a list of URLs"):
            datasets.download_mnist(downloads, mirrors)


def test_a_file_in_the_folder_s_place_is_named(server, downloads):
    (downloads / "file").touch()
    with pytest.raises(DataError, match=r"cannot make the folder .*file"):
        datasets.download_cifar10(downloads / "file", [server.url])


@pytest.mark.parametrize(
    ("classes", "folder", "count"), [(10, "cifar-10-batches-py", 7), (100, "cifar-100-python", 3)]
)
def test_cifar_is_fetched_once_and_unpacked(server, downloads, classes, folder, count):
    get, load = (getattr(datasets, f"{verb}_cifar{classes}") for verb in ("download", "load"))
    get(downloads, [server.url])
    next((downloads / folder).glob("test*")).write_bytes(b"damaged")
    get(downloads, [server.url])
    assert server.asked == [f"cifar-{classes}-python.tar.gz"]
    assert len(list((downloads / folder).iterdir())) == count
    assert not list(downloads.rglob("stray"))
    assert (load().path, load().test_labels.tolist()) == (downloads / folder, [4])


@pytest.fixture
def script(monkeypatch):
    def run(name, mirror):
        """In this process, where the checksums and /tmp have their stand-ins."""
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, "--mirror", mirror])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def test_the_scripts_put_the_data_where_the_originals_look(server, script, downloads, capsys):
    script("download_mnist.py", server.url)
    script("download_cifar10.py", server.url)
    assert (downloads / FIRST).is_file()
    assert Path("cifar-10-batches-py/data_batch_1").is_file()
    assert capsys.readouterr().out.count(f"Downloading {server.url}/") == 5


@pytest.mark.parametrize("name", ["download_mnist.py", "download_cifar10.py"])
def test_the_scripts_fail_in_one_line(server, script, capsys, name):
    with pytest.raises(SystemExit, match="1"):
        script(name, f"{server.url}/absent")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: cannot download") and "404" in line
