"""A node without a network uses what was downloaded, and says so plainly if nothing was."""

import socket

import pytest
from huggingface_hub import constants

from treadle import Refused
from treadle_plugins import huggingface_files
from treadle_plugins.tokenizers import HF, Bytes

COMMIT = "a" * 40


@pytest.fixture
def silent_hub(tmp_path, monkeypatch):
    """It takes connections and never answers, as when a firewall drops packets."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_files, "_PATIENCE_SECONDS", 0.05)
        huggingface_files._hub_answers.cache_clear()
        yield server
    huggingface_files._hub_answers.cache_clear()


def test_an_earlier_download_is_used(silent_hub, tmp_path):
    repository, codec = tmp_path / "models--some--model", Bytes().build(())
    (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
    codec.save(snapshot)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    assert HF(path="some/model").build(()).fingerprint() == codec.fingerprint()


def test_without_one_the_message_names_the_folder_to_share(silent_hub, tmp_path):
    silent_hub.close()
    with pytest.raises(Refused, match=f"{tmp_path}.*can't be reached.*treadle prepare"):
        HF(path="some/model").build(())


@pytest.mark.parametrize("name", ["ProxyError", "RemoteProtocolError", "ReadTimeout"])
def test_the_clients_own_errors_are_caught(name):
    client = pytest.importorskip("httpx2")
    with pytest.raises(Refused, match=name), huggingface_files.hub_errors("some/data", "data.path"):
        raise getattr(client, name)("lost")
