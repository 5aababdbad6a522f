"""Spreads SQLite's work over the cores, which threads cannot: it holds Python's lock.

One thread at a time works in this process. A thread that finds it busy starts a worker process of
its own, which ends with the thread.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from fedbeam.core.processes.worker import Worker
from fedbeam.core.task.options.budgets import cores

Result = TypeVar("Result")

_here = threading.Lock()
_spare_cores = threading.Semaphore(cores() - 1)
_this_thread = threading.local()


def call(function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`, here or in another process. It, they and the result must pickle."""
    worker: Worker | None = getattr(_this_thread, "worker", None)
    if worker is None and _here.locked() and _spare_cores.acquire(blocking=False):
        worker = _this_thread.worker = Worker("a process that ran the clients' SQL")
        weakref.finalize(worker, _spare_cores.release)
    if worker is not None and worker.is_usable:
        return worker.call(function, *arguments)
    with _here:
        return function(*arguments)
