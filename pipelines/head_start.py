"""Shards a small input in another process, while this one spends its seconds on loading TensorFlow.

That process writes only a draft, which the run takes once its task has passed the checks. Whatever
goes wrong there, the run shards as usual, and so it is the run that reports a fault in the data.
"""

import contextlib
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator

from fedbeam.core import files, imports
from fedbeam.protos.task_pb2 import Task

_log = logging.getLogger(__name__)

Deliver = Callable[[str], None]
"""Waits for the draft, and moves it to an edition's path if it is of that edition."""


@contextlib.contextmanager
def sharding(task: Task, store: str, drafts: str) -> Iterator[Deliver]:
    """Starts on the store for the folder `store`. `drafts` is a local folder, deleted after."""
    files.delete_folder(drafts)  # What a killed launch left.
    command = [sys.executable, "-P", "-m", __name__, store, drafts]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
        assert process.stdin and process.stdout
        logged = process.stdout

        def deliver(edition: str) -> None:
            lines = logged.read().decode().splitlines()
            if process.wait() == 0:
                with contextlib.suppress(OSError):  # There is none, or it is on another disk.
                    os.rename(files.join(drafts, os.path.basename(edition)), edition)
                    for line in lines:
                        _log.info("%s", line)

        needed = Task(data=task.data, options=task.options, seed=task.seed)
        try:
            process.stdin.write(needed.SerializeToString().hex().encode() + b"\n")
            process.stdin.flush()
            yield deliver
        finally:
            process.kill()
            process.wait()
            files.delete_folder(drafts)


def _draft(task: Task, store: str, drafts: str) -> None:
    from fedbeam.core.stores import building, recipe

    wanted = recipe.for_task(task.data, task.options.distribute_options, task.seed, store)
    name = wanted.edition_name()
    if building.is_small(wanted) and not files.exists(files.join(store, name)):
        logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(message)s")
        building.build(files.join(drafts, name), wanted, files.join(drafts, "scratch"))


def _leave_with_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    imports.hide("pandas")  # Arrow would import it, for nothing.
    given = Task.FromString(bytes.fromhex(input()))
    threading.Thread(target=_leave_with_launcher, daemon=True).start()
    _draft(given, *sys.argv[1:])
