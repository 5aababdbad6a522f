"""Neighbouring columns of numbers, encoded as one: a wide table then costs no Python per column."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from fedbeam.core.models.features.fields import Causes, Field
from fedbeam.core.stores import column_values


class Stretch:
    """Fields that differ at most in their column, their scale and their fill."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields, self._columns = fields, [field.column for field in fields]
        first = fields[0]
        self._joint = dataclasses.replace(
            first,
            width=len(fields),
            offset=[value for field in fields for value in field.offset],
            divisor=[v for field in fields for v in field.divisor]
            if first.offset
            else first.divisor,
            fill_numbers=[value for field in fields for value in field.fill_numbers],
        )

    def encode(self, table: pa.Table, dtype: np.dtype, causes: Causes) -> np.ndarray:
        """The same as each field's array, side by side."""
        part = table.select(self._columns)
        kinds = set(part.schema.types)
        scalars = all(column_values.is_numeric(kind) and not kind.num_fields for kind in kinds)
        if len(self._fields) == 1 or dtype.kind != "f" or not scalars:
            return self._one_by_one(table, dtype, causes)
        if not all(pa.types.is_integer(k) or k in (pa.float32(), pa.float64()) for k in kinds):
            part = part.cast(pa.schema((name, pa.float64()) for name in self._columns), safe=False)
        matrix = np.concatenate(
            [b.to_tensor(null_to_nan=True) for b in part.to_batches() if len(b)]
        )
        rows = pa.FixedSizeListArray.from_arrays(matrix.ravel(), len(self._fields))
        faults: Causes = {}
        array, _ = self._joint.encode(pa.chunked_array([rows]), dtype, faults)
        if bad := sorted(faults.keys() - causes.keys()):
            named: Causes = {}
            self._one_by_one(table.take(bad), dtype, named)
            causes |= {bad[row]: cause for row, cause in named.items()}
        return array

    def _one_by_one(self, table: pa.Table, dtype: np.dtype, causes: Causes) -> np.ndarray:
        parts = [field.encode(table[field.column], dtype, causes)[0] for field in self._fields]
        return np.concatenate([part.T for part in parts]).T


def stretches(fields: Sequence[Field]) -> list[Stretch]:
    def kind(field: Field) -> object:
        if field.method != "number" or field.width > 1 or field.padded:
            return id(field)
        scale = "own" if field.offset else field.divisor
        return scale, bool(field.fill_numbers), field.bounds, field.whole, field.ignored

    return [Stretch(list(run)) for _, run in itertools.groupby(fields, kind)]
