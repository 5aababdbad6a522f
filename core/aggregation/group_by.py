"""Grouped sums and quantiles across clients. With sums alone, this is fedsql_group_by."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from fedbeam.core.aggregation import grouping, number_lists
from fedbeam.core.aggregation.bounding import Bounds
from fedbeam.core.aggregation.mechanisms import Budget
from fedbeam.core.aggregation.statistic import Draw, ReleasedTable, Uploads

CONTRIBUTORS = "contributors"


@dataclasses.dataclass(frozen=True)
class Column:
    """A key or a sum of a group-by."""

    input: str
    output: str
    """A key with an empty name is grouped on, and not shown."""
    type: pa.DataType | None = None
    """The output's type. If None, it follows from the values."""
    bounds: Bounds = dataclasses.field(default_factory=Bounds)
    """Read by a private group-by only."""


@dataclasses.dataclass(frozen=True)
class QuantileColumn:
    """A quantile of a group-by. Nulls and NaN are left out, and a group of only those has null."""

    input: str
    output: str
    quantile: float
    range: tuple[float, float] = (-math.inf, math.inf)
    """What numbers are clamped to. Read by a private group-by only."""


@dataclasses.dataclass(frozen=True)
class GroupBy:
    """Takes sums and quantiles of columns over the rows that have the same keys.

    Keys compare by their bits, and null is a key. With no keys there is one group. A partial has a
    row for each group: the keys, then `sum0`, `sum1`, ..., then any counts, and a list
    `numbers/COLUMN` for each column that has quantiles.
    """

    keys: Sequence[Column]
    sums: Sequence[Column]
    min_contributors: int = 0
    as_server: bool = False
    """Whether to behave as a real server: a client counts as a contributor once for each of its
    rows, and groups are in order of appearance, or shuffled if some may be left out. Otherwise a
    client counts once, and groups are sorted by key."""
    quantiles: Sequence[QuantileColumn] = ()

    @property
    def inputs(self) -> list[str]:
        return [column.input for column in (*self.keys, *self.sums)] + self._quantile_inputs

    @property
    def _quantile_inputs(self) -> list[str]:
        return list(dict.fromkeys(column.input for column in self.quantiles))

    @property
    def budget(self) -> Budget | None:
        return None

    def add(self, uploads: Uploads, seed: int) -> pa.Table:
        keys = [uploads.columns[key.input] for key in self.keys]
        groups, first = grouping.factorize(keys, len(uploads.owners))
        keys = [key.take(first) for key in keys]
        values = [grouping.widen(uploads.columns[column.input]) for column in self.sums]
        columns = {f"key{index}": key for index, key in enumerate(keys)}
        columns |= {f"sum{i}": sums for i, sums in enumerate(grouping.add_by(groups, values))}
        columns |= self._extra_columns(uploads, groups, keys, len(first), seed)
        for name in self._quantile_inputs:
            numbers = grouping.floats(uploads.columns[name], null=math.nan)
            columns[f"numbers/{name}"] = number_lists.collect(numbers, groups, len(first))
        return pa.table(columns)

    def _extra_columns(
        self, uploads: Uploads, groups: np.ndarray, keys: list[pa.Array], size: int, seed: int
    ) -> dict[str, np.ndarray | pa.Array]:
        """Returns a partial's further columns. Numbers merge by addition, and lists by joining."""
        if not self.min_contributors:
            return {}
        if not self.as_server:  # Keep one row for each pair of a client and a group.
            groups = np.unique(uploads.owners * size + groups) % max(size, 1)
        return {CONTRIBUTORS: np.bincount(groups, minlength=size)}

    def compact(self, partials: Sequence[pa.Table]) -> pa.Table:
        if len(partials) == 1:
            return partials[0]
        names, count = partials[0].column_names, len(self.keys)
        labels = dict(zip(names, self.inputs[: count + len(self.sums)], strict=False))
        columns = {
            name: grouping.unify([partial[name] for partial in partials], labels.get(name, name))
            for name in names
        }
        keys = [columns[name] for name in names[:count]]
        groups, first = grouping.factorize(keys, len(columns[names[0]]))
        merged = {name: columns[name].take(first) for name in names[:count]}
        for name in names[count:]:
            if columns[name].type == number_lists.LISTS:
                merged[name] = number_lists.join_by(groups, columns[name], len(first))
        if added := [name for name in names if name not in merged]:
            sums = grouping.add_by(groups, [columns[name] for name in added])
            merged |= zip(added, sums, strict=True)
        return pa.table([merged[name] for name in names], names)

    def exact(self, total: pa.Table) -> pa.Table:
        return self._exact_output(total if self.as_server else self._sorted(total))

    def release(self, total: pa.Table, draws: Iterable[Draw]) -> Iterator[ReleasedTable]:
        for draw in draws:
            if not self.min_contributors:
                yield ReleasedTable(self.exact(total))
                continue
            kept = total.filter(total[CONTRIBUTORS].to_numpy() >= self.min_contributors)
            yield ReleasedTable(self._shuffled(self._exact_output(self._sorted(kept)), draw))

    def _sorted(self, total: pa.Table) -> pa.Table:
        return total.take(grouping.key_order(total.columns[: len(self.keys)], total.num_rows))

    def _shuffled(self, table: pa.Table, draw: Draw) -> pa.Table:
        """Shuffles the rows as a server does: sorted rows would leak the order of a hidden key."""
        return table.take(draw.rng.permutation(table.num_rows)) if self.as_server else table

    def _exact_output(self, total: pa.Table) -> pa.Table:
        sums = [total[f"sum{index}"] for index in range(len(self.sums))]
        return self._output(total.columns[: len(self.keys)], sums, self._exact_quantiles(total))

    def _exact_quantiles(self, total: pa.Table) -> list[np.ndarray]:
        return [
            number_lists.at_rank(total[f"numbers/{column.input}"], column.quantile)
            for column in self.quantiles
        ]

    def _output(
        self, keys: Sequence[pa.Array], sums: Sequence[pa.Array], quantiles: Sequence[np.ndarray]
    ) -> pa.Table:
        columns = {
            key.output: values.cast(key.type or values.type)
            for key, values in zip(self.keys, keys, strict=True)
            if key.output
        }
        for column, values in zip(self.sums, sums, strict=True):
            columns[column.output] = grouping.narrow(values, column.type, column.output)
        for quantile, numbers in zip(self.quantiles, quantiles, strict=True):
            columns[quantile.output] = pa.array(numbers, mask=np.isnan(numbers))
        return pa.table(columns)
