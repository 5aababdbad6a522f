"""The two ways in which a plan goes through a dataset: ReduceDataset, or a loop on an iterator."""

from typing import Any

import tensorflow as tf

from fedbeam.core.plans.lowered import rebuilding
from fedbeam.core.plans.lowered.inlining import Body, NotLoweredError, Op, OpOutput
from fedbeam.core.plans.lowered.rebuilding import Draws, Next, Replayer

ITERATOR_OPS = (
    *("AnonymousIterator", "AnonymousIteratorV2", "AnonymousIteratorV3", "IteratorV2"),
    *("MakeIterator", "IteratorGetNextAsOptional", "DeleteIterator"),
)


class Reduction:
    """`inputs` are the state and then what the function captures."""

    def __init__(self, replayer: Replayer, op: Op) -> None:
        self.op, self._replayer = op, replayer
        self.dataset, *self.inputs = op.inputs
        self.body = replayer.body(op.function("f"))
        self.changing = rebuilding.changed(self.body)

    def enter(self, values: list) -> None:
        """Nothing needs checking."""

    def advance(self, values: list, element: list[tf.Tensor], draws: Draws) -> list:
        count = len(self.body.results)
        arguments = [*values[:count], *element, *values[count:]]
        return self._replayer.call(self.op.function("f"), arguments, draws)

    def leave(self, values: list, draws: Draws) -> list:
        return values[: len(self.body.results)]


class Iteration:
    """A While that reads one element a turn, and that provably ends with the dataset."""

    def __init__(self, replayer: Replayer, main: Body, make: Op) -> None:
        self._replayer = replayer
        self.dataset, iterator = make.inputs
        users = [op for op in main.ops if iterator in op.inputs and op is not make]
        users = [op for op in users if op.type != "DeleteIterator"]
        if [op.type for op in users] != ["While"]:
            raise NotLoweredError("its iterator is not read by one loop alone")
        (self.op,) = users
        self._at = self.op.inputs.index(iterator)
        self.inputs = [value for value in self.op.inputs if value != iterator]
        self.body = replayer.body(self.op.function("body"))
        self.changing = [i - (i > self._at) for i in rebuilding.changed(self.body) if i != self._at]

    def enter(self, values: list) -> None:
        self._require(values, goes_on=True)

    def advance(self, values: list, element: list[tf.Tensor] | None, draws: Draws) -> list:
        following = Next(element)
        arguments = [*values[: self._at], following, *values[self._at :]]
        results = self._replayer.call(self.op.function("body"), arguments, draws)
        if following.reads != 1 or results.pop(self._at) is not following:
            raise NotLoweredError("its loop does not read exactly one element a turn")
        self._require(results, goes_on=element is not None)
        return results

    def leave(self, values: list, draws: Draws) -> list:
        """The loop's last turn finds no element."""
        results: list[Any] = self.advance(values, None, draws)
        return [*results[: self._at], Next(None), *results[self._at :]]

    def _require(self, values: list, goes_on: bool) -> None:
        arguments = [*values[: self._at], Next(None), *values[self._at :]]
        (test,) = self._replayer.call(self.op.function("cond"), arguments)
        if tf.get_static_value(test) != goes_on:
            raise NotLoweredError("its loop may end before its dataset does")


def find(replayer: Replayer, main: Body) -> Reduction | Iteration:
    passes = [op for op in main.ops if op.type in ("ReduceDataset", "MakeIterator")]
    if len(passes) != 1 or len(replayer.graph.find(["ReduceDataset", "MakeIterator"])) != 1:
        raise NotLoweredError("it does not go through its examples in exactly one outer loop")
    if passes[0].type == "ReduceDataset":
        return Reduction(replayer, passes[0])
    return Iteration(replayer, main, passes[0])


def results(loop: Reduction | Iteration, values: list) -> dict[OpOutput, Any]:
    return {OpOutput(loop.op, port): value for port, value in enumerate(values)}
