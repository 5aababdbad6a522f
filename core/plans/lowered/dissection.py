"""A plan's client graph, cut at its loop into the start, step and finish of a ClientProgram."""

import collections
from typing import Any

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
from fedbeam.core.plans.lowered import inlining, input_pipeline, lookups, loops, rebuilding
from fedbeam.core.plans.lowered.decoding import Decoder
from fedbeam.core.plans.lowered.inlining import NotLoweredError, Op, OpOutput
from fedbeam.core.plans.lowered.rebuilding import Draws
from fedbeam.core.programs.program import Nest, Turn, Values

SEED = "seed"
NON_FINITE = "non_finite"
"""A client's column: 1 where its upload has an infinity or a NaN. A round's: their number."""
ACCEPTED, SENT = "accepted", "sent/"
"""The other keys of a client's row. SENT comes before the name of an uploaded tensor."""

_KNOWN_EFFECTS = {
    *("RestoreV2", "ReduceDataset", "StatefulPartitionedCall"),
    *("Empty", "PrintV2", "DummySeedGenerator"),
    *(*outline.SAVES, *rebuilding.CHECKS, *seeding.TWINS, *loops.ITERATOR_OPS),
    *(*input_pipeline.DATASET_OPS, *lookups.OPS),
}


class Dissection:
    """A client graph's one loop and its input pipeline. Raises NotLoweredError."""

    def __init__(self, client: Client) -> None:
        graph = client.graph
        if len(graph.find(["ExternalDataset"])) != 1:
            raise NotLoweredError("it does not read exactly one dataset")
        self.replayer = rebuilding.Replayer(graph)
        self.main = inlining.of_graph(graph, client.targets, list(client.outputs.values()))
        self.loop = loops.find(self.replayer, self.main)
        self.pipeline = input_pipeline.recognize(self.loop.dataset)
        if isinstance(self.loop, loops.Reduction):
            input_pipeline.require_end(self.pipeline)


class PlanProgram:
    """Raises NotLoweredError, here or when it is traced.

    The total is a list with the sum of each of `terms`. A client's row has each uploaded number
    or, with no `terms`, its whole upload.
    """

    def __init__(self, client: Client, specs: dict[str, Spec], terms: list[Term] | None) -> None:
        graph = client.graph
        self._specs, self._terms = specs, terms
        parts = Dissection(client)
        self._replayer, self._main, self._loop = parts.replayer, parts.main, parts.loop
        self.pipeline = parts.pipeline
        for kind in sorted(
            {node.op for _, node in graph} - _KNOWN_EFFECTS - graph.functions.keys()
        ):
            if getattr(registered_op(kind), "is_stateful", True):
                raise NotLoweredError(f"it has the stateful op {kind}")
        self._replayer.tables = lookups.build(self._replayer, self._main)
        self.decoder = Decoder(self._replayer, self._main, self.pipeline)
        self._restored = {
            OpOutput(op, port): (name, tensors.numpy_type(op.node.attr["dtypes"].list.type[port]))
            for op in self._accesses(client, ["RestoreV2"], client.input_path)
            for port, name in enumerate(_entry_names(op))
        }
        self._sent = dict(zip(map(upload_name, client.outputs), self._main.results, strict=True))
        saves = self._accesses(client, list(outline.SAVES), client.output_path)
        if len(saves) > 1:
            raise NotLoweredError("it saves more than once")
        for op in saves:
            self._sent = dict(zip(_entry_names(op), op.inputs[3:], strict=True)) | self._sent
        for name, spec in specs.items():
            if name not in self._sent or spec.size is None or spec.dtype.hasobject:
                raise NotLoweredError(f"it does not upload {name!r} as numbers of a fixed shape")
        self._lanes = [seeding.lane(*found) for found in graph.find(list(seeding.TWINS))]
        draws = [op for op in self._main.ops + self._loop.body.ops if op.type in seeding.TWINS]
        uses = collections.Counter(seeding.lane(op.scope, op.node) for op in draws)
        if max(uses.values(), default=0) > 1:
            raise NotLoweredError("it calls a function with a random op from several places")

    def _accesses(self, client: Client, types: list[str], path: str) -> list[Op]:
        ops = [op for op in self._main.ops if op.type in types]
        nested = {scope for scope, _ in client.graph.find(types)} - {op.scope for op in ops}
        files = {(op.inputs[0].op.scope, op.inputs[0].op.node.name) for op in ops}
        if nested or files - {(MAIN, node_name(path))}:
            raise NotLoweredError(
                f"it has {types[0]} inside a loop or a branch, or on another file"
            )
        return ops

    def _known(self, turn: Turn) -> dict[OpOutput, Any]:
        for name, dtype in self._restored.values():
            if name not in turn.download or turn.download[name].dtype != tensors.DATA_TYPES[dtype]:
                raise NotLoweredError(f"the download has no {dtype} named {name!r}")
        return {value: turn.download[name] for value, (name, _) in self._restored.items()}

    def _outer(self, turn: Turn, wanted: list[OpOutput]) -> list:
        """Tensors from before the loop. Random ones come out the same however often they do."""
        draws = Draws(turn.own[SEED], {})
        return self._replayer.evaluate(self._main, wanted, self._known(turn), draws)

    def _inputs(self, turn: Turn, state: Nest) -> tuple[list, Draws]:
        inputs, changing = self._loop.inputs, self._loop.changing
        fixed = [index for index in range(len(inputs)) if index not in changing]
        values = [*state["loop"], *self._outer(turn, [inputs[index] for index in fixed])]
        draws = Draws(turn.own[SEED], dict(zip(self._lanes, state["drawn"], strict=True)))
        return rebuilding.replaced(inputs, changing + fixed, values), draws

    def start(self, turn: Turn) -> Nest:
        values = self._outer(turn, self._loop.inputs)
        self._loop.enter(values)
        return {
            "loop": [values[index] for index in self._loop.changing],
            "drawn": [tf.constant(0, tf.int64) for _ in self._lanes],
        }

    def step(self, turn: Turn, state: Nest, batch: Values) -> Nest:
        values, draws = self._inputs(turn, state)
        values = self._loop.advance(values, self.decoder.element(batch, self._known(turn)), draws)
        return {
            "loop": [values[index] for index in self._loop.changing],
            "drawn": [draws.drawn[lane] for lane in self._lanes],
        }

    def finish(self, turn: Turn, state: Nest) -> tuple[Nest, Values]:
        known = self._known(turn) | loops.results(
            self._loop, self._loop.leave(*self._inputs(turn, state))
        )
        checks = [
            op for op in self._main.ops if op.type in rebuilding.CHECKS and op is not self._loop.op
        ]
        wanted = [self._sent[name] for name in self._specs]
        values = self._replayer.evaluate(
            self._main, wanted, known, Draws(turn.own[SEED], {}), checks
        )
        upload = {}
        for (name, spec), value in zip(self._specs.items(), values, strict=True):
            if value.dtype != spec.dtype:
                raise NotLoweredError(f"it does not upload {name!r} as {spec}")
            upload[name] = tf.ensure_shape(value, spec.shape)
        finite = [
            tf.reduce_all(tf.math.is_finite(v)) for v in upload.values() if v.dtype.is_floating
        ]
        weights = {
            term.weight: tf.reshape(upload[term.weight], [])
            for term in self._terms or ()
            if term.weight
        }
        accepted = tf.reduce_all(
            [tf.logical_not(weight <= 0) for weight in weights.values()] + [True]
        )
        row = {NON_FINITE: tf.logical_not(tf.reduce_all([*finite, True])), ACCEPTED: accepted}
        for name, value in upload.items():
            if self._terms is None or self._specs[name].size == 1:
                row[SENT + name] = value
        addends = []
        for term in self._terms or ():
            value = upload[term.value]
            if term.weight:
                value *= tf.cast(weights[term.weight], value.dtype)
            addends.append(tf.where(accepted, value, tf.zeros_like(value)) if weights else value)
        return addends, row

    def zero(self, download: Values) -> Nest:
        specs = [self._specs[term.value] for term in self._terms or ()]
        return [tf.zeros(spec.shape, spec.dtype) for spec in specs]

    def fold(self, total: Nest, upload: Nest) -> Nest:
        return [left + right for left, right in zip(total, upload, strict=True)]


def _entry_names(op: Op) -> list[str]:
    names, slices = map(input_pipeline.constant, op.inputs[1:3])
    if names is None or slices is None or any(slices.flat):
        raise NotLoweredError(f"its {op.type} has computed names, or slices")
    return [name.decode() for name in names.flat]
