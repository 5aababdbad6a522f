"""Whole jobs: the Python entry points and the command line.

Each is imported when first used, since Beam and TensorFlow take seconds to load.
"""

import importlib
from typing import Any

_MODULES = {
    "simulate": "simulation",
    "open_job": "simulation",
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
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
