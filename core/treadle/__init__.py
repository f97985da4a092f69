"""Pretrain and continue to pretrain language models from recipes.

Names load on first use, so that `treadle --help` and `treadle prepare` never import torch. The
other public modules are `treadle.data`, `treadle.nn` and `treadle.testing`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.config.recipe import Recipe, conf
    from treadle.config.resolved import Config
    from treadle.config.settings import Run, Train, TrainPhase
    from treadle.contracts.adapter import Adapter
    from treadle.contracts.callback import Callback, StepLoss
    from treadle.contracts.component import (
        API_VERSION,
        Component,
        Finding,
        LocalPath,
        Operational,
        PathOrName,
    )
    from treadle.contracts.dataset import (
        Dataset,
        FitSample,
        Prepared,
        Sample,
        Samples,
        Split,
        StoreInfo,
        Window,
        Workspace,
    )
    from treadle.contracts.filter import DuplicateFilter, Filter
    from treadle.contracts.hardware import Hardware
    from treadle.contracts.launcher import Launcher
    from treadle.contracts.model import Model, Weights
    from treadle.contracts.objective import Example, Objective
    from treadle.contracts.optimizer import Optimizer, Update, Updater
    from treadle.contracts.phases import Dealer, Mixture, Phase
    from treadle.contracts.schedule import Schedule
    from treadle.contracts.stage import Stage
    from treadle.contracts.strategy import Engine, Layout, Strategy
    from treadle.contracts.task import ItemResult, Task, TaskResult
    from treadle.contracts.tokenizer import Codec, SpecialIds, Tokenizer
    from treadle.errors import Failed, Refused, TreadleError, did_you_mean, import_extra
    from treadle.files import write_json
    from treadle.job.job import Job
    from treadle.loop.context import Context
    from treadle.plan.plan import Plan
    from treadle.ranks.supervisor import Supervisor
    from treadle.redaction import holds_secret, is_url, without_secrets
    from treadle.store.checkpoints.catalog import Checkpoints, SavedCheckpoint
    from treadle.store.folder import RunFolder
    from treadle_tools.api.check import CheckResult, check
    from treadle_tools.api.evaluate import EvalResult, Scores, evaluate
    from treadle_tools.api.export import ExportResult, export
    from treadle_tools.api.generate import GenerateResult, generate
    from treadle_tools.api.sweep import SweepResult, sweep
    from treadle_tools.api.train import train
    from treadle_tools.benchmarking.choosing import find_tasks
    from treadle_tools.benchmarking.comparison import Comparison
    from treadle_tools.benchmarking.scorer import Scorer
    from treadle_tools.chains.chain import Chain
    from treadle_tools.doctor.examination import Examination
    from treadle_tools.sweeps.results import TrialResult

_HOMES = {
    "treadle.config.recipe": "Recipe conf",
    "treadle.config.resolved": "Config",
    "treadle.config.settings": "Run Train TrainPhase",
    "treadle.contracts.adapter": "Adapter",
    "treadle.contracts.callback": "Callback StepLoss",
    "treadle.contracts.component": "API_VERSION Component Finding LocalPath Operational PathOrName",
    "treadle.contracts.dataset": (
        "Dataset FitSample Prepared Sample Samples Split StoreInfo Window Workspace"
    ),
    "treadle.contracts.filter": "DuplicateFilter Filter",
    "treadle.contracts.hardware": "Hardware",
    "treadle.contracts.launcher": "Launcher",
    "treadle.contracts.model": "Model Weights",
    "treadle.contracts.objective": "Example Objective",
    "treadle.contracts.optimizer": "Optimizer Update Updater",
    "treadle.contracts.phases": "Dealer Mixture Phase",
    "treadle.contracts.schedule": "Schedule",
    "treadle.contracts.stage": "Stage",
    "treadle.contracts.strategy": "Engine Layout Strategy",
    "treadle.contracts.task": "ItemResult Task TaskResult",
    "treadle.contracts.tokenizer": "Codec SpecialIds Tokenizer",
    "treadle.errors": "Failed Refused TreadleError did_you_mean import_extra",
    "treadle_tools.api.train": "train",
    "treadle.job.job": "Job",
    "treadle.loop.context": "Context",
    "treadle.plan.plan": "Plan",
    "treadle.ranks.supervisor": "Supervisor",
    "treadle.files": "write_json",
    "treadle.redaction": "holds_secret is_url without_secrets",
    "treadle.store.checkpoints.catalog": "Checkpoints SavedCheckpoint",
    "treadle.store.folder": "RunFolder",
    "treadle_tools.api.check": "CheckResult check",
    "treadle_tools.api.evaluate": "EvalResult Scores evaluate",
    "treadle_tools.api.export": "ExportResult export",
    "treadle_tools.api.generate": "GenerateResult generate",
    "treadle_tools.api.sweep": "SweepResult sweep",
    "treadle_tools.benchmarking.choosing": "find_tasks",
    "treadle_tools.benchmarking.comparison": "Comparison",
    "treadle_tools.benchmarking.scorer": "Scorer",
    "treadle_tools.chains.chain": "Chain",
    "treadle_tools.doctor.examination": "Examination",
    "treadle_tools.sweeps.results": "TrialResult",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = [
    "API_VERSION", "Adapter", "Callback", "Chain", "CheckResult", "Checkpoints", "Codec",
    "Comparison", "Component", "Config", "Context", "Dataset", "Dealer", "DuplicateFilter",
    "Engine", "EvalResult", "Examination", "Example", "ExportResult", "Failed", "Filter", "Finding",
    "FitSample", "GenerateResult", "Hardware", "ItemResult", "Job", "Launcher", "Layout",
    "LocalPath", "Mixture", "Model", "Objective", "Operational", "Optimizer", "PathOrName", "Phase",
    "Plan", "Prepared", "Recipe", "Refused", "Run", "RunFolder", "Sample", "Samples",
    "SavedCheckpoint", "Schedule", "Scorer", "Scores", "SpecialIds", "Split", "Stage", "StepLoss",
    "StoreInfo", "Strategy", "Supervisor", "SweepResult", "Task", "TaskResult", "Tokenizer",
    "Train", "TrainPhase", "TreadleError", "TrialResult", "Update", "Updater", "Weights", "Window",
    "Workspace", "check", "conf", "did_you_mean", "evaluate", "export", "find_tasks", "generate",
    "holds_secret", "import_extra", "is_url", "sweep", "train", "without_secrets", "write_json",
]  # fmt: skip

if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _HOME_OF:
            raise AttributeError(f"module 'treadle' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOME_OF[name]), name)
