"""Reading one entry of `model.encode`."""

import collections
import functools
import re
from collections.abc import Sequence

from fedbeam.core import files
from fedbeam.core.errors import InputError
from fedbeam.core.models.features.selection import as_text, plain
from fedbeam.protos.task_model_pb2 import Encoding

NUMERIC = ("number", "standardize", "min_max", "image")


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
