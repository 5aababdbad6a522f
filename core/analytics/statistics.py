"""Turns a task's `analytics` section into the statistics that the server computes."""

from typing import Any

import pyarrow as pa

from fedbeam.core.aggregation.bounding import Bounds
from fedbeam.core.aggregation.group_by import Column, GroupBy
from fedbeam.core.aggregation.mechanisms import Budget
from fedbeam.core.aggregation.private_group_by import PrivateGroupBy
from fedbeam.core.aggregation.quantile import Quantile
from fedbeam.core.aggregation.statistic import Statistic
from fedbeam.core.analytics import sqlite_values
from fedbeam.core.errors import InputError
from fedbeam.core.task.checks.query_keys import quantile_column
from fedbeam.protos.task_analytics_pb2 import Analytics, AnalyticsBounds


def build_statistics(analytics: Analytics, key_types: dict[str, pa.DataType]) -> list[Statistic]:
    """Builds the group-by, if there are sums, and then the quantiles.

    Each sum and each quantile gets an equal share of epsilon. `key_types` has the types of the keys
    that are dates, times or booleans in the data.
    """
    privacy = analytics.privacy
    total_budget = Budget(privacy.epsilon, privacy.delta) if analytics.HasField("privacy") else None
    shares = len(analytics.sum) + len(analytics.quantiles)
    statistics: list[Statistic] = []
    keys = [Column(name, name) for name in analytics.group_by]
    if analytics.sum and total_budget:
        sums = [Column(name, name, bounds=_bounds(privacy.bounds[name])) for name in analytics.sum]
        domain = []
        if privacy.domain:
            domain = [
                _domain(list(privacy.domain[key]), key, key_types.get(key))
                for key in analytics.group_by
            ]
        try:
            group_by = PrivateGroupBy(
                keys,
                sums,
                analytics.min_clients,
                spends=Budget(total_budget.share(len(sums) / shares).epsilon, total_budget.delta),
                max_groups=privacy.max_groups or 1,
                domain=domain or None,
            )
        except InputError as error:
            raise InputError(f"analytics.privacy: {error}") from None
        statistics.append(group_by)
    elif analytics.sum:
        sums = [Column(name, name) for name in analytics.sum]
        statistics.append(GroupBy(keys, sums, analytics.min_clients))
    budget = Budget(total_budget.share(1 / shares).epsilon, 0.0) if total_budget else None
    return statistics + [
        Quantile(q.column, quantile_column(q), q.quantile, budget) for q in analytics.quantiles
    ]


def _bounds(bounds: AnalyticsBounds) -> Bounds:
    norms = {name: getattr(bounds, name) for name in ("linf", "l1", "l2")}
    return Bounds(
        **{name: norm for name, norm in norms.items() if norm}, signed=not bounds.non_negative
    )


def _domain(listed: list[Any], key: str, kind: pa.DataType | None) -> pa.Array:
    """A key's listed values as SQLite would give them. A task's numbers all arrive as floats."""
    place = f"analytics.privacy.domain.{key}"
    items = []
    for value in listed:
        if not isinstance(value, str | float | bool | None):
            raise InputError(f"{place} must be a flat list")
        if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
            if abs(value) >= 2**53:
                raise InputError(f"{place}: put a number this large in quotes")
            value = int(value)
        items.append(value)
    if any(isinstance(item, str) for item in items):
        items = [None if item is None else str(item) for item in items]
    column = pa.chunked_array([items], None if items else pa.null())
    if kind and pa.types.is_temporal(kind) and column.type == pa.string():
        try:
            naive = pa.timestamp(kind.unit) if pa.types.is_timestamp(kind) else kind
            column = sqlite_values.to_sqlite(column.cast(naive), key)
        except pa.ArrowInvalid as error:
            raise InputError(f"{place}: {error}") from None
    return column.combine_chunks()
