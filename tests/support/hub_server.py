"""One dataset behind as much of the Hugging Face hub's API as its clients need, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


def _hash(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.is_down:
            return  # The connection closes without an answer.
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        files, path = self.server.files, unquote(self.path.partition("?")[0])
        self.server.asked.append(path)
        self.commit = _hash(repr(files).encode())
        if found := re.search(r"/resolve/[^/]+/(.*)", path):
            self._file(files.get(found[1]))
        elif found := re.search(r"/tree/[^/]+/?(.*)", path):
            self._tree(found[1])
        elif "/paths-info/" in path:
            self._send(200, b"[]")
        else:
            siblings = [{"rfilename": name, "blobId": _hash(files[name])} for name in files]
            info = {"id": "us/notes", "sha": self.commit, "siblings": siblings}
            self._send(200, json.dumps(info).encode())

    do_HEAD = do_POST = do_GET

    def _file(self, content):
        if content is None:
            self._send(404, b"", {"X-Error-Code": "EntryNotFound"})
        elif span := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self._send(206, content[int(span[1]) : int(span[2]) + 1])
        else:
            self._send(200, content, {"ETag": _hash(content)})

    def _tree(self, folder):
        files = self.server.files
        entries = [{"type": "directory", "path": "data", "oid": "0"}] + [
            {"type": "file", "path": name, "size": len(content), "oid": _hash(content)}
            for name, content in files.items()
        ]
        deep = "recursive=true" in self.path.lower() and not folder
        entries = [each for each in entries if deep or each["path"].rpartition("/")[0] == folder]
        if entries:
            self._send(200, json.dumps(entries).encode())
        else:
            self._file(None)

    def _send(self, status, body, headers=None):
        self.send_response(status)
        usual = {"Content-Length": len(body), "X-Repo-Commit": self.commit}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(files):
    """`files` maps paths, at the top or in `data/`, to bytes. Changing it makes a new commit."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.asked, server.is_down = files, [], False
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
