"""Shards a small input in another process, while this one spends its seconds on loading TensorFlow.

That process writes only a draft, which the run takes once its task has passed the checks. Whatever
goes wrong there, the run shards as usual, and so it is the run that reports a fault in the data.
"""

import contextlib
import functools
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
def sharding(task: Task, store: str, drafts: str) -> Iterator[Deliver | None]:
    """Starts on the store for the folder `store`. `drafts` is a local folder, deleted after.

    Yields None where the process cannot be started.
    """
    files.delete_folder(drafts)  # What a killed launch left.
    command = [sys.executable, "-P", "-m", __name__, store, drafts]
    needed = Task(data=task.data, options=task.options, seed=task.seed)
    pipe, deliver = subprocess.PIPE, None
    with contextlib.ExitStack() as stack:
        stack.callback(files.delete_folder, drafts)
        with contextlib.suppress(OSError):
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            stack.callback(_stop, process)
            assert process.stdin
            process.stdin.write(needed.SerializeToString().hex().encode() + b"\n")
            process.stdin.flush()
            deliver = functools.partial(_deliver, process, drafts)
        yield deliver


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:  # Its input may be unsent.
        process.kill()
        process.wait()


def _deliver(process: subprocess.Popen[bytes], drafts: str, edition: str) -> None:
    assert process.stdout
    lines = process.stdout.read().decode(errors="replace").splitlines()
    if process.wait() == 0:
        with contextlib.suppress(OSError):  # There is none, or it is on another disk.
            os.rename(files.join(drafts, os.path.basename(edition)), edition)
            for line in lines:
                _log.info("%s", line)


def _draft(task: Task, store: str, drafts: str) -> None:
    from fedbeam.core.stores import recipe
    from fedbeam.core.stores.sharding import building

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
