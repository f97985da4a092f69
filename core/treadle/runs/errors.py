"""Each rank's error, kept beside its log, so that the one that began a failure can be named."""

import contextlib
import json
import time
import traceback
from dataclasses import asdict, dataclass

from treadle.errors import TreadleError
from treadle.runs.files import write_json
from treadle.runs.folder import RunFolder


@dataclass(frozen=True)
class RankError:
    rank: int
    time: float
    status: int
    text: str
    hang: bool = False

    @classmethod
    def of(cls, rank: int, error: BaseException) -> "RankError":
        if isinstance(error, TreadleError):
            return cls(rank, time.time(), error.exit_status, str(error))
        return cls(rank, time.time(), 1, "".join(traceback.format_exception(error)).rstrip())

    def save(self, folder: RunFolder) -> bool:
        """Say whether it could be saved, which on a full disk it can't."""
        try:
            write_json(folder.logs / f"rank-{self.rank}.error", asdict(self))
        except OSError:
            return False
        return True


def rank_errors(folder: RunFolder) -> list[RankError]:
    """The errors of the latest attempt, earliest first."""
    found = []
    for file in folder.logs.glob("rank-*.error"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            found.append(RankError(**json.loads(file.read_bytes())))
    return sorted(found, key=lambda error: error.time)


def clear(folder: RunFolder) -> None:
    for file in folder.logs.glob("rank-*.error"):
        file.unlink(missing_ok=True)
