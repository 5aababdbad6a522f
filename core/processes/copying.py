"""Copies a user's object to another process, with the user's code that it needs, as it now is."""

import contextlib
import functools
import io
import linecache
import marshal
import os
import pickle
import pkgutil
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from fedbeam.core.processes import users_modules

_CachedFunction = type(functools.cache(print))
_CODE = (types.FunctionType, _CachedFunction, types.ModuleType, type)

_registering = threading.Lock()
"""cloudpickle's list of modules is the whole process's."""
_this_thread = threading.local()


def dumps(value: Any) -> bytes:
    """Raises whatever pickling raises.

    A module's global that cannot be pickled, such as a lock, is named in place of being copied.
    The other process then takes it from a fresh import of that module.
    """
    with by_value():
        try:
            return _dump(value, {})
        except Exception:
            return _dump(value, _unpicklable_globals())


def loads(content: bytes) -> Any:
    file = io.BytesIO(content)
    value = _Unpickler(file).load()
    linecache.cache.update(pickle.load(file))
    return value


@contextlib.contextmanager
def by_value() -> Iterator[None]:
    """Within this, cloudpickle copies the user's classes and functions. Nested use costs nothing.

    By default it would name them, and the other process would import whatever is on disk.
    """
    if getattr(_this_thread, "by_value", False):
        yield
        return
    with _registering:
        _this_thread.by_value = True
        already = cloudpickle.list_registry_pickle_by_value()
        modules = [each for name, each in users_modules.loaded().items() if name not in already]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            _this_thread.by_value = False
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def _dump(value: Any, named: dict[int, str]) -> bytes:
    file = io.BytesIO()
    pickler = _NamingPickler(file, named) if named else _Pickler(file)
    pickler.dump(value)
    pickle.dump(pickler.cells, file)
    return file.getvalue()


def _unpicklable_globals() -> dict[int, str]:
    """`module:name` for each, by the object's id."""
    named = {}
    for module_name, module in users_modules.loaded().items():
        if module_name == "__main__":  # Importing it would run the user's program again.
            continue
        for name, value in vars(module).copy().items():
            if name.startswith("__") or isinstance(value, _CODE) or _is_tf_function(value):
                continue
            try:
                _dump(value, {})
            except Exception:
                named[id(value)] = f"{module_name}:{name}"
    return named


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.cells: dict[str, Any] = {}
        """The source of notebooks' cells, for tracebacks and for TensorFlow's AutoGraph."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            path = value.co_filename
            if path in linecache.cache and not os.path.exists(path):
                self.cells[path] = linecache.cache[path]
            # cloudpickle would drop the file's name, and the source could then not be found.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, _CachedFunction) and _is_copied(value.__module__):
            # It would be pickled by name, and then read the globals of a fresh import.
            return _cached_function, (value.__wrapped__, value.cache_parameters())
        if _is_tf_function(value):
            # Once it has been called it holds graphs, which do not pickle.
            return _tf_function, (value.python_function, value.input_signature)
        keras = sys.modules.get("keras")
        if keras and isinstance(value, keras.Loss | keras.Metric):
            # Keras would pickle its config, which may lack a subclass's settings.
            return object.__new__, (type(value),), vars(value)
        for plain in (list, dict, set):  # Keras's own kinds of these do not unpickle.
            if isinstance(value, plain) and type(value).__module__.startswith("keras."):
                return plain, (plain(value),)
        return super().reducer_override(value)


def _is_copied(module: str) -> bool:
    return module == "__main__" or module in cloudpickle.list_registry_pickle_by_value()


def _cached_function(function: Callable[..., Any], settings: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**settings)(function)


def _is_tf_function(value: Any) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and isinstance(value, tf.types.experimental.PolymorphicFunction)


def _tf_function(function: Callable[..., Any], input_signature: Any) -> Callable[..., Any]:
    import tensorflow as tf

    return tf.function(function, input_signature)


class _NamingPickler(_Pickler):
    def __init__(self, file: io.BytesIO, named: dict[int, str]) -> None:
        super().__init__(file)
        self._named = named

    def persistent_id(self, value: Any) -> str | None:
        return self._named.get(id(value))


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return pkgutil.resolve_name(name)
