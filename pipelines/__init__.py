"""Whole jobs: the Python entry points and the command line.

Each is imported when first used, since Beam and TensorFlow take seconds to load.
"""

import contextlib
import importlib
import sys
from typing import Any

from fedbeam.core import imports

_MODULES = {
    "simulate": "simulating",
    "open_job": "simulating",
    "demo": "demonstration",
    "shard": "sharding",
    "inspect": "inspection",
    "run_client": "single_client",
    "sweep": "sweeping",
    "report": "reporting",
    "to_tensorboard": "reporting",
    "export": "exporting",
    "bench_tflite": "tflite_benchmark",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = f"{__name__}.{_MODULES[name]}"
    with contextlib.nullcontext() if module in sys.modules else imports.uncollected():
        return getattr(importlib.import_module(module), name)
