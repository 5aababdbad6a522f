"""ServerPhaseV2: a graph that prepares the round, intrinsics, and a graph for the result.

A plan may have neither graph, and then runs without TensorFlow.
"""

import copy
import dataclasses
from collections.abc import Collection, Iterable
from typing import NamedTuple

from fedbeam.core.aggregation.intrinsics import Aggregation, IntrinsicTotals
from fedbeam.core.contracts.computation import Conclusion, Tensors
from fedbeam.core.contracts.tensors import Spec
from fedbeam.core.plans.server import protocol
from fedbeam.core.plans.server.protocol import Rejections, Server, Sums, Upload
from fedbeam.core.randomness import subseed
from fedbeam.protos.dataset_options_pb2 import Options
from fedbeam.protos.plan_pb2 import Plan, ServerAggregationConfig

_PARAMETER = "(intrinsic parameter) "
"""The prefix of the download's entries that are for a block's intrinsics, and not for clients."""


@dataclasses.dataclass(frozen=True)
class AggregatedUploads:
    """A ServerPhaseV2's partial aggregate. `total` is None if no upload was accepted."""

    aggregation: Aggregation
    total: IntrinsicTotals | None


class PreparedRound(NamedTuple):
    download: Tensors
    intermediate: Tensors
    """The state that the intrinsics and the result graph read."""


class ServerV2(Server[AggregatedUploads]):
    """Runs a ServerPhaseV2. `allowed` are the unsafe ops that the task permits."""

    def __init__(
        self, plan: Plan, state: Tensors, options: Options, allowed: Collection[str] = ()
    ) -> None:
        phase = plan.phase[0].server_phase_v2
        self._prepare_step = self._result_step = None
        if phase.HasField("tensorflow_spec_prepare"):
            from fedbeam.core.plans.server.graph_step import prepare_step  # Imports TensorFlow.

            self._prepare_step = prepare_step(plan, options, allowed)
        if phase.HasField("tensorflow_spec_result"):
            from fedbeam.core.plans.server.graph_step import result_step  # Imports TensorFlow.

            self._result_step = result_step(plan, options, allowed)
        self._configs = phase.aggregations
        self._parameters = _parameter_names(self._configs)
        self.initial_aggregation = self._aggregation(self._prepare(state, 0).intermediate, 0)
        """The intrinsics on the initial state. Every round's have the same inputs and outputs."""
        inputs = self.initial_aggregation.inputs
        self.upload_specs = {spec.name: Spec(spec.dtype, spec.shape) for spec in inputs}
        self.terms = self.initial_aggregation.terms
        self.runs_empty_rounds = self._result_step is not None and self._result_step.is_random

    def broadcast(self, state: Tensors, seed: int) -> Tensors:
        download, intermediate = self._prepare(state, seed)
        return download | {_PARAMETER + name: intermediate[name] for name in self._parameters}

    def collect(
        self, download: Tensors, sums: Sums | None, uploads: Iterable[Upload], seed: int, block: int
    ) -> tuple[AggregatedUploads, Rejections]:
        parameters = {name: download[_PARAMETER + name] for name in self._parameters}
        aggregation = self._aggregation(parameters, seed)
        total, rejected = self._accumulate(aggregation, sums, uploads)
        return AggregatedUploads(aggregation, total), rejected

    def merge(self, left: AggregatedUploads, right: AggregatedUploads) -> AggregatedUploads:
        if right.total is None:
            return left
        # `right` must stay as it is, and a later merge may write to what this one returns.
        if left.total is None:
            return copy.deepcopy(right)
        return AggregatedUploads(left.aggregation, left.aggregation.merge(left.total, right.total))

    def conclude(self, state: Tensors, total: AggregatedUploads | None, seed: int) -> Conclusion:
        intermediate = self._prepare(state, seed).intermediate
        aggregation = self._aggregation(intermediate, seed)
        return self._apply(state, intermediate, aggregation, total.total if total else None, seed)

    def _prepare(self, state: Tensors, seed: int) -> PreparedRound:
        """Runs the prepare graph."""
        if self._prepare_step is None:
            return PreparedRound({}, {})
        files = {b"server": state, b"download": None, b"intermediate": None}
        written = self._prepare_step.run(files, seed).files
        return PreparedRound(written[b"download"], written[b"intermediate"])

    def _aggregation(self, intermediate: Tensors, seed: int) -> Aggregation:
        """The round's intrinsics."""
        return Aggregation(self._configs, intermediate, subseed(seed, "intrinsics"))

    def _accumulate(
        self, aggregation: Aggregation, sums: Sums | None, uploads: Iterable[Upload]
    ) -> tuple[IntrinsicTotals | None, Rejections]:
        total = aggregation.presummed(sums.terms, sums.count) if sums else None
        return aggregation.collect(uploads, total)

    def _apply(
        self,
        state: Tensors,
        intermediate: Tensors,
        aggregation: Aggregation,
        total: IntrinsicTotals | None,
        seed: int,
    ) -> Conclusion:
        """Reports the intrinsics' outputs to the result graph. With none, they are the state."""
        aggregate = aggregation.report(total)
        if self._result_step is None:
            return Conclusion(aggregate, {}, aggregate)
        files = {b"intermediate": intermediate, b"aggregate": aggregate, b"server": None}
        written, fetched = self._result_step.run(files, seed)
        return Conclusion(written[b"server"], protocol.metric_columns(fetched), aggregate)


def _parameter_names(configs: Iterable[ServerAggregationConfig]) -> list[str]:
    """The entries of the intermediate state that the intrinsics read."""
    names = []
    for config in configs:
        names += [a.state_tensor.name for a in config.intrinsic_args if a.HasField("state_tensor")]
        names += _parameter_names(config.inner_aggregations)
    return names
