import uuid

import pytest

import seaweed


@pytest.fixture(scope="session")
def _server(tmp_path_factory):
    if not seaweed.is_installed():
        pytest.skip(seaweed.MISSING)
    with seaweed.Server(tmp_path_factory.mktemp("seaweed")) as server:
        yield server


@pytest.fixture
def s3(_server, monkeypatch):
    for name, value in _server.environment.items():
        monkeypatch.setenv(name, value)
    return _server


@pytest.fixture
def url(s3):
    return f"s3://runs/{uuid.uuid4().hex[:8]}"
