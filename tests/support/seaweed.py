"""A real S3 server, SeaweedFS, with every port on 127.0.0.1 and made-up credentials."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import psutil

import forked
import ports

MISSING = "needs SeaweedFS's `weed` on the PATH (see .ci/run) and the s3 extra"
KEY, SECRET = "made-up-key", "made-up-s3-secret-7c1f"


def is_installed():
    import importlib.util

    return bool(shutil.which("weed") and importlib.util.find_spec("s3fs"))


def client_environment(port):
    """Variables under which a client asks this port, and neither a metadata service nor a proxy."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class Server:
    """Serves the bucket `runs` from `home` while inside a `with`."""

    def __init__(self, home):
        self._home = Path(home)
        services = ("s3", "master", "volume", "filer")
        parts = [f"{service}.port{grpc}" for service in services for grpc in ("", ".grpc")]
        self._held = contextlib.ExitStack()
        self._ports = {part: self._held.enter_context(ports.reserved()) for part in parts}
        self.port = self._ports["s3.port"]
        self.environment = client_environment(self.port)

    def __enter__(self):
        import s3fs

        self._home.mkdir(parents=True, exist_ok=True)
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        user["actions"] = ["Admin", "Read", "Write", "List"]
        (self._home / "s3.json").write_text(json.dumps({"identities": [user]}))
        command = [
            "weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1",
            "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.telemetry=false", "-dir=.",
            "-s3.config=s3.json", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock",
            "-volume.max=100", "-master.volumeSizeLimitMB=512", "-volume.minFreeSpace=100MiB",
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]  # fmt: skip
        with (self._home / "log").open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=self._home, stdout=log, stderr=log, env={"PATH": os.environ["PATH"]}
            )
        try:
            self.files = s3fs.S3FileSystem(
                key=KEY,
                secret=SECRET,
                endpoint_url=self.environment["AWS_ENDPOINT_URL"],
                client_kwargs={"region_name": "us-east-1"},
                config_kwargs={"proxies": {}, "retries": {"total_max_attempts": 1}},
                use_listings_cache=False,
            )
            forked.until(self._is_ready, "SeaweedFS to start", poll=0.5)
            sockets = psutil.Process(self.process.pid).net_connections()
            assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._held.close()

    def _is_ready(self):
        assert self.process.poll() is None, (self._home / "log").read_text()
        with contextlib.suppress(Exception):
            socket.create_connection(("127.0.0.1", self.port)).close()
            with contextlib.suppress(FileExistsError):
                self.files.mkdir("runs")
            self.files.pipe_file("runs/ready", b"x" * 4096)
            return True
        return False

    def settle(self):
        """Wait for the last requests of killed clients, which may still take effect."""

        def is_idle():
            sockets = psutil.Process(self.process.pid).net_connections()
            return not any(s.status == "CLOSE_WAIT" and s.laddr.port == self.port for s in sockets)

        forked.until(is_idle, "SeaweedFS to finish its requests")

    def names(self, url):
        """Of the files under `url`, relative to it."""
        root = url.removeprefix("s3://")
        return {name.removeprefix(f"{root}/") for name in self.files.find(root) if name != root}

    def steps(self, url, file="manifest.json"):
        """Of the checkpoints under `url` that have a file whose name matches `file`."""
        found = (re.fullmatch(rf"step-(\d+)/{file}", n) for n in self.names(f"{url}/checkpoints"))
        return sorted({int(match[1]) for match in found if match})
