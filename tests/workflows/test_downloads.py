"""Downloads from a loopback server that cuts transfers, fails for a while, or changes its file."""

import gzip
import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from astropy.io import fits

from dustsep.workflows import downloads
from dustsep.workflows.downloads import DownloadError

fits.PrimaryHDU(np.random.default_rng(0).random(2000)).writeto(buffer := io.BytesIO())
FITS = buffer.getvalue()
OTHER = np.random.default_rng(1).bytes(len(FITS))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server, self.close_connection = self.server, True
        if server.statuses:
            self.send_error(server.statuses.pop(0))
            return
        body = gzip.compress(server.content) if server.packs else server.content
        tag, start = f'"{hashlib.md5(server.content).hexdigest()}"', 0
        if server.ranges == "honoured" and self.headers["If-Range"] == tag:
            start = int(self.headers["Range"][6:-1])
        server.starts.append(start)
        self.send_response(206 if start else 200)
        headers = {
            "ETag": tag,
            "Connection": "close",
            "Accept-Ranges": server.ranges and "bytes",
            "Content-Range": start and f"bytes {start}-{len(body) - 1}/{len(body)}",
            "Content-Length": server.framing == "length" and len(body) - start,
            "Content-Encoding": server.packs and "gzip",
            "Transfer-Encoding": server.framing == "chunks" and "chunked",
        }
        for name, value in headers.items():
            if value:
                self.send_header(name, str(value))
        self.end_headers()
        body = body[start:]
        if server.framing == "chunks":
            body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        self.wfile.write(body[: server.cuts.pop(0) if server.cuts else None])

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    content, framing, ranges, packs = FITS, "length", "honoured", False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cuts, self.statuses, self.starts = [], [], []


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "_WAITS", (0, 0, 0))
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def download(server, tmp_path):
    """Downloads the server's file, and returns what the folder then holds."""

    def download(checksum=None, size=None):
        counted, path = [], tmp_path / "a.fits"
        url = f"http://127.0.0.1:{server.server_port}/a.fits"
        downloads.download(url, path, checksum, size, counted.append)
        assert list(tmp_path.iterdir()) == [path]
        assert sum(counted) == path.stat().st_size
        return path.read_bytes()

    return download


def md5(content):
    return f"md5:{hashlib.md5(content).hexdigest()}"


def test_a_transfer_resumes_for_as_long_as_it_gets_further(server, download):
    server.cuts = [1000] * 100
    assert download(md5(FITS)) == FITS
    assert [start for start in server.starts if start] == list(range(1000, len(FITS), 1000))


@pytest.mark.parametrize(
    "settings",
    [
        {"ranges": None},
        {"ranges": "ignored"},
        {"framing": "chunks"},
        {"framing": None},
        {"packs": True},
    ],
)
@pytest.mark.parametrize("cut", [0, 5, 2880, 5760, 9000])
def test_a_cut_transfer_is_tried_again_and_never_kept(server, download, tmp_path, settings, cut):
    vars(server).update(settings, cuts=[cut] * 100)
    with pytest.raises(DownloadError, match="cut short"):
        download()
    assert not (tmp_path / "a.fits").exists()
    server.cuts = [cut] * 2
    assert download() == FITS


@pytest.mark.parametrize("content", [FITS, OTHER], ids=["same", "changed"])
def test_a_later_command_resumes_only_the_same_file(server, download, content):
    server.cuts = [5000] + [0] * 100
    with pytest.raises(DownloadError, match="cut short"):
        download()
    server.cuts, server.starts, server.content = [], [], content
    assert download() == content
    assert server.starts[-1] == (5000 if content == FITS else 0)


def test_kept_bytes_that_were_damaged_are_fetched_again(server, download, tmp_path):
    server.cuts = [5000] + [0] * 100
    with pytest.raises(DownloadError, match="cut short"):
        download(md5(FITS))
    (partial,) = tmp_path.iterdir()
    partial.write_bytes(bytes(5000))
    server.cuts = []
    assert download(md5(FITS)) == FITS


def test_a_busy_server_is_tried_again_but_a_missing_file_is_not(server, download):
    server.statuses = [404, 503, 429, 502]
    with pytest.raises(DownloadError, match="404"):
        download()
    assert len(server.statuses) == 3
    assert download() == FITS


def test_a_file_of_unknown_end_needs_a_checksum_or_a_size(server, download):
    server.framing, server.content = None, OTHER
    with pytest.raises(DownloadError, match="Give its `checksum`"):
        download()
    for keys in ({"checksum": md5(OTHER)}, {"size": len(OTHER)}):
        server.cuts = [5000]
        assert download(**keys) == OTHER


@pytest.mark.parametrize(
    ("content", "checksum", "message"),
    [(FITS, md5(OTHER), "checksum"), (b"<!DOCTYPE html><p>Sign in", None, "web page")],
    ids=["checksum", "page"],
)
def test_a_wrong_file_is_not_kept(server, download, tmp_path, content, checksum, message):
    server.content = content
    with pytest.raises(DownloadError, match=message):
        download(checksum)
    assert not list(tmp_path.iterdir())


def test_a_votable_is_not_a_web_page(server, download):
    server.content = b'<?xml version="1.0"?>\n<VOTABLE version="1.1"></VOTABLE>'
    assert download() == server.content
