"""A plan with an ExampleQuerySpec as a phase. Each round is a release of its own, as on a server.

TensorFlow is imported only for a plan whose server has a graph.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.aggregation import fedsql
from fedbeam.core.aggregation.fedsql import Columnar
from fedbeam.core.aggregation.group_by import GroupBy
from fedbeam.core.aggregation.intrinsics import Aggregation, IntrinsicTotals
from fedbeam.core.aggregation.private_group_by import PrivateGroupBy
from fedbeam.core.aggregation.statistic import Uploads
from fedbeam.core.analytics import answer
from fedbeam.core.analytics.example_queries import Vectors
from fedbeam.core.analytics.plan_clients import Clients
from fedbeam.core.contracts.computation import Block, BlockResult, Conclusion, Tensors
from fedbeam.core.contracts.names import SERVER_FILE
from fedbeam.core.contracts.outcomes import Outcomes
from fedbeam.core.errors import InputError
from fedbeam.core.plans import checkpoints
from fedbeam.core.randomness import subseed
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from fedbeam.protos.plan_pb2 import Plan
from fedbeam.protos.task_pb2 import Task

_TABLE, _SPENT = "(table) ", "(epsilon and delta)"
"""What the state holds beside the server's own entries."""


def _reject(outcomes: Outcomes, causes: dict[int, str]) -> None:
    for position, cause in causes.items():
        outcomes.fail(position, FLRunnerResult.INVALID_ARGUMENT, cause)


class IntrinsicsPhase:
    """For a ServerPhaseV2. With no prepare graph, parameters come from the initial checkpoint."""

    def __init__(self, task: Task, plan: Plan, clients: Clients, initial: Tensors) -> None:
        self._task, self._clients, self._initial = task, clients, initial
        phase = plan.phase[0].server_phase_v2
        self._configs = phase.aggregations
        self._prepares = phase.HasField("tensorflow_spec_prepare")
        self._concludes = phase.HasField("tensorflow_spec_result")
        self._graphs: Any = None
        if self._prepares or self._concludes:
            from fedbeam.core.plans.server.server_v2 import Graphs

            self._graphs = Graphs(plan, task.options, task.plan.allow_ops)
        self._layout = self._aggregation(self.broadcast(initial, 1), 1)
        if not self._layout.outputs:
            raise InputError("the plan's server phase has no aggregation with an output")
        for spec in self._layout.inputs:
            clients.require(spec.name, spec.dtype)
        parts = _columnar(self._layout)
        self.is_private = bool(answer.spent(parts))
        groupings = [part.statistic for part in parts if isinstance(part.statistic, GroupBy)]
        self.max_groups = max(
            (each.max_groups for each in groupings if isinstance(each, PrivateGroupBy)), default=1
        )
        self._keys = {
            key.output: key.input for each in groupings for key in each.keys if key.output
        }
        self.key_columns: Sequence[str] = list(self._keys)

    def _seed(self, round: int) -> int:
        return subseed(self._task.seed, "plan", round)

    def _aggregation(self, intermediate: Tensors, round: int) -> Aggregation:
        return Aggregation(self._configs, intermediate, self._seed(round))

    def broadcast(self, state: Tensors, round: int) -> Tensors:
        """Clients download nothing. This is the intermediate state, for the blocks' intrinsics."""
        if not self._prepares:
            return self._initial
        return self._graphs.prepare(_own(state), self._seed(round))[1]

    def cut(self, clients: np.ndarray) -> Sequence[np.ndarray]:
        return self._clients.cut(clients)

    def run(self, download: Tensors, block: Block) -> BlockResult:
        aggregation = self._aggregation(download, block.round)
        outcomes, uploads = self._clients.run(block.clients, self._seed(block.round), block.round)
        keys = self._clients.keys[block.clients]
        total, together = None, _tabular(aggregation, uploads)
        if together:
            total = self._add_together(aggregation, list(together.values()), keys[list(together)])
        scalars = [spec.name for spec in aggregation.inputs if not spec.shape]

        def upload(position: int) -> tuple[int, int, Tensors]:
            tensors = self._clients.tensors(uploads[position])
            squeezed = {name: tensors[name].squeeze() for name in scalars}
            return position, int(keys[position]), tensors | squeezed

        apart = sorted(uploads.keys() - together.keys())
        total, rejected = aggregation.collect(map(upload, apart), total)
        _reject(outcomes, rejected)
        return BlockResult(total, outcomes)

    def _add_together(
        self, aggregation: Aggregation, uploads: list[Vectors], keys: np.ndarray
    ) -> IntrinsicTotals:
        columns = {}
        for spec in aggregation.inputs:
            values = list(itertools.chain.from_iterable(upload[spec.name] for upload in uploads))
            columns[spec.name] = pa.chunked_array([values], fedsql.arrow_type(spec.dtype))
        piles = []
        for part in _columnar(aggregation):
            lengths = [len(upload[part.statistic.inputs[0]]) for upload in uploads]
            piles.append(part.add(Uploads(columns, np.repeat(np.arange(len(keys)), lengths), keys)))
        return IntrinsicTotals(len(uploads), piles)

    def merge(self, left: IntrinsicTotals, right: IntrinsicTotals) -> IntrinsicTotals:
        return self._layout.merge(left, right)

    def conclude(self, state: Tensors, total: IntrinsicTotals | None, round: int) -> Conclusion:
        if total is None and not self.is_private:
            return Conclusion(state, {})
        intermediate = self.broadcast(state, round)
        aggregation = self._aggregation(intermediate, round)
        aggregate = aggregation.report(total)
        done = Conclusion(_own(state), {}, aggregate)
        if self._concludes:
            done = self._graphs.result(intermediate, aggregate, self._seed(round))
        found = self._answer(aggregation, total, aggregate)
        tables = found.tables(self._task.analytics.errors)
        kept = {_TABLE + name: answer.pack(table) for name, table in tables.items()}
        metrics = found.metrics() | done.metrics
        if found.budget:
            # An aggregation with no noise, beside the private ones, leaves no guarantee.
            covered = sum(bool(part.statistic.budget) for part in found.parts)
            kept[_SPENT] = state.get(_SPENT, 0) + np.array(dataclasses.astuple(found.budget))
            epsilon, delta = kept[_SPENT].tolist()
            whole = covered == len(aggregation.intrinsics)
            metrics |= {"epsilon": epsilon if whole else math.inf, "delta": delta}
        return Conclusion(done.state | kept, metrics, aggregate)

    def _answer(
        self, aggregation: Aggregation, total: IntrinsicTotals | None, aggregate: Tensors
    ) -> answer.Answer:
        partials = total.parts if total else [None] * len(aggregation.intrinsics)
        pairs = zip(aggregation.intrinsics, partials, strict=True)
        totals = [part.total(pile) for part, pile in pairs if isinstance(part, Columnar)]
        parts = _columnar(aggregation)
        arrange = functools.partial(self._arrange, aggregate)
        return answer.Answer(parts, totals, answer.spent(parts), arrange)

    def _arrange(self, aggregate: Tensors, tables: list[pa.Table]) -> pa.Table:
        """A column for each output tensor, with a STRING vector's keys as text."""
        columns = {name: table[name] for table in tables for name in table.column_names}
        for output, vector in self._keys.items():
            if self._clients.types[vector] == "string":
                columns[output] = columns[output].cast(pa.string())
        return answer.side_by_side(
            [pa.table({name: columns.get(name, aggregate[name].ravel())}) for name in aggregate]
        )

    def save(self, state: Tensors, folder: str) -> None:
        packed = {
            name.removeprefix(_TABLE): state[name] for name in state if name.startswith(_TABLE)
        }
        answer.write_tables({name: answer.unpack(each) for name, each in packed.items()}, folder)
        if self._concludes:
            checkpoints.write_v1(files.join(folder, SERVER_FILE), _own(state))


def _own(state: Tensors) -> Tensors:
    return {name: value for name, value in state.items() if not name.startswith((_TABLE, _SPENT))}


def _columnar(aggregation: Aggregation) -> list[Columnar]:
    return [part for part in aggregation.intrinsics if isinstance(part, Columnar)]


def _tabular(aggregation: Aggregation, uploads: dict[int, Vectors]) -> dict[int, Vectors]:
    """The uploads that can be added as one table: those that every intrinsic would accept."""
    parts = _columnar(aggregation)
    if len(parts) < len(aggregation.intrinsics):
        return {}
    return {
        position: upload
        for position, upload in uploads.items()
        if not any(part.misfit(upload) for part in parts)
    }


class GraphPhase:
    """For a ServerPhase, whose graph restores each upload."""

    is_private, max_groups = False, 0
    key_columns: Sequence[str] = ()

    def __init__(self, task: Task, plan: Plan, clients: Clients) -> None:
        from fedbeam.core.plans.server.server_v1 import ServerV1

        self._task, self._clients = task, clients
        self._server = ServerV1(plan, task.options, task.plan.allow_ops)
        for name, spec in self._server.upload_specs.items():
            clients.require(name, spec.dtype)

    def broadcast(self, state: Tensors, round: int) -> Tensors:
        return {}

    def cut(self, clients: np.ndarray) -> Sequence[np.ndarray]:
        return self._clients.cut(clients)

    def run(self, download: Tensors, block: Block) -> BlockResult:
        from fedbeam.core.plans.server.protocol import Upload

        seed, keys = (
            subseed(self._task.seed, "plan", block.round),
            self._clients.keys[block.clients],
        )
        outcomes, uploads = self._clients.run(block.clients, seed, block.round)
        sent = (Upload(at, int(keys[at]), self._clients.tensors(uploads[at])) for at in uploads)
        partial, rejected = self._server.collect(download, None, sent, seed, block.index)
        _reject(outcomes, rejected)
        return BlockResult(partial if outcomes.succeeded.any() else None, outcomes)

    def merge(self, left: Any, right: Any) -> Any:
        return self._server.merge(left, right)

    def conclude(self, state: Tensors, total: Any | None, round: int) -> Conclusion:
        if total is None:
            return Conclusion(state, {})
        return self._server.conclude(state, total, subseed(self._task.seed, "plan", round))

    def save(self, state: Tensors, folder: str) -> None:
        checkpoints.write_v1(files.join(folder, SERVER_FILE), state)
