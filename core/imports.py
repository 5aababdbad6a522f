"""Makes the imports of large libraries quicker."""

import contextlib
import gc
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator


class _Refusal:
    """A finder for `sys.meta_path`. None in `sys.modules` would not do: Cython hands it out."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def find_spec(self, name: str, *_: object) -> None:
        if name in self._names:
            raise ModuleNotFoundError(f"fedbeam has hidden {name}", name=name)


def hide(*names: str) -> Callable[[], None]:
    """Those not yet imported seem not to be installed, until the function returned is called."""
    sys.meta_path.insert(0, refusal := _Refusal(names))
    return lambda: sys.meta_path.remove(refusal)


def is_available(name: str) -> bool:
    """Whether a package is installed, and not hidden. It is not imported."""
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Pauses the garbage collector, which would walk an import's lasting objects many times."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # Together, these move all to the oldest generation, unread.
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()
