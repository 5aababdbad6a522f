"""The two ways in which a plan goes through a dataset: ReduceDataset, or a loop on an iterator."""

import tensorflow as tf

from fedbeam.core.plans.lowered import rebuilding
from fedbeam.core.plans.lowered.inlining import Body, NotLoweredError, Op, OpOutput
from fedbeam.core.plans.lowered.rebuilding import GraphValue, IteratorStub, RandomStreams, Replayer

ITERATOR_OPS = (
    *("AnonymousIterator", "AnonymousIteratorV2", "AnonymousIteratorV3", "IteratorV2"),
    *("MakeIterator", "IteratorGetNextAsOptional", "DeleteIterator"),
)


class ReduceLoop:
    """A ReduceDataset.

    Like IteratorLoop, it has `inputs` (the initial state, and then what the function captures), and
    `carried`, the positions of those that a step changes.
    """

    def __init__(self, replayer: Replayer, op: Op) -> None:
        self.op, self._replayer = op, replayer
        self.dataset, *self.inputs = op.inputs
        self.body = replayer.body(op.function("f"))
        self.carried = rebuilding.carried_positions(self.body)

    def enter(self, values: list[GraphValue]) -> None:
        """Does nothing: a reduction has no condition to check."""

    def advance(
        self, values: list[GraphValue], element: list[tf.Tensor], streams: RandomStreams
    ) -> list[GraphValue]:
        """Runs one step on an element, and returns the next state."""
        count = len(self.body.results)
        arguments = [*values[:count], *element, *values[count:]]
        return self._replayer.call(self.op.function("f"), arguments, streams)

    def leave(self, values: list[GraphValue], streams: RandomStreams) -> list[GraphValue]:
        """Returns the op's results, given its inputs after the last step."""
        return values[: len(self.body.results)]


class IteratorLoop:
    """A While that reads one element in each iteration, and provably ends with the dataset.

    `inputs` and `carried` leave out the iterator.
    """

    def __init__(self, replayer: Replayer, main: Body, make_iterator: Op) -> None:
        self._replayer = replayer
        self.dataset, iterator = make_iterator.inputs
        users = [op for op in main.ops if iterator in op.inputs and op is not make_iterator]
        users = [op for op in users if op.type != "DeleteIterator"]
        if [op.type for op in users] != ["While"]:
            raise NotLoweredError("its iterator is not read by one loop alone")
        (self.op,) = users
        self._iterator_index = self.op.inputs.index(iterator)
        self.inputs = [value for value in self.op.inputs if value != iterator]
        self.body = replayer.body(self.op.function("body"))
        self.carried = [
            index if index < self._iterator_index else index - 1
            for index in rebuilding.carried_positions(self.body)
            if index != self._iterator_index
        ]

    def enter(self, values: list[GraphValue]) -> None:
        self._require_condition(values, continues=True)

    def advance(
        self, values: list[GraphValue], element: list[tf.Tensor] | None, streams: RandomStreams
    ) -> list[GraphValue]:
        iterator = IteratorStub(element)
        arguments = self._with_iterator(values, iterator)
        results = self._replayer.call(self.op.function("body"), arguments, streams)
        if iterator.reads != 1 or results.pop(self._iterator_index) is not iterator:
            raise NotLoweredError("its loop does not read exactly one element a turn")
        self._require_condition(results, continues=element is not None)
        return results

    def leave(self, values: list[GraphValue], streams: RandomStreams) -> list[GraphValue]:
        """Runs the last iteration, which finds no element, and returns the op's results."""
        results = self.advance(values, None, streams)
        return self._with_iterator(results, IteratorStub(None))

    def _with_iterator(self, values: list[GraphValue], iterator: IteratorStub) -> list[GraphValue]:
        return [*values[: self._iterator_index], iterator, *values[self._iterator_index :]]

    def _require_condition(self, values: list[GraphValue], continues: bool) -> None:
        """Raises NotLoweredError unless the condition is statically known to be `continues`."""
        arguments = self._with_iterator(values, IteratorStub(None))
        (test,) = self._replayer.call(self.op.function("cond"), arguments)
        if tf.get_static_value(test) != continues:
            raise NotLoweredError("its loop may end before its dataset does")


def find(replayer: Replayer, main: Body) -> ReduceLoop | IteratorLoop:
    """Finds the graph's one pass over a dataset. Raises NotLoweredError."""
    readers = [op for op in main.ops if op.type in ("ReduceDataset", "MakeIterator")]
    if len(readers) != 1 or len(replayer.graph.find(["ReduceDataset", "MakeIterator"])) != 1:
        raise NotLoweredError("it does not go through its examples in exactly one outer loop")
    if readers[0].type == "ReduceDataset":
        return ReduceLoop(replayer, readers[0])
    return IteratorLoop(replayer, main, readers[0])


def results(
    loop: ReduceLoop | IteratorLoop, values: list[GraphValue]
) -> dict[OpOutput, GraphValue]:
    """Maps each output of the loop's op to its value."""
    return {OpOutput(loop.op, port): value for port, value in enumerate(values)}
