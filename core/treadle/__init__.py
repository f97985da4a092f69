"""Pretrain and continue to pretrain language models from recipes.

Names load on first use, so that `treadle --help` and `treadle prepare` never import torch. The
other public modules are `treadle.data`, `treadle.nn` and `treadle.testing`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.api import train
    from treadle.checkpoints.catalog import Checkpoints, SavedCheckpoint
    from treadle.config.recipe import Recipe, conf
    from treadle.config.resolved import Config
    from treadle.config.settings import Run, Train
    from treadle.contracts.callback import Callback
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
    from treadle.contracts.launcher import Launcher
    from treadle.contracts.model import Model, Weights
    from treadle.contracts.objective import Example, Objective
    from treadle.contracts.optimizer import Optimizer, Update, Updater
    from treadle.contracts.schedule import Schedule
    from treadle.contracts.strategy import Engine, Layout, Strategy
    from treadle.contracts.tokenizer import Codec, SpecialIds, Tokenizer
    from treadle.doctor.examination import Examination
    from treadle.errors import Failed, Refused, TreadleError, did_you_mean, import_extra
    from treadle.hardware import Hardware
    from treadle.job import Job
    from treadle.loop.context import Context
    from treadle.plan import Plan
    from treadle.runs.folder import RunFolder

_HOMES = {
    "api": "train",
    "checkpoints.catalog": "Checkpoints SavedCheckpoint",
    "config.recipe": "Recipe conf",
    "config.resolved": "Config",
    "config.settings": "Run Train",
    "contracts.callback": "Callback",
    "contracts.component": "API_VERSION Component Finding LocalPath Operational PathOrName",
    "contracts.dataset": (
        "Dataset FitSample Prepared Sample Samples Split StoreInfo Window Workspace"
    ),
    "contracts.launcher": "Launcher",
    "contracts.model": "Model Weights",
    "contracts.objective": "Example Objective",
    "contracts.optimizer": "Optimizer Update Updater",
    "contracts.schedule": "Schedule",
    "contracts.strategy": "Engine Layout Strategy",
    "contracts.tokenizer": "Codec SpecialIds Tokenizer",
    "doctor.examination": "Examination",
    "errors": "Failed Refused TreadleError did_you_mean import_extra",
    "hardware": "Hardware",
    "job": "Job",
    "loop.context": "Context",
    "plan": "Plan",
    "runs.folder": "RunFolder",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

__all__ = [
    "API_VERSION", "Callback", "Checkpoints", "Codec", "Component", "Config", "Context", "Dataset",
    "Engine", "Examination", "Example",
    "Failed", "Finding", "FitSample", "Hardware", "Job", "Launcher", "Layout",
    "LocalPath", "Model", "Objective", "Operational", "Optimizer", "PathOrName", "Plan", "Prepared",
    "Recipe", "Refused", "Run", "RunFolder", "Sample", "Samples", "SavedCheckpoint", "Schedule",
    "SpecialIds", "Split", "StoreInfo", "Strategy", "Tokenizer", "Train", "TreadleError", "Update",
    "Updater", "Weights", "Window", "Workspace", "conf", "did_you_mean", "import_extra", "train",
]  # fmt: skip

if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any name.

    def __getattr__(name: str) -> Any:
        if name not in _HOME_OF:
            raise AttributeError(f"module 'treadle' has no attribute {name!r}")
        return getattr(importlib.import_module(f"treadle.{_HOME_OF[name]}"), name)
