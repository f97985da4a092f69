"""`treadle train`, from Python."""

from treadle import tools
from treadle.config import sources
from treadle.config.overrides import Overrides
from treadle.config.resolved import RecipeLike
from treadle.console import log, show_messages
from treadle.errors import Failed
from treadle.job.job import Job
from treadle.store.folder import RunFolder


def train(recipe: RecipeLike, overrides: Overrides = ()) -> RunFolder:
    """Check, prepare, and train or resume. `recipe` is a `Recipe`, a file or a registered name.

    Raises `Refused` on bad input, and `Failed` if the run fails or is stopped by a signal. For a
    `Chain` it returns the last training step's run, beside which the other steps lie.
    """
    from treadle_tools.chains import running
    from treadle_tools.chains.resolved import ResolvedChain, resolve

    begin_call()
    found = resolve(recipe, overrides)
    if isinstance(found, ResolvedChain):
        status, folder = running.launch(found), RunFolder(found.runs[-1].folder)
        what = f"chain in {found.folder}"
    else:
        status, folder = launch(Job(found)), RunFolder(found.dir)
        what = f"run in {found.dir}"
    if status:
        error = Failed(f"The {what} ended with status {status}.")
        error.exit_status = status
        raise error
    return folder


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
