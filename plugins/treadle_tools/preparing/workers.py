"""Runs tasks in forked processes, alongside any others that share the cache.

Forking spares the codec and the dataset from being pickled: they may be defined in a recipe file.
"""

import gc
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Protocol

import psutil
from filelock import Timeout

from treadle import parent
from treadle.data.cache import lock_for
from treadle.data.progress import Progress, say
from treadle.errors import Failed
from treadle_tools.preparing.pieces import Task

_POLL_SECONDS = 0.1
_BYTES_PER_WORKER = 400 * 10**6


class Work(Protocol):
    """What is done with each part: encoding or filtering."""

    @property
    def threads(self) -> int: ...

    def run(self, task: Task, advance: Callable[[int], None]) -> None: ...


class _Shared:
    """What the workers inherit. The numbers have one writer each, so a kill leaves no lock held."""

    def __init__(self, work: Work, tasks: Sequence[Task]) -> None:
        self.work = work
        self.tasks = tasks
        self.parent = os.getpid()
        self.done = multiprocessing.RawArray("q", len(tasks))
        self.stop = multiprocessing.RawValue("b", 0)


_shared: _Shared


def affordable(workers: int) -> int:
    """`workers`, or fewer if the free memory wouldn't hold them."""
    return max(min(workers, psutil.virtual_memory().available // _BYTES_PER_WORKER), 1)


def run_tasks(work: Work, tasks: Sequence[Task], processes: int, doing: str) -> None:
    """Finish all `tasks`: first those that no other process holds, and then the rest."""
    shared = _Shared(work, tasks)
    sizes = [task.part.size for task in tasks]
    total = None if None in sizes else sum(size or 0 for size in sizes)
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(processes, context, _start_worker, (shared,))

    def sweep(indices: Sequence[int], patient: bool) -> list[int]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
            futures = [pool.submit(_work, index, patient) for index in indices]
        running = set(futures)
        while running:
            finished, running = wait(running, _POLL_SECONDS, FIRST_EXCEPTION)
            for future in finished:
                future.result()
            progress.update(sum(shared.done))
        return [index for index, done in zip(indices, futures, strict=True) if not done.result()]

    try:
        with Progress(doing.capitalize(), total) as progress:
            if held := sweep(range(len(tasks)), patient=False):
                say("Waiting for another process that is preparing the same data")
                sweep(held, patient=True)
    except BrokenProcessPool:
        raise Failed(
            f"A process that was {doing} died, perhaps for lack of memory. Finished pieces are "
            "kept: run the command again, with more memory or on fewer cores."
        ) from None
    finally:
        shared.stop.value = 1
        pool.shutdown(cancel_futures=True)


def _start_worker(shared: _Shared) -> None:
    global _shared
    _shared = shared
    gc.freeze()  # Or a collection would visit the parent's objects, and so copy all their pages.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # The pool that Rust libraries share would otherwise take every core in every worker.
    os.environ["RAYON_NUM_THREADS"] = str(shared.work.threads)
    parent.die_with(shared.parent)


def _work(index: int, patient: bool) -> bool:
    """Do a task, unless another process holds it and we are not `patient`."""
    task = _shared.tasks[index]

    def advance(size: int) -> None:
        if _shared.stop.value:
            raise InterruptedError
        _shared.done[index] += size

    lock = lock_for(task.folder / task.name)
    while not lock.is_locked:
        advance(0)
        try:
            lock.acquire(timeout=_POLL_SECONDS if patient else 0)
        except Timeout:
            if not patient:
                return False
    try:
        if not task.is_done():
            _shared.work.run(task, advance)
    finally:
        lock.release()
    if task.part.size is not None:
        _shared.done[index] = task.part.size
    return True
