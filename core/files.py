"""Files, local or on gs://. A file that is written here appears whole or not at all."""

import base64
import contextlib
import dataclasses
import errno
import fcntl
import fnmatch
import functools
import glob as globbing
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

from fedbeam.core.errors import InputError

GCS = "gs://"

PathLike = str | os.PathLike[str]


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
    if not path:
        raise InputError("a path is empty; the working directory is `.`")
    if not is_remote(path):
        if re.match(r"\w+://", path):
            raise InputError(f"{path} is neither a local path nor a gs:// one")
        path = os.path.join(start, path)
    if is_remote(path):
        return GCS + os.path.normpath(path.removeprefix(GCS))
    return os.path.abspath(path)


@contextlib.contextmanager
def cloud_errors(place: str) -> Iterator[None]:
    """Turns Google Cloud's errors into the OSErrors that local files raise."""
    from google.api_core import exceptions
    from google.auth.exceptions import GoogleAuthError

    try:
        yield
    except exceptions.NotFound as error:
        raise FileNotFoundError(errno.ENOENT, "No such bucket or object", place) from error
    except (GoogleAuthError, exceptions.Forbidden, exceptions.Unauthorized) as error:
        raise PermissionError(errno.EACCES, f"Google Cloud refused: {error}", place) from error
    except exceptions.GoogleAPIError as error:
        raise OSError(errno.EIO, f"Google Cloud failed: {error}", place) from error


@functools.cache
def _client(emulator: str | None) -> Any:
    """One for each address, which the library reads from the environment only once."""
    from google.cloud.storage import Client

    return Client(project=None)


def blob(path: str) -> Any:
    """The google.cloud.storage Blob at a gs:// path."""
    bucket, _, name = path.removeprefix(GCS).partition("/")
    return _client(os.environ.get("STORAGE_EMULATOR_HOST")).bucket(bucket).blob(name)


def stat(path: str) -> FileInfo | None:
    """None where there is no such file."""
    if is_remote(path):
        with cloud_errors(path):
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
        with cloud_errors(folder):
            root = blob(join(folder, ""))
            return sorted(
                FileInfo(f"{GCS}{root.bucket.name}/{found.name}", found.size, found.generation)
                for found in root.bucket.list_blobs(prefix=root.name)
                if not found.name.endswith("/")
            )
    paths = (join(top, name) for top, _, names in os.walk(folder) for name in names)
    return sorted(filter(None, map(stat, paths)))


def exists(path: str) -> bool:
    """Whether it is a file, or a folder with a file somewhere below it."""
    return bool(stat(path) or walk(path))


def match(pattern: str) -> list[FileInfo]:
    """The file of that very name, or else the files that the glob matches, sorted by path."""
    if literal := stat(pattern):
        return [literal]
    if not is_remote(pattern):
        return sorted(filter(None, map(stat, globbing.glob(pattern, recursive=True))))
    parts = pattern.split("/")
    fixed = next((i for i, part in enumerate(parts) if globbing.has_magic(part)), len(parts))
    below = walk("/".join(parts[:fixed])) if fixed < len(parts) else []
    return [info for info in below if _fits(info.path.split("/"), parts)]


def _fits(names: list[str], patterns: list[str]) -> bool:
    """As in a local glob, `*` stays within a folder and `**` crosses any number of them."""
    if not (names and patterns):
        return not (names or patterns)
    if patterns[0] == "**":
        return any(_fits(names[skip:], patterns[1:]) for skip in range(len(names) + 1))
    return fnmatch.fnmatchcase(names[0], patterns[0]) and _fits(names[1:], patterns[1:])


def open_read(path: str) -> IO[bytes]:
    """A seekable binary file. Raises FileNotFoundError."""
    if not is_remote(path):
        return open(path, "rb")
    with cloud_errors(path):
        (found := blob(path)).reload()  # Pins the generation, so that every read sees one version.
        return found.open("rb", chunk_size=1 << 20)


def read(path: str) -> bytes:
    if not is_remote(path):
        return pathlib.Path(path).read_bytes()
    with cloud_errors(path):
        return blob(path).download_as_bytes()


def checksum(path: str) -> str | None:
    """A file's CRC-32C, in hex; None where there is no such file. Cloud Storage keeps one."""
    import google_crc32c

    if is_remote(path):
        with cloud_errors(path):
            wanted = blob(path)
            found = wanted.bucket.get_blob(wanted.name)
        return base64.b64decode(found.crc32c).hex() if found else None
    crc = google_crc32c.Checksum()
    try:
        with open(path, "rb") as file:
            while chunk := file.read(1 << 20):
                crc.update(chunk)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    return crc.digest().hex()


def checksums(folder: str, names: Iterable[str]) -> dict[str, str | None]:
    """The `checksum` of each of some files in a folder, by name."""
    paths = {name: join(folder, name) for name in names}
    if not is_remote(folder):
        return {name: checksum(path) for name, path in paths.items()}
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(paths, pool.map(checksum, paths.values()), strict=True))


@contextlib.contextmanager
def local_copy(path: str) -> Iterator[str]:
    """A local path with the file's content and name, for libraries that take only paths."""
    if not is_remote(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = join(scratch, os.path.basename(path))
        with cloud_errors(path), open(copy, "wb") as target:
            blob(path).download_to_file(target)
        yield copy


@contextlib.contextmanager
def writing(path: str) -> Iterator[str]:
    """Yields a local path to write, with the same extension. On success it becomes `path`."""
    folder, name = os.path.split(path)
    if is_remote(path):
        with tempfile.TemporaryDirectory() as scratch:
            yield join(scratch, name)
            with cloud_errors(path):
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


def copy(source: str, target: str) -> None:
    with local_copy(source) as content, writing(target) as draft:
        shutil.copyfile(content, draft)


def delete(path: str) -> None:
    """Deletes a file, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if not is_remote(path):
            os.remove(path)
            return
        with cloud_errors(path):
            blob(path).delete()


def move(source: str, target: str) -> None:
    """Moves a file within one file system or bucket. Raises FileNotFoundError."""
    if not is_remote(source):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)
        return
    with cloud_errors(source):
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
    if (read(path) if info else None) != expected:
        return False
    with cloud_errors(path):
        try:
            blob(path).upload_from_string(content, if_generation_match=info.version if info else 0)
        except PreconditionFailed:
            return read(path) == content  # The library retried a write whose answer was lost.
    return True
