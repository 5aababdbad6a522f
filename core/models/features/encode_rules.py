"""Reading one entry of `model.encode`."""

import collections
import functools
import re
from collections.abc import Sequence

import numpy as np

from fedbeam.core import files
from fedbeam.core.errors import InputError
from fedbeam.core.models.features.selection import as_text, plain
from fedbeam.protos.task_model_pb2 import Encoding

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
NUMERIC = ("number", "standardize", "min_max", "image")


def check(key: str, rule: Encoding) -> None:
    """Refuses keys that would have no effect, or that contradict one another."""
    given = [field.name for field, _ in rule.ListFields()]
    for name in given:
        if name not in ("columns", "method", "fill", *_KEYS[rule.method]):
            methods = " or ".join(method for method, keys in _KEYS.items() if name in keys)
            raise InputError(f"{key}.{name} needs `method` to be {methods}")
    if rule.method == "image" and "fill" in given:
        raise InputError(f"{key}.fill does not apply to images")
    if sum(map(bool, (rule.vocabulary, rule.vocabulary_file, rule.hashed))) > 1:
        raise InputError(f"{key}: give only one of vocabulary, vocabulary_file and hashed")
    for first, second in (("mean", "stddev"), ("min", "max")):
        if len(getattr(rule, first)) != len(getattr(rule, second)):
            raise InputError(f"{key}: `{first}` and `{second}` must have as many numbers")
    offset, divisor = given_scale(rule)
    if not (np.isfinite([offset, divisor]).all() and (divisor > 0).all()):
        raise InputError(f"{key}: `stddev` must be above 0, and `max` above `min`")
    if isinstance(plain(rule.fill), list | dict):
        raise InputError(f"{key}.fill must be one value")


def given_scale(rule: Encoding) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and divisors that the task gives; empty where they are to be fitted."""
    if rule.method == "min_max":
        return np.array(rule.min), np.subtract(rule.max, rule.min)
    return np.array(rule.mean), np.array(rule.stddev)


def given_vocabulary(key: str, rule: Encoding) -> Sequence[str]:
    content = files.read(rule.vocabulary_file) if rule.vocabulary_file else b""
    return _vocabulary(key, rule.SerializeToString(), content)


@functools.lru_cache(maxsize=4)
def _vocabulary(key: str, entry: bytes, content: bytes) -> Sequence[str]:
    """Kept, as each of an entry's columns asks for it, in each check."""
    rule = Encoding.FromString(entry)
    words = [as_text(plain(value)) for value in rule.vocabulary]
    if rule.vocabulary_file:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{key}: {rule.vocabulary_file} is not UTF-8: {error}") from error
        words = re.split("[\r\n]", text)
    if rule.method != "characters":
        words = [word.strip().lower() if rule.method == "words" else word.strip() for word in words]
    words = [word for word in words if word]
    if rule.vocabulary_file and not words:
        raise InputError(f"{key}: {rule.vocabulary_file} is empty")
    if twice := [word for word, count in collections.Counter(words).items() if count > 1]:
        raise InputError(f"{key}: the vocabulary has {twice[0]!r} twice")
    if unreachable := [word for word in words if not _can_occur(word, rule.method)]:
        raise InputError(
            f"{key}: the vocabulary has {unreachable[0]!r}, which `{rule.method}` never gives; "
            "it takes one entry on each line, and nothing else"
        )
    return words


def _can_occur(word: str, method: str) -> bool:
    if method == "characters":
        return len(word) == 1
    return "\0" not in word and (method != "words" or len(word.split()) == 1)
