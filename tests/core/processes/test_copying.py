"""A copy of a user's function sees its module's globals as they were when it was made."""

import importlib
import sys

import pytest

from fedbeam.core.processes import copying

MODULE = """
import functools
import threading

import tensorflow as tf

LOCK = threading.Lock()
SCALE = 1

@functools.cache
def cached(n):
    return cached(n - 1) + SCALE if n else 0

@functools.lru_cache(maxsize=2)
def cached_with_lock(n):
    with LOCK:
        return n * SCALE

@tf.function
def traced_with_lock(n):
    with LOCK:
        return n * SCALE
"""


@pytest.mark.parametrize("name", ["cached", "cached_with_lock", "traced_with_lock"])
def test_a_decorated_function_is_copied_with_the_globals_that_were_set(name, tmp_path, monkeypatch):
    (tmp_path / "decorated_code.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        module = importlib.import_module("decorated_code")
        module.SCALE = 3
        content = copying.dumps(getattr(module, name))
        del sys.modules["decorated_code"]  # As in another process.
        assert int(copying.loads(content)(2)) == 6
    finally:
        sys.modules.pop("decorated_code", None)
