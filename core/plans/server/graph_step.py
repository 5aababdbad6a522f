"""One of a ServerPhaseV2's two graphs, run on checkpoints in memory."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from fedbeam.core.contracts import tensors
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.plans.client import routing
from fedbeam.core.plans.client.routing import upload_name
from fedbeam.core.plans.graph import graph_defs, hosting
from fedbeam.core.plans.graph.sessions import Sessions
from fedbeam.core.plans.server import protocol
from fedbeam.core.randomness import subseed
from fedbeam.protos.dataset_options_pb2 import Options
from fedbeam.protos.plan_pb2 import Plan, TensorflowSpec


class StepOutputs(NamedTuple):
    files: dict[bytes, Tensors]
    """What each file holds after the run."""
    fetched: Tensors
    """The spec's output tensors."""


class GraphStep:
    """A graph that is fed the paths of the checkpoints that it reads and writes. Thread-safe."""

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
        self._sessions = Sessions(
            graph_defs.parse(graph, f"{name} graph"), names, paths, options, allowed
        )
        self.is_random = hosting.is_random(self._sessions.graph)

    def run(self, files: dict[bytes, Tensors | None], seed: int) -> StepOutputs:
        """Runs the graph on `files`, one for each path, in order. A file to be written is None."""
        feeds: dict[str, object] = dict(zip(self._paths, files, strict=True))
        feeds |= {name: tensors.from_proto(v) for name, v in self._spec.constant_inputs.items()}
        with (
            protocol.step(f"run its {self._name} graph"),
            self._sessions.fresh(subseed(seed, self._name)) as session,
        ):
            session.host.files = files
            values = session.run(self._spec.target_node_names, feeds, self._fetches)
        return StepOutputs(
            {name: file or {} for name, file in files.items()},
            dict(zip(map(upload_name, self._fetches), values, strict=True)),
        )


def prepare_step(plan: Plan, options: Options, allowed: Collection[str]) -> GraphStep:
    """Its files are the server's state, the download and the intermediate state."""
    phase = plan.phase[0].server_phase_v2
    paths = [
        phase.prepare_router.prepare_server_state_input_filepath_tensor_name,
        phase.prepare_router.prepare_output_filepath_tensor_name,
        phase.prepare_router.prepare_intermediate_state_output_filepath_tensor_name,
    ]
    graph, spec = plan.server_graph_prepare_bytes.value, phase.tensorflow_spec_prepare
    return GraphStep("prepare", graph, spec, paths, options, allowed)


def result_step(plan: Plan, options: Options, allowed: Collection[str]) -> GraphStep:
    """Its files are the intermediate state, the aggregate and the server's next state."""
    phase = plan.phase[0].server_phase_v2
    paths = [
        phase.result_router.result_intermediate_state_input_filepath_tensor_name,
        phase.result_router.result_aggregate_result_input_filepath_tensor_name,
        phase.result_router.result_server_state_output_filepath_tensor_name,
    ]
    graph, spec = plan.server_graph_result_bytes.value, phase.tensorflow_spec_result
    return GraphStep("result", graph, spec, paths, options, allowed)
