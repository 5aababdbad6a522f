"""An `analytics` task as a phase: its rounds collect uploads for one answer.

Each client counts once, in the first round that it reports in, as a device does. So the answer
is released once however many rounds there are, and epsilon does not grow with them.
"""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core.aggregation.fedsql import StatisticIntrinsic
from fedbeam.core.aggregation.statistic import PartialTables, Uploads, empty_partial
from fedbeam.core.analytics import answer, running, sqlite_values, statements
from fedbeam.core.analytics.answer import Answer
from fedbeam.core.analytics.query import prepare
from fedbeam.core.analytics.statistics import MECHANISMS, build_statistics
from fedbeam.core.contracts.arrays import to_python
from fedbeam.core.contracts.computation import Block, BlockResult, Conclusion, Tensors
from fedbeam.core.contracts.outcomes import Outcomes
from fedbeam.core.contracts.population import Population
from fedbeam.core.errors import InputError
from fedbeam.core.randomness import subseed
from fedbeam.core.task.checks.query_keys import quantile_column
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from fedbeam.protos.task_analytics_pb2 import Analytics

_log = logging.getLogger(__name__)

_TRIAL_CLIENTS, _TRIAL_ROWS = 64, 100_000
_SMALL_POPULATION = 1_000
"""Up to this many clients, a query that hits its limit is only a warning: even if it does so on
all of them, the run takes a minute or two."""
_COUNTED, _ROUND = "counted", "round"
"""Entries of the state: a flag for each client that has contributed, and the last round."""


class AnalyticsQuery:
    """The task's query and statistics, checked against each other and the data's columns."""

    def __init__(self, analytics: Analytics, schema: pa.Schema, version: int = MECHANISMS) -> None:
        self.analytics = analytics
        query = prepare(analytics.client_sql, "analytics.client_sql", schema, analytics)
        self.query = query
        self.numeric_columns = dict.fromkeys(analytics.sum, "analytics.sum")
        """The columns that must hold numbers, each with the task's key that names it."""
        self.numeric_columns |= {each.column: "analytics.quantiles" for each in analytics.quantiles}
        task_keys = dict.fromkeys(analytics.group_by, "analytics.group_by") | self.numeric_columns
        self.outputs = {name: query.position(name, key) for name, key in task_keys.items()}
        """The position of each column that the statistics read, among the query's."""
        origins = {
            name: query.origins[index]
            for name, index in self.outputs.items()
            if query.origins[index]
        }
        self.key_types = {
            name: origins[name]
            for name in analytics.group_by
            if name in origins and sqlite_values.is_restored(origins[name])
        }
        self.statistics = build_statistics(analytics, self.key_types, version)
        self.require_numbers(
            {n: sqlite_values.stored_type(kind) for n, kind in origins.items() if kind != pa.null()}
        )

    def require_numbers(self, types: dict[str, pa.DataType]) -> None:
        for name, key in self.numeric_columns.items():
            if types.get(name) in (pa.string(), pa.binary()):
                raise InputError(f"{key}: column {name!r} must hold numbers, but has text or bytes")

    def arrange(self, tables: list[pa.Table]) -> pa.Table:
        """Joins the statistics' tables, and gives the keys the types that they have in the data."""
        table = answer.side_by_side(tables)
        for name, kind in self.key_types.items():
            index = table.column_names.index(name)
            table = table.set_column(index, name, sqlite_values.restore(table[name], kind))
        return table


@dataclasses.dataclass
class _QueryPartial:
    """The partial of each statistic, and the clients that are in them."""

    partials: list[PartialTables]
    clients: list[np.ndarray]


class QueryPhase:
    """The Phase of an `analytics` task.

    The state has each statistic's total so far, and a flag for each client that has contributed.
    """

    def __init__(
        self, analytics_query: AnalyticsQuery, population: Population, seed: int, noise_seed: int
    ) -> None:
        self._analytics_query, self._population = analytics_query, population
        self._seed, self._noise_seed = seed, noise_seed
        self._parts = self._seeded_statistics(seed, "bounding")
        self.budget = answer.spent(self._parts)

    def _seeded_statistics(self, seed: int, *labels: str | int) -> list[StatisticIntrinsic]:
        return [
            StatisticIntrinsic(statistic, (), subseed(seed, index, *labels))
            for index, statistic in enumerate(self._analytics_query.statistics)
        ]

    def initial_state(self) -> Tensors:
        totals = [empty_partial(statistic) for statistic in self._analytics_query.statistics]
        return _pack_state(totals, np.zeros(len(self._population.keys), np.uint8), 0)

    def check_on_sample(self) -> None:
        """Runs a few clients, smallest first, to find the errors that parsing the query cannot.

        It stops at the first that succeeds, and raises InputError if all of them fail.
        """
        counts, causes = self._population.counts, []
        nonempty = np.flatnonzero(counts)
        sample = nonempty[:: max(len(nonempty) // _TRIAL_CLIENTS, 1)]
        for client in sorted(sample, key=lambda client: counts[client]):
            if counts[client] > _TRIAL_ROWS:
                return
            collected, failures = self._collect(np.array([client]))
            if not failures:
                for part, partial in zip(self._parts, collected, strict=True):
                    if part.statistic.budget:  # Compares the domain's types with the keys'.
                        part.release(part.total(partial))
                return
            if failures[0].startswith(statements.PAST_LIMIT) and len(nonempty) <= _SMALL_POPULATION:
                _log.warning("On client %r, %s", self._population.ids[client].as_py(), failures[0])
                return
            causes.append(failures[0])
        if causes:
            raise InputError(
                f"analytics.client_sql ran on none of {len(causes)} clients: {causes[0]}"
            )

    def broadcast(self, state: Tensors, round: int) -> Tensors:
        return {_COUNTED: state[_COUNTED]}

    def cut(self, clients: np.ndarray) -> Sequence[np.ndarray]:
        return running.cut(self._population.counts, self._population.sizes, clients)

    def run(self, download: Tensors, block: Block) -> BlockResult:
        clients, population = block.clients, self._population
        outcomes = Outcomes.success(clients, population.counts[clients], population.sizes[clients])
        counted = download[_COUNTED][clients] > 0
        outcomes.fail(counted, FLRunnerResult.NOT_ELIGIBLE, "it contributed in an earlier round")
        uncounted = np.flatnonzero(~counted)
        if not len(uncounted):
            return BlockResult(None, outcomes)
        partials, failures = self._collect(clients[uncounted])
        for position, cause in failures.items():
            outcomes.fail(uncounted[position], FLRunnerResult.EXAMPLE_ITERATOR_ERROR, cause)
        return BlockResult(_QueryPartial(partials, [clients[outcomes.succeeded]]), outcomes)

    def _collect(self, clients: np.ndarray) -> tuple[list[PartialTables], dict[int, str]]:
        """Runs the query. Returns each statistic's partial, and the failures by position."""
        block = running.BlockQuery(
            self._analytics_query.query, self._population, clients, self._seed
        )
        pieces = map(self._add, block.uploads(self._analytics_query.outputs))
        partials = next(pieces)
        for piece in pieces:
            partials = self._merge(partials, piece)
        return partials, block.failures

    def _add(self, uploads: Uploads) -> list[PartialTables]:
        self._analytics_query.require_numbers({name: c.type for name, c in uploads.columns.items()})
        return [part.add(uploads) for part in self._parts]

    def _merge(self, left: list[PartialTables], right: list[PartialTables]) -> list[PartialTables]:
        return [part.merge(a, b) for part, a, b in zip(self._parts, left, right, strict=True)]

    def merge(self, left: _QueryPartial, right: _QueryPartial) -> _QueryPartial:
        return _QueryPartial(
            self._merge(left.partials, right.partials), left.clients + right.clients
        )

    def conclude(self, state: Tensors, total: _QueryPartial | None, round: int) -> Conclusion:
        totals, counted = self._unpack_totals(state), state[_COUNTED].copy()
        if total:
            counted[np.concatenate(total.clients)] = 1
            totals = [
                part.statistic.compact([old, *new.tables] if old.num_rows else new.tables)
                for part, old, new in zip(self._parts, totals, total.partials, strict=True)
            ]
        metrics = {
            "contributors": int(np.count_nonzero(counted)),
            **self._answer(totals, round).metrics(),
        }
        if self.budget:
            metrics |= dataclasses.asdict(self.budget)
        return Conclusion(_pack_state(totals, counted, round), metrics)

    def save(self, state: Tensors, folder: str) -> None:
        found = self._answer(self._unpack_totals(state), int(state[_ROUND]))
        tables = found.tables(self._analytics_query.analytics.errors)
        answer.write_tables(tables, folder)
        if self.budget and tables["exact"].num_rows:
            _explain_empty_answer(self._analytics_query.analytics, tables)

    def _unpack_totals(self, state: Tensors) -> list[pa.Table]:
        return [answer.unpack(state[f"total/{index}"]) for index in range(len(self._parts))]

    def _answer(self, totals: list[pa.Table], round: int) -> Answer:
        """The answer after a round, with that round's own noise.

        If a run that is extended reused the noise, the difference of its two answers would be
        exact.
        """
        return Answer(
            self._seeded_statistics(self._noise_seed, "round", round),
            totals,
            self.budget,
            self._analytics_query.arrange,
        )


def _explain_empty_answer(analytics: Analytics, tables: dict[str, pa.Table]) -> None:
    """Explains a private answer that has none of the data's groups, or lacks quantiles."""
    exact, result = tables["exact"], tables["result"]
    if not result.num_rows:
        _log.warning(
            "No group passed the threshold that hides rare keys. Raise epsilon or delta, lower "
            "max_groups or min_clients, or list the keys in analytics.privacy.domain"
        )
        return
    for name in map(quantile_column, analytics.quantiles):
        if nulls := result[name].null_count:
            _log.warning(
                "%s is null in %d of %d groups, which have too few clients for a private quantile. "
                "Raise epsilon, or ask for fewer columns or groups",
                name,
                nulls,
                result.num_rows,
            )
    for key in analytics.privacy.domain:
        if not pc.any(pc.is_in(exact[key], result[key])).as_py():
            _log.warning(
                "The answer is only noise: analytics.privacy.domain.%s has none of the data's "
                "values, such as %r",
                key,
                to_python(exact[key][:1])[0],
            )


def _pack_state(totals: Sequence[pa.Table], counted: np.ndarray, round: int) -> Tensors:
    packed = {f"total/{index}": answer.pack(total) for index, total in enumerate(totals)}
    return {**packed, _COUNTED: counted, _ROUND: np.array(round, np.int64)}
