"""What makes two launches the same run: every setting and input that can change the answer."""

import functools
import hashlib
import os
import re
from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from fedbeam.core import files, user_code
from fedbeam.core.errors import InputError
from fedbeam.core.task import yaml_proto
from fedbeam.protos.task_pb2 import Task

_SWITCHES = (
    "training.early_stopping",
    "aggregation.adaptive_clip",
    "analytics.errors",
    "evaluation",
    "privacy",
    "privacy.adaptive_clip",
    "fleet",
    "fleet.retry",
)
"""Sections that turn something on even when they are empty."""


def is_data(key: str) -> bool:
    """Whether the key says where examples are. They are known by content, so they may move."""
    return bool(re.fullmatch(r"data\.(.*\.)?(files|store)|evaluation\.files", key))


def task_identity(task: Task) -> dict[str, Any]:
    """JSON values by dotted key. Files and code stand in it as digests."""
    identity: dict[str, Any] = {}
    for key, message, field in yaml_proto.walk(task, skip_free=True):
        rule = yaml_proto.rule_of(field)
        if is_data(key):
            continue
        if rule.input or rule.code:
            values = yaml_proto.values_of(message, field)
            identity[key] = {"digest": [_digest(value, rule.input, key) for value in values]}
        elif not _is_default(key, getattr(message, field.name), field):
            identity[key] = yaml_proto.to_mapping(message)[field.name]
    for section in _SWITCHES:
        *above, name = section.split(".")
        is_empty = not any(key.startswith(f"{section}.") for key in identity)
        if is_empty and functools.reduce(getattr, above, task).HasField(name):
            identity[section] = {"digest": []}
    if task.privacy.target_epsilon:
        identity["training.rounds, from which the noise was solved,"] = task.training.rounds
    return identity


def _is_default(key: str, value: Any, field: FieldDescriptor) -> bool:
    """Whether leaving the key out means the same. An optimizer's epsilon has several defaults."""
    is_fixed = field.has_default_value and not key.endswith("_optimizer.epsilon")
    return is_fixed and value == field.default_value


def data_identity(source: dict[str, Any]) -> dict[str, Any]:
    """A store's `source`, with its files named from the folder that they share."""
    described = source.get("files", {})
    shared = os.path.commonpath([os.path.dirname(f"/{path}") for path in described] or ["/"])
    named = {os.path.relpath(f"/{p}", shared): {"digest": about} for p, about in described.items()}
    return source | {"files": named}


def _digest(value: str, is_file: bool, key: str) -> str:
    if user_code.is_object(value) or not is_file:
        return user_code.fingerprint(value, key)
    digest = hashlib.sha256()
    if not (matches := files.match(value)):
        raise InputError(f"{key}: no file at {value}")
    for info in matches:
        with files.open_read(info.path) as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()


def differences(before: Any, now: Any, key: str = "") -> Iterator[str]:
    """A phrase for each place where two JSON values differ."""
    if before == now:
        return
    if any(isinstance(side, dict) and "digest" in side for side in (before, now)):
        yield f"{key} {'is new' if before is None else 'is gone' if now is None else 'has changed'}"
    elif isinstance(before, dict) and isinstance(now, dict):
        for name in before | now:
            yield from differences(before.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    else:
        yield f"{key} was {_show(before)} and is now {_show(now)}"


def _show(value: Any) -> str:
    return "unset" if value is None else str(value)[:80]
