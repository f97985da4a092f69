"""The only process that imports wandb: a script that `WandB` starts and feeds lines of JSON.

In come the settings, then any of `{"row": …}`, `{"text": …}` and `{"artifact": …}`, and last
`{"exit": status}`. If the input just ends, the rank was killed, and what it sent is still flushed.
Out go `{"mode": …}` as it changes, with `place` and `why` once the run is open, and any
`{"warning": …}` or `{"error": …}`.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from queue import SimpleQueue
from typing import Any

_CONNECT_SECONDS = 10
_PATIENT_SECONDS = 90
"""For a second try by `treadle sync`, which can't go offline instead."""
_LAST_SECONDS = 120
"""How long this process may outlive a rank that was killed."""
_AGAIN = "-again-"
_TABLE_SECONDS = 60
_TABLE_ROWS = 2000


def main() -> int:
    # A scheduler signals every process of a job. This one leaves when the rank does.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    replies = os.dup(1)
    os.dup2(2, 1)

    def reply(**message: Any) -> None:
        with contextlib.suppress(OSError):
            os.write(replies, json.dumps(message).encode() + b"\n")

    messages = _read_input()
    try:
        _mirror(next(messages), messages, reply)
    except Exception as error:
        traceback.print_exc()
        reply(error=_first_line(error))
        return 1
    return 0


def _read_input() -> Iterator[dict[str, Any]]:
    """Read on a thread, so that the rank's end is noticed even while wandb is stuck."""
    queue: SimpleQueue[dict[str, Any]] = SimpleQueue()

    def read() -> None:
        for line in os.fdopen(0, "rb"):
            if line.endswith(b"\n"):
                queue.put(json.loads(line))
        queue.put({"exit": 1})
        time.sleep(_LAST_SECONDS)
        os._exit(1)

    threading.Thread(target=read, daemon=True).start()
    while True:
        yield queue.get()


def _mirror(
    settings: dict[str, Any], messages: Iterator[dict[str, Any]], reply: Callable[..., None]
) -> None:
    import wandb

    run, why = _open(settings, reply)
    if run.disabled:
        reply(mode="disabled", place="", why="")
        return
    home = Path(run.dir).parent
    earlier = [p for p in home.parent.glob(f"offline-run-*-{run.id}*") if p.name < home.name]
    place = str(home) if run.offline else run.url
    reply(mode="offline" if run.offline else "online", place=place, why=why)
    run.define_metric("*", step_metric=settings["x_axis"])
    # A server keeps what earlier attempts sent. Offline, each attempt writes the whole run anew.
    known = run.summary.get("step", -1) if run.resumed else -1
    texts: list[list[Any]] = []
    shown, shown_at = 0, -float("inf")
    for message in messages:
        if (row := message.get("row")) and row["step"] > known:
            run.log(row)
        elif text := message.get("text"):
            texts.append([text["step"], text["name"], text["text"]])
        elif artifact := message.get("artifact"):
            with _optional(f"the {artifact['kind']} artifact", reply):
                _log_artifact(run, artifact["kind"], artifact["paths"])
        is_due = "row" in message and time.monotonic() - shown_at > _TABLE_SECONDS
        if len(texts) > shown and (is_due or "exit" in message):
            with _optional("the samples", reply):
                table = wandb.Table(columns=["step", "name", "text"], data=texts[-_TABLE_ROWS:])
                run.log({"samples": table})
            shown, shown_at = len(texts), time.monotonic()
        if "exit" in message:
            run.finish(exit_code=message["exit"])
            break
    # Else `wandb sync` would find several copies of this run, all but one of them stale.
    for folder in earlier:
        shutil.rmtree(folder, ignore_errors=True)


def _open(given: dict[str, Any], reply: Callable[..., None]) -> tuple[Any, str]:
    """The run, and if it is offline against the user's wish, why."""
    import wandb

    wanted: dict[str, Any] = {
        "console": "off",
        "silent": True,
        "save_code": False,
        "x_save_requirements": False,
        "x_stats_pid": given["pid"],
        "init_timeout": _CONNECT_SECONDS,
    }

    def init(**more: Any) -> Any:
        return wandb.init(**given["init"], **more)

    # Without a `mode`, this follows WANDB_MODE and `wandb offline`.
    mode = given["mode"] or wandb.setup().settings.mode
    why = ""
    if mode == "disabled":
        return init(mode=mode), why
    if mode not in ("offline", "dryrun"):
        reply(mode="connecting")
        try:
            # With no terminal to prompt at, wandb raises at once if nobody is logged in.
            return _connect(given, wanted, reply), why
        except Exception as error:
            no_login = isinstance(error, wandb.errors.UsageError) and "login" in str(error)
            why = "not logged in" if no_login else _first_line(error)
            if given["online_only"]:
                raise RuntimeError(why) from error
            if not no_login:
                traceback.print_exc()
                given["init"]["reinit"] = "create_new"
                _restart_service()
    reply(mode="offline")
    wanted["init_timeout"] = _LAST_SECONDS
    return init(mode="offline", settings=wandb.Settings(**wanted)), why


def _connect(given: dict[str, Any], wanted: dict[str, Any], reply: Callable[..., None]) -> Any:
    """Open the run on the server. That never takes a deleted run's id again, so this takes the
    next of ID-again-1, ID-again-2 and so on, which a resume on another machine finds too.
    """
    import wandb

    init, wanted, tries_left = given["init"], dict(wanted), 5
    while True:
        try:
            return wandb.init(
                **init, mode="online", resume="allow", settings=wandb.Settings(**wanted)
            )
        except wandb.errors.Error as error:
            if not (tries_left := tries_left - 1):
                raise
            if _was_deleted(init, error):
                stem, _, number = init["id"].partition(_AGAIN)
                init["id"] = f"{stem}{_AGAIN}{int(number) + 1 if number.isdecimal() else 1}"
                file = Path(given["address_file"])
                file.write_text(json.dumps(json.loads(file.read_bytes()) | {"id": init["id"]}))
                reply(warning=f"This run was deleted in W&B, so it is sent anew as {init['id']}.")
            elif "timed out" in str(error).lower() and given["online_only"]:
                wanted["init_timeout"], tries_left = _PATIENT_SECONDS, 1
            else:
                raise
        init["reinit"] = "create_new"
        _restart_service()


def _was_deleted(init: dict[str, Any], error: Exception) -> bool:
    """Some clients retry until they time out, and give the server's answer only in their log."""
    logs = Path(init["dir"], "wandb").glob(f"run-*-{init['id']}/logs/debug-internal.log")
    said = [str(error), *(log.read_text(errors="replace") for log in sorted(logs)[-1:])]
    return any("previously created and deleted" in text for text in said)


def _restart_service() -> None:
    """wandb-core goes on retrying a run that failed to open, and would hold on to its id."""
    import psutil
    import wandb

    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    with contextlib.suppress(Exception, SystemExit):
        wandb.teardown()


@contextlib.contextmanager
def _optional(what: str, reply: Callable[..., None]) -> Iterator[None]:
    """These are staged in the user's home folder, whose being full mustn't cost the metrics."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        reply(warning=f"W&B didn't get {what}: {_first_line(error)}")


def _log_artifact(run: Any, kind: str, paths: list[str]) -> None:
    import wandb

    artifact = wandb.Artifact(f"{kind}-{run.id}", type="model" if kind == "export" else kind)
    for path in map(Path, paths):
        if path.is_dir():
            artifact.add_dir(str(path), name=path.name if len(paths) > 1 else None)
        elif path.is_file():
            artifact.add_file(str(path))
    run.log_artifact(artifact)


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)  # wandb-core leaves with its parent; wandb's own teardown can wait for ever.
