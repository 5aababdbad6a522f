"""Keeps inputs that are bytes as bytes until a step reads them, in a quarter of the memory."""

import dataclasses
from collections.abc import Sequence

import pyarrow as pa

from fedbeam.core.models.features.encoder import Encoder, Feed
from fedbeam.core.stores.column_values import leaf_type
from fedbeam.core.stores.schemas import find_column


def as_bytes(encoder: Encoder, schemas: Sequence[pa.Schema]) -> tuple[Encoder, dict[str, float]]:
    """An encoder that leaves those inputs as uint8, and by name what each is to be divided by.

    `schemas` are those of all the data that it will encode.
    """
    inputs, divisors = list(encoder.inputs), {}
    for index, feed in enumerate(inputs):
        if not encoder.preprocess and _holds_bytes(feed, schemas):
            divisors[feed.name] = (feed.fields[0].divisor or [1.0])[0]
            field = dataclasses.replace(feed.fields[0], divisor=())
            inputs[index] = dataclasses.replace(feed, dtype="uint8", fields=[field])
    return dataclasses.replace(encoder, inputs=inputs), divisors


def _holds_bytes(feed: Feed, schemas: Sequence[pa.Schema]) -> bool:
    field = feed.fields[0]
    if len(feed.fields) > 1 or feed.dtype != "float32" or field.method != "number":
        return False
    if field.offset or field.fill_numbers or field.bounds or field.whole:
        return False
    kinds = (schema.field(find_column(schema, field.column, "model")).type for schema in schemas)
    return bool(field.image) or all(leaf_type(kind) == pa.uint8() for kind in kinds)
