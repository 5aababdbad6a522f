"""Works out, without tf.data, which rows a plan's input pipeline would read."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from fedbeam.core.contracts.arrays import offsets_of, ranges
from fedbeam.core.errors import InputError
from fedbeam.core.plans.graph import seeding
from fedbeam.core.plans.lowered import dataset_shuffle
from fedbeam.core.plans.lowered.inlining import Op
from fedbeam.core.programs.batches import Batches

DatasetOpKind = Literal["filter", "take", "skip", "repeat", "batch", "shuffle"]

FILTER = "FilterDataset"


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


def require_end(pipeline: InputPipeline) -> None:
    if not pipeline.ends:
        raise InputError("the plan reads a dataset that repeats for ever to its end")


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
