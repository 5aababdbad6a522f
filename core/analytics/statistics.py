"""Turns a task's `analytics` section into the statistics that the server computes."""

import math
from typing import Any

import pyarrow as pa

from fedbeam.core.aggregation.bounding import Bounds
from fedbeam.core.aggregation.domain import Domain
from fedbeam.core.aggregation.group_by import Column, GroupBy, QuantileColumn
from fedbeam.core.aggregation.group_selection import GroupSelection
from fedbeam.core.aggregation.mechanisms import Budget
from fedbeam.core.aggregation.private_group_by import PrivateGroupBy
from fedbeam.core.aggregation.quantile import Quantile
from fedbeam.core.aggregation.statistic import Statistic
from fedbeam.core.analytics import sqlite_values
from fedbeam.core.errors import InputError
from fedbeam.core.task.checks.query_keys import quantile_column
from fedbeam.protos.task_analytics_pb2 import Analytics, AnalyticsBounds, AnalyticsQuantile

MECHANISMS = 2
"""The version of the mechanisms that a new run gets. A stored run keeps its own: its totals have
that version's form, and two mechanisms that drew the same noise would cancel it between them."""


def build_statistics(
    analytics: Analytics, key_types: dict[str, pa.DataType], version: int = MECHANISMS
) -> list[Statistic]:
    """Builds what the server computes, with the mechanisms of that version.

    `key_types` has the types of the keys that are dates, times or booleans in the data.
    """
    if version == 1:
        return _first_version(analytics, key_types)
    quantiles = [
        QuantileColumn(each.column, quantile_column(each), each.quantile, _range(each))
        for each in analytics.quantiles
    ]
    budget = Budget(analytics.privacy.epsilon, analytics.privacy.delta)
    return [_group_by(analytics, key_types, quantiles, budget, _selection(analytics))]


def _selection(analytics: Analytics) -> GroupSelection:
    if not analytics.min_clients and (analytics.privacy.domain or not analytics.group_by):
        return GroupSelection.ALL
    if analytics.privacy.choose_groups_by == "sums":
        return GroupSelection.SUMS
    # With no keys there is one count, which replacing a client changes no more than removing one.
    return GroupSelection.CONTRIBUTORS if analytics.group_by else GroupSelection.SERVER


def _first_version(analytics: Analytics, key_types: dict[str, pa.DataType]) -> list[Statistic]:
    """The statistics of release 0.2.0: a group-by of any sums, and then a server's quantiles."""
    total = Budget(analytics.privacy.epsilon, analytics.privacy.delta)
    shares = len(analytics.sum) + len(analytics.quantiles)
    statistics: list[Statistic] = []
    if analytics.sum:
        selection = _selection(analytics)
        if selection is not GroupSelection.ALL:
            selection = GroupSelection.NOISY_COUNT if analytics.min_clients else GroupSelection.SUMS
        budget = Budget(total.share(len(analytics.sum) / shares).epsilon, total.delta)
        statistics.append(_group_by(analytics, key_types, [], budget, selection, False))
    each = Budget(total.share(1 / shares).epsilon, 0.0) if analytics.HasField("privacy") else None
    return statistics + [
        Quantile(q.column, quantile_column(q), q.quantile, each) for q in analytics.quantiles
    ]


def _group_by(
    analytics: Analytics,
    key_types: dict[str, pa.DataType],
    quantiles: list[QuantileColumn],
    budget: Budget,
    selection: GroupSelection,
    filters_first: bool = True,
) -> GroupBy:
    """The task's group-by. The last three arguments count only if the task has `privacy`."""
    keys, privacy = [Column(name, name) for name in analytics.group_by], analytics.privacy
    if not analytics.HasField("privacy"):
        sums = [Column(name, name) for name in analytics.sum]
        return GroupBy(keys, sums, analytics.min_clients, quantiles=quantiles)
    domain = [
        (key, _domain(list(privacy.domain[key]), key, key_types.get(key)))
        for key in analytics.group_by
        if privacy.domain
    ]
    try:
        return PrivateGroupBy(
            keys,
            [Column(name, name, bounds=_bounds(privacy.bounds[name])) for name in analytics.sum],
            analytics.min_clients,
            quantiles=quantiles,
            spends=budget,
            max_groups=privacy.max_groups or 1,
            selection=selection,
            domain=Domain(domain),
            filters_first=filters_first,
        )
    except InputError as error:
        raise InputError(f"analytics.privacy: {error}") from None


def _range(quantile: AnalyticsQuantile) -> tuple[float, float]:
    low = quantile.min if quantile.HasField("min") else -math.inf
    return low, quantile.max if quantile.HasField("max") else math.inf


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
