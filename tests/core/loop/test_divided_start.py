"""The ranks divide the work of starting and resuming, so that it doesn't grow with their number."""

import json
import os
from pathlib import Path

import tiny
from treadle import Config, Job, stage
from treadle.loop import weights
from treadle.store.checkpoints import reading
from treadle.testing import spawn

RANKS = 3


def watched_rank(folder, notes):
    seen = {"drawn": [], "opened": []}
    draw, open_file = weights.initial_tensor, reading.safe_open

    def noting_draw(network, name, *rest):
        seen["drawn"].append(name)
        return draw(network, name, *rest)

    def noting_open(path, *rest):
        seen["opened"].append(path.name)
        return open_file(path, *rest)

    weights.initial_tensor, reading.safe_open = noting_draw, noting_open
    status = stage.main(["train", folder])
    Path(notes, f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
    return status


def test_each_tensor_is_drawn_once_and_a_rank_opens_few_files(tmp_path):
    overrides = ["train.steps=1", "train.eval_tokens=0", "strategy=fsdp2"]
    job = Job(Config.resolve(tiny.FILE, [*overrides, f"launcher.devices={RANKS}"]))
    job.prepare()

    def attempt():
        with job.hold():
            job.record()
            arguments = (str(job.folder.path), str(tmp_path))
            assert not any(spawn(watched_rank, RANKS, *arguments, environment=job.environment()))
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(RANKS)]

    drawn = [seen["drawn"] for seen in attempt()]
    assert sorted(name for names in drawn for name in names) == sorted(
        job.plan.network.named_tensors()
    )
    assert max(map(len, drawn)) - min(map(len, drawn)) <= 1

    for rank, seen in enumerate(attempt()):
        assert not seen["drawn"]
        files = list(job.folder.checkpoints.select("last").manifest["files"])
        # Its own pieces, the tensors that only rank 0 saves, and its share of the headers.
        own = {name for name in files if name.endswith((f"{rank}.safetensors", "0.safetensors"))}
        assert set(seen["opened"]) <= own | set(files[rank::RANKS])
        assert len(set(seen["opened"])) < 2 * RANKS
