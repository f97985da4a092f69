"""A real llama.cpp server on loopback."""

import contextlib
import json
import shutil
import subprocess
import tempfile
import urllib.error
import urllib.request

import pytest

import ports
from forked import until

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-server"), reason="no llama.cpp: see .ci/run for how to install it"
)


@contextlib.contextmanager
def serving(file):
    """Yields a function that posts to one of its endpoints."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(endpoint, **fields):
        url, body = f"http://127.0.0.1:{port}/{endpoint}", json.dumps(fields).encode()
        with opener.open(
            urllib.request.Request(url, body, {"Content-Type": "application/json"})
        ) as answer:
            return json.load(answer)

    def is_up():
        log.seek(0)
        assert server.poll() is None, log.read().decode(errors="replace")[-2000:]
        with contextlib.suppress(urllib.error.URLError, ConnectionError):
            return ask("tokenize", content="")

    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "-t", "1"]
    command += ["-c", "512", "-np", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup"]
    with ports.reserved() as port, tempfile.TemporaryFile() as log:
        server = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            until(is_up, "llama-server", poll=0.1)
            yield ask
        finally:
            server.kill()
            server.wait()
