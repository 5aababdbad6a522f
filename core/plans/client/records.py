"""A store as a plan reads it."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from fedbeam.core.plans.outline import Feature
from fedbeam.core.stores.column_values import leaf_type
from fedbeam.core.stores.store import Store


def _with_float_leaves(column: pa.DataType) -> pa.DataType:
    is_list = hasattr(column, "value_field")
    return pa.large_list(_with_float_leaves(column.value_type)) if is_list else pa.float32()


class PlanStore(Store):
    """Serves a table's integers as floats where the plan parses floats.

    A CSV or JSON file does not say whether a whole number is a float. Records are not changed.
    """

    def __init__(self, path: str, features: Iterable[Feature], collection: int = 0) -> None:
        super().__init__(path, collection)
        self._features = list(features)

    def _open_collection(self, number: int) -> Store:
        if number != self._collection and number not in self._siblings:
            self._siblings[number] = PlanStore(self.path, self._features, number)
        return super()._open_collection(number)

    def _read_stored(
        self, clients: np.ndarray, stored: pa.Schema, names: list[str]
    ) -> tuple[pa.Table, np.ndarray, dict[int, str]]:
        table, counts, unreadable = super()._read_stored(clients, stored, names)
        floats = {feature.name for feature in self._features if feature.spec.dtype.kind == "f"}
        for index, field in enumerate(table.schema):
            if field.name in floats and pa.types.is_integer(leaf_type(field.type)):
                column = table[index].cast(_with_float_leaves(field.type), safe=False)
                table = table.set_column(index, field.name, column)
        return table, counts, unreadable
