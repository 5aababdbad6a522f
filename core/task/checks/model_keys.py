"""Checks a task's `model` section, as far as that is possible without the data or the model."""

import numpy as np

from fedbeam.core.errors import InputError
from fedbeam.core.task.checks.keys import given
from fedbeam.protos.task_model_pb2 import Encoding, Model

_SYMBOLS = ("vocabulary", "vocabulary_file", "hashed", "size")
_KEYS = {
    "number": ("divide_by", "length"),
    "standardize": ("mean", "stddev", "length"),
    "min_max": ("min", "max", "length"),
    "image": ("divide_by",),
    "index": (*_SYMBOLS, "length"),
    "one_hot": _SYMBOLS,
    "words": (*_SYMBOLS, "length"),
    "characters": (*_SYMBOLS, "length"),
}
"""The keys that each method of `model.encode` takes."""


def check_model(model: Model) -> None:
    for index, rule in enumerate(model.encode):
        _check_encoding(f"model.encode[{index}]", rule)


def _check_encoding(key: str, rule: Encoding) -> None:
    """Refuses keys that would have no effect, or that contradict one another."""
    for name in given(rule):
        if name not in ("columns", "method", "fill", *_KEYS[rule.method]):
            methods = " or ".join(method for method, keys in _KEYS.items() if name in keys)
            raise InputError(f"{key}.{name} needs `method` to be {methods}")
    if rule.method == "image" and "fill" in given(rule):
        raise InputError(f"{key}.fill does not apply to images")
    sources = [each for each in (rule.vocabulary, rule.vocabulary_file, rule.hashed) if each]
    if len(sources) > 1:
        raise InputError(f"{key}: give only one of vocabulary, vocabulary_file and hashed")
    for first, second in (("mean", "stddev"), ("min", "max")):
        if len(getattr(rule, first)) != len(getattr(rule, second)):
            raise InputError(f"{key}: `{first}` and `{second}` must have as many numbers")
    offset, divisor = given_scale(rule)
    if not (np.isfinite([offset, divisor]).all() and (divisor > 0).all()):
        raise InputError(f"{key}: `stddev` must be above 0, and `max` above `min`")
    if rule.fill.WhichOneof("kind") in ("list_value", "struct_value"):
        raise InputError(f"{key}.fill must be one value")


def given_scale(rule: Encoding) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and divisors that the task gives; empty where they are to be fitted."""
    if rule.method == "min_max":
        return np.array(rule.min), np.subtract(rule.max, rule.min)
    return np.array(rule.mean), np.array(rule.stddev)
