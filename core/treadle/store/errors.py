"""Each rank's error, kept beside its log, so that the one that began a failure can be named."""

import contextlib
import errno
import json
import re
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path

from treadle.errors import TreadleError
from treadle.files import write_json
from treadle.redaction import without_secrets
from treadle.store.folder import RunFolder

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOST_PEER = re.compile(
    "Connection (closed|reset) by peer|Broken pipe|Socket closed|ncclRemoteError|remote process"
)


@dataclass(frozen=True)
class RankError:
    rank: int
    time: float
    status: int
    text: str
    hang: bool = False
    follows: bool = False
    """Whether this rank only lost a peer or waited for one, so that the cause lies elsewhere."""
    final: bool = False
    """Whether another attempt would fail in the same way, as after a loss that isn't finite."""

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "RankError":
        if isinstance(error, TreadleError):
            return cls(rank, time.time(), error.exit_status, str(error), final=error.final)
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            text = (
                f"Writing failed: {error}. The checkpoints are whole. Make room on the disk, and "
                "the same command resumes the run."
            )
            return cls(rank, time.time(), 1, text, final=True)
        text = without_secrets("".join(traceback.format_exception(error)).rstrip())
        follows = isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))
        return cls(rank, time.time(), 1, text, follows=follows)

    def save(self, folder: RunFolder) -> bool:
        """Say whether it could be saved, which on a full disk it can't."""
        try:
            write_json(folder.logs / f"rank-{self.rank}.error", asdict(self))
        except OSError:
            return False
        return True


def stack_file(folder: RunFolder, rank: int) -> Path:
    """Where a rank's stack goes if it hangs so hard that it can't run Python. Empty until then."""
    return folder.logs / f".rank-{rank}.stack"


def alarm_file(folder: RunFolder) -> Path:
    """Exists once any rank has found a hang."""
    return folder.logs / ".hang"


def rank_errors(folder: RunFolder) -> list[RankError]:
    """The errors of the latest attempt: the likeliest cause first, and what followed last."""
    found = {}
    for file in folder.logs.glob(".rank-*.stack"):
        with contextlib.suppress(OSError, ValueError):
            if (facts := file.stat()).st_size:
                rank = int(file.stem.removeprefix(".rank-"))
                stacks = file.read_text(errors="replace").partition("\n")[2].rstrip()
                text = f"stuck in a native call:\n{stacks}\nNo progress within train.timeout."
                found[rank] = RankError(rank, facts.st_mtime, 1, text, hang=True)
    for file in folder.logs.glob("rank-*.error"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            error = RankError(**json.loads(file.read_bytes()))
            found[error.rank] = error
    return sorted(found.values(), key=lambda error: (error.follows, error.time))


def clear(folder: RunFolder) -> None:
    files = [*folder.logs.glob("rank-*.error"), *folder.logs.glob(".rank-*.stack")]
    for file in (*files, alarm_file(folder)):
        file.unlink(missing_ok=True)
