"""Makes the imports of large libraries quicker. For processes that fedbeam owns."""

import contextlib
import gc
import importlib.util
import sys
from collections.abc import Collection, Iterator


class _RefusingFinder:
    """A finder for `sys.meta_path`. None in `sys.modules` would not do: Cython hands it out."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def find_spec(self, name: str, *_: object) -> None:
        if name in self._names:
            raise ModuleNotFoundError(f"fedbeam has hidden {name}", name=name)


def hide(*names: str) -> _RefusingFinder:
    """From now on, those of the modules that are not yet imported seem not to be installed."""
    finder = _RefusingFinder(names)
    sys.meta_path.insert(0, finder)
    return finder


@contextlib.contextmanager
def hidden(*names: str) -> Iterator[None]:
    """Hides the modules until the block ends."""
    finder = hide(*names)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def is_available(name: str) -> bool:
    """Whether a package is installed, and not hidden. It is not imported."""
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would walk an import's lasting objects many times."""
    gc.disable()
    try:
        yield
    finally:
        # Together, these two move every object to the oldest generation without visiting it.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
