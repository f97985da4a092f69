"""The `treadle` command, run inside the test's own process."""

import contextlib
import io
import json
from dataclasses import dataclass

import pytest

from treadle import cli


@dataclass
class Ended:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def treadle(*arguments, expect=0):
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as leaving,
    ):
        cli.main([str(argument) for argument in arguments])
    ended = Ended(leaving.value.code, out.getvalue(), err.getvalue())
    assert ended.status == expect, ended.out + ended.err
    return ended


def enter_trial_forking_ranks(*arguments):
    """A sweep's trial whose launcher forks its ranks, which spares each the import of torch."""
    from forked import fork_ranks
    from treadle_tools.sweeps.processes import _enter

    fork_ranks()
    _enter(*arguments)
