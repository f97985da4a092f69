import json

import tiny
from treadle.testing import run


def test_it_records_the_steps_asked_for():
    folder = run(tiny.FILE, ["+callbacks.profiler=profiler", "callbacks.profiler.skip=1"])
    trace = json.loads((folder.path / "profile" / "steps-2-4-rank-0.json").read_text())
    assert sum(event.get("name") == "aten::embedding" for event in trace["traceEvents"]) == 3
    assert "aten::" in (folder.path / "profile" / "steps-2-4-rank-0.txt").read_text()
