"""The order of an upload, on a file:// remote that can be made to fail at any operation."""

import errno
import itertools
import json
import shutil
import time

import pytest
import xxhash
from fsspec.implementations.local import LocalFileSystem

import forked
import tiny
from treadle import Config, Failed, Refused, RunFolder
from treadle.files import write_json
from treadle.store import lease, rows, skips
from treadle.store.checkpoints.catalog import folder_name, write_manifest
from treadle_tools.recovery import entry, fetching
from treadle_tools.recovery.storage import Storage, Unavailable
from treadle_tools.recovery.uploading import Uploader


class Disk:
    """A run folder whose checkpoints are a few bytes each."""

    def __init__(self, home, name, *overrides):
        places = [f"run.dir={home / name}", f"run.remote=file://{home}/remote"]
        self.config = Config.resolve(tiny.FILE, [*places, *overrides])
        self.folder = RunFolder(self.config.dir)

    def begin(self):
        self.folder.path.mkdir()
        write_json(
            self.folder.path / "manifest.json", {"id": "a", "identity": self.config.identity}
        )
        return self

    def save(self, step, text="first", keep=(), final=False):
        rows.rewind(self.folder.metrics_file, step - 1)
        rows.append(self.folder.metrics_file, {"step": step})
        for checkpoint in self.folder.checkpoints.list():
            if checkpoint.step not in keep:
                checkpoint.delete()
        (path := self.folder.checkpoints.path / folder_name(step)).mkdir(parents=True)
        files = {}
        for name in ("model-00000.safetensors", "state.json"):
            (path / name).write_bytes(content := f"{step} {text}".encode())
            files[name] = {"bytes": len(content), "xxh3_128": xxhash.xxh3_128_hexdigest(content)}
        write_manifest(path, {"format": 1, "step": step, "final": final, "files": files})
        self.folder.update_status(state="done" if final else "running", step=step)

    def upload(self):
        with lease.hold(self.folder.path) as held:
            Uploader(self.config, held).upload()

    def newest(self):
        return (self.folder.checkpoints.select("last").path / "state.json").read_text()


@pytest.mark.parametrize(("step", "text"), [(4, "first"), (2, "again")])
def test_an_upload_cut_at_any_point_leaves_a_checkpoint_with_its_metrics(
    tmp_path, monkeypatch, step, text
):
    def failing(method):
        def call(*arguments):
            if next(operations) >= cut:
                raise Unavailable("cut")
            return method(*arguments)

        return call

    outcomes = []
    for cut in itertools.count():  # noqa: B007
        (home := tmp_path / str(len(outcomes))).mkdir()
        disk, operations = Disk(home, "a").begin(), itertools.count()
        disk.save(2)
        disk.upload()
        disk.save(step, text, final=True)
        with monkeypatch.context() as patch:
            for name in ("upload", "write", "delete"):
                patch.setattr(Storage, name, failing(getattr(Storage, name)))
            try:
                disk.upload()
                break
            except Unavailable:
                pass
        fresh = Disk(home, "b")
        fetching.catch_up(fresh.folder, fresh.config)
        outcomes.append(fresh.newest())
        assert fresh.folder.checkpoints.list()[-1].step in [
            r["step"] for r in fresh.folder.metrics()
        ]
        assert fresh.folder.state() == "stopped"
    assert list(dict.fromkeys(outcomes)) == ["2 first", f"{step} {text}"]
    assert [entry.name for entry in home.glob("remote/checkpoints/*")] == [folder_name(step)]


def test_a_roll_back_is_mirrored_and_counts_as_progress(tmp_path):
    disk, stale = Disk(tmp_path, "a").begin(), Disk(tmp_path, "b")
    disk.save(2)
    disk.save(6, keep=[2])
    disk.upload()
    shutil.copytree(disk.folder.path, stale.folder.path)
    skips.write(disk.folder.path, [skips.Skip(3, 5, "a spike")])
    disk.save(4, keep=[2])
    disk.upload()
    with pytest.raises(Refused, match="is further on"):
        stale.upload()
    fetching.catch_up(stale.folder, stale.config)
    assert [checkpoint.step for checkpoint in stale.folder.checkpoints.list()] == [2, 4]
    assert skips.read(stale.folder.path) == skips.read(disk.folder.path)


def test_a_run_that_keeps_all_fetches_a_few_and_deletes_none(tmp_path):
    disk, fresh = (Disk(tmp_path, n, "callbacks.checkpoint.keep_last=null") for n in "ab")
    disk.begin()
    for step in range(1, 6):
        disk.save(step, keep=range(9))
    disk.upload()
    fetching.catch_up(fresh.folder, fresh.config)
    assert [checkpoint.step for checkpoint in fresh.folder.checkpoints.list()] == [3, 4, 5]
    fresh.save(6, keep=range(9))
    fresh.upload()
    assert len(RunFolder(tmp_path / "remote").checkpoints.list()) == 6


def test_a_damaged_local_checkpoint_is_fetched_again(tmp_path):
    disk = Disk(tmp_path, "a").begin()
    disk.save(2)
    disk.upload()
    (disk.folder.checkpoints.select("last").path / "state.json").write_text("")
    fetching.catch_up(disk.folder, disk.config)
    assert disk.newest() == "2 first"


def test_a_writer_that_was_replaced_writes_nothing_more(tmp_path):
    old, new = Disk(tmp_path, "a").begin(), Disk(tmp_path, "b")
    old.save(2)
    with lease.hold(old.folder.path) as held:
        uploader = Uploader(old.config, held)
        uploader.upload()
        fetching.catch_up(new.folder, new.config)
        new.upload()
        old.save(4)
        with pytest.raises(Refused, match="taken over"):
            uploader.upload()
    assert RunFolder(tmp_path / "remote").metrics() == [{"step": 2}]


@pytest.mark.parametrize("gets_room", [True, False])
def test_a_full_remote_is_reported_and_tried_again(tmp_path, monkeypatch, gets_room):
    def put_file(*arguments):
        failures.append(time.monotonic())
        raise OSError(errno.ENOSPC, "No space left on device")

    disk, failures, warnings = Disk(tmp_path, "a").begin(), [], []
    monkeypatch.setenv("TREADLE_REMOTE_SECONDS", "60" if gets_room else "0")
    monkeypatch.setattr("treadle.console.log.warning", warnings.append)
    with lease.hold(disk.folder.path) as held, monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "put_file", put_file)
        try:
            with entry.mirrored(disk.config, held):
                disk.save(2, final=True)
                forked.until(lambda: len(failures) > 1)
                if gets_room:
                    patch.undo()
        except Failed as error:
            assert not gets_room and "No space left" in str(error)
    assert len(warnings) == 1 and "No space left" in warnings[0]
    assert disk.folder.state() == ("done" if gets_room else "failed")
    if gets_room:
        assert json.loads((tmp_path / "remote" / "status.json").read_text())["state"] == "done"
