"""Keeps what native libraries print, at any log level, off the user's terminal."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator

_redirecting = threading.RLock()
"""Two threads that overlapped could restore each other's null device."""


@contextlib.contextmanager
def native_output_dropped() -> Iterator[None]:
    """Points the process's standard error at the null device."""
    with _redirecting, open(os.devnull, "wb") as null:
        sys.stderr.flush()
        saved = os.dup(2)
        try:
            os.dup2(null.fileno(), 2)
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


@contextlib.contextmanager
def absl_silenced() -> Iterator[None]:
    """Drops what TensorFlow and Keras log through absl."""
    absl = logging.getLogger("absl")
    absl.disabled, was_disabled = True, absl.disabled
    try:
        yield
    finally:
        absl.disabled = was_disabled
