"""Recognises a chain of dataset ops, and works out without tf.data what it would read."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from fedbeam.core.contracts import tensors
from fedbeam.core.contracts.arrays import offsets_of, ranges
from fedbeam.core.errors import InputError
from fedbeam.core.plans import outline
from fedbeam.core.plans.graph import seeding
from fedbeam.core.plans.lowered import dataset_shuffle
from fedbeam.core.plans.lowered.inlining import NotLoweredError, Op, OpOutput
from fedbeam.core.programs.batches import Batches

DatasetOpKind = Literal["filter", "take", "skip", "repeat", "batch", "shuffle"]

_COUNTED: dict[str, DatasetOpKind] = {
    "TakeDataset": "take",
    "SkipDataset": "skip",
    "RepeatDataset": "repeat",
}
_TRANSPARENT = ("PrefetchDataset", "OptionsDataset", "FinalizeDataset", "ModelDataset")
_SHUFFLES = ("ShuffleDataset", "ShuffleDatasetV3")
_FOLDABLE: dict[str, Any] = {"Equal": np.equal, "LogicalAnd": np.logical_and, "SelectV2": np.where}
"""The ops with which tf.data computes a seeded shuffle's second seed."""
FILTER = "FilterDataset"
DATASET_OPS = (
    "ExternalDataset",
    FILTER,
    *_SHUFFLES,
    *_COUNTED,
    *_TRANSPARENT,
    *outline.MAPS,
    *outline.BATCHES,
)


class ClientWork(NamedTuple):
    """The number of steps that each client takes, and of examples that it reads."""

    steps: np.ndarray
    examples: np.ndarray


class ReadOrder(NamedTuple):
    """The rows that clients go through."""

    used: Batches
    """The batches that they step on."""
    read: Batches
    """All that each one reads, as one batch. It includes rows that are skipped or dropped."""


@dataclasses.dataclass(frozen=True)
class DatasetOp:
    """A stage that decides which elements come, and in what order.

    One "filter" stands for all of a pipeline's filters, and is its first stage.
    """

    kind: DatasetOpKind
    count: int = 0
    drop_remainder: bool = False
    stream: seeding.Stream | None = None
    """A shuffle's seeds."""
    reshuffles: bool = True

    def __str__(self) -> str:
        return self.kind if self.kind == "filter" else f"{self.kind}({self.count})"


@dataclasses.dataclass(frozen=True)
class InputPipeline:
    """A plan's tf.data pipeline. Maps do not reorder elements, so they are not among `stages`."""

    selector: bytes
    stages: tuple[DatasetOp, ...]
    example_maps: list[Op]
    """The maps and filters that come before batching, in order."""
    batch_maps: list[Op]

    @property
    def batch_size(self) -> int | None:
        """None where the plan steps through single examples."""
        return next((stage.count for stage in self.stages if stage.kind == "batch"), None)

    @property
    def filters(self) -> bool:
        return DatasetOp("filter") in self.stages

    @property
    def ends(self) -> bool:
        """False if it repeats for ever, with no `take` after that."""
        endless = False
        for stage in self.stages:
            if stage.kind == "repeat" and stage.count < 0:
                endless = True
            elif stage.kind == "take" and stage.count >= 0:
                endless = False
        return not endless

    def batches(
        self,
        starts: np.ndarray,
        counts: np.ndarray,
        seeds: np.ndarray,
        passed: np.ndarray | None = None,
    ) -> ReadOrder:
        """Works out which rows each client steps on, and which it reads.

        Client i has `counts[i]` rows from row `starts[i]` on, and `seeds[i]` seeds its unseeded
        shuffles. If the pipeline filters, `passed` says of each row whether it passes.
        """
        if passed is None:
            return self._simulate_clients(starts, counts, seeds)
        # To give one element, a filter reads on to a "stop": the next row that passes, or the place
        # just past the client's last row. The other stages are simulated on the stops, and a stop
        # that is read then counts as all the rows in the gap that it ends.
        rows, edges = ranges(starts, counts + 1), offsets_of(counts + 1)
        stops = np.flatnonzero(np.insert(passed[ranges(starts, counts)], counts.cumsum(), True))
        firsts = np.searchsorted(stops, edges)
        used, read = self._simulate_clients(firsts[:-1], np.diff(firsts) - 1, seeds)
        gaps = np.diff(stops, prepend=-1)
        begins = rows[stops - gaps + 1]
        gaps[firsts[1:] - 1] -= 1  # There is no record at a client's last stop.
        sizes = np.diff(offsets_of(gaps[read.rows])[offsets_of(read.sizes)])
        return ReadOrder(
            dataclasses.replace(used, rows=rows[stops[used.rows]]),
            Batches(ranges(begins[read.rows], gaps[read.rows]), sizes, read.steps),
        )

    def _simulate_clients(
        self, starts: np.ndarray, counts: np.ndarray, seeds: np.ndarray
    ) -> ReadOrder:
        if any(stage.stream and stage.stream.key is None for stage in self.stages):
            # Each client shuffles with a seed of its own. Otherwise the count decides the order.
            pairs = zip(counts.tolist(), seeds.tolist(), strict=True)
            inverse = np.arange(len(counts))
            orders = [_simulate(self.stages, count, seed) for count, seed in pairs]
        else:
            distinct, inverse = np.unique(counts, return_inverse=True)
            orders = [_simulate_cached(self.stages, count) for count in distinct.tolist()]
        used = _concatenate([order.used for order in orders]).take(inverse)
        read = _concatenate([order.read for order in orders]).take(inverse)
        return ReadOrder(_offset_rows(used, starts), _offset_rows(read, starts))

    def work(self, counts: np.ndarray) -> ClientWork:
        """The work of clients that hold `counts` examples, if all of those pass the filters."""
        distinct, inverse = np.unique(counts, return_inverse=True)
        stages = self.stages[1:] if self.filters else self.stages
        orders = [_simulate_cached(stages, count) for count in distinct.tolist()]
        totals = np.array([(len(used.sizes), len(read.rows)) for used, read in orders], np.int64)
        steps, examples = totals.reshape(-1, 2)[inverse].T
        return ClientWork(steps, examples)


def constant(value: OpOutput, depth: int = 4) -> np.ndarray | None:
    """A Const's value, or that of a short expression of them."""
    op = value.op
    if op.type == "Const":
        return tensors.from_proto(op.node.attr["value"].tensor)
    if op.type not in _FOLDABLE or not depth:
        return None
    inputs = [constant(each, depth - 1) for each in op.inputs]
    return None if any(each is None for each in inputs) else np.asarray(_FOLDABLE[op.type](*inputs))


def recognize(dataset: OpOutput) -> InputPipeline:
    """Reads the pipeline that produces `dataset`. Raises NotLoweredError if it is unsupported."""
    chain = [dataset.op]
    while chain[0].type != "ExternalDataset":
        if chain[0].type not in DATASET_OPS:
            raise NotLoweredError(f"its input pipeline has {chain[0].type}")
        chain.insert(0, chain[0].inputs[0].op)
    stages: list[DatasetOp] = []
    example_maps: list[Op] = []
    batch_maps: list[Op] = []
    for op in chain:
        batched = any(stage.kind == "batch" for stage in stages)
        if op.type in outline.MAPS and batched:
            batch_maps.append(op)
        elif op.type in outline.MAPS:
            example_maps.append(op)
        elif op.type == FILTER:
            if stages and stages[-1].kind != "filter":
                raise NotLoweredError(f"its input pipeline filters after a {stages[-1].kind}")
            stages = [DatasetOp("filter")]
            example_maps.append(op)
        elif op.type in _COUNTED:
            stages.append(DatasetOp(_COUNTED[op.type], _argument(op, 1)))
        elif op.type in _SHUFFLES:
            stages.append(_shuffle(op))
        elif op.type in outline.BATCHES:
            if batched or _argument(op, 1) < 1:
                raise NotLoweredError("its input pipeline batches twice, or by less than 1")
            drop_remainder = _argument(op, 2) if len(op.inputs) > 2 else False
            stages.append(DatasetOp("batch", _argument(op, 1), drop_remainder))
    kinds = [stage.kind for stage in stages]
    if "shuffle" in kinds and kinds[kinds.index("shuffle") :].count("repeat") > 1:
        raise NotLoweredError("its input pipeline repeats a shuffle twice over")
    return InputPipeline(_argument(chain[0], 1), tuple(stages), example_maps, batch_maps)


def _shuffle(op: Op) -> DatasetOp:
    size, seed, seed2 = (_argument(op, position) for position in (1, 2, 3))
    if size < 1 or any(each.op.type != "DummySeedGenerator" for each in op.inputs[4:]):
        raise NotLoweredError("its shuffle has no buffer size, or a seed generator of its own")
    stream = (
        seeding.Stream(seed, seed2)
        if seed or seed2
        else seeding.Stream(None, seeding.stream_id(op.scope, op.node))
    )
    attr = op.node.attr.get("reshuffle_each_iteration")
    return DatasetOp("shuffle", size, stream=stream, reshuffles=attr is None or attr.b)


def require_end(pipeline: InputPipeline) -> None:
    if not pipeline.ends:
        raise InputError("the plan reads a dataset that repeats for ever to its end")


def _argument(op: Op, position: int) -> Any:
    """The value of one of an op's inputs, which must be a constant scalar."""
    if (value := constant(op.inputs[position])) is None:
        raise NotLoweredError(f"an argument of its {op.type} is not a constant")
    return value.item()


@functools.lru_cache(maxsize=4096)
def _simulate_cached(stages: tuple[DatasetOp, ...], count: int) -> ReadOrder:
    return _simulate(stages, count, 0)


def _simulate(stages: tuple[DatasetOp, ...], count: int, seed: int) -> ReadOrder:
    """Runs the stages on one client's row numbers, with iterators as lazy as tf.data's.

    With a filter, `count` is the number of rows that pass, and reading row `count` stands for
    reading on to the end of the client's data.
    """
    read: list[int] = []
    shuffle_seeds = {
        depth: dataset_shuffle.pass_seeds(
            (seed if stream.key is None else stream.key, stream.stream_id), stage.reshuffles
        )
        for depth, stage in enumerate(stages, 1)
        if (stream := stage.stream)
    }

    def elements(depth: int) -> Iterator[list[int]]:
        """Yields what the first `depth` stages give, each element as a list of its rows."""
        if not depth:
            for row in range(count):
                read.append(row)
                yield [row]
            return
        stage, source = stages[depth - 1], elements(depth - 1)
        limit = None if stage.count < 0 else stage.count
        if stage.kind == "filter":
            yield from source
            read.append(count)
        elif stage.kind == "take":
            yield from itertools.islice(source, limit)
        elif stage.kind == "skip" and limit is not None:
            yield from itertools.islice(source, limit, None)
        elif stage.kind == "shuffle":
            yield from dataset_shuffle.shuffled(
                source, stage.count, dataset_shuffle.random_words(next(shuffle_seeds[depth]))
            )
        elif stage.kind == "batch":
            while batch := [row for (row,) in itertools.islice(source, limit)]:
                if len(batch) == limit or not stage.drop_remainder:
                    yield batch
        elif stage.kind == "repeat":
            for _ in itertools.islice(itertools.count(), limit):
                source = elements(depth - 1)
                first = next(source, None)
                if first is not None:
                    yield first
                    yield from source
                elif limit is None:  # tf.data ends an endless repeat of an empty dataset.
                    return

    return ReadOrder(_one_client(list(elements(len(stages)))), _one_client([read]))


def _one_client(steps: list[list[int]]) -> Batches:
    rows = np.fromiter(itertools.chain.from_iterable(steps), np.int64)
    return Batches(rows, np.fromiter(map(len, steps), np.int64), np.array([len(steps)]))


def _concatenate(clients: list[Batches]) -> Batches:
    parts = [(each.rows, each.sizes, each.steps) for each in clients or [_one_client([])]]
    return Batches(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _offset_rows(batches: Batches, starts: np.ndarray) -> Batches:
    """Turns each client's own row numbers into rows of the block's arrays."""
    return dataclasses.replace(batches, rows=batches.rows + np.repeat(starts, batches.examples))
