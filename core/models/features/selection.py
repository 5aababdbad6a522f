"""Which columns a task names: for which input or output, and under which encoding."""

import dataclasses
import glob
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import pyarrow as pa
from google.protobuf import json_format, struct_pb2

from fedbeam.core.errors import InputError, suggest
from fedbeam.core.stores.schemas import find_column, fold_name
from fedbeam.protos.task_model_pb2 import Encoding
from fedbeam.protos.task_pb2 import Task

Choice = dict[str | None, list[str]]
"""Columns by the name of an input or output. A plain list stands under None."""


@dataclasses.dataclass(frozen=True)
class Selection:
    features: Choice
    labels: Choice
    rules: dict[str, tuple[str, Encoding]]
    """For a column: the place of its entry in the task, and the entry."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(columns_of(self.features) + columns_of(self.labels)))


def columns_of(choice: Choice) -> list[str]:
    return list(dict.fromkeys(column for columns in choice.values() for column in columns))


def as_text(value: Any) -> str:
    """A YAML scalar, spelled as Arrow spells the same value in a column."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def plain(value: struct_pb2.Value) -> Any:
    return json_format.MessageToDict(value) if value.WhichOneof("kind") else None


def select(task: Task, schema: pa.Schema) -> Selection:
    """Resolves the task's names and patterns against the data's columns."""
    model = task.model
    wanted, labels = _read(model.features, "model.features"), _read(model.label, "model.label")
    if bool(labels) == bool(model.next_token):
        raise InputError("model needs either `label`, the column to predict, or `next_token`")
    named = columns_of(wanted)
    labels = _expand(labels, schema, "model.label", _named(named, schema))
    if model.next_token:
        labels = {None: [find_column(schema, model.next_token, "model.next_token")]}
        wanted = wanted or labels
    wanted = wanted or {None: ["*"]}
    if model.exclude and not any(_is_pattern(name, schema) for name in columns_of(wanted)):
        raise InputError("model.exclude has no effect, as model.features has no pattern")
    excluded = _expand({None: list(model.exclude)}, schema, "model.exclude", [])
    ids = _named([task.data.partition.column], schema)
    taken = [*columns_of(labels), *columns_of(excluded), *ids]
    features = _expand(wanted, schema, "model.features", taken)
    if model.next_token and columns_of(labels)[0] not in columns_of(features):
        raise InputError(f"model.next_token: {model.next_token!r} must be one of model.features")
    return Selection(features, labels, _rules(model.encode, schema, features, labels))


def assign(choice: Choice, names: Sequence[str], key: str) -> list[list[str]]:
    """The columns for each of the model's inputs or outputs."""
    side = "input" if key == "model.features" else "output"
    if None in choice:
        columns = choice[None]
        if len(names) == 1:
            return [columns]
        if sorted(columns) == sorted(names):
            return [[name] for name in names]
        if len(columns) == len(names) and not set(columns) & set(names):
            return [[column] for column in columns]
        raise InputError(
            f"{key}: the model has {len(names)} {side}s ({', '.join(names)}); "
            "give a map from each of those names to its columns"
        )
    for name in choice:
        if name not in names:
            raise InputError(
                f"{key}: the model has no {side} {name!r}; {suggest(str(name), names)}"
            )
    if lacking := [name for name in names if name not in choice]:
        raise InputError(f"{key} gives no column for the model's {side} {lacking[0]!r}")
    return [choice[name] for name in names]


def _read(value: struct_pb2.Value, key: str) -> Choice:
    given = plain(value)
    if given is None:
        return {}
    groups = dict(sorted(given.items())) if isinstance(given, dict) else {None: given}
    choice: Choice = {}
    for name, group in groups.items():
        names = group if isinstance(group, list) else [group]
        if not names or any(each is None or isinstance(each, list | dict) for each in names):
            raise InputError(f"{key} must be a column, a list of columns, or a map to either")
        choice[name] = [as_text(each) for each in names]
    return choice


def _is_pattern(name: str, schema: pa.Schema) -> bool:
    return glob.has_magic(name) and not _named([name], schema)


def _named(names: Sequence[str], schema: pa.Schema) -> list[str]:
    folded = set(map(fold_name, names))
    return [column for column in schema.names if fold_name(column) in folded]


def _expand(choice: Choice, schema: pa.Schema, key: str, taken: Sequence[str]) -> Choice:
    """A pattern takes, in the data's order, the columns that no name or longer pattern takes."""
    names = columns_of(choice)
    found = {n: [find_column(schema, n, key)] for n in names if not _is_pattern(n, schema)}
    used = {*taken, *(columns[0] for columns in found.values())}
    for pattern in sorted((name for name in names if name not in found), key=len, reverse=True):
        found[pattern] = [
            c
            for c in schema.names
            if c not in used and fnmatchcase(fold_name(c), fold_name(pattern))
        ]
        if not found[pattern]:
            raise InputError(
                f"{key}: no column is left for {pattern!r}; {suggest('', schema.names)}"
            )
        used.update(found[pattern])
    return {slot: [c for name in group for c in found[name]] for slot, group in choice.items()}


def _rules(
    entries: Sequence[Encoding], schema: pa.Schema, features: Choice, labels: Choice
) -> dict[str, tuple[str, Encoding]]:
    inputs = set(columns_of(features))
    used = inputs | set(columns_of(labels))
    others = [column for column in schema.names if column not in inputs]
    groups: Choice = {f"model.encode[{i}]": list(entry.columns) for i, entry in enumerate(entries)}
    rules: dict[str, tuple[str, Encoding]] = {}
    expanded = _expand(groups, schema, "model.encode", others)
    for (key, columns), entry in zip(expanded.items(), entries, strict=True):
        for column in columns:
            if column not in used:
                raise InputError(f"{key}: column {column!r} is neither a feature nor a label")
            if rules.setdefault(column, (str(key), entry))[0] != key:
                raise InputError(f"model.encode has two entries for {column!r}")
    return rules
