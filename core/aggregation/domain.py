"""The groups of a private group-by that are known beforehand."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core.aggregation import grouping
from fedbeam.core.errors import InputError


@dataclasses.dataclass(frozen=True)
class Domain:
    """Every combination of the keys' values. With no keys, there is one combination."""

    values: Sequence[tuple[str, pa.Array]] = ()
    """Each key's name and its values, in the group-by's order."""

    def __post_init__(self) -> None:
        for name, values in self.values:
            _require_distinct(name, values)

    @property
    def size(self) -> int:
        return math.prod(len(values) for _, values in self.values)

    def contains(self, keys: Sequence[pa.ChunkedArray], rows: int) -> np.ndarray:
        """Returns a mask of the rows whose keys are all in the domain."""
        inside = np.ones(rows, bool)
        for (name, values), key in zip(self.values, keys, strict=False):
            listed = pa.chunked_array([_cast(name, values, key.type)])
            both = grouping.as_bits(grouping.unify([key, listed], name))
            inside &= pc.is_in(both[:rows], both[rows:]).to_numpy(zero_copy_only=False)
        return inside

    def groups(self, schema: pa.Schema) -> pa.Table:
        """A partial of nulls with a row for each combination, the first key varying fastest."""
        columns, stride = [], 1
        for (name, values), kind in zip(self.values, schema.types, strict=False):
            values = _cast(name, values, kind)
            _require_distinct(name, values)  # "1" and "01" are one integer.
            columns.append(values.take(np.arange(self.size) // stride % len(values)))
            stride *= len(values)
        columns += [pa.nulls(self.size, kind) for kind in schema.types[len(columns) :]]
        return pa.table(columns, schema.names)


def _cast(name: str, values: pa.Array, kind: pa.DataType) -> pa.Array:
    """A key's values in the type of the uploaded keys, so that the two compare."""
    fractions = pa.types.is_floating(values.type) and pa.types.is_integer(kind)
    try:
        return values if fractions or pa.types.is_null(kind) else values.cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"the domain of {name!r} must be {kind}: {error}") from None


def _require_distinct(name: str, values: pa.Array) -> None:
    if not len(values) or len(values.unique()) < len(values):
        raise InputError(f"the domain of {name!r} must list one or more values, each once")
