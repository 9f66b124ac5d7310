"""Every download here names its mirror, which is a server that the test has started."""

import gzip
import hashlib
import pickle
import runpy
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from singa import datasets
from singa.datasets import cifar, mnist
from singa.errors import ArgumentError, DataError

EXAMPLES = Path(__file__).parents[2] / "examples" / "autograd"
FIRST = "train-images-idx3-ubyte.gz"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(name := self.path.lstrip("/"))
        if name not in self.server.files:
            return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.files[name])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, digits, idx, tar):
    """It has a tiny MNIST and CIFARs, whose checksums stand in for the real ones."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.files, server.asked = f"http://127.0.0.1:{server.server_port}", {}, []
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


@pytest.mark.parametrize("download", [datasets.download_mnist, datasets.download_cifar10])
@pytest.mark.parametrize(
    "spoil",
    [lambda data: data[:-20], lambda _: gzip.compress(b"other"), lambda _: b"<html></html>"],
    ids=["cut", "other", "html"],
)
def test_a_wrong_download_leaves_nothing(server, downloads, download, spoil):
    server.files = {name: spoil(data) for name, data in server.files.items()}
    with pytest.raises(DataError, match="the checksum is wrong"):
        download(downloads, [server.url])
    assert not list(downloads.iterdir())


def test_every_mirror_s_problem_is_told(server, downloads):
    with pytest.raises(DataError, match=r"404.*; no-scheme/.*unknown url type"):
        datasets.download_mnist(downloads, [f"{server.url}/absent", "no-scheme"])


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
    download, load = (getattr(datasets, f"{verb}_cifar{classes}") for verb in ("download", "load"))
    download(downloads, [server.url])
    next((downloads / folder).glob("test*")).write_bytes(b"damaged")
    download(downloads, [server.url])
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
