"""A plan's client phase, run whole, with the outcomes that a device reports."""

import re
from collections.abc import Collection
from typing import NamedTuple

from fedbeam.core.contracts import tensors
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.errors import InputError, RunError
from fedbeam.core.lifting.lift import lift
from fedbeam.core.plans import outline
from fedbeam.core.plans.client import routing
from fedbeam.core.plans.client.routing import ClientError, Contribution
from fedbeam.core.plans.graph import datasets, graph_defs, sessions
from fedbeam.core.plans.graph.graph_defs import MAIN, Graph, GraphError, node_name
from fedbeam.core.plans.graph.sessions import tensor_name
from fedbeam.core.stores import providers
from fedbeam.core.task import plan_files
from fedbeam.core.task.options import external_state
from fedbeam.protos.dataset_options_pb2 import Options
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from fedbeam.protos.plan_pb2 import Plan

# tf.data's errors start with this. It is removed, as it has a number that varies between runs.
_ITERATOR_PREFIX = re.compile(r"Error in user-defined function passed to .*? with iterator: \S+ ")


class _LiftedGraph(NamedTuple):
    """A graph lifted from TFLite, and its names for what the plan feeds, fetches and runs."""

    graph: Graph
    feeds: list[str]
    fetches: list[str]
    targets: list[str]


class Client:
    """Runs a plan's client graph whole, one client at a time. Thread-safe.

    `graph` is the task's `plan.graph`, which chooses between the GraphDef and the TFLite graph. The
    attributes `token`, `input_path`, `output_path`, `outputs` and `targets` name tensors and nodes
    of `self.graph`.

    Raises ClientError where a device would fail before it reads an example.
    """

    def __init__(
        self,
        plan: Plan,
        options: Options,
        graph: str = "auto",
        allowed: Collection[str] = (),
    ) -> None:
        phase = plan.phase[0].client_phase
        spec, tflite = phase.tensorflow_spec, plan_files.uses_tflite(plan, graph)
        paths = routing.check(phase, tflite)
        self.format = "TFLite" if tflite else "GraphDef"
        outputs = [each.name for each in spec.output_tensor_specs]
        fed = [spec.dataset_token_tensor_name, *paths, *spec.constant_inputs]
        if tflite:
            unpruned, feeds, fetches, self.targets = _lift_graph(plan, fed, len(outputs))
        else:
            unpruned, feeds, fetches = _parse_graph_def(plan), fed, outputs
            self.targets = list(spec.target_node_names)
        self.token, self.input_path, self.output_path, *constants = feeds
        self.outputs = dict(zip(outputs, fetches, strict=True))
        names = [*feeds, *fetches, *self.targets]
        if missing := [n for n in names if n and node_name(n) not in unpruned.nodes[MAIN]]:
            raise _tensorflow_error(f"the client graph has no node {node_name(missing[0])!r}")
        for name, value in zip(constants, spec.constant_inputs.values(), strict=True):
            if name:
                graph_defs.make_constant(
                    unpruned.nodes[MAIN][node_name(name)], tensors.from_proto(value)
                )
        self._sessions = sessions.Sessions(unpruned, names, feeds[1:3], options, allowed)
        self.graph = self._sessions.graph
        self.restores = outline.restored(self.graph, self.input_path, self.graph.nodes[MAIN])
        if persistent := sessions.persistent_nodes(self.graph):
            _, node = persistent[0]
            external_state.report(
                options,
                f"the client graph has state that TensorFlow would keep for the next client, such "
                f"as the {node.op} {node.name!r}; it is cleared after each one",
            )

    def run(
        self, download: Tensors | None, provider: providers.ExternalDatasetProvider, seed: int
    ) -> Contribution:
        """Runs the whole graph through tf.data. Raises ClientError."""
        counter = datasets.CountingProvider(provider)
        try:
            with providers.register(counter) as token, self._sessions.fresh(seed) as session:
                session.host.files |= {b"input": download, b"output": None}
                feeds = {self.token: token, self.input_path: b"input", self.output_path: b"output"}
                values = session.run(self.targets, feeds, list(self.outputs.values()))
                checkpoint = session.host.files[b"output"]
        except GraphError as error:
            if counter.failure is None:
                raise _tensorflow_error(_ITERATOR_PREFIX.sub("", str(error))) from error
            if isinstance(counter.failure, RunError):  # A damaged store is no fault of the client.
                raise counter.failure from None
            status = FLRunnerResult.EXAMPLE_ITERATOR_ERROR
            if isinstance(counter.failure, datasets.CANCELLED):
                status = FLRunnerResult.ERROR_STATUS_UNSPECIFIED
            raise ClientError(
                status, str(counter.failure) or type(counter.failure).__name__
            ) from error
        outputs = dict(zip(self.outputs, values, strict=True))
        return Contribution(checkpoint, outputs, counter.example_count, counter.example_size_bytes)


def _tensorflow_error(message: str) -> ClientError:
    return ClientError(FLRunnerResult.TENSORFLOW_ERROR, message)


def _parse_graph_def(plan: Plan) -> Graph:
    if not plan.client_graph_bytes.value:
        raise _tensorflow_error("the plan has no client GraphDef, or is truncated")
    try:
        return graph_defs.parse(plan.client_graph_bytes.value, "client graph")
    except InputError as error:
        raise _tensorflow_error(str(error)) from error


def _lift_graph(plan: Plan, fed: list[str], output_count: int) -> _LiftedGraph:
    """Lifts the plan's TFLite graph, binding inputs by name and outputs by position.

    A feed that the model lacks gets the empty name.
    """
    if not plan.client_tflite_graph_bytes:
        raise _tensorflow_error("the plan has no TFLite graph")
    lifted = lift(plan.client_tflite_graph_bytes)
    inputs = {tensor_name(name): tensor for name, tensor in lifted.inputs.items()}
    if unfed := inputs.keys() - set(map(tensor_name, fed)):
        raise _tensorflow_error(f"nothing feeds the TFLite input {min(unfed)!r}")
    if len(lifted.outputs) < output_count:
        raise _tensorflow_error(
            f"the spec has {output_count} outputs, and the TFLite graph {len(lifted.outputs)}"
        )
    graph = graph_defs.parse(lifted.graph_def.SerializeToString(), "TFLite graph")
    feeds = [inputs.get(tensor_name(name), "") for name in fed]
    return _LiftedGraph(graph, feeds, lifted.outputs[:output_count], lifted.targets)
