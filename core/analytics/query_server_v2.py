"""The server of a query plan that has a ServerPhaseV2.

Each round is a release of its own, as on a real server. Beside the server's own entries, the state
holds the tables of the last release, and the privacy budget that all releases have spent.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from fedbeam.core.aggregation import fedsql
from fedbeam.core.aggregation.fedsql import StatisticIntrinsic
from fedbeam.core.aggregation.group_by import GroupBy
from fedbeam.core.aggregation.intrinsics import Aggregation, IntrinsicTotals
from fedbeam.core.aggregation.mechanisms import Budget
from fedbeam.core.aggregation.private_group_by import PrivateGroupBy
from fedbeam.core.aggregation.statistic import Uploads
from fedbeam.core.analytics import answer
from fedbeam.core.analytics.example_queries import Vectors
from fedbeam.core.analytics.plan_clients import QueryClients, QueryUploads
from fedbeam.core.contracts.computation import Conclusion, Tensors
from fedbeam.core.errors import InputError
from fedbeam.core.plans.server.protocol import Rejections, Sums, Upload
from fedbeam.core.plans.server.server_v2 import PreparedRound, ServerV2
from fedbeam.protos.plan_pb2 import Plan
from fedbeam.protos.task_pb2 import Task

_TABLE = "(table) "
"""The prefix of the state's entries that hold tables."""
_SPENT = "(epsilon and delta)"
"""The state's entry that holds the budget spent so far."""
_SELECTION_CAVEAT = (
    "The server chooses groups by their contributors as if a client could only be added or "
    "removed, so such a group-by counts as 1.5 times the plan's epsilon and delta."
)


class QueryServerV2(ServerV2):
    """Raises InputError unless the clients upload all that the server reads."""

    def __init__(self, task: Task, plan: Plan, clients: QueryClients, initial: Tensors) -> None:
        self._initial, self._errors, self._types = initial, task.analytics.errors, clients.types
        super().__init__(plan, initial, task.options, task.plan.allow_ops)
        if not self.initial_aggregation.outputs:
            raise InputError("the plan's server phase has no aggregation with an output")
        for spec in self.initial_aggregation.inputs:
            clients.require_upload(spec.name, spec.dtype)
        parts = _columnar(self.initial_aggregation)
        self.is_private = answer.spent(parts) is not None
        self.runs_empty_rounds = self.is_private
        group_bys = [part.statistic for part in parts if isinstance(part.statistic, GroupBy)]
        self.max_groups = max(
            (each.max_groups for each in group_bys if isinstance(each, PrivateGroupBy)), default=1
        )
        """The most groups that a client may contribute to a private aggregation."""
        is_dearer = self.is_private and _cost(parts) != answer.spent(parts)
        self.caveat = _SELECTION_CAVEAT if is_dearer else ""
        """What a reader must know of the epsilon, beside what holds for every query."""
        self.key_columns = {
            key.output: key.input for each in group_bys for key in each.keys if key.output
        }
        """For each key column of the result, the uploaded vector that it comes from."""

    def save(self, state: Tensors, folder: str) -> None:
        """Writes the last release's tables, and the server's checkpoint if a graph makes one."""
        tables = {
            name.removeprefix(_TABLE): answer.unpack(value)
            for name, value in state.items()
            if name.startswith(_TABLE)
        }
        answer.write_tables(tables, folder)
        if self._result_step is not None:
            super().save(_server_entries(state), folder)

    def _prepare(self, state: Tensors, seed: int) -> PreparedRound:
        """Clients download nothing. With no prepare graph, intrinsics read the initial state."""
        if self._prepare_step is None:
            return PreparedRound({}, self._initial)
        return PreparedRound({}, super()._prepare(_server_entries(state), seed).intermediate)

    def _aggregation(self, intermediate: Tensors, seed: int) -> Aggregation:
        """A query's intrinsics take the round's seed itself. Stored runs depend on that."""
        return Aggregation(self._configs, intermediate, seed)

    def _accumulate(
        self, aggregation: Aggregation, sums: Sums | None, uploads: Iterable[Upload]
    ) -> tuple[IntrinsicTotals | None, Rejections]:
        """Adds the uploads as one table where it can, which is much faster than one by one."""
        assert isinstance(uploads, QueryUploads)
        parts = _columnar(aggregation)
        rejected = _misfits(parts, uploads.vectors)
        fitting = {at: upload for at, upload in uploads.vectors.items() if at not in rejected}
        if fitting and len(parts) == len(aggregation.intrinsics):
            keys = uploads.keys[list(fitting)]
            return _accumulate_as_table(aggregation, list(fitting.values()), keys), rejected
        scalars = [spec.name for spec in aggregation.inputs if not spec.shape]
        total, others = aggregation.collect(
            _with_scalars(uploads.upload(position), scalars) for position in fitting
        )
        return total, rejected | others

    def _apply(
        self,
        state: Tensors,
        intermediate: Tensors,
        aggregation: Aggregation,
        total: IntrinsicTotals | None,
        seed: int,
    ) -> Conclusion:
        """Also releases the round's tables, and adds to the budget spent."""
        conclusion = super()._apply(state, intermediate, aggregation, total, seed)
        entries = _server_entries(state) if self._result_step is None else conclusion.state
        release = self._answer(aggregation, total, conclusion.aggregate)
        tables = release.tables(self._errors)
        next_state = entries | {_TABLE + name: answer.pack(table) for name, table in tables.items()}
        metrics = release.metrics() | conclusion.metrics
        if release.budget:
            spent = state.get(_SPENT, 0) + np.array(dataclasses.astuple(_cost(release.parts)))
            next_state[_SPENT] = spent
            epsilon, delta = spent.tolist()
            private = [part for part in release.parts if part.statistic.budget]
            if len(private) < len(aggregation.intrinsics):
                epsilon = math.inf  # One aggregation with no noise leaves no guarantee.
            metrics |= {"epsilon": epsilon, "delta": delta}
        return Conclusion(next_state, metrics, conclusion.aggregate)

    def _answer(
        self, aggregation: Aggregation, total: IntrinsicTotals | None, aggregate: Tensors
    ) -> answer.Answer:
        partials = total.parts if total else [None] * len(aggregation.intrinsics)
        pairs = zip(aggregation.intrinsics, partials, strict=True)
        totals = [
            part.total(partial) for part, partial in pairs if isinstance(part, StatisticIntrinsic)
        ]
        parts = _columnar(aggregation)
        arrange = functools.partial(self._arrange, aggregate)
        return answer.Answer(parts, totals, answer.spent(parts), arrange)

    def _arrange(self, aggregate: Tensors, tables: list[pa.Table]) -> pa.Table:
        """Makes a table with a column for each output tensor. Keys from STRING vectors are text."""
        columns = {name: table[name] for table in tables for name in table.column_names}
        for output, vector in self.key_columns.items():
            if self._types[vector] == "string":
                columns[output] = columns[output].cast(pa.string())
        return answer.side_by_side(
            [pa.table({name: columns.get(name, aggregate[name].ravel())}) for name in aggregate]
        )


def _cost(parts: Sequence[StatisticIntrinsic]) -> Budget:
    """What one release of the private statistics costs, where a client's data is replaced."""
    statistics = [part.statistic for part in parts]
    costs = [s.guarantee if isinstance(s, PrivateGroupBy) else s.budget for s in statistics]
    return answer.add_budgets([cost for cost in costs if cost])


def _server_entries(state: Tensors) -> Tensors:
    """The state without the tables and the budget."""
    return {name: value for name, value in state.items() if not name.startswith((_TABLE, _SPENT))}


def _columnar(aggregation: Aggregation) -> list[StatisticIntrinsic]:
    """The intrinsics that work on tables: the group-bys and the quantiles."""
    return [part for part in aggregation.intrinsics if isinstance(part, StatisticIntrinsic)]


def _with_scalars(upload: Upload, names: list[str]) -> Upload:
    """Squeezes the named tensors: a query gives a vector even where an intrinsic takes a scalar."""
    squeezed = {name: upload.tensors[name].squeeze() for name in names}
    return upload._replace(tensors=upload.tensors | squeezed)


def _misfits(parts: list[StatisticIntrinsic], uploads: dict[int, Vectors]) -> dict[int, str]:
    """For each upload that one of the statistics rejects, the first one's cause."""
    return {
        position: cause
        for part in reversed(parts)
        for position, upload in uploads.items()
        if (cause := part.misfit(upload))
    }


def _accumulate_as_table(
    aggregation: Aggregation, uploads: list[Vectors], keys: np.ndarray
) -> IntrinsicTotals:
    """Joins the uploads' vectors into columns, and adds those. `keys` are their clients'."""
    columns = {}
    for spec in aggregation.inputs:
        values = list(itertools.chain.from_iterable(upload[spec.name] for upload in uploads))
        columns[spec.name] = pa.chunked_array([values], fedsql.arrow_type(spec.dtype))
    partials = []
    for part in _columnar(aggregation):
        lengths = [len(upload[part.statistic.inputs[0]]) for upload in uploads]
        owners = np.repeat(np.arange(len(uploads)), lengths)
        partials.append(part.add(Uploads(columns, owners, keys)))
    return IntrinsicTotals(len(uploads), partials)
