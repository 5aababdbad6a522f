"""Recognises a chain of dataset ops, and works out without tf.data what it would read."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedbeam.core.contracts import tensors
from fedbeam.core.contracts.arrays import offsets_of, ranges
from fedbeam.core.errors import InputError
from fedbeam.core.plans import outline
from fedbeam.core.plans.graph import seeding
from fedbeam.core.plans.lowered import dataset_shuffle
from fedbeam.core.plans.lowered.inlining import NotLoweredError, Op, OpOutput
from fedbeam.core.programs.batches import Batches

_COUNTED = {"TakeDataset": "take", "SkipDataset": "skip", "RepeatDataset": "repeat"}
_TRANSPARENT = ("PrefetchDataset", "OptionsDataset", "FinalizeDataset", "ModelDataset")
_SHUFFLES = ("ShuffleDataset", "ShuffleDatasetV3")
_FOLDED: dict[str, Any] = {"Equal": np.equal, "LogicalAnd": np.logical_and, "SelectV2": np.where}
"""With these, tf.data works out a seeded shuffle's second seed."""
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


@dataclasses.dataclass(frozen=True)
class DatasetOp:
    kind: str
    """take, skip, repeat, batch or shuffle; or filter, which stands for all and comes first."""
    count: int = 0
    drop_remainder: bool = False
    stream: seeding.Stream | None = None
    """A shuffle's seeds."""
    reshuffles: bool = True

    def __str__(self) -> str:
        return self.kind if self.kind == "filter" else f"{self.kind}({self.count})"


@dataclasses.dataclass(frozen=True)
class InputPipeline:
    """A map changes no element's place, so the maps are kept apart from the stages."""

    selector: bytes
    stages: tuple[DatasetOp, ...]
    example_maps: list[Op]
    """With the filters, in their order."""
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
        endless = False
        for stage in self.stages:
            endless |= stage.kind == "repeat" and stage.count < 0
            endless &= stage.kind != "take" or stage.count < 0
        return not endless

    def batches(
        self,
        starts: np.ndarray,
        counts: np.ndarray,
        seeds: np.ndarray,
        passed: np.ndarray | None = None,
    ) -> tuple[Batches, Batches]:
        """What clients step on, and what they read: that also has what they skip or drop.

        `passed` says of each row whether it passes the filters, where there are any.
        """
        if passed is None:
            return self._walked(starts, counts, seeds)
        # A filter reads on until it stops at a row that passes, or just past the client's last.
        rows, edges = ranges(starts, counts + 1), offsets_of(counts + 1)
        stops = np.flatnonzero(np.insert(passed[ranges(starts, counts)], counts.cumsum(), True))
        firsts = np.searchsorted(stops, edges)
        used, read = self._walked(firsts[:-1], np.diff(firsts) - 1, seeds)
        gaps = np.diff(stops, prepend=-1)
        begins = rows[stops - gaps + 1]
        gaps[firsts[1:] - 1] -= 1  # There is no record at a client's last stop.
        sizes = np.diff(offsets_of(gaps[read.rows])[offsets_of(read.sizes)])
        return (
            dataclasses.replace(used, rows=rows[stops[used.rows]]),
            Batches(ranges(begins[read.rows], gaps[read.rows]), sizes, read.steps),
        )

    def _walked(
        self, starts: np.ndarray, counts: np.ndarray, seeds: np.ndarray
    ) -> tuple[Batches, Batches]:
        if any(stage.stream and stage.stream.key is None for stage in self.stages):
            pairs, which = zip(counts.tolist(), seeds.tolist(), strict=True), np.arange(len(counts))
            walks = [_walk(self.stages, count, seed) for count, seed in pairs]
        else:
            distinct, which = np.unique(counts, return_inverse=True)
            walks = [_usual_walk(self.stages, count) for count in distinct.tolist()]
        used, read = (_joined([walk[part] for walk in walks]).take(which) for part in (0, 1))
        return _shifted(used, starts), _shifted(read, starts)

    def work(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The steps that clients take and the examples that they read, if all pass the filters."""
        distinct, which = np.unique(counts, return_inverse=True)
        walks = [_usual_walk(self.stages[self.filters :], count) for count in distinct.tolist()]
        totals = np.array([(len(used.sizes), len(read.rows)) for used, read in walks], np.int64)
        steps, examples = totals.reshape(-1, 2)[which].T
        return steps, examples


def constant(value: OpOutput, depth: int = 4) -> np.ndarray | None:
    """A Const's value, or that of a short expression of them."""
    op = value.op
    if op.type == "Const":
        return tensors.from_proto(op.node.attr["value"].tensor)
    if op.type not in _FOLDED or not depth:
        return None
    inputs = [constant(each, depth - 1) for each in op.inputs]
    return None if any(each is None for each in inputs) else np.asarray(_FOLDED[op.type](*inputs))


def recognize(dataset: OpOutput) -> InputPipeline:
    chain = [dataset.op]
    while chain[0].type != "ExternalDataset":
        if chain[0].type not in DATASET_OPS:
            raise NotLoweredError(f"its input pipeline has {chain[0].type}")
        chain.insert(0, chain[0].inputs[0].op)
    stages: list[DatasetOp] = []
    maps: tuple[list[Op], list[Op]] = [], []
    for op in chain:
        batched = any(stage.kind == "batch" for stage in stages)
        if op.type in outline.MAPS:
            maps[batched].append(op)
        elif op.type == FILTER:
            if stages and stages[-1].kind != "filter":
                raise NotLoweredError(f"its input pipeline filters after a {stages[-1].kind}")
            stages = [DatasetOp("filter")]
            maps[0].append(op)
        elif op.type in _COUNTED:
            stages.append(DatasetOp(_COUNTED[op.type], _argument(op, 1)))
        elif op.type in _SHUFFLES:
            stages.append(_shuffle(op))
        elif op.type in outline.BATCHES:
            if batched or _argument(op, 1) < 1:
                raise NotLoweredError("its input pipeline batches twice, or by less than 1")
            stages.append(
                DatasetOp("batch", _argument(op, 1), len(op.inputs) > 2 and _argument(op, 2))
            )
    kinds = [stage.kind for stage in stages]
    if "shuffle" in kinds and kinds[kinds.index("shuffle") :].count("repeat") > 1:
        raise NotLoweredError("its input pipeline repeats a shuffle twice over")
    return InputPipeline(_argument(chain[0], 1), tuple(stages), *maps)


def _shuffle(op: Op) -> DatasetOp:
    size, seed, seed2 = (_argument(op, position) for position in (1, 2, 3))
    if size < 1 or any(each.op.type != "DummySeedGenerator" for each in op.inputs[4:]):
        raise NotLoweredError("its shuffle has no buffer size, or a seed generator of its own")
    stream = (
        seeding.Stream(seed, seed2)
        if seed or seed2
        else seeding.Stream(None, seeding.lane(op.scope, op.node))
    )
    attr = op.node.attr.get("reshuffle_each_iteration")
    return DatasetOp("shuffle", size, stream=stream, reshuffles=attr is None or attr.b)


def require_end(pipeline: InputPipeline) -> None:
    if not pipeline.ends:
        raise InputError("the plan reads a dataset that repeats for ever to its end")


def _argument(op: Op, position: int) -> Any:
    if (value := constant(op.inputs[position])) is None:
        raise NotLoweredError(f"an argument of its {op.type} is not a constant")
    return value.item()


@functools.lru_cache(maxsize=4096)
def _usual_walk(stages: tuple[DatasetOp, ...], count: int) -> tuple[Batches, Batches]:
    return _walk(stages, count, 0)


def _walk(stages: tuple[DatasetOp, ...], count: int, seed: int) -> tuple[Batches, Batches]:
    """Follows one client's iterators, which are as lazy as tf.data's.

    With a filter, `count` is of the rows that pass, and the row of that number is the client's end.
    """
    read: list[int] = []
    passes = {
        depth: dataset_shuffle.passes(
            (seed if stream.key is None else stream.key, stream.lane), stage.reshuffles
        )
        for depth, stage in enumerate(stages, 1)
        if (stream := stage.stream)
    }

    def elements(depth: int) -> Iterator[list[int]]:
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
                source, stage.count, dataset_shuffle.words(next(passes[depth]))
            )
        elif stage.kind == "batch":
            while batch := [row for (row,) in itertools.islice(source, limit)]:
                if len(batch) == limit or not stage.drop_remainder:
                    yield batch
        elif stage.kind == "repeat":
            for _ in itertools.islice(itertools.count(), limit):
                first = next(source := elements(depth - 1), None)
                if first is None and limit is None:
                    return
                yield from itertools.chain([first] if first else [], source)

    return _one_client(list(elements(len(stages)))), _one_client([read])


def _one_client(steps: list[list[int]]) -> Batches:
    rows = np.fromiter(itertools.chain.from_iterable(steps), np.int64)
    return Batches(rows, np.fromiter(map(len, steps), np.int64), np.array([len(steps)]))


def _joined(clients: list[Batches]) -> Batches:
    parts = [(each.rows, each.sizes, each.steps) for each in clients or [_one_client([])]]
    return Batches(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _shifted(batches: Batches, starts: np.ndarray) -> Batches:
    return dataclasses.replace(batches, rows=batches.rows + np.repeat(starts, batches.examples))
