"""The vocabulary that an entry of `model.encode` gives, as a list or as a file."""

import collections
import functools
import re
from collections.abc import Sequence

from fedbeam.core import files
from fedbeam.core.errors import InputError
from fedbeam.core.models.features.selection import as_text, to_python
from fedbeam.protos.task_model_pb2 import Encoding


def given_vocabulary(key: str, rule: Encoding) -> Sequence[str]:
    """Empty if the entry gives none. `key` is its place in the task, for messages."""
    content = files.read(rule.vocabulary_file) if rule.vocabulary_file else b""
    return _vocabulary(key, rule.SerializeToString(), content)


@functools.lru_cache(maxsize=4)
def _vocabulary(key: str, entry: bytes, content: bytes) -> Sequence[str]:
    """Cached, since every column of an entry asks for it."""
    rule = Encoding.FromString(entry)
    words = [as_text(to_python(value)) for value in rule.vocabulary]
    if rule.vocabulary_file:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{key}: {rule.vocabulary_file} is not UTF-8: {error}") from error
        words = re.split("[\r\n]", text)
    if rule.method != "characters":
        words = [word.strip() for word in words]
    if rule.method == "words":
        words = [word.lower() for word in words]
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
