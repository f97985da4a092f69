"""`treadle train`, from Python."""

from treadle import tools
from treadle.config import sources
from treadle.config.overrides import Overrides
from treadle.config.resolved import Config, RecipeLike
from treadle.console import log, show_messages
from treadle.errors import Failed
from treadle.job.job import Job
from treadle.store.folder import RunFolder


def train(recipe: RecipeLike, overrides: Overrides = ()) -> RunFolder:
    """Check, prepare, and train or resume. `recipe` is a `Recipe`, a file or a registered name.

    Raises `Refused` on bad input, and `Failed` if the run fails or is stopped by a signal.
    """
    begin_call()
    job = Job(Config.resolve(recipe, overrides))
    if status := launch(job):
        error = Failed(f"The run in {job.folder.path} ended with status {status}.")
        error.exit_status = status
        raise error
    return job.folder


def begin_call() -> None:
    """Every function of the Python API begins so. A rank runs the user's script only this far."""
    if sources.loading.definitions_only:
        raise sources.EnoughLoaded
    show_messages()


def launch(job: Job) -> int:
    launcher = job.plan.launcher
    with launcher.expecting(job):
        if launcher.replica() is None:
            job.check()
            if job.dry_run or launcher.submits:  # Otherwise the ranks say what they do in a moment.
                log.info(tools.preflight.describe(job.plan))
        return launcher.launch(job)
