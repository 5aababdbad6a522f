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

from fedbeam.core.aggregation.fedsql import Columnar
from fedbeam.core.aggregation.statistic import Pile, Uploads, nothing
from fedbeam.core.analytics import answer, running, sqlite_values, statements
from fedbeam.core.analytics.answer import Answer
from fedbeam.core.analytics.query import prepare
from fedbeam.core.analytics.statistics import build_statistics
from fedbeam.core.contracts.arrays import to_python
from fedbeam.core.contracts.computation import Block, BlockResult, Conclusion, Tensors
from fedbeam.core.contracts.outcomes import Outcomes
from fedbeam.core.contracts.population import Population
from fedbeam.core.errors import InputError
from fedbeam.core.randomness import subseed
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from fedbeam.protos.task_analytics_pb2 import Analytics

_log = logging.getLogger(__name__)

_TRIAL_CLIENTS, _TRIAL_ROWS = 64, 100_000
_FEW_CLIENTS = 1_000
"""A query may run away on each of so many: their failed rows take a minute or two at most."""
_COUNTED, _ROUND = "counted", "round"


class Question:
    """The task's query and statistics, checked against each other and the data's columns."""

    def __init__(self, analytics: Analytics, schema: pa.Schema) -> None:
        self.analytics = analytics
        self.query = query = prepare(
            analytics.client_sql, "analytics.client_sql", schema, analytics
        )
        self.numbers = dict.fromkeys(analytics.sum, "analytics.sum")
        self.numbers |= {each.column: "analytics.quantiles" for each in analytics.quantiles}
        places = dict.fromkeys(analytics.group_by, "analytics.group_by") | self.numbers
        self.outputs = {name: query.position(name, key) for name, key in places.items()}
        origins = {name: kind for name, at in self.outputs.items() if (kind := query.origins[at])}
        self.key_types = {
            name: origins[name]
            for name in analytics.group_by
            if name in origins and sqlite_values.is_restored(origins[name])
        }
        self.statistics = build_statistics(analytics, self.key_types)
        self.require_numbers(
            {n: sqlite_values.stored_type(kind) for n, kind in origins.items() if kind != pa.null()}
        )

    def require_numbers(self, types: dict[str, pa.DataType]) -> None:
        for name, key in self.numbers.items():
            if types.get(name) in (pa.string(), pa.binary()):
                raise InputError(f"{key}: column {name!r} must hold numbers, but has text or bytes")

    def arrange(self, tables: list[pa.Table]) -> pa.Table:
        table = answer.side_by_side(tables)
        for name, kind in self.key_types.items():
            at = table.column_names.index(name)
            table = table.set_column(at, name, sqlite_values.restore(table[name], kind))
        return table


@dataclasses.dataclass
class _Collected:
    piles: list[Pile]
    clients: list[np.ndarray]


class Collection:
    """The state has each statistic's total so far, and a flag for each client that is in it."""

    def __init__(self, question: Question, population: Population, seed: int) -> None:
        self._question, self._population, self._seed = question, population, seed
        self._parts = self._seeded("bounding")
        self.budget = answer.spent(self._parts)

    def _seeded(self, *labels: str | int) -> list[Columnar]:
        return [
            Columnar(statistic, (), subseed(self._seed, index, *labels))
            for index, statistic in enumerate(self._question.statistics)
        ]

    def initial_state(self) -> Tensors:
        totals = [nothing(statistic) for statistic in self._question.statistics]
        return _state(totals, np.zeros(len(self._population.keys), np.uint8), 0)

    def try_out(self) -> None:
        """Runs a few clients until one succeeds, to find what parsing the query could not."""
        counts, causes = self._population.counts, []
        holders = np.flatnonzero(counts)
        sample = holders[:: max(len(holders) // _TRIAL_CLIENTS, 1)]
        for client in sorted(sample, key=counts.__getitem__):
            if counts[client] > _TRIAL_ROWS:
                return
            collected, failures = self._collect(np.array([client]))
            if not failures:
                for part, pile in zip(self._parts, collected, strict=True):
                    if part.statistic.budget:  # Compares the domain's types with the keys'.
                        part.release(part.total(pile))
                return
            if failures[0].startswith(statements.PAST_LIMIT) and len(holders) <= _FEW_CLIENTS:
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
        fresh = np.flatnonzero(~counted)
        if not len(fresh):
            return BlockResult(None, outcomes)
        piles, failures = self._collect(clients[fresh])
        for position, cause in failures.items():
            outcomes.fail(fresh[position], FLRunnerResult.EXAMPLE_ITERATOR_ERROR, cause)
        return BlockResult(_Collected(piles, [clients[outcomes.succeeded]]), outcomes)

    def _collect(self, clients: np.ndarray) -> tuple[list[Pile], dict[int, str]]:
        block = running.BlockQuery(self._question.query, self._population, clients, self._seed)
        pieces = map(self._add, block.uploads(self._question.outputs))
        piles = next(pieces)
        for piece in pieces:
            piles = self._merge(piles, piece)
        return piles, block.failures

    def _add(self, uploads: Uploads) -> list[Pile]:
        self._question.require_numbers({name: c.type for name, c in uploads.columns.items()})
        return [part.add(uploads) for part in self._parts]

    def _merge(self, left: list[Pile], right: list[Pile]) -> list[Pile]:
        return [part.merge(*both) for part, *both in zip(self._parts, left, right, strict=True)]

    def merge(self, left: _Collected, right: _Collected) -> _Collected:
        return _Collected(self._merge(left.piles, right.piles), left.clients + right.clients)

    def conclude(self, state: Tensors, total: _Collected | None, round: int) -> Conclusion:
        totals, counted = self._totals(state), state[_COUNTED].copy()
        if total:
            counted[np.concatenate(total.clients)] = 1
            totals = [
                part.statistic.compact([old, *new.tables] if old.num_rows else new.tables)
                for part, old, new in zip(self._parts, totals, total.piles, strict=True)
            ]
        metrics = {
            "contributors": int(np.count_nonzero(counted)),
            **self._answer(totals, round).metrics(),
        }
        metrics |= dataclasses.asdict(self.budget) if self.budget else {}
        return Conclusion(_state(totals, counted, round), metrics)

    def save(self, state: Tensors, folder: str) -> None:
        found = self._answer(self._totals(state), int(state[_ROUND]))
        tables = found.tables(self._question.analytics.errors)
        answer.write_tables(tables, folder)
        if self.budget and tables["exact"].num_rows:
            _explain_loss(self._question.analytics, tables)

    def _totals(self, state: Tensors) -> list[pa.Table]:
        return [answer.unpack(state[f"total/{index}"]) for index in range(len(self._parts))]

    def _answer(self, totals: list[pa.Table], round: int) -> Answer:
        """An extended run has new noise, or the difference of its two answers would have none."""
        return Answer(self._seeded("round", round), totals, self.budget, self._question.arrange)


def _explain_loss(analytics: Analytics, tables: dict[str, pa.Table]) -> None:
    """Says why, where a private answer has none of the data's groups."""
    exact, result = tables["exact"], tables["result"]
    if not result.num_rows:
        _log.warning(
            "No group passed the threshold that hides rare keys. Raise epsilon or delta, lower "
            "max_groups or the bounds, or list the keys in analytics.privacy.domain"
        )
        return
    for key in analytics.privacy.domain:
        if not pc.any(pc.is_in(exact[key], result[key])).as_py():
            _log.warning(
                "The answer is only noise: analytics.privacy.domain.%s has none of the data's "
                "values, such as %r",
                *(key, *to_python(exact[key][:1])),
            )


def _state(totals: Sequence[pa.Table], counted: np.ndarray, round: int) -> Tensors:
    packed = {f"total/{index}": answer.pack(total) for index, total in enumerate(totals)}
    return {**packed, _COUNTED: counted, _ROUND: np.array(round, np.int64)}
