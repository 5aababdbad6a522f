"""Gives whole numbers as int64 to a model that declares no type, since float32 rounds an id."""

import dataclasses
from collections.abc import Sequence

import keras
import numpy as np
import pyarrow as pa

from fedbeam.core.models import trial_calls
from fedbeam.core.models.features import inputs
from fedbeam.core.models.features.column_specs import ColumnSpec
from fedbeam.core.models.features.encoder import Encoder
from fedbeam.core.models.features.feeds import Feed
from fedbeam.core.models.features.fields import Field
from fedbeam.core.models.signature import ModelTensor
from fedbeam.core.stores.column_values import leaf_type


def at_full_width(
    model: keras.Model, encoder: Encoder, matched: Sequence[tuple[ModelTensor, list[ColumnSpec]]]
) -> list[Feed]:
    """The encoder's inputs, as integers where their columns are and the model takes them so.

    A model that was written for floats keeps them: it fails on integers, or truncates its results.
    """
    feeds = list(encoder.inputs)
    first = model.layers[:1] if isinstance(model, keras.Sequential) else []
    if any(keras.backend.is_float_dtype(layer.compute_dtype) for layer in first):
        return feeds  # A Sequential model casts its input to its first layer's type.
    for index, (tensor, specs) in enumerate(matched):
        fields = feeds[index].fields
        types = [leaf_type(spec.sample.type) for spec in specs]
        could_round = any(map(_could_round, fields, types))
        if tensor.dtype is None and could_round and all(map(_is_whole, fields, types)):
            dtype = "uint64" if all(kind == pa.uint64() for kind in types) else "int64"
            whole = inputs.input_feed(dataclasses.replace(tensor, dtype=dtype), specs, fields)
            if _takes_integers(model, dataclasses.replace(encoder, inputs=feeds), whole):
                feeds[index] = whole
    return feeds


def _could_round(field: Field, kind: pa.DataType) -> bool:
    return field.method == "number" and pa.types.is_integer(kind) and kind.bit_width > 16


def _is_whole(field: Field, kind: pa.DataType) -> bool:
    if field.method != "number":
        return True
    has_whole_fill = all(float(fill).is_integer() for fill in field.fill_numbers)
    is_integer = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    return is_integer and has_whole_fill and not field.divisor


def _takes_integers(model: keras.Model, encoder: Encoder, feed: Feed) -> bool:
    """Whether small integers give what the same floats give, or else only they work."""
    others = trial_calls.ones(model, encoder)
    shape = others[feed.name].shape

    def outputs(values: np.ndarray) -> list[np.ndarray] | None:
        try:
            found, _ = trial_calls.call(model, encoder, others | {feed.name: values}, training=True)
        except Exception:
            return None
        return [np.asarray(output, np.float64) for output in found]

    for count in (7, 2):  # The model may have fewer than 7 ids.
        values = np.arange(1, 1 + np.prod(shape)).reshape(shape) % count
        of_floats, of_integers = (
            outputs(values.astype("float32")),
            outputs(values.astype(feed.dtype)),
        )
        if of_floats is not None and of_integers is not None:
            pairs = zip(of_floats, of_integers, strict=True)
            return all(np.allclose(*pair, rtol=1e-3, atol=1e-6, equal_nan=True) for pair in pairs)
        if of_floats is not None or of_integers is not None:
            return of_floats is None
    return False
