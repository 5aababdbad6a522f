"""Grouped sums with differential privacy for each client: fedsql_dp_group_by.

Keys come from a known domain, or are chosen by a noisy threshold on the sums or on the number
of contributors (Wilson et al., 2020, "Differentially private SQL with bounded user contribution").
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from fedbeam.core import randomness
from fedbeam.core.aggregation import grouping
from fedbeam.core.aggregation.bounding import Bounds, sample_rows
from fedbeam.core.aggregation.group_by import CONTRIBUTORS, Column, GroupBy
from fedbeam.core.aggregation.mechanisms import Budget, Mechanism, calibrate
from fedbeam.core.aggregation.statistic import Deviation, Draw, Release, Uploads, empty_partial
from fedbeam.core.errors import InputError

MAX_DOMAIN = 10_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivateGroupBy(GroupBy):
    """A group-by that bounds each client's contribution and adds noise to the sums.

    A partial holds the exact sums, and the bounded ones as `bounded0`, `bounded1`, ...
    """

    spends: Budget
    """The privacy budget of one release."""
    max_groups: int
    """The most groups that one client contributes to."""
    domain: Sequence[pa.Array] | None = None
    """The values of each key. Every combination is released, and no other."""

    def __post_init__(self) -> None:
        if self.min_contributors and self._knows_keys:
            raise InputError(
                "a minimum number of contributors cannot be kept where the groups are known "
                "beforehand, as every one of them is released"
            )
        if not self._knows_keys and not self.spends.delta:
            raise InputError("choosing keys privately needs a delta above 0; or give their domain")
        for column in self.sums:
            l1, l2 = column.bounds.sensitivities(self.max_groups)
            if self._selects_by_sums and column.bounds.linf == math.inf:
                raise InputError(f"choosing keys by the sum of {column.input!r} needs its linf")
            if l1 == math.inf and (l2 == math.inf or not self.spends.delta):
                raise InputError(f"the sum of {column.input!r} needs linf, l1, or l2 and a delta")
        size = math.prod(map(len, self.domain or ()))
        if size > MAX_DOMAIN:
            raise InputError(f"the domain has {size:,} groups; the limit is {MAX_DOMAIN:,}")
        if self.domain:
            self._known_groups(empty_partial(self))  # Raises InputError now if the domain is bad.

    @property
    def budget(self) -> Budget:
        return self.spends

    @property
    def _knows_keys(self) -> bool:
        return self.domain is not None or not self.keys

    @property
    def _selects_by_sums(self) -> bool:
        return not self._knows_keys and not self.min_contributors

    def _extra_columns(
        self, uploads: Uploads, groups: np.ndarray, keys: list[pa.Array], size: int, seed: int
    ) -> dict[str, np.ndarray]:
        # A client's groups are taken in key order, so that its choice among them depends
        # neither on the order of its rows nor on the other clients.
        order = grouping.key_order(keys, size)
        ranks = np.empty(size, np.int64)
        ranks[order] = np.arange(size)
        pairs, pair_of_row = np.unique(uploads.owners * size + ranks[groups], return_inverse=True)
        owners, ranks = np.divmod(pairs, max(size, 1))
        bits = randomness.client_bits(uploads.keys, seed, "groups")
        kept = sample_rows(owners, bits, self.max_groups)
        owners, groups = owners[kept], order[ranks[kept]]
        extra = {CONTRIBUTORS: np.bincount(groups, minlength=size)}
        for index, column in enumerate(self.sums):
            sums = np.bincount(pair_of_row, grouping.floats(uploads.columns[column.input]))
            bounded = column.bounds.apply(sums[kept], owners)
            if column.type and pa.types.is_integer(column.type):
                bounded = np.trunc(bounded)
            extra[f"bounded{index}"] = np.bincount(groups, bounded, size).astype(float)
        return extra

    def release(self, total: pa.Table, draws: Iterable[Draw]) -> Iterator[Release]:
        groups, known = total.num_rows, 0
        if self._knows_keys:
            domain = self._known_groups(total)
            total, known = self.compact([domain, total]), domain.num_rows
        else:
            total = self._sorted(total)
        counts = total[CONTRIBUTORS].fill_null(0).to_numpy()
        # A group that every client left out of its choice was never seen by the server.
        seen = counts >= max(self.min_contributors, 1)
        candidates = np.arange(known) if self._knows_keys else np.flatnonzero(seen)
        indexes = range(len(self.sums))
        exact = [grouping.floats(total[f"sum{index}"]) for index in indexes]
        bounded = [grouping.floats(total[f"bounded{index}"]) for index in indexes]
        for draw in draws:
            mechanisms, noisy, kept = self._add_noise(
                draw, counts[candidates], [sums[candidates] for sums in bounded]
            )
            shown = candidates[kept]
            table = self._output(total.take(shown), [pa.array(sums[kept]) for sums in noisy])
            deviations = [
                _deviation(column, table, groups, shown, noise, truth, sums)
                for column, noise, truth, sums in zip(
                    self.sums, mechanisms, exact, bounded, strict=True
                )
            ]
            yield Release(table if self._knows_keys else self._shuffled(table, draw), deviations)

    def _add_noise(
        self, draw: Draw, counts: np.ndarray, bounded: list[np.ndarray]
    ) -> tuple[list[Mechanism], list[np.ndarray], np.ndarray]:
        """Each sum's mechanism and noisy values, and which groups are shown."""
        budget, size = self.spends.scaled(draw.factor), len(counts)
        kept = np.ones(size, bool)
        if self.min_contributors:
            budget = budget.share(0.5)
            selection = calibrate(budget, Bounds(linf=1), self.max_groups, selects=True)
            surplus = counts - (self.min_contributors - 1)
            kept = surplus + selection.draw(draw.rng, size) >= selection.threshold
        budget = budget.share(1 / len(self.sums))
        mechanisms, noisy = [], []
        for column, sums in zip(self.sums, bounded, strict=True):
            mechanism = calibrate(budget, column.bounds, self.max_groups, self._selects_by_sums)
            noisy_sums = sums + mechanism.draw(draw.rng, size)
            if self._selects_by_sums:
                kept &= np.abs(noisy_sums) >= mechanism.threshold
            mechanisms.append(mechanism)
            noisy.append(noisy_sums)
        return mechanisms, noisy, kept

    def _known_groups(self, total: pa.Table) -> pa.Table:
        """A partial of nulls with a row for each combination, the first key varying fastest."""
        domain = self.domain or ()
        size = math.prod(map(len, domain))
        columns, stride = [], 1
        for key, values, found in zip(self.keys, domain, total.columns, strict=False):
            values = _cast_domain(values, found.type, key)
            columns.append(values.take(np.arange(size) // stride % len(values)))
            stride *= len(values)
        columns += [pa.nulls(size, kind) for kind in total.schema.types[len(columns) :]]
        return pa.table(columns, total.column_names)


def _cast_domain(values: pa.Array, kind: pa.DataType, key: Column) -> pa.Array:
    """A key's domain in the type of the uploaded keys, so that the two compare."""
    fractions = pa.types.is_floating(values.type) and pa.types.is_integer(kind)
    try:
        values = values if fractions or pa.types.is_null(kind) else values.cast(kind)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"the domain of {key.input!r} must be {kind}: {error}") from None
    if not len(values) or len(values.unique()) < len(values):
        raise InputError(f"the domain of {key.input!r} must list one or more values, each once")
    return values


def _deviation(
    column: Column,
    released: pa.Table,
    groups: int,
    shown: np.ndarray,
    mechanism: Mechanism,
    exact: np.ndarray,
    bounded: np.ndarray,
) -> Deviation:
    """Splits a released column's error into that from bounding, dropped groups and noise."""
    private, survives = np.zeros(len(exact)), np.zeros(len(exact), bool)
    private[shown], survives[shown] = grouping.floats(released[column.output]), True
    with np.errstate(all="ignore"):  # An exact sum need not be finite.
        errors = (
            exact,
            bounded - exact,
            bounded[~survives],
            (private - bounded)[shown],
            private - exact,
        )
        sizes = [float(np.abs(each).sum()) for each in errors]
    return Deviation(column.output, mechanism, groups, len(shown), *sizes)
