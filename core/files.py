"""Files, local or on gs://. A file that is written here appears whole or not at all."""

import contextlib
import dataclasses
import fcntl
import functools
import glob as globbing
import os
import pathlib
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

GCS = "gs://"


@dataclasses.dataclass(frozen=True, order=True)
class FileInfo:
    path: str
    size: int
    version: int
    """Changes when the file is rewritten: the modification time in ns, or the GCS generation."""


def is_remote(path: str) -> bool:
    return path.startswith(GCS)


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


def absolute(path: str | os.PathLike[str], start: str = "") -> str:
    """A path that means the same from anywhere. A relative one starts at `start`."""
    path = os.path.expanduser(path)
    if not is_remote(path):
        path = os.path.join(start, path)
    if is_remote(path):
        return GCS + os.path.normpath(path.removeprefix(GCS))
    return os.path.abspath(path)


@functools.cache
def _client() -> Any:
    from google.cloud.storage import Client

    return Client()


def blob(path: str) -> Any:
    """The google.cloud.storage Blob at a gs:// path."""
    bucket, _, name = path.removeprefix(GCS).partition("/")
    return _client().bucket(bucket).blob(name)


def stat(path: str) -> FileInfo | None:
    """None where there is no such file."""
    if is_remote(path):
        wanted = blob(path)
        found = wanted.bucket.get_blob(wanted.name) if wanted.name else None
        return found and FileInfo(path, found.size, found.generation)
    if not os.path.isfile(path):
        return None
    status = os.stat(path)
    return FileInfo(path, status.st_size, status.st_mtime_ns)


def walk(folder: str) -> list[FileInfo]:
    """Every file below a folder, sorted by path. A missing folder has none."""
    if is_remote(folder):
        root = blob(join(folder, ""))
        return sorted(
            FileInfo(f"{GCS}{root.bucket.name}/{found.name}", found.size, found.generation)
            for found in root.bucket.list_blobs(prefix=root.name)
            if not found.name.endswith("/")
        )
    paths = (join(top, name) for top, _, names in os.walk(folder) for name in names)
    return sorted(filter(None, map(stat, paths)))


def match(pattern: str) -> list[FileInfo]:
    """The file of that very name, or else the files that the glob matches, sorted by path."""
    if literal := stat(pattern):
        return [literal]
    if not is_remote(pattern):
        return sorted(filter(None, map(stat, globbing.glob(pattern, recursive=True))))
    parts = pattern.split("/")
    fixed = next((i for i, part in enumerate(parts) if globbing.has_magic(part)), len(parts))
    below = walk("/".join(parts[:fixed])) if fixed < len(parts) else []
    return [info for info in below if pathlib.PurePosixPath(info.path).match(pattern)]


def open_read(path: str) -> IO[bytes]:
    """A seekable binary file. Raises FileNotFoundError."""
    if not is_remote(path):
        return open(path, "rb")
    if not stat(path):
        raise FileNotFoundError(2, "No such file", path)
    return blob(path).open("rb", chunk_size=1 << 20)


def read(path: str) -> bytes:
    with open_read(path) as file:
        return file.read()


@contextlib.contextmanager
def local_copy(path: str) -> Iterator[str]:
    """A local path with the file's content and name, for libraries that take only paths."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = join(scratch, os.path.basename(path))
        with open_read(path) as source, open(copy, "wb") as target:
            shutil.copyfileobj(source, target)
        yield copy


@contextlib.contextmanager
def writing(path: str) -> Iterator[str]:
    """Yields a local path to write, with the same extension. On success it becomes `path`."""
    folder, name = os.path.split(path)
    if is_remote(path):
        with tempfile.TemporaryDirectory() as scratch:
            yield join(scratch, name)
            blob(path).upload_from_filename(join(scratch, name))
        return
    os.makedirs(folder or ".", exist_ok=True)
    # A hidden folder, because DuckDB's `*.parquet` would match a hidden file.
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder or ".") as scratch:
        yield (draft := join(scratch, name))
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        os.replace(draft, path)


def write(path: str, content: bytes) -> None:
    with writing(path) as draft:
        pathlib.Path(draft).write_bytes(content)


def delete(path: str) -> None:
    """Deletes a file, if it is there."""
    if not is_remote(path):
        pathlib.Path(path).unlink(missing_ok=True)
    elif stat(path):
        blob(path).delete()


def move(source: str, target: str) -> None:
    """Moves a file within one file system or bucket. Raises FileNotFoundError."""
    if not stat(source):
        raise FileNotFoundError(2, "No such file", source)
    if not is_remote(source):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)
        return
    original = blob(source)
    original.bucket.rename_blob(original, blob(target).name)


def delete_folder(folder: str) -> None:
    """Deletes a folder and all below it, if it is there."""
    if not is_remote(folder):
        shutil.rmtree(folder, ignore_errors=True)
        return
    for info in walk(folder):
        delete(info.path)


@contextlib.contextmanager
def locked(path: str, wait: bool = True) -> Iterator[None]:
    """Holds a lock on a local file or folder, which ends with the process that holds it.

    Without `wait`, raises BlockingIOError where another holds it.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def replace_if(path: str, expected: bytes | None, content: bytes) -> bool:
    """Writes a file only if it holds `expected` (None: is absent). Of two rivals, one succeeds."""
    if not is_remote(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with locked(os.path.dirname(path)):
            if unchanged := (read(path) if stat(path) else None) == expected:
                write(path, content)
            return unchanged
    from google.api_core.exceptions import PreconditionFailed

    info = stat(path)
    generation = info.version if info else 0
    try:
        if (blob(path).download_as_bytes() if info else None) != expected:
            return False
        blob(path).upload_from_string(content, if_generation_match=generation)
    except PreconditionFailed:
        return read(path) == content  # The library retried a write whose answer was lost.
    return True
