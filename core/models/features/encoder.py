"""The fitted preprocessing: from a table's rows to the arrays that a model and its loss take."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.errors import InputError
from fedbeam.core.models.features import rows
from fedbeam.core.models.features.feeds import Feed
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
class Encoder:
    """A run's fitted preprocessing: from rows to a model's inputs, and from outputs to labels.

    Each row is encoded by itself, so its arrays never depend on the other rows.

    Example:
        encoder = saved_encoder("runs/table/model.keras")
        predictions = encoder.decode(model(encoder.transform(rows)))

    Attributes:
        inputs: How each of the model's inputs is made from columns, in their flat order.
        input_structure: The names of `inputs`, nested as the model takes them.
        targets: How the label of each of the model's outputs is made, in their flat order.
            Empty for a task with no label.
        target_structure: The names of `targets`, nested as the model gives its outputs.
        preprocess: The `module:name` of the task's `model.preprocess` function, or "".
        preprocess_columns: The columns that this function is given.
    """

    inputs: Sequence[Feed]
    input_structure: Structure
    targets: Sequence[Feed] = ()
    target_structure: Structure = None
    preprocess: str = ""
    preprocess_columns: Sequence[str] = ()

    def to_json(self) -> str:
        """The text of `encoder.json`. It leaves out attributes that have their defaults."""

        def non_defaults(part: Any) -> dict[str, Any]:
            pairs = ((field, getattr(part, field.name)) for field in dataclasses.fields(part))
            return {field.name: value for field, value in pairs if value != field.default}

        return json.dumps(
            {"format_version": FORMAT_VERSION, **non_defaults(self)}, default=non_defaults
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> "Encoder":
        """Reads what `to_json` wrote, in this release or an earlier one."""
        saved = json.loads(text)
        if (version := saved.pop("format_version")) > FORMAT_VERSION:
            raise InputError(f"the preprocessing has format {version}: it needs a newer fedbeam")
        for key in ("inputs", "targets"):
            saved[key] = [_read_feed(feed) for feed in saved.get(key, ())]
        return cls(**saved)

    @functools.cached_property
    def columns(self) -> list[str]:
        """The columns that `encode` reads."""
        named = [field.column for feed in (*self.inputs, *self.targets) for field in feed.fields]
        named += [feed.weight.column for feed in self.targets if feed.weight]
        return list(dict.fromkeys(self.preprocess_columns or named))

    @functools.cached_property
    def specs(self) -> dict[str, ArraySpec]:
        """The arrays that `encode` gives."""
        feeds = (*self.inputs, *self.targets)
        specs = {feed.name: ArraySpec(tuple(feed.shape), np.dtype(feed.dtype)) for feed in feeds}
        for feed in self.targets:
            if feed.mask_shape:
                specs[feed.mask_name] = ArraySpec(tuple(feed.mask_shape), np.dtype(np.float32))
            if feed.weight or feed.class_weights:
                specs[feed.weight_name] = ArraySpec(tuple(feed.weight_shape), np.dtype(np.float32))
        return specs

    def describe_features(self, most: int = 40) -> str:
        """The columns that feed the model, by input if it has several, and up to `most` of each."""
        parts = []
        for feed in self.inputs:
            names = ", ".join(field.column for field in feed.fields[:most])
            if len(feed.fields) > most:
                names += f" and {len(feed.fields) - most:,} more"
            has_several = len(self.inputs) > 1
            parts.append(f"{feed.name.removeprefix('x/')} from {names}" if has_several else names)
        return "; ".join(parts)

    def encode(self, table: pa.Table) -> tuple[Tensors, Causes]:
        """Encodes the inputs and the labels of rows.

        Args:
            table: Rows that have all of `columns`.

        Returns:
            The arrays of `specs`, and the cause for each row that cannot be encoded. The arrays
            hold arbitrary values in those rows.
        """
        parts, causes = rows.apply_around_errors(self._encode, table)
        if len(parts) == 1:
            span, encoded = parts[0]
            if len(span) == table.num_rows:
                return encoded
        arrays = {
            name: np.full((table.num_rows, *shape), b"" if dtype.hasobject else 0, dtype)
            for name, (shape, dtype) in self.specs.items()
        }
        for span, (part, part_causes) in parts:
            causes |= {span[row]: cause for row, cause in part_causes.items()}
            for name, array in part.items():
                arrays[name][span.start : span.stop] = array
        return arrays, causes

    def _encode(self, table: pa.Table) -> tuple[Tensors, Causes]:
        if not table.num_rows:
            return {name: np.zeros((0, *s.shape), s.dtype) for name, s in self.specs.items()}, {}
        table = rows.preprocess(self.preprocess, table)
        arrays: Tensors = {}
        causes: Causes = {}
        for feed in (*self.inputs, *self.targets):
            arrays |= feed.encode(table, causes)
        return arrays, causes

    def model_inputs(self, arrays: Mapping[str, Any]) -> Any:
        """The arrays, or tensors in their place, nested as the model takes them."""
        return _pack(self.input_structure, arrays)

    def labels(self, arrays: Mapping[str, Any]) -> Any:
        """The labels, nested as the model's outputs are. None for a task with no label."""
        return _pack(self.target_structure, arrays) if self.targets else None

    def label_masks(self, arrays: Mapping[str, Any]) -> list[Any]:
        """For each flat output: the weight of each step of a padded label, or else None."""
        return [arrays[feed.mask_name] if feed.mask_shape else None for feed in self.targets]

    def sample_weights(self, arrays: Mapping[str, Any], training: bool = True) -> list[Any]:
        """For each of `targets`: what Keras takes as its `sample_weight`, or None.

        The shape is (rows,), or for an output with steps (rows, steps) or (rows, 1). As in Keras,
        `class_weight` counts only in `training`, and not in evaluation.
        """
        return [
            arrays[feed.weight_name] if feed.weight or (training and feed.class_weights) else None
            for feed in self.targets
        ]

    def transform(self, data: Any) -> Any:
        """Makes the model's inputs from new rows, which need no label.

        Args:
            data: An Arrow table, a DataFrame or a dict of columns.

        Returns:
            NumPy arrays, nested as the model takes them.

        Raises:
            InputError: A column is missing, or a row cannot be encoded.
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
        """Turns the model's outputs into predictions in the labels' own terms.

        Args:
            outputs: What the model gave for a batch.

        Returns:
            An array for each output, nested as the outputs are: the likeliest class, or numbers
            in the label's units. A class that has no name in the vocabulary gives None.
            With no label, the outputs are returned as they are.
        """
        if not self.targets:
            return outputs
        flat = _unpack(self.target_structure, outputs)
        return self.labels({f.name: f.decode(np.asarray(flat[f.name])) for f in self.targets})


def _read_feed(saved: dict[str, Any]) -> Feed:
    saved["fields"] = [Field(**each) for each in saved["fields"]]
    if "weight" in saved:
        saved["weight"] = Field(**saved["weight"])
    return Feed(**saved)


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
