"""Spreads SQLite's work over the cores, which threads cannot: it holds Python's lock.

One thread at a time works in this process. A thread that finds it busy starts a process of its
own, which ends with the thread. multiprocessing would import the user's script there again, and
cannot be used from a Dask worker.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from fedbeam.core.errors import FedbeamError, RunError
from fedbeam.core.task.options.budgets import cores

Result = TypeVar("Result")

_here = threading.Lock()
_spare_cores = threading.Semaphore(cores() - 1)
_own = threading.local()


def call(function: Callable[..., Result], *arguments: Any) -> Result:
    """`function(*arguments)`, here or in another process. It, they and the result must pickle."""
    if not hasattr(_own, "process") and _here.locked() and _spare_cores.acquire(blocking=False):
        _own.process = _Process()
    if hasattr(_own, "process"):
        return _own.process.call(function, arguments)
    with _here:
        return function(*arguments)


class _Process:
    def __init__(self) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            process_group=0,  # Ctrl-C is for the run, which first finishes its round.
        )
        weakref.finalize(self, _end, self._child, _spare_cores)

    def call(self, function: Callable, arguments: tuple) -> Any:
        child = self._child
        assert child.stdin and child.stdout
        try:
            pickle.dump((function, arguments), child.stdin, pickle.HIGHEST_PROTOCOL)
            child.stdin.flush()
            result = pickle.load(child.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            del _own.process
            raise RunError(
                f"a process that ran the clients' SQL died, with status {child.wait()}"
            ) from None
        if isinstance(result, FedbeamError):
            raise result
        return result


def _end(child: subprocess.Popen, spare_cores: threading.Semaphore) -> None:
    with contextlib.suppress(BrokenPipeError), child:  # Leaving closes its pipes, and waits.
        child.kill()
    spare_cores.release()


def _serve() -> None:
    """Until the parent is gone."""
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                result = function(*arguments)
            except FedbeamError as error:
                result = error
            pickle.dump(result, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
            sys.stdout.flush()


if __name__ == "__main__":
    _serve()
