"""Splits a plan's maps into what is done once for each record and what is done at each step."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from fedbeam.core.plans import tensors
from fedbeam.core.plans.inlining import Body, NotLoweredError, Op, Value
from fedbeam.core.plans.input_pipeline import FILTER, InputPipeline
from fedbeam.core.plans.replay import Replayer
from fedbeam.core.programs import graphs
from fedbeam.core.programs.calling import Traced
from fedbeam.core.programs.program import Values
from fedbeam.core.programs.runner import CLIENT_ERRORS, cause
from fedbeam.core.stores.population import RECORD

SIZE, PASSED = "size", "passed"
"""Each record's length and, with filters, whether it passes. Other arrays are named 0, 1, ..."""


class Decoder:
    """Filters, and maps before the batching, run once a record, as does a batch's dense parse.

    The rest of a batch's map may mix its examples, so it runs at each step.
    """

    def __init__(self, replayer: Replayer, main: Body, pipeline: InputPipeline) -> None:
        self._replayer, self._main, self._pipeline = replayer, main, pipeline
        self._parse = None
        if pipeline.batch_maps and all(op.type == FILTER for op in pipeline.example_maps):
            self._parse = _dense_parse(replayer.body(pipeline.batch_maps[0].function("f")))
        self._call = Traced(lambda _, records: self._once(records))

    def __call__(self, table: pa.Table) -> tuple[dict[str, np.ndarray], dict[int, str]]:
        """The arrays, and the cause for each row that fails. Those rows hold zeros."""
        records = np.array(table[RECORD].to_pylist(), object)
        causes: dict[int, str] = {}
        arrays = self._isolating(records, 0, causes)
        sizes = pc.binary_length(table[RECORD]).to_numpy().astype(np.int64)
        return arrays | {SIZE: sizes}, causes

    def _isolating(self, records: np.ndarray, first: int, causes: dict[int, str]) -> dict:
        try:
            return self._call({}, records)
        except tf.errors.ResourceExhaustedError:
            raise
        except CLIENT_ERRORS as error:
            if not len(records):
                raise NotLoweredError(f"its map fails on no records: {cause(error)}") from error
            if len(records) == 1:
                causes[first] = cause(error)
                return {
                    name: np.full(
                        (1, *like.shape[1:]), b"" if like.dtype.hasobject else 0, like.dtype
                    )
                    for name, like in self._call({}, records[:0]).items()
                }
        half = len(records) // 2
        left = self._isolating(records[:half], first, causes)
        right = self._isolating(records[half:], first + half, causes)
        return {name: np.concatenate([left[name], right[name]]) for name in left}

    def _once(self, records: tf.Tensor) -> Values:
        columns = {"0": records}
        if self._pipeline.example_maps:
            each = tf.function(self._map_example, autograph=False)
            each = each.get_concrete_function(tf.TensorSpec([], tf.string))
            specs = graphs.specs(each.structured_outputs)
            if not all(spec.shape.is_fully_defined() for spec in specs.values()):
                raise NotLoweredError("its examples have no fixed shape")
            columns = tf.map_fn(each, records, fn_output_signature=specs)
        if self._parse:
            body = self._replayer.body(self._pipeline.batch_maps[0].function("f"))
            known = {body.arguments[0]: records}
            columns |= _numbered(self._replayer.evaluate(body, _outputs(self._parse), known))
        return columns

    def _map_example(self, record: tf.Tensor) -> Values:
        element, verdicts = [record], []
        for op in self._pipeline.example_maps:
            arguments = element + self._captures(op, {})
            if op.type == FILTER:
                verdicts += self._replayer.call(op.function("predicate"), arguments)
            else:
                element = self._replayer.call(op.function("f"), arguments)
        passed = {PASSED: tf.reduce_all(tf.ensure_shape(verdicts, [None]))} if verdicts else {}
        return _numbered(element) | passed

    def element(self, batch: Values, known: dict[Value, Any]) -> list[tf.Tensor]:
        """What the dataset yields for some rows of the arrays. `known` has the download."""
        element = [batch[str(index)] for index in range(len(batch))]
        if self._pipeline.batch_size is None:
            return [column[0] for column in element]
        for op in self._pipeline.batch_maps:
            body, captures = self._replayer.body(op.function("f")), self._captures(op, known)
            if self._parse and op is self._pipeline.batch_maps[0]:
                inputs = [*_outputs(self._parse), *body.arguments[1:]]
            else:
                inputs = body.arguments
            element = self._replayer.complete(
                body, dict(zip(inputs, element + captures, strict=True))
            )
        return element

    def _captures(self, op: Op, known: dict[Value, Any]) -> list[tf.Tensor]:
        count = len(op.node.attr["Targuments"].list.type)
        return self._replayer.evaluate(self._main, op.inputs[1 : 1 + count], known)


def _numbered(columns: list[tf.Tensor]) -> Values:
    return {str(index): column for index, column in enumerate(columns)}


def _outputs(parse: Op) -> list[Value]:
    return [Value(parse, port) for port in range(len(parse.node.attr["Tdense"].list.type))]


def _dense_parse(body: Body) -> Op | None:
    """The one op that reads the records, if it parses each alone, into fixed shapes."""
    records = body.arguments[0]
    readers = [op for op in body.ops if records in op.inputs]
    if records in body.results or [op.type for op in readers] != ["ParseExampleV2"]:
        return None
    (parse,) = readers
    attr = parse.node.attr
    shapes = [tensors.shape_of(shape) for shape in attr["dense_shapes"].list.shape]
    if attr["num_sparse"].i or attr["ragged_value_types"].list.type or not shapes:
        return None
    fixed = all(shape is not None and -1 not in shape for shape in shapes)
    return parse if fixed and all(each.op.type == "Const" for each in parse.inputs[1:]) else None
