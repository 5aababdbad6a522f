"""What training and evaluation share: running a block, and reporting its loss and metrics."""

import abc
import dataclasses
import functools
import math
from typing import Any

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.contracts.computation import Block, BlockResult, RunContext, Tensors
from fedbeam.core.contracts.outcomes import Outcomes
from fedbeam.core.contracts.population import Population
from fedbeam.core.programs import blocks
from fedbeam.core.programs.batches import Batches
from fedbeam.core.programs.block_runner import BlockInputs, BlockOutputs
from fedbeam.core.programs.calling import Traced
from fedbeam.core.stores.cache import ExampleCache
from fedbeam.core.stores.examples import Examples
from fedbeam.core.task.schedules import learning_rate
from fedbeam.core.training import paths
from fedbeam.core.training.local import RATE, LocalTraining
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from fedbeam.protos.task_pb2 import Task

_BYTES_PER_SECOND = 1e9
_TRIAL_CLIENTS = 16


@dataclasses.dataclass
class BlockSums:
    sums: Tensors
    """Arrays that add up over blocks."""
    lists: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    """Lists that are joined, in the order of the blocks."""


@dataclasses.dataclass(frozen=True)
class BlockClients:
    """Some clients of a block, and where their examples are."""

    block: Block
    clients: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    bits: np.ndarray
    """Each one's random bits in this round."""


class KerasPhase(abc.ABC):
    """A `Phase` but for `conclude`."""

    name: str
    """Labels its random streams and its notes."""
    non_finite: str
    """The cause in the row of a client whose numbers are not finite."""

    def __init__(
        self,
        context: RunContext,
        population: Population,
        cache: ExampleCache,
        local: LocalTraining,
        program: Any,
        demands: paths.CostModel,
        metrics: list[str],
    ) -> None:
        self._task, self._population, self._cache = context.task, population, cache
        self._layout, self._program, self._demands = local.layout, program, demands
        self._metrics = metrics
        self._specs = local.objective.encoder.specs
        self._optimizer = context.task.training.client_optimizer
        self._report = Traced(lambda tally, _: local.objective.report(tally), optimize=False)
        download = self.broadcast(self.initial_state(), 1)
        recorded = context.notes.get(self.name, {}).get("path")

        def trace() -> tuple[Any, paths.ExecutionPath]:
            sample = functools.partial(self._sample, download)
            return program, paths.choose_path(
                program, demands, context.task.options, recorded, sample
            )

        key = (self.name, recorded, _traced_keys(context.task))
        self._program, self.path = context.trial_cache.get(key, trace)

    def initial_state(self) -> Tensors:
        return self._layout.initial_state()

    def broadcast(self, state: Tensors, round: int) -> Tensors:
        rate = learning_rate(self._optimizer, round)
        return self._layout.download(state) | {RATE: np.array(rate, self._layout.dtype)}

    def cut(self, clients: np.ndarray) -> list[np.ndarray]:
        counts = self._population.counts[clients]
        padded = self.path.name == paths.COMPILED_BLOCK
        seconds = self._demands.seconds(counts, self._demands.padded_sizes if padded else ())
        example = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._specs.values())
        overhead = self._layout.size * self._layout.dtype.itemsize / _BYTES_PER_SECOND
        pieces = blocks.cut(seconds, counts * example + self._demands.row_bytes, overhead)
        return [clients[piece] for piece in pieces]

    def run(self, download: Tensors, block: Block) -> BlockResult:
        examples = self._cache.get(block.clients)
        able = np.flatnonzero(examples.counts)
        readers = self._readers(block, examples, able)
        work = self._work(download, readers, examples)
        done = self.path.runner.run(work) if len(able) else BlockOutputs(None, {}, {})

        names = self._metrics + self._program.measurements
        table = np.zeros((len(block.clients), 1 + len(names)))
        table[able] = done.rows.get("columns", 0)
        read = np.zeros(len(block.clients), np.int64)
        read[able] = work.batches.examples
        # Rows may differ in size, so a part of an epoch counts its share of the client's bytes.
        share = read / np.maximum(examples.counts, 1)
        size = np.rint(self._population.sizes[block.clients] * share)
        columns = dict(zip(names, table[:, 1:].T, strict=True))
        outcomes = Outcomes.success(block.clients, read, size, columns)
        counted = table[:, 0] == 1
        if not counted.all():
            outcomes.fail(~counted, FLRunnerResult.TENSORFLOW_ERROR, self.non_finite)
            outcomes.fail(examples.counts == 0, FLRunnerResult.NOT_ELIGIBLE, "it has no examples")
            for row, message in done.errors.items():
                outcomes.fail(able[row], FLRunnerResult.TENSORFLOW_ERROR, message)
            for row, (status, message) in examples.failures.items():
                outcomes.fail(row, status, message)
        if not counted.any():
            return BlockResult(None, outcomes)
        known = ~np.isnan(table[counted])
        sums = {"columns": table[counted].sum(0, where=known), "known": known.sum(0)}
        rows = done.rows
        if not counted[able].all():
            readers = self._readers(block, examples, np.flatnonzero(counted))
            rows = {name: values[counted[able]] for name, values in rows.items()}
        more = self._more(download, readers, rows)
        return BlockResult(BlockSums(done.total | sums | more.sums, more.lists), outcomes)

    def merge(self, left: BlockSums, right: BlockSums) -> BlockSums:
        for name, values in right.sums.items():
            left.sums[name] += values
        lists = {name: left.lists[name] + more for name, more in right.lists.items()}
        return BlockSums(left.sums, lists)

    @property
    def columns(self) -> list[str]:
        return [*self._metrics, *(f"{name}_client_mean" for name in self._metrics)]

    def _scores(self, total: BlockSums | None) -> dict[str, float]:
        """Each metric over all the examples, and its mean over the clients. None for nobody."""
        if total is None:
            return {}
        pooled = self._report(total.sums["tally"], ())
        means = total.sums["columns"][1:] / total.sums["known"][1:]
        values = [*(pooled[name] for name in self._metrics), *means[: len(self._metrics)]]
        return dict(zip(self.columns, map(float, values), strict=True))

    def _readers(self, block: Block, examples: Examples, chosen: np.ndarray) -> BlockClients:
        clients = block.clients[chosen]
        keys = self._population.keys[clients]
        bits = randomness.client_bits(keys, self._task.seed, self.name, block.round)
        return BlockClients(block, clients, examples.starts[chosen], examples.counts[chosen], bits)

    def _work(self, download: Tensors, readers: BlockClients, examples: Examples) -> BlockInputs:
        batches, own = self._read(download, readers)
        own["seed"] = randomness.mix(~readers.bits).view(np.int32).reshape(-1, 2)
        return BlockInputs(self._for_graph(download), examples.arrays, batches, own)

    def _sample(self, download: Tensors, real: bool) -> BlockInputs:
        if real:
            clients = np.flatnonzero(self._population.counts)[:_TRIAL_CLIENTS]
            examples = self._cache.get(clients)
        else:
            clients = np.zeros(0, np.int64)
            arrays = {name: np.zeros((0, *s.shape), s.dtype) for name, s in self._specs.items()}
            examples = Examples(arrays, clients, clients, {})
        readers = self._readers(Block(1, 0, clients), examples, np.flatnonzero(examples.counts))
        return self._work(download, readers, examples)

    def _for_graph(self, download: Tensors) -> Tensors:
        return download

    @abc.abstractmethod
    def _read(self, download: Tensors, readers: BlockClients) -> tuple[Batches, Tensors]:
        """The clients' batches and own inputs."""

    def _more(self, download: Tensors, readers: BlockClients, rows: Tensors) -> BlockSums:
        """Whatever else the rows add to the block's partial. Both are of those who count."""
        return BlockSums({})


def _traced_keys(task: Task) -> bytes:
    """The task without the keys that reach a graph only as its inputs, or never."""
    task = Task.FromString(task.SerializeToString())
    section: Any
    for section, names in (
        (task, "seed data execution"),
        (task.training, "rounds server_optimizer early_stopping"),
        (task.training.client_optimizer, "learning_rate schedule"),
        (task.privacy, "noise_multiplier target_epsilon max_epsilon delta"),
    ):
        for name in filter(section.HasField, names.split()):
            section.ClearField(name)
    return task.SerializeToString(deterministic=True)
