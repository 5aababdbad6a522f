"""ServerPhaseV2: a graph that prepares the round, intrinsics, and a graph for the result."""

import copy
import dataclasses
from collections.abc import Collection, Iterable, Sequence

from fedbeam.core.aggregation import intrinsics
from fedbeam.core.contracts import tensors
from fedbeam.core.contracts.computation import Conclusion, Tensors
from fedbeam.core.contracts.tensors import Spec
from fedbeam.core.plans.client import routing
from fedbeam.core.plans.client.routing import upload_name
from fedbeam.core.plans.graph import graph_defs, hosting
from fedbeam.core.plans.graph.sessions import Sessions
from fedbeam.core.plans.server import protocol
from fedbeam.core.plans.server.protocol import Sums, Upload
from fedbeam.core.randomness import subseed
from fedbeam.protos.dataset_options_pb2 import Options
from fedbeam.protos.plan_pb2 import Plan, ServerAggregationConfig, TensorflowSpec

_PARAMETER = "(intrinsic parameter) "
"""Marks what a block's aggregator needs of the intermediate state, among the download."""


@dataclasses.dataclass(frozen=True)
class AggregatedUploads:
    aggregation: intrinsics.Aggregation
    total: intrinsics.IntrinsicTotals | None


class _Step:
    """One run of a graph, which is fed three paths."""

    def __init__(
        self,
        name: str,
        graph: bytes,
        spec: TensorflowSpec,
        paths: Sequence[str],
        options: Options,
        allowed: Collection[str],
    ) -> None:
        routing.require_names(f"inputs of the {name} graph", paths, spec.input_tensor_specs)
        self._name, self._spec, self._paths = name, spec, paths
        self._fetches = [output.name for output in spec.output_tensor_specs]
        names = [*spec.target_node_names, *self._fetches, *spec.constant_inputs]
        self.sessions = Sessions(
            graph_defs.parse(graph, f"{name} graph"), names, paths, options, allowed
        )

    def run(self, files: dict[bytes, Tensors | None], seed: int) -> tuple[list[Tensors], Tensors]:
        """`files` go to the paths in order. Returns what they then hold, and the outputs."""
        feeds: dict[str, object] = dict(zip(self._paths, files, strict=True))
        feeds |= {name: tensors.from_proto(v) for name, v in self._spec.constant_inputs.items()}
        with (
            protocol.step(f"run its {self._name} graph"),
            self.sessions.fresh(subseed(seed, self._name)) as session,
        ):
            session.host.files = files
            values = session.run(self._spec.target_node_names, feeds, self._fetches)
        outputs = dict(zip(map(upload_name, self._fetches), values, strict=True))
        return [file or {} for file in files.values()], outputs


class Graphs:
    """The steps around the intrinsics. A plan may have neither graph."""

    def __init__(self, plan: Plan, options: Options, allowed: Collection[str] = ()) -> None:
        phase = plan.phase[0].server_phase_v2
        self._prepare = self._result = None
        if phase.HasField("tensorflow_spec_prepare"):
            paths = [
                phase.prepare_router.prepare_server_state_input_filepath_tensor_name,
                phase.prepare_router.prepare_output_filepath_tensor_name,
                phase.prepare_router.prepare_intermediate_state_output_filepath_tensor_name,
            ]
            graph, spec = plan.server_graph_prepare_bytes.value, phase.tensorflow_spec_prepare
            self._prepare = _Step("prepare", graph, spec, paths, options, allowed)
        if phase.HasField("tensorflow_spec_result"):
            paths = [
                phase.result_router.result_intermediate_state_input_filepath_tensor_name,
                phase.result_router.result_aggregate_result_input_filepath_tensor_name,
                phase.result_router.result_server_state_output_filepath_tensor_name,
            ]
            graph, spec = plan.server_graph_result_bytes.value, phase.tensorflow_spec_result
            self._result = _Step("result", graph, spec, paths, options, allowed)
        self.is_random = bool(self._result and hosting.is_random(self._result.sessions.graph))

    def prepare(self, state: Tensors, seed: int) -> tuple[Tensors, Tensors]:
        """The download and the intermediate state."""
        if self._prepare is None:
            return {}, {}
        files = {b"server": state, b"download": None, b"intermediate": None}
        (_, download, intermediate), _ = self._prepare.run(files, seed)
        return download, intermediate

    def result(self, intermediate: Tensors, aggregate: Tensors, seed: int) -> Conclusion:
        if self._result is None:
            return Conclusion(aggregate, {}, aggregate)
        files = {b"intermediate": intermediate, b"aggregate": aggregate, b"server": None}
        (_, _, state), outputs = self._result.run(files, seed)
        return Conclusion(state, protocol.metric_columns(outputs), aggregate)


class ServerV2:
    def __init__(
        self, plan: Plan, state: Tensors, options: Options, allowed: Collection[str] = ()
    ) -> None:
        self._configs = plan.phase[0].server_phase_v2.aggregations
        self._graphs = Graphs(plan, options, allowed)
        self._parameters = _parameters(self._configs)
        aggregation = self._aggregation(self._graphs.prepare(state, 0)[1], 0)
        self.upload_specs = {spec.name: Spec(spec.dtype, spec.shape) for spec in aggregation.inputs}
        self.terms = aggregation.terms
        self.is_random = self._graphs.is_random

    def _aggregation(self, intermediate: Tensors, seed: int) -> intrinsics.Aggregation:
        return intrinsics.Aggregation(self._configs, intermediate, subseed(seed, "intrinsics"))

    def broadcast(self, state: Tensors, seed: int) -> Tensors:
        download, intermediate = self._graphs.prepare(state, seed)
        return download | {_PARAMETER + name: intermediate[name] for name in self._parameters}

    def collect(
        self, download: Tensors, sums: Sums | None, uploads: Iterable[Upload], seed: int, block: int
    ) -> tuple[AggregatedUploads, dict[int, str]]:
        parameters = {name: download[_PARAMETER + name] for name in self._parameters}
        aggregation = self._aggregation(parameters, seed)
        total = aggregation.presummed(sums.terms, sums.count) if sums else None
        total, rejected = aggregation.collect(uploads, total)
        return AggregatedUploads(aggregation, total), rejected

    def merge(self, left: AggregatedUploads, right: AggregatedUploads) -> AggregatedUploads:
        if right.total is None:
            return left
        # `right` must stay as it is, and a later merge may write to what this one returns.
        if left.total is None:
            return copy.deepcopy(right)
        return AggregatedUploads(left.aggregation, left.aggregation.merge(left.total, right.total))

    def conclude(self, state: Tensors, total: AggregatedUploads | None, seed: int) -> Conclusion:
        _, intermediate = self._graphs.prepare(state, seed)
        aggregate = self._aggregation(intermediate, seed).report(total.total if total else None)
        return self._graphs.result(intermediate, aggregate, seed)


def _parameters(configs: Iterable[ServerAggregationConfig]) -> list[str]:
    names = []
    for config in configs:
        names += [a.state_tensor.name for a in config.intrinsic_args if a.HasField("state_tensor")]
        names += _parameters(config.inner_aggregations)
    return names
