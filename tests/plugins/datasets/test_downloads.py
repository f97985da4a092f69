import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from corpora import prepare, stored_texts, write_jsonl
from treadle import Failed, Refused
from treadle_plugins.datasets import Text, downloads


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        found = self.path.startswith("/a.jsonl")
        self.send_response(200 if found else 404)
        self.send_header("Content-Length", len(self.server.body) if found else 0)
        if self.server.etag:
            self.send_header("ETag", self.server.etag)
        self.end_headers()
        return found

    def do_GET(self):
        self.server.gets += 1
        fault = self.server.faults.pop(0) if self.server.faults else None
        if fault == "busy":
            self.send_error(503)
        elif self.do_HEAD():
            self.wfile.write(self.server.body[:5] if fault == "cut" else self.server.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(downloads, "RETRY_SECONDS", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.etag, server.faults, server.gets = b'{"text": "one"}', '"1"', [], 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetched(url, cache):
    return stored_texts(prepare(Text(paths=(url,), split=(1, 0)), cache)[1])


def test_a_download_is_retried_and_then_kept(server, tmp_path):
    server.faults = ["busy", "cut"]
    assert fetched(f"{server.url}/a.jsonl?signature=1", tmp_path) == ["one"]
    gets = server.gets
    assert fetched(f"{server.url}/a.jsonl?signature=1", tmp_path) == ["one"]
    assert server.gets == gets


@pytest.mark.parametrize("etags", [('"1"', '"2"'), (None, None)])
def test_a_changed_file_of_the_same_size_is_fetched_again(server, tmp_path, etags):
    for server.etag, word in zip(etags, ("one", "two"), strict=True):
        server.body = b'{"text": "%s"}' % word.encode()
        assert fetched(f"{server.url}/a.jsonl", tmp_path) == [word]


def test_failures_are_told_apart_and_show_no_secret(server, tmp_path):
    with pytest.raises(Refused, match="HTTP 404") as missing:
        fetched(f"{server.url}/b.jsonl?token=secret", tmp_path)
    server.faults = ["busy"] * 20
    with pytest.raises(Failed, match="in 4 attempts") as failing:
        fetched(f"{server.url}/a.jsonl?token=secret", tmp_path)
    assert "secret" not in f"{missing.value} {failing.value}"


@pytest.mark.parametrize("ending", ["", "/*.jsonl"])
def test_folders_and_patterns_at_a_url(tmp_path, ending):
    for name in "ab":
        write_jsonl(tmp_path / "corpus" / f"{name}.jsonl", [name])
    assert fetched(f"file://{tmp_path}/corpus{ending}", tmp_path / "cache") == ["a", "b"]


def test_a_renewed_signature_finds_the_same_copy(server, tmp_path):
    assert fetched(f"{server.url}/a.jsonl?X-Amz-Signature=first", tmp_path) == ["one"]
    assert fetched(f"{server.url}/a.jsonl?X-Amz-Signature=second", tmp_path) == ["one"]
    assert len(list(tmp_path.glob("downloads/*/a.jsonl"))) == 1
    assert not any(b"Signature" in file.read_bytes() for file in tmp_path.rglob("*.json"))


def test_without_a_network_the_last_copy_serves(server, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(downloads, "warn_of_kept", warnings.append)
    assert fetched(f"{server.url}/a.jsonl", tmp_path) == ["one"]
    server.shutdown()
    server.server_close()
    assert fetched(f"{server.url}/a.jsonl", tmp_path) == ["one"]
    assert "couldn't download" in warnings[0]
    with pytest.raises(Failed, match="in 4 attempts"):
        fetched(f"{server.url}/a.jsonl", tmp_path / "empty")
