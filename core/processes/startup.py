"""How every worker process starts: the warm worker, those that run SQL, and Beam's local ones.

`multiprocessing` would import the user's script again in the child, and cannot be used from a Dask
worker.
"""

import os
import pkgutil
import signal
import sys
import threading
import time
from typing import NoReturn

from fedbeam.core.processes import owned

_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import main; main()"


def command(entry: str) -> list[str]:
    """The command for a child of this process that calls `entry`, a `module:function`."""
    return [sys.executable, "-c", _BOOTSTRAP, entry, str(os.getpid()), *map(str, sys.path)]


def main() -> NoReturn:
    entry, parent = sys.argv[1], int(sys.argv[2])
    del sys.argv[1:]
    for number in signal.SIGINT, signal.SIGTERM:  # The parent stops the work in good order.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    owned.take_over()
    pkgutil.resolve_name(entry)()
    sys.exit()


def _exit_with(parent: int) -> NoReturn:
    """An orphan would go on writing to a run's folder, and holding its lock."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
