"""Users' code has one way in: `module:name` in a task or, from Python, the object itself."""

import dataclasses
import hashlib
import inspect
import itertools
import os
import pathlib
import pkgutil
import sys
from collections.abc import Iterable
from typing import Any

from fedbeam.core.errors import InputError

OBJECT = "<object>:"

_objects: dict[str, Any] = {}
_numbers = itertools.count(1)
folders: list[str] = []
"""Where the task files that were read stand, with the latest last."""


def register(value: Any) -> str:
    """Returns a reference that stands for a Python object in a task."""
    for reference, known in _objects.items():
        if known is value:
            return reference
    name = getattr(value, "__name__", type(value).__name__)
    reference = f"{OBJECT}{name}#{next(_numbers)}"
    _objects[reference] = value
    return reference


def is_object(reference: str) -> bool:
    return reference.startswith(OBJECT)


def search_in(folder: str) -> None:
    """Lets `module:name` find the modules that stand beside a task file.

    They take the place of any of the same name that stand beside an earlier task.
    """
    if folders[-1:] == [folder]:
        return
    folders[:] = [*(other for other in folders if other != folder), folder]
    own = _modules(folder)
    rivals = {other: shared for other in folders[:-1] if (shared := own & _modules(other))}
    replaced = set().union(*rivals.values())
    for name in [name for name in sys.modules if name.partition(".")[0] in replaced]:
        source = getattr(sys.modules[name], "__file__", None) or ""
        if any(pathlib.Path(source).is_relative_to(other) for other in rivals):
            del sys.modules[name]
    ahead = [at for at, entry in enumerate(sys.path) if os.path.abspath(entry) in rivals]
    if ahead:
        sys.path.insert(ahead[0], folder)
    elif folder not in sys.path:
        sys.path.append(folder)


def search_last_in(folder: str) -> None:
    """For the modules that stand beside no task."""
    if folder not in folders:
        folders.insert(0, folder)
    if folder not in sys.path:
        sys.path.append(folder)


def _modules(folder: str) -> set[str]:
    return {module.name for module in pkgutil.iter_modules([folder])} - {"__main__"}


@dataclasses.dataclass(frozen=True)
class Bundle:
    """What another process needs before it can `load` some references."""

    objects: dict[str, Any] = dataclasses.field(default_factory=dict)
    folders: tuple[str, ...] = ()

    @classmethod
    def of(cls, references: Iterable[str] = ()) -> "Bundle":
        """Objects are pickled with it, so name them only for workers in other processes."""
        objects = {name: _objects[name] for name in references if name in _objects}
        return cls(objects, tuple(folders))

    def install(self) -> None:
        for reference, value in self.objects.items():
            _objects.setdefault(reference, value)
        if list(self.folders) != folders:
            for folder in self.folders:
                search_in(folder)


def load(reference: str, key: str) -> Any:
    """The object that a task names at `key`."""
    if is_object(reference):
        if reference not in _objects:
            raise InputError(f"{key} was given as a Python object: pass it again from Python")
        return _objects[reference]
    if ":" not in reference or ".py:" in reference:
        raise InputError(f"{key} takes module:name, such as steps:train; found {reference!r}")
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:
        raise InputError(
            f"{key}: cannot load {reference!r}: {type(error).__name__}: {error}"
        ) from error


def fingerprint(reference: str, key: str) -> str:
    """Changes when the code does: a digest of its module's file, or of the object."""
    value = load(reference, key)
    if source := getattr(sys.modules.get(reference.partition(":")[0]), "__file__", None):
        return hashlib.sha256(pathlib.Path(source).read_bytes()).hexdigest()
    code = value if inspect.isroutine(value) or inspect.isclass(value) else type(value)
    try:
        text = inspect.getsource(code)
    except (OSError, TypeError):  # Built in, or typed at a prompt.
        text = code.__qualname__
    return hashlib.sha256(text.encode()).hexdigest()
