"""run.json: what a run is and how far it has got. Replacing it is what commits a checkpoint."""

import contextlib
import json
from typing import Any

from fedbeam.core import files
from fedbeam.core.errors import InputError, RunError

FORMAT_VERSION = 1
NAME = "run.json"
PENDING = ".pending"
"""Files wait here, under private names, until a commit publishes them."""


class Record:
    """A copy of a folder's run.json, which saves only if nobody else has saved since."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        path = files.join(folder, NAME)
        self._saved = files.read(path) if files.stat(path) else None
        self.fields: dict[str, Any] = {}
        if self._saved is None:
            return
        try:
            self.fields = json.loads(self._saved)
            version = int(self.fields["format_version"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is not the record of a fedbeam run") from error
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}: upgrade fedbeam to read it")

    @classmethod
    def of_launch(cls, folder: str, launch: str) -> "Record":
        """The record, with its last commit published, as long as `launch` still owns the run."""
        record = cls(folder)
        if record.fields.get("launch") != launch:
            raise _taken_over(folder)
        record.publish()
        return record

    def __getitem__(self, key: str) -> Any:
        return self.fields[key]

    def try_save(self, **changes: Any) -> bool:
        fields = {"format_version": FORMAT_VERSION, **self.fields, **changes}
        content = (to_json(fields) + "\n").encode()
        if saved := files.replace_if(files.join(self.folder, NAME), self._saved, content):
            self.fields, self._saved = fields, content
        return saved

    def save(self, **changes: Any) -> None:
        if not self.try_save(**changes):
            raise _taken_over(self.folder)

    def publish(self) -> None:
        """Carries out the last commit's moves and deletions. Safe to repeat, also concurrently."""
        commit = self.fields.get("commit", {})
        for source, target in commit.get("move", []):
            with contextlib.suppress(FileNotFoundError):
                files.move(self._path(source), self._path(target))
        for name in commit.get("delete", []):
            files.delete(self._path(name))

    def _path(self, name: str) -> str:
        if ".." in name.split("/"):
            raise InputError(f"{files.join(self.folder, NAME)} names {name!r}, outside the run")
        return files.join(self.folder, name)


def to_json(value: Any) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2)


def _taken_over(folder: str) -> RunError:
    return RunError(f"another launch has taken over {folder}; this one stops without writing")
