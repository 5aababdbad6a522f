"""Who may write to a run's folder.

A local folder is locked while its launch lives. Everywhere, run.json names one launch, and only
that launch can commit: on gs:// a new launch takes over, and the old one stops at its next commit.
"""

import contextlib
import os
import pathlib
from collections.abc import Iterator

from fedbeam.core import files
from fedbeam.core.contracts.names import PRODUCTS, ROW_TABLES
from fedbeam.core.errors import InputError, RunError
from fedbeam.core.results.record import NAME, Record

_RESULTS = (*ROW_TABLES, "tensors", *PRODUCTS)


@contextlib.contextmanager
def exclusive(folder: str) -> Iterator[None]:
    """Creates a local folder and locks it. One that is then left empty is removed again."""
    if files.is_remote(folder):
        try:
            open_record(folder)
        except FileNotFoundError as error:
            raise InputError(f"cannot write to {folder}: there is no such bucket") from error
        yield
        return
    open_record(folder)  # A folder that is refused is left untouched.
    lock = pathlib.Path(folder, ".lock")
    with contextlib.ExitStack() as stack:
        try:
            existed = os.path.isdir(folder)
            os.makedirs(folder, exist_ok=True)
            lock.touch()
            stack.enter_context(files.locked(str(lock), wait=False))
        except BlockingIOError:
            raise RunError(f"another launch is writing to {folder}") from None
        except OSError as error:
            raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from error
        try:
            yield
        finally:
            if os.listdir(folder) == [lock.name]:
                lock.unlink()
                if not existed:
                    os.rmdir(folder)


def open_record(folder: str) -> Record:
    """The folder's record, empty for a new run. Refuses a folder where a run would overwrite."""
    record = Record(folder)
    parent, _, folder_name = folder.rpartition("/")
    if folder_name in _RESULTS and files.stat(files.join(parent, NAME)):
        raise InputError(
            f"{folder} is a table of the run in {parent}: choose another output folder"
        )
    if record.fields:
        return record
    for name in _RESULTS:
        if files.exists(files.join(folder, name)):
            raise InputError(
                f"{folder} has {name} but no {NAME}, so it is not a run that can be continued: "
                "choose another output folder"
            )
    return record
