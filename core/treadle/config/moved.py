"""Import paths that a release wrote into configs, for classes and functions that have moved since.

A path in a config counts toward the run's hash. So these objects are still written under their
first path, and found by it. Add a line whenever a class or function that a config can name moves.
"""

_PRESENT_MODULES = {
    "treadle.api.train": "treadle_tools.api.train",
    "treadle.checkpoints.catalog.Checkpoints": "treadle.store.checkpoints.catalog",
    "treadle.checkpoints.catalog.SavedCheckpoint": "treadle.store.checkpoints.catalog",
    "treadle.doctor.examination.Examination": "treadle_tools.doctor.examination",
    "treadle.hardware.Hardware": "treadle.contracts.hardware",
    "treadle.job.Job": "treadle.job.job",
    "treadle.plan.Plan": "treadle.plan.plan",
    "treadle.provenance.stopping.StopReplay": "treadle_tools.provenance.stopping",
    "treadle.runs.folder.RunFolder": "treadle.store.folder",
    "treadle.sweeps.pruning.Prune": "treadle_tools.sweeps.pruning",
    "treadle.testing.conformance.check_plugin": "treadle_tools.conformance.kit",
    "treadle.testing.conformance.plugins_of": "treadle_tools.conformance.kit",
    "treadle.testing.ranks.run": "treadle_tools.conformance.ranks",
    "treadle.testing.ranks.spawn": "treadle_tools.conformance.ranks",
    "treadle.testing.report.Report": "treadle_tools.conformance.report",
    "treadle.testing.report.Result": "treadle_tools.conformance.report",
    "treadle.testing.trial.Trial": "treadle_tools.conformance.trial",
    "treadle.testing.trial.sample_documents": "treadle_tools.conformance.trial",
}
_PRESENT = {
    stored: f"{module}.{stored.rpartition('.')[2]}" for stored, module in _PRESENT_MODULES.items()
}
_STORED = {present: stored for stored, present in _PRESENT.items()}


def present_path(stored: str) -> str:
    """Where to import what a config calls `stored`."""
    return _translated(stored, _PRESENT)


def stored_path(present: str) -> str:
    """What a config calls the object at `present`."""
    return _translated(present, _STORED)


def _translated(path: str, table: dict[str, str]) -> str:
    for old, new in table.items():
        if path == old or path.startswith(f"{old}."):  # The latter is a method of the class.
            return new + path.removeprefix(old)
    return path
