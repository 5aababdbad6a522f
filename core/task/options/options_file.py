"""Options from a text proto, a binary proto or a tf.data.Options."""

import logging
import os
import re
import sys
from typing import Any

from google.protobuf import message, text_format
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from fedbeam.core import files
from fedbeam.core.errors import InputError
from fedbeam.protos.dataset_options_pb2 import AutoShardPolicy, Options

_log = logging.getLogger(__name__)

_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
# TensorFlow later moved three fields into a message of their own, at field 7.
_AUTOTUNE_OPTIONS = 7
_MOVED = {1: "autotune", 2: "autotune_cpu_budget", 3: "autotune_ram_budget"}


def read_options(source: str | os.PathLike[str] | bytes | Any) -> Options:
    """Reads a file's path, a file's content, or a tf.data.Options."""
    if isinstance(source, Options):
        return source
    if isinstance(source, bytes):
        return _parse(source, "options")
    tf = sys.modules.get("tensorflow")  # Whoever holds a tf.data.Options has imported it.
    if tf and isinstance(source, tf.data.Options):
        from fedbeam.core.internals import tensorflow_api

        return _parse(tensorflow_api.serialized_options(source), "options")
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"options must be a mapping or the path of a file; found {source!r:.60}")
    path = os.fspath(source)
    try:
        return _parse(files.read(path), path)
    except OSError as error:
        raise InputError(f"options: cannot read {path}: {error.strerror}") from error


def _parse(content: bytes, place: str) -> Options:
    """Every binary Options that sets a field has a control byte, and no text has one."""
    try:
        if _CONTROL_BYTE.search(content):
            options = _upgraded(Options.FromString(content), place)
        else:
            options = text_format.Parse(content.decode("utf-8-sig"), Options())
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError) as error:
        raise InputError(f"{place} is not an Options message: {error}") from error
    if (policy := options.distribute_options.auto_shard_policy) not in AutoShardPolicy.values():
        raise InputError(f"{place}: auto_shard_policy {policy} is not AUTO, FILE, DATA or OFF")
    return options


def _upgraded(options: Options, place: str) -> Options:
    """Takes in the autotuning fields of today's TensorFlow, and drops its other additions."""
    dropped = len(_unknown(options.optimization_options))
    for field in _unknown(options):
        if field.field_number != _AUTOTUNE_OPTIONS or not isinstance(field.data, bytes):
            dropped += field.data != b""
            continue
        for inner in _unknown(Empty.FromString(field.data)):
            if inner.field_number in _MOVED and isinstance(inner.data, int):
                setattr(options.optimization_options, _MOVED[inner.field_number], inner.data)
            else:
                dropped += 1
    if dropped:
        _log.warning("%s: left out %d setting(s) that Options does not have", place, dropped)
    options.DiscardUnknownFields()
    return options


def _unknown(parsed: message.Message) -> Any:
    """The fields that its type does not declare, each with `field_number` and `data`."""
    return UnknownFieldSet(parsed)
