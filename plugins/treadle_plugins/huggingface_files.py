"""Files of a Hugging Face repository, which is a local folder or a name on the hub."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from treadle import Failed, Refused

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_PATIENCE_SECONDS = 5


def is_local(repository: str) -> bool:
    """Whether `repository` is meant as a path, even if nothing is there."""
    return Path(repository).exists() or not _HUB_NAME.fullmatch(repository)


def fetch_snapshot(
    repository: str, patterns: Sequence[str], *, key: str, revision: str | None = None
) -> Path:
    """A folder with those of the repository's files that match `patterns`, and maybe others.

    `key` is the setting that named the repository, for messages. Without a network, the files of
    an earlier download are used.
    """
    if is_local(repository):
        if not Path(repository).is_dir():
            raise Refused(f"{key}: there is no folder {repository}.")
        return Path(repository)
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    quiet = type("Quiet", (tqdm,), {"display": lambda *_, **__: None})
    large = any("safetensors" in pattern or "*.bin" in pattern for pattern in patterns)

    def snapshot(from_cache: bool) -> Path:
        folder = snapshot_download(
            repository,
            revision=revision,
            allow_patterns=list(patterns),
            tqdm_class=None if large else quiet,
            local_files_only=from_cache,
        )
        return Path(folder)

    with hub_errors(repository, key):
        if not _hub_answers():
            with suppress(errors.LocalEntryNotFoundError):  # The hub may only be slow.
                return snapshot(from_cache=True)
        return snapshot(from_cache=False)


@cache
def _hub_answers() -> bool:
    """Where a firewall drops packets, each of the client's own requests would wait for minutes."""
    from huggingface_hub import constants, get_session

    try:
        get_session().head(constants.ENDPOINT, timeout=_PATIENCE_SECONDS)
    except _transport_errors():
        return False
    return True


def _transport_errors() -> tuple[type[Exception], ...]:
    """Those of the hub's HTTP client, which is `requests`, `httpx` or `httpx2` by its version."""
    from huggingface_hub.errors import HfHubHTTPError

    bases = [base for base in HfHubHTTPError.__mro__ if issubclass(base, Exception)]
    own = [base for base in bases if base.__name__ in ("HTTPError", "RequestException")]
    return ConnectionError, TimeoutError, *own


@contextmanager
def hub_errors(repository: str, key: str) -> Iterator[None]:
    """Turn the hub's errors into messages that say what to do."""
    from huggingface_hub import constants, errors

    instead = f"or point at a local copy with {key}=/path/to/folder."
    failures: tuple[type[Exception], ...] = (errors.LocalEntryNotFoundError, *_transport_errors())
    try:
        yield
    except errors.HFValidationError:
        raise Refused(f"{key}: '{repository}' is neither a folder nor a name on the hub.") from None
    except errors.RevisionNotFoundError:
        raise Refused(f"{key}: '{repository}' has no such revision on the hub.") from None
    except failures as error:
        cause = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise Refused(
                f"{key}: '{repository}' is not a folder here, and on the Hugging Face hub it is "
                f"gated, private or missing (HTTP {status}). Check the name, accept its terms on "
                f"its page and log in with `hf auth login` (or set HF_TOKEN), {instead}"
            ) from None
        if status is not None:
            raise Failed(
                f"{key}: the Hugging Face hub answered HTTP {status} for '{repository}'. Try again "
                f"later, {instead}"
            ) from None
        raise Refused(
            f"{key}: '{repository}' is not a folder, is not whole in {constants.HF_HUB_CACHE}, "
            f"and the Hugging Face hub can't be reached ({type(cause or error).__name__}). Run "
            "`treadle prepare` on a machine that has a network and shares that folder (HF_HOME "
            f"moves it), after `hf auth login` if it is gated, {instead}"
        ) from None
