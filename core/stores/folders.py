"""A store's folder: `store.json` names the current edition, a subfolder that never changes.

Changed input makes a new edition, so a run that reads the old one is not disturbed. On a local
disk, readers and builders hold a shared lock on their edition, and the others can be deleted.
"""

import contextlib
import fcntl
import json
import os
import re
import weakref
from typing import Any

from fedbeam.core import files
from fedbeam.core.errors import InputError

FORMAT = "fedbeam-store"
VERSION = 1
POINTER = "store.json"
MANIFEST = "manifest.json"

_EDITION = re.compile("[0-9a-f]{16}")


def read_json(folder: str, name: str) -> dict[str, Any] | None:
    """The pointer or the manifest, or None where the folder has none of ours."""
    try:
        content = json.loads(files.read(files.join(folder, name)))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        return None
    if content["version"] > VERSION:
        raise InputError(
            f"{folder} is a store of format {content['version']}, and this fedbeam reads up to "
            f"{VERSION}: upgrade fedbeam"
        )
    return content


def write_json(folder: str, name: str, **content: Any) -> None:
    text = json.dumps({"format": FORMAT, "version": VERSION, **content}, indent=1)
    files.write(files.join(folder, name), text.encode())


def current(folder: str) -> str:
    """The edition that a store's folder points to. An edition stands for itself."""
    pointer = read_json(folder, POINTER)
    return files.join(folder, pointer["edition"]) if pointer and pointer["edition"] else folder


def claim(folder: str) -> None:
    """Marks a new or empty folder as a store, and refuses any other that is not one."""
    if read_json(folder, POINTER):
        return
    if files.stat(folder):
        raise InputError(f"{folder} is a file, and a store needs a folder")
    found = (info.path for info in files.walk(folder))
    others = [path for path in found if not path.endswith("/" + POINTER) or "/.draft-" not in path]
    if others and not read_json(folder, POINTER):  # Another launch may just have claimed it.
        raise InputError(
            f"{folder} is not a store and holds other files, such as {others[0]}: "
            "choose a new or empty folder"
        )
    write_json(folder, POINTER, edition=None)


class Hold:
    """Keeps an edition from being deleted, for as long as this object or its process lives."""

    def __init__(self, edition: str, create: bool = False):
        while not files.is_remote(edition):
            if create:
                os.makedirs(edition, exist_ok=True)
            try:
                descriptor = os.open(edition, os.O_RDONLY)
                weakref.finalize(self, os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            except OSError:  # No such folder, or no locks; then `discard` gets none either.
                return
            if os.fstat(descriptor).st_nlink:  # It was not deleted during the wait.
                return


def publish(edition: str) -> None:
    """Makes a finished edition the current one, and deletes local ones that nobody holds."""
    folder, name = edition.rsplit("/", 1)
    if current(folder) == edition:
        return
    write_json(folder, POINTER, edition=name)
    for other in [] if files.is_remote(folder) else os.listdir(folder):
        if other != name and _EDITION.fullmatch(other):
            discard(files.join(folder, other))


def discard(edition: str) -> None:
    """Deletes a local edition unless it is held. On gs:// nobody can tell, so it stays."""
    with contextlib.suppress(OSError), files.locked(edition, wait=False):
        files.delete(files.join(edition, MANIFEST))
        files.delete_folder(edition)
