"""The fitted preprocessing: from a table's rows to the arrays that a model and its loss take."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fedbeam.core.errors import InputError
from fedbeam.core.models.features import rows, wide
from fedbeam.core.models.features.fields import Causes, Field
from fedbeam.core.stores.schemas import find_column, plain_table

FORMAT_VERSION = 1

Structure = Any
"""An array's name, or lists and dicts of them, nested as the model's inputs or outputs are."""


class ArraySpec(NamedTuple):
    """One example's part of an array. The dtype `object` means bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Feed:
    """One input of the model, or one label: its fields side by side, reshaped."""

    name: str
    shape: Sequence[int]
    dtype: str
    fields: Sequence[Field]
    classes: int = 0
    """For a label that is a class: how many the output has."""
    one_hot: bool = False
    """The class is spread over a last axis, which `shape` includes."""
    mask_shape: Sequence[int] = ()
    """For a padded label: the shape of an array that is 1 at real steps and 0 at padding."""
    threshold: float = 0.5
    """For a binary label: an output above this is the second class. It is 0 for a logit."""

    @property
    def mask_name(self) -> str:
        return f"mask/{self.name}"

    @functools.cached_property
    def _stretches(self) -> list[wide.Stretch]:
        return wide.stretches(self.fields)

    def encode(self, table: pa.Table, causes: Causes) -> dict[str, np.ndarray]:
        dtype, count = np.dtype(self.dtype), table.num_rows
        if len(self.fields) == 1:
            array, lengths = self.fields[0].encode(table[self.fields[0].column], dtype, causes)
        else:
            array = np.hstack([each.encode(table, dtype, causes) for each in self._stretches])
        if self.one_hot:
            array = (array[..., None] == np.arange(self.classes)).astype(dtype)
        arrays = {self.name: array.reshape(count, *self.shape)}
        if self.mask_shape:
            steps = math.prod(self.mask_shape)
            real = np.arange(steps) * (self.fields[0].width // steps) < lengths[:, None]
            arrays[self.mask_name] = real.astype(np.float32).reshape(count, *self.mask_shape)
        return arrays

    def decode(self, output: np.ndarray) -> np.ndarray:
        first = self.fields[0]
        if self.classes and first.method != "one_hot":
            ids = (output[..., 0] > self.threshold) * 1
            ids = ids if output.shape[-1] == 1 else output.argmax(-1)
            if not first.vocabulary:
                return ids
            names = np.full(self.classes, None, object)
            names[first.first_id :][: len(first.vocabulary)] = first.vocabulary
            return names[ids]
        offset = np.concatenate([np.resize(f.offset or [0], f.width) for f in self.fields])
        scale = np.concatenate([np.resize(f.divisor or [1], f.width) for f in self.fields])
        return output * scale.reshape(self.shape) + offset.reshape(self.shape)


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Encodes each row by itself, so that a row's arrays never depend on its neighbours."""

    inputs: Sequence[Feed]
    input_structure: Structure
    targets: Sequence[Feed] = ()
    """One for each of the model's outputs, in their flat order."""
    target_structure: Structure = None
    preprocess: str = ""
    """The reference to the user's function, if there is one."""
    preprocess_columns: Sequence[str] = ()

    def to_json(self) -> str:
        def given(part: Any) -> dict[str, Any]:
            pairs = ((field, getattr(part, field.name)) for field in dataclasses.fields(part))
            return {field.name: value for field, value in pairs if value != field.default}

        return json.dumps({"format_version": FORMAT_VERSION, **given(self)}, default=given)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Encoder":
        saved = json.loads(text)
        if (version := saved.pop("format_version")) > FORMAT_VERSION:
            raise InputError(f"the preprocessing has format {version}: it needs a newer fedbeam")
        for key in ("inputs", "targets"):
            saved[key] = [
                Feed(**{**feed, "fields": [Field(**each) for each in feed["fields"]]})
                for feed in saved.get(key, ())
            ]
        return cls(**saved)

    @functools.cached_property
    def columns(self) -> list[str]:
        """The columns that `encode` reads."""
        named = (field.column for feed in (*self.inputs, *self.targets) for field in feed.fields)
        return list(dict.fromkeys(self.preprocess_columns or named))

    @functools.cached_property
    def specs(self) -> dict[str, ArraySpec]:
        """The arrays that `encode` gives."""
        feeds = (*self.inputs, *self.targets)
        return {feed.name: ArraySpec(tuple(feed.shape), np.dtype(feed.dtype)) for feed in feeds} | {
            feed.mask_name: ArraySpec(tuple(feed.mask_shape), np.dtype(np.float32))
            for feed in self.targets
            if feed.mask_shape
        }

    def encode(self, table: pa.Table) -> tuple[dict[str, np.ndarray], Causes]:
        """The arrays, and why each bad row is bad. A bad row's place in the arrays is arbitrary."""
        parts, causes = rows.isolating(self._encode, table)
        if len(parts) == 1 and len(parts[0][0]) == table.num_rows:
            return parts[0][1]
        arrays = {
            name: np.full((table.num_rows, *shape), b"" if dtype.hasobject else 0, dtype)
            for name, (shape, dtype) in self.specs.items()
        }
        for span, (part, bad) in parts:
            causes |= {span[row]: cause for row, cause in bad.items()}
            for name, array in part.items():
                arrays[name][span.start : span.stop] = array
        return arrays, causes

    def _encode(self, table: pa.Table) -> tuple[dict[str, np.ndarray], Causes]:
        if not table.num_rows:
            return {name: np.zeros((0, *s.shape), s.dtype) for name, s in self.specs.items()}, {}
        table = rows.preprocess(self.preprocess, table)
        arrays: dict[str, np.ndarray] = {}
        causes: Causes = {}
        for feed in (*self.inputs, *self.targets):
            arrays |= feed.encode(table, causes)
        return arrays, causes

    def model_inputs(self, arrays: Mapping[str, Any]) -> Any:
        """The arrays, or tensors in their place, nested as the model takes them."""
        return _pack(self.input_structure, arrays)

    def labels(self, arrays: Mapping[str, Any]) -> Any:
        """The labels, nested as the model's outputs are."""
        return _pack(self.target_structure, arrays)

    def label_masks(self, arrays: Mapping[str, Any]) -> list[Any]:
        """For each flat output: the weight of each step of a padded label, or else None."""
        return [arrays[feed.mask_name] if feed.mask_shape else None for feed in self.targets]

    def transform(self, data: Any) -> Any:
        """The model's inputs for new rows: an Arrow table, a DataFrame or a dict of columns.

        They need no label. A row that cannot be encoded is an InputError.
        """
        table = plain_table(pa.table(data))
        encoder = dataclasses.replace(self, targets=(), preprocess_columns=())
        if not self.preprocess:
            found = [find_column(table.schema, name, "model.features") for name in encoder.columns]
            table = table.select(found).rename_columns(encoder.columns)
        arrays, causes = encoder.encode(table)
        if causes:
            raise InputError(f"row {min(causes)}: {causes[min(causes)]}")
        return self.model_inputs(arrays)

    def decode(self, outputs: Any) -> Any:
        """A model's outputs in the labels' own terms: the likeliest class, or unscaled numbers.

        An id that has no name gives None.
        """
        flat = _unpack(self.target_structure, outputs)
        return self.labels({f.name: f.decode(np.asarray(flat[f.name])) for f in self.targets})


def _pack(structure: Structure, arrays: Mapping[str, Any]) -> Any:
    if isinstance(structure, str):
        return arrays[structure]
    if isinstance(structure, dict):
        return {key: _pack(part, arrays) for key, part in structure.items()}
    return [_pack(part, arrays) for part in structure]


def _unpack(structure: Structure, nested: Any) -> dict[str, Any]:
    if isinstance(structure, str):
        return {structure: nested}
    parts = structure.items() if isinstance(structure, dict) else enumerate(structure)
    return {name: leaf for key, part in parts for name, leaf in _unpack(part, nested[key]).items()}
