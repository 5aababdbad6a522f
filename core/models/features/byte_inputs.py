"""Keeps uint8 inputs, such as pixels, as uint8 until a step reads them.

They then take a quarter of the memory that they would as float32.
"""

import dataclasses
from collections.abc import Sequence

import pyarrow as pa

from fedbeam.core.models.features.encoder import Encoder
from fedbeam.core.models.features.feeds import Feed
from fedbeam.core.stores.column_values import leaf_type
from fedbeam.core.stores.schemas import find_column


def as_bytes(encoder: Encoder, schemas: Sequence[pa.Schema]) -> tuple[Encoder, dict[str, float]]:
    """An encoder that leaves such inputs as uint8, and what a step must divide each one by.

    `schemas` are those of all the data that it will encode.
    """
    inputs, divisors = list(encoder.inputs), {}
    for index, feed in enumerate(inputs):
        if not encoder.preprocess and _holds_bytes(feed, schemas):
            field = feed.fields[0]
            divisors[feed.name] = field.divisor[0] if field.divisor else 1.0
            field = dataclasses.replace(field, divisor=())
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
