"""Splits a plan's maps into what is done once for each record and what is done at each step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from fedbeam.core.contracts import tensors
from fedbeam.core.contracts.population import RECORD
from fedbeam.core.plans.lowered.inlining import Body, NotLoweredError, Op, OpOutput
from fedbeam.core.plans.lowered.input_pipeline import FILTER, InputPipeline
from fedbeam.core.plans.lowered.rebuilding import Replayer
from fedbeam.core.programs import graphs
from fedbeam.core.programs.block_runner import CLIENT_ERRORS, cause
from fedbeam.core.programs.calling import Traced
from fedbeam.core.programs.program import Values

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
            each, specs = _traced(lambda one: self._map_example([one]), tf.constant(b""))
            columns = tf.map_fn(each, records, fn_output_signature=specs)
        if self._parse:
            columns |= _numbered(self._parsed(self._parse, records, columns.get(PASSED)))
        return columns

    def _parsed(self, parse: Op, records: tf.Tensor, passed: tf.Tensor | None) -> list[tf.Tensor]:
        """A record that did not pass may not parse, so it gets zeros."""
        body = self._replayer.body(self._pipeline.batch_maps[0].function("f"))
        known = {body.arguments[0]: records if passed is None else records[passed]}
        columns = self._replayer.evaluate(body, _outputs(parse), known)
        if passed is None:
            return columns
        places = tf.where(passed, tf.cumsum(tf.cast(passed, tf.int32)), 0)
        padded = (tf.concat([tf.zeros([1, *c.shape[1:]], c.dtype), c], 0) for c in columns)
        return [tf.gather(column, places) for column in padded]

    def _map_example(self, element: list[tf.Tensor], first: int = 0) -> Values:
        """Applies the maps and filters from `first` on. None sees what a filter has left out."""
        ops = self._pipeline.example_maps
        for at, op in enumerate(ops[first:], first):
            arguments = element + self._captures(op, {})
            if op.type == FILTER:
                (verdict,) = self._replayer.call(op.function("predicate"), arguments)
                return self._if_passed(tf.ensure_shape(verdict, []), element, at + 1)
            element = self._replayer.call(op.function("f"), arguments)
        return _numbered(element)

    def _if_passed(self, verdict: tf.Tensor, element: list[tf.Tensor], first: int) -> Values:
        if first == len(self._pipeline.example_maps):
            return _numbered(element) | {PASSED: verdict}
        rest, specs = _traced(
            lambda given: {PASSED: tf.constant(True)} | self._map_example(given, first), element
        )
        return tf.cond(
            verdict,
            lambda: rest(element),
            lambda: {name: tf.zeros(spec.shape, spec.dtype) for name, spec in specs.items()},
        )

    def element(self, batch: Values, known: dict[OpOutput, Any]) -> list[tf.Tensor]:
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

    def _captures(self, op: Op, known: dict[OpOutput, Any]) -> list[tf.Tensor]:
        count = len(op.node.attr["Targuments"].list.type)
        return self._replayer.evaluate(self._main, op.inputs[1 : 1 + count], known)


def _traced(function: Callable[[Any], Values], like: Any) -> tuple[Any, dict[str, tf.TensorSpec]]:
    """The function of one example, and the specs of its results."""
    traced = tf.function(function, autograph=False).get_concrete_function(graphs.specs(like))
    specs = graphs.specs(traced.structured_outputs)
    if not all(spec.shape.is_fully_defined() for spec in specs.values()):
        raise NotLoweredError("its examples have no fixed shape")
    return traced, specs


def _numbered(columns: list[tf.Tensor]) -> Values:
    return {str(index): column for index, column in enumerate(columns)}


def _outputs(parse: Op) -> list[OpOutput]:
    return [OpOutput(parse, port) for port in range(len(parse.node.attr["Tdense"].list.type))]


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
