"""A plan's client graph, cut at its loop into the start, step and finish of a ClientProgram."""

import collections

import tensorflow as tf

from fedbeam.core.aggregation.dense import Term
from fedbeam.core.contracts import tensors
from fedbeam.core.contracts.tensors import Spec
from fedbeam.core.internals.tensorflow_api import registered_op
from fedbeam.core.plans import outline
from fedbeam.core.plans.client.routing import upload_name
from fedbeam.core.plans.client.whole_graph import Client
from fedbeam.core.plans.graph import seeding
from fedbeam.core.plans.graph.graph_defs import MAIN, node_name
from fedbeam.core.plans.lowered import (
    inlining,
    input_pipeline,
    lookups,
    loops,
    pipeline_recognition,
    rebuilding,
)
from fedbeam.core.plans.lowered.decoding import Decoder
from fedbeam.core.plans.lowered.inlining import NotLoweredError, Op, OpOutput
from fedbeam.core.plans.lowered.rebuilding import GraphValue, RandomStreams
from fedbeam.core.programs.program import ClientInputs, Nest, Values

SEED = "seed"
NON_FINITE = "non_finite"
"""A column: 1 for a client whose upload has an infinity or a NaN, and their count for a round."""
ACCEPTED = "accepted"
"""In a client's row: false if one of its aggregation weights is 0 or less."""
UPLOADED = "sent/"
"""In a client's row: the prefix of an uploaded tensor's name."""

_SUPPORTED_STATEFUL_OPS = {
    *("RestoreV2", "ReduceDataset", "StatefulPartitionedCall"),
    *("Empty", "PrintV2", "DummySeedGenerator"),
    *(*outline.SAVES, *rebuilding.CHECKS, *seeding.STATELESS_OPS, *loops.ITERATOR_OPS),
    *(*pipeline_recognition.DATASET_OPS, *lookups.OPS),
}


class ClientLoop:
    """A client graph's loop over its examples, and the input pipeline that feeds the loop.

    Raises NotLoweredError unless the graph has exactly one such loop, on a pipeline of known ops.
    """

    def __init__(self, client: Client) -> None:
        graph = client.graph
        if len(graph.find(["ExternalDataset"])) != 1:
            raise NotLoweredError("it does not read exactly one dataset")
        self.replayer = rebuilding.Replayer(graph)
        self.main = inlining.of_graph(graph, client.targets, list(client.outputs.values()))
        self.loop = loops.find(self.replayer, self.main)
        self.pipeline = pipeline_recognition.recognize(self.loop.dataset)
        if isinstance(self.loop, loops.ReduceLoop):
            input_pipeline.require_end(self.pipeline)


class PlanProgram:
    """A plan's client graph as a ClientProgram, which a BlockRunner runs for many clients at once.

    `specs` are the tensors that the server expects of an upload. If the server needs only their
    sums, `terms` lists those: the program's total then has the sum of each, and a client's row has
    only its scalar uploads. With no `terms`, the row has the whole upload.

    Raises NotLoweredError, here or when it is traced, for a graph that must run whole.
    """

    def __init__(self, client: Client, specs: dict[str, Spec], terms: list[Term] | None) -> None:
        graph = client.graph
        self._specs, self._terms, self._keeps_uploads = specs, terms or [], terms is None
        client_loop = ClientLoop(client)
        self._replayer, self._main, self._loop = (
            client_loop.replayer,
            client_loop.main,
            client_loop.loop,
        )
        self.pipeline = client_loop.pipeline
        op_types = {node.op for _, node in graph} - graph.functions.keys()
        for kind in sorted(op_types - _SUPPORTED_STATEFUL_OPS):
            if getattr(registered_op(kind), "is_stateful", True):
                raise NotLoweredError(f"it has the stateful op {kind}")
        self._replayer.tables = lookups.build(self._replayer, self._main)
        self.decoder = Decoder(self._replayer, self._main, self.pipeline)
        self._restored = {
            OpOutput(op, port): (name, tensors.numpy_type(op.node.attr["dtypes"].list.type[port]))
            for op in self._checkpoint_ops(client, ["RestoreV2"], client.input_path)
            for port, name in enumerate(_entry_names(op))
        }
        self._uploaded = dict(
            zip(map(upload_name, client.outputs), self._main.results, strict=True)
        )
        saves = self._checkpoint_ops(client, list(outline.SAVES), client.output_path)
        if len(saves) > 1:
            raise NotLoweredError("it saves more than once")
        for op in saves:
            self._uploaded = (
                dict(zip(_entry_names(op), op.inputs[3:], strict=True)) | self._uploaded
            )
        for name, spec in specs.items():
            if name not in self._uploaded or spec.size is None or spec.dtype.hasobject:
                raise NotLoweredError(f"it does not upload {name!r} as numbers of a fixed shape")
        self._stream_ids = [
            seeding.stream_id(*found) for found in graph.find(list(seeding.STATELESS_OPS))
        ]
        random_ops = [
            op for op in self._main.ops + self._loop.body.ops if op.type in seeding.STATELESS_OPS
        ]
        uses = collections.Counter(seeding.stream_id(op.scope, op.node) for op in random_ops)
        if max(uses.values(), default=0) > 1:
            raise NotLoweredError("it calls a function with a random op from several places")

    def _checkpoint_ops(self, client: Client, types: list[str], path: str) -> list[Op]:
        """Finds the save or restore ops. Each must run unconditionally, on the file at `path`."""
        ops = [op for op in self._main.ops if op.type in types]
        nested = {scope for scope, _ in client.graph.find(types)} - {op.scope for op in ops}
        files = {(op.inputs[0].op.scope, op.inputs[0].op.node.name) for op in ops}
        if nested or files - {(MAIN, node_name(path))}:
            raise NotLoweredError(
                f"it has {types[0]} inside a loop or a branch, or on another file"
            )
        return ops

    def _restored_values(self, client_inputs: ClientInputs) -> dict[OpOutput, GraphValue]:
        """Maps each output of the graph's restore ops to its tensor in the download."""
        for name, dtype in self._restored.values():
            if (
                name not in client_inputs.download
                or client_inputs.download[name].dtype != tensors.DATA_TYPES[dtype]
            ):
                raise NotLoweredError(f"the download has no {dtype} named {name!r}")
        return {value: client_inputs.download[name] for value, (name, _) in self._restored.items()}

    def _evaluate_before_loop(
        self, client_inputs: ClientInputs, wanted: list[OpOutput]
    ) -> list[GraphValue]:
        """Evaluates tensors that precede the loop. Random ones are the same on every call."""
        streams = RandomStreams(client_inputs.per_client[SEED], {})
        return self._replayer.evaluate(
            self._main, wanted, self._restored_values(client_inputs), streams
        )

    def _loop_inputs(
        self, client_inputs: ClientInputs, state: Nest
    ) -> tuple[list[GraphValue], RandomStreams]:
        """All of the loop's inputs, and the random streams, as they are at this state."""
        inputs, carried = self._loop.inputs, self._loop.carried
        fixed = [index for index in range(len(inputs)) if index not in carried]
        values = [
            *state["loop"],
            *self._evaluate_before_loop(client_inputs, [inputs[index] for index in fixed]),
        ]
        streams = RandomStreams(
            client_inputs.per_client[SEED], dict(zip(self._stream_ids, state["drawn"], strict=True))
        )
        return rebuilding.replace_at(inputs, carried + fixed, values), streams

    def start(self, client_inputs: ClientInputs) -> Nest:
        values = self._evaluate_before_loop(client_inputs, self._loop.inputs)
        self._loop.enter(values)
        return {
            "loop": [values[index] for index in self._loop.carried],
            "drawn": [tf.constant(0, tf.int64) for _ in self._stream_ids],
        }

    def step(self, client_inputs: ClientInputs, state: Nest, batch: Values) -> Nest:
        values, streams = self._loop_inputs(client_inputs, state)
        values = self._loop.advance(
            values, self.decoder.element(batch, self._restored_values(client_inputs)), streams
        )
        return {
            "loop": [values[index] for index in self._loop.carried],
            "drawn": [streams.drawn[stream_id] for stream_id in self._stream_ids],
        }

    def finish(self, client_inputs: ClientInputs, state: Nest) -> tuple[Nest, Values]:
        known = self._restored_values(client_inputs) | loops.results(
            self._loop, self._loop.leave(*self._loop_inputs(client_inputs, state))
        )
        checks = [
            op for op in self._main.ops if op.type in rebuilding.CHECKS and op is not self._loop.op
        ]
        wanted = [self._uploaded[name] for name in self._specs]
        values: list[tf.Tensor] = self._replayer.evaluate(
            self._main, wanted, known, RandomStreams(client_inputs.per_client[SEED], {}), checks
        )
        upload = {}
        for (name, spec), value in zip(self._specs.items(), values, strict=True):
            if value.dtype != spec.dtype:
                raise NotLoweredError(f"it does not upload {name!r} as {spec}")
            upload[name] = tf.ensure_shape(value, spec.shape)
        return self._addends_and_row(upload)

    def _addends_and_row(self, upload: Values) -> tuple[list[tf.Tensor], Values]:
        """What an upload adds to each of the terms, and the client's row."""
        floats = [value for value in upload.values() if value.dtype.is_floating]
        finite = [tf.reduce_all(tf.math.is_finite(value)) for value in floats]
        weights = {
            term.weight: tf.reshape(upload[term.weight], []) for term in self._terms if term.weight
        }
        # A NaN weight is accepted, as it is by the server's intrinsics.
        accepted = _all([tf.logical_not(weight <= 0) for weight in weights.values()])
        row = {NON_FINITE: tf.logical_not(_all(finite)), ACCEPTED: accepted}
        for name, value in upload.items():
            if self._keeps_uploads or self._specs[name].size == 1:
                row[UPLOADED + name] = value
        addends = []
        for term in self._terms:
            value = upload[term.value]
            if term.weight:
                value *= tf.cast(weights[term.weight], value.dtype)
            addends.append(tf.where(accepted, value, tf.zeros_like(value)) if weights else value)
        return addends, row

    def zero(self, download: Values) -> Nest:
        specs = [self._specs[term.value] for term in self._terms]
        return [tf.zeros(spec.shape, spec.dtype) for spec in specs]

    def fold(self, total: Nest, upload: Nest) -> Nest:
        return [left + right for left, right in zip(total, upload, strict=True)]


def _all(conditions: list[tf.Tensor]) -> tf.Tensor:
    return tf.reduce_all([*conditions, True])  # An empty list would not be of booleans.


def _entry_names(op: Op) -> list[str]:
    """The names of the checkpoint entries that a save or restore op handles."""
    names, slices = map(pipeline_recognition.constant, op.inputs[1:3])
    if names is None or slices is None or any(slices.flat):
        raise NotLoweredError(f"its {op.type} has computed names, or slices")
    return [name.decode() for name in names.flat]
