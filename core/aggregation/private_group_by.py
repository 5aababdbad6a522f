"""Grouped sums and quantiles with differential privacy for each client.

With sums alone, this is fedsql_dp_group_by (Wilson et al., 2020, "Differentially private SQL with
bounded user contribution").
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedbeam.core import randomness
from fedbeam.core.aggregation import grouping, number_lists
from fedbeam.core.aggregation.bounding import sample_numbers, sample_rows
from fedbeam.core.aggregation.domain import Domain
from fedbeam.core.aggregation.group_by import CONTRIBUTORS, GroupBy
from fedbeam.core.aggregation.group_selection import GroupSelection
from fedbeam.core.aggregation.mechanisms import Budget, Mechanism, calibrate
from fedbeam.core.aggregation.quantile_scan import QuantileScan, scan_noise
from fedbeam.core.aggregation.statistic import Deviation, Draw, ReleasedTable, Uploads
from fedbeam.core.errors import InputError

MAX_DOMAIN = 10_000_000


class _NoisyColumn(NamedTuple):
    mechanism: Mechanism
    values: np.ndarray
    """One for each group that might be shown."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivateGroupBy(GroupBy):
    """A group-by that bounds each client's contribution, chooses groups and adds noise.

    Beside the exact columns, a partial holds the bounded sums as `bounded0`, `bounded1`, ..., and
    one number of each contributor in the lists `chosen/COLUMN`.
    """

    spends: Budget
    """The privacy budget of one release. Choosing groups by their contributors takes half."""
    max_groups: int
    """The most groups that one client contributes to."""
    selection: GroupSelection
    domain: Domain = dataclasses.field(default_factory=Domain)
    """No group outside it is shown. One that lists no key leaves out nothing."""
    filters_first: bool = True
    """Whether groups outside the domain are dropped before they can use up a client's bounds."""

    def __post_init__(self) -> None:
        if self.selection is not GroupSelection.ALL and not self.spends.delta:
            remedy = "" if self.min_contributors else "; or give their domain"
            raise InputError(f"choosing groups privately needs a delta above 0{remedy}")
        for column in self.sums:
            l1, l2 = column.bounds.sensitivities(self.max_groups)
            if self.selection is GroupSelection.SUMS and column.bounds.linf == math.inf:
                raise InputError(f"choosing groups by the sum of {column.input!r} needs its linf")
            if l1 == math.inf and (l2 == math.inf or not self.spends.delta):
                raise InputError(f"the sum of {column.input!r} needs linf, l1, or l2 and a delta")
        if self.selection is GroupSelection.ALL and (size := self.domain.size) > MAX_DOMAIN:
            raise InputError(f"the domain has {size:,} groups; the limit is {MAX_DOMAIN:,}")

    @property
    def budget(self) -> Budget:
        return self.spends

    @property
    def guarantee(self) -> Budget:
        """What a release costs where a client is replaced: more than `spends` on a real server."""
        return self.spends.share(
            1.5 if self.selection is GroupSelection.SERVER and self.keys else 1
        )

    def _extra_columns(
        self, uploads: Uploads, groups: np.ndarray, keys: list[pa.Array], size: int, seed: int
    ) -> dict[str, np.ndarray | pa.Array]:
        # A client's groups are taken in key order, so that its choice among them depends
        # neither on the order of its rows nor on the other clients.
        order = grouping.key_order(keys, size)
        ranks = np.empty(size, np.int64)
        ranks[order] = np.arange(size)
        pairs, pair_of_row = np.unique(uploads.owners * size + ranks[groups], return_inverse=True)
        owners, ranks = np.divmod(pairs, max(size, 1))
        groups = order[ranks]
        bits = randomness.client_bits(uploads.keys, seed, "groups")
        if self.domain.values and self.filters_first:
            kept = self.domain.contains(keys, size)[groups]
            kept[np.flatnonzero(kept)] = sample_rows(owners[kept], bits, self.max_groups)
        else:
            kept = sample_rows(owners, bits, self.max_groups)
        groups = groups[kept]
        extra = {CONTRIBUTORS: np.bincount(groups, minlength=size)}
        for index, column in enumerate(self.sums):
            sums = np.bincount(pair_of_row, grouping.floats(uploads.columns[column.input]))
            bounded = column.bounds.apply(sums[kept], owners[kept])
            if column.type and pa.types.is_integer(column.type):
                bounded = np.trunc(bounded)
            extra[f"bounded{index}"] = np.bincount(groups, bounded, size).astype(float)
        for name in self._quantile_inputs:
            numbers = grouping.floats(uploads.columns[name], null=math.nan)
            bits = randomness.client_bits(uploads.keys, seed, "quantile", name)
            chosen = sample_numbers(numbers, pair_of_row, owners, bits)[kept]
            extra[f"chosen/{name}"] = number_lists.collect(chosen, groups, size)
        return extra

    def release(self, total: pa.Table, draws: Iterable[Draw]) -> Iterator[ReleasedTable]:
        groups = total.num_rows
        total, candidates = self._candidates(total)
        keys = total.columns[: len(self.keys)]
        counts = total[CONTRIBUTORS].fill_null(0).to_numpy()[candidates]
        indexes = range(len(self.sums))
        exact = [grouping.floats(total[f"sum{index}"]) for index in indexes]
        exact += map(_zero_for_nan, self._exact_quantiles(total))
        sums = [grouping.floats(total[f"bounded{index}"]) for index in indexes]
        scans = [QuantileScan(each, total[f"chosen/{each.input}"]) for each in self.quantiles]
        bounded = sums + [_zero_for_nan(scan.noiseless) for scan in scans]
        if self.filters_first:  # What is outside the domain is lost by dropping, not by bounding.
            inside = self.domain.contains(keys, total.num_rows)
            bounded = [np.where(inside, *pair) for pair in zip(bounded, exact, strict=True)]
        outputs = [each.output for each in self.sums] + [each.output for each in self.quantiles]
        for draw in draws:
            kept, noisy = self._add_noise(draw, candidates, counts, sums, scans)
            shown, values = candidates[kept], [column.values[kept] for column in noisy]
            table = self._output(
                [key.take(shown) for key in keys],
                [pa.array(each) for each in values[: len(sums)]],
                values[len(sums) :],
            )
            deviations = [
                _deviation(name, table[name], groups, shown, column.mechanism, *truths)
                for name, column, *truths in zip(outputs, noisy, exact, bounded, strict=True)
            ]
            is_known = self.selection is GroupSelection.ALL
            yield ReleasedTable(table if is_known else self._shuffled(table, draw), deviations)

    def _candidates(self, total: pa.Table) -> tuple[pa.Table, np.ndarray]:
        """The total in an order that tells nothing, and its rows that might be shown."""
        if self.selection is GroupSelection.ALL:
            known = self.domain.groups(total.schema)
            return self.compact([known, total]), np.arange(known.num_rows)
        total = self._sorted(total)
        # A group that every client left out of its choice was never seen by the server.
        least = max(self.min_contributors, 1)
        return total, np.flatnonzero(total[CONTRIBUTORS].to_numpy() >= least)

    def _add_noise(
        self,
        draw: Draw,
        candidates: np.ndarray,
        counts: np.ndarray,
        sums: Sequence[np.ndarray],
        scans: Sequence[QuantileScan],
    ) -> tuple[np.ndarray, list[_NoisyColumn]]:
        """Returns a mask of the candidates that are shown, and the noisy sums and quantiles."""
        budget, kept = self.spends.scaled(draw.factor), np.ones(len(candidates), bool)
        if self.selection.counts_contributors:
            budget = budget.share(0.5)
            surplus = counts - max(self.min_contributors - 1, 0)
            kept = self.selection.choose(surplus, budget, self.max_groups, draw.rng)
        epsilon = budget.share(1 / (len(sums) + len(scans))).epsilon
        by_sums, noisy = self.selection is GroupSelection.SUMS, []
        for column, bounded in zip(self.sums, sums, strict=True):
            share = Budget(epsilon, budget.share(1 / len(sums)).delta)
            mechanism = calibrate(share, column.bounds, self.max_groups, by_sums)
            values = bounded[candidates] + mechanism.draw(draw.rng, len(candidates))
            if by_sums:
                kept &= np.abs(values) >= mechanism.threshold
            noisy.append(_NoisyColumn(mechanism, values))
        for each, scan in zip(self.quantiles, scans, strict=True):
            mechanism = scan_noise(each.quantile, epsilon, self.max_groups if self.keys else None)
            noisy.append(_NoisyColumn(mechanism, scan.draw(mechanism, draw.rng)[candidates]))
        return kept, noisy


def _zero_for_nan(values: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(values), 0.0, values)


def _deviation(
    name: str,
    released: pa.ChunkedArray,
    groups: int,
    shown: np.ndarray,
    mechanism: Mechanism,
    exact: np.ndarray,
    bounded: np.ndarray,
) -> Deviation:
    """Splits a released column's error into that from bounding, dropped groups and noise.

    A quantile that is null counts as dropped.
    """
    shown = shown[released.is_valid().to_numpy()]
    private, survives = np.zeros(len(exact)), np.zeros(len(exact), bool)
    private[shown], survives[shown] = grouping.floats(released.drop_null()), True
    with np.errstate(all="ignore"):  # An exact sum need not be finite.
        errors = (
            exact,
            bounded - exact,
            bounded[~survives],
            (private - bounded)[shown],
            private - exact,
        )
        sizes = [float(np.abs(each).sum()) for each in errors]
    return Deviation(name, mechanism, groups, len(shown), *sizes)
