"""What training and evaluation share: running a block, and reporting its loss and metrics."""

import abc
import dataclasses
import functools
import math

import numpy as np
from google.protobuf.message import Message

from fedbeam.core import randomness
from fedbeam.core.contracts.computation import Block, BlockResult, RunContext, Tensors
from fedbeam.core.contracts.outcomes import Outcomes
from fedbeam.core.contracts.population import Population
from fedbeam.core.contracts.seeds import whole_seed
from fedbeam.core.programs import blocks
from fedbeam.core.programs.batches import Batches
from fedbeam.core.programs.block_runner import BlockInputs, BlockOutputs
from fedbeam.core.programs.calling import Traced
from fedbeam.core.stores.cache import ExampleCache
from fedbeam.core.stores.examples import Examples
from fedbeam.core.task.schedules import learning_rate
from fedbeam.core.training import paths
from fedbeam.core.training.client_state import Written
from fedbeam.core.training.keras_programs import COLUMNS, KerasProgram, KerasTotal
from fedbeam.core.training.local import LEARNING_RATE, LocalTraining
from fedbeam.core.training.local_state import PerClient
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from fedbeam.protos.task_pb2 import Task

_MERGED_BYTES_PER_SECOND = 1e9
_TIMED_CLIENTS = 16
"""How many clients each path is timed on, where the options ask for the fastest."""


@dataclasses.dataclass
class BlockSums:
    """What the successful clients of one or more blocks add up to."""

    clients: int
    uploads: Tensors
    """As in KerasTotal."""
    tally: np.ndarray
    column_sums: np.ndarray
    """For each metric and then each measurement: the sum of the clients' values, except NaNs."""
    column_counts: np.ndarray
    """How many values are in each of those sums."""
    stacked_uploads: list[np.ndarray] = dataclasses.field(default_factory=list)
    """If the aggregator stacks: for each block in order, a row for each client."""
    control_change: np.ndarray | None = None
    """Under SCAFFOLD: what to add to the server's control variate."""
    control_files: list[Written] = dataclasses.field(default_factory=list)
    """Under SCAFFOLD: where the clients' new control variates are."""


@dataclasses.dataclass(frozen=True)
class BlockClients:
    """Some clients of a block. Each array has an entry for each of them."""

    block: Block
    clients: np.ndarray
    """Their positions in the population."""
    starts: np.ndarray
    """Where their examples start in the cache's arrays."""
    counts: np.ndarray
    shuffle_seeds: np.ndarray
    """uint64, and different in each round and phase."""

    @property
    def graph_seeds(self) -> np.ndarray:
        """An int32[2] for each client's random operations, unrelated to its order of examples."""
        return randomness.mix(~self.shuffle_seeds).view(np.int32).reshape(-1, 2)


class KerasPhase(abc.ABC):
    """The methods of `Phase` that training and evaluation share. Each adds its own `conclude`."""

    name: str
    """Labels its random streams and its notes."""
    non_finite_cause: str
    """What `clients/` says of a client whose numbers are not finite."""

    def __init__(
        self,
        context: RunContext,
        population: Population,
        cache: ExampleCache,
        local: LocalTraining,
        program: KerasProgram,
        costs: paths.CostModel,
        metrics: list[str],
    ) -> None:
        """Traces the program and chooses its path, unless an earlier trial of a sweep has."""
        self._task, self._population, self._cache = context.task, population, cache
        self._layout, self._costs, self._metrics = local.layout, costs, metrics
        self._specs = local.objective.encoder.specs
        self._report = Traced(lambda tally, _: local.objective.report(tally), optimize=False)
        download = self.broadcast(self.initial_state(), 1)
        recorded_path = context.notes.get(self.name, {}).get("path")

        def trace() -> tuple[KerasProgram, paths.ExecutionPath]:
            empty = self._empty_block(download)
            timed = functools.partial(self._timed_block, download)
            options = context.task.options
            return program, paths.choose_path(program, costs, options, recorded_path, empty, timed)

        key = (self.name, recorded_path, _graph_fingerprint(context.task))
        self._program, self.path = context.trial_cache.get(key, trace)

    def initial_state(self) -> Tensors:
        return self._layout.initial_state()

    def broadcast(self, state: Tensors, round: int) -> Tensors:
        rate = learning_rate(self._task.training.client_optimizer, round)
        return self._layout.download(state) | {LEARNING_RATE: np.array(rate, self._layout.dtype)}

    def cut(self, clients: np.ndarray) -> list[np.ndarray]:
        counts = self._population.counts[clients]
        if self.path.name == paths.COMPILED_BLOCK:
            seconds = self._costs.compiled_seconds(counts, self._costs.padded_sizes)
        else:
            seconds = self._costs.plain_seconds(counts)
        example_bytes = sum(math.prod(s.shape) * s.dtype.itemsize for s in self._specs.values())
        overhead = self._layout.size * self._layout.dtype.itemsize / _MERGED_BYTES_PER_SECOND
        pieces = blocks.cut(seconds, counts * example_bytes + self._costs.row_bytes, overhead)
        return [clients[piece] for piece in pieces]

    def run(self, download: Tensors, block: Block) -> BlockResult:
        examples = self._cache.get(block.clients)
        eligible = np.flatnonzero(examples.counts)  # Only clients with examples are run.
        clients = self._block_clients(block, examples, eligible)
        inputs = self._block_inputs(download, clients, examples)
        outputs = self.path.runner.run(inputs) if len(eligible) else BlockOutputs(None, {}, {})

        # Every client's COLUMNS. One that was not run, or that TensorFlow failed on, has zeros.
        names = self._metrics + self._program.measurements
        table = np.zeros((len(block.clients), 1 + len(names)))
        table[eligible] = outputs.rows.get(COLUMNS, 0)
        succeeded = table[:, 0] == 1
        examples_read = np.zeros(len(block.clients), np.int64)
        examples_read[eligible] = inputs.batches.examples
        # Rows may differ in size, so a part of an epoch counts its share of the client's bytes.
        epochs_read = examples_read / np.maximum(examples.counts, 1)
        bytes_read = np.rint(self._population.sizes[block.clients] * epochs_read)
        columns = dict(zip(names, table[:, 1:].T, strict=True))
        outcomes = Outcomes.success(block.clients, examples_read, bytes_read, columns)
        if not succeeded.all():
            # From the most general cause to the most exact, since each replaces the one before.
            outcomes.fail(~succeeded, FLRunnerResult.TENSORFLOW_ERROR, self.non_finite_cause)
            outcomes.fail(examples.counts == 0, FLRunnerResult.NOT_ELIGIBLE, "it has no examples")
            for row, message in outputs.errors.items():
                outcomes.fail(eligible[row], FLRunnerResult.TENSORFLOW_ERROR, message)
            for row, (status, message) in examples.failures.items():
                outcomes.fail(row, status, message)
        if not succeeded.any():
            return BlockResult(None, outcomes)

        sums, rows = _block_sums(outputs.total, table[succeeded]), outputs.rows
        if not succeeded[eligible].all():
            clients = self._block_clients(block, examples, np.flatnonzero(succeeded))
            rows = {name: values[succeeded[eligible]] for name, values in rows.items()}
        self._add_rows(sums, download, clients, rows)
        return BlockResult(sums, outcomes)

    def merge(self, left: BlockSums, right: BlockSums) -> BlockSums:
        left.clients += right.clients
        for name, values in right.uploads.items():
            left.uploads[name] += values
        left.tally += right.tally
        left.column_sums += right.column_sums
        left.column_counts += right.column_counts
        left.stacked_uploads += right.stacked_uploads
        if left.control_change is not None and right.control_change is not None:
            left.control_change += right.control_change
        left.control_files += right.control_files
        return left

    @property
    def columns(self) -> list[str]:
        return [*self._metrics, *(f"{name}_client_mean" for name in self._metrics)]

    def _scores(self, total: BlockSums | None) -> dict[str, float]:
        """Each metric over all the examples, and its mean over the clients. Empty for no client."""
        if total is None:
            return {}
        pooled = self._report(total.tally, ())
        client_means = (total.column_sums / total.column_counts)[: len(self._metrics)]
        values = [*(pooled[name] for name in self._metrics), *client_means]
        return dict(zip(self.columns, map(float, values), strict=True))

    def _block_clients(self, block: Block, examples: Examples, chosen: np.ndarray) -> BlockClients:
        """The block's clients at the positions `chosen`."""
        clients = block.clients[chosen]
        keys = self._population.keys[clients]
        seeds = randomness.client_bits(keys, whole_seed(self._task), self.name, block.round)
        return BlockClients(block, clients, examples.starts[chosen], examples.counts[chosen], seeds)

    def _block_inputs(
        self, download: Tensors, clients: BlockClients, examples: Examples
    ) -> BlockInputs:
        batches, per_client = self._batches_and_inputs(download, clients)
        download = self._graph_download(download)
        return BlockInputs(download, examples.arrays, batches, per_client.arrays())

    def _empty_block(self, download: Tensors) -> BlockInputs:
        """A block of no clients, which has the shapes and types that tracing needs."""
        nobody = np.zeros(0, np.int64)
        arrays = {name: np.zeros((0, *s.shape), s.dtype) for name, s in self._specs.items()}
        examples = Examples(arrays, nobody, nobody, {})
        clients = self._block_clients(Block(1, 0, nobody), examples, nobody)
        return self._block_inputs(download, clients, examples)

    def _timed_block(self, download: Tensors) -> BlockInputs:
        """A block of a few real clients."""
        block = Block(1, 0, np.flatnonzero(self._population.counts)[:_TIMED_CLIENTS])
        examples = self._cache.get(block.clients)
        clients = self._block_clients(block, examples, np.flatnonzero(examples.counts))
        return self._block_inputs(download, clients, examples)

    def _graph_download(self, download: Tensors) -> Tensors:
        """The part of the download that the graph takes."""
        return download

    @abc.abstractmethod
    def _batches_and_inputs(
        self, download: Tensors, clients: BlockClients
    ) -> tuple[Batches, PerClient]:
        """What each client reads, and what else it is given for itself."""

    def _add_rows(  # noqa: B027 (evaluation has nothing to add)
        self, sums: BlockSums, download: Tensors, clients: BlockClients, rows: Tensors
    ) -> None:
        """Adds to `sums` what the rows hold beside COLUMNS.

        `clients` and `rows` leave out the clients that failed.
        """


def _block_sums(total: KerasTotal, table: np.ndarray) -> BlockSums:
    """`table` has the COLUMNS of the clients that succeeded."""
    is_number = ~np.isnan(table)
    sums, counts = table.sum(0, where=is_number), is_number.sum(0)
    return BlockSums(len(table), total.uploads, total.tally, sums[1:], counts[1:])


def _graph_fingerprint(task: Task) -> bytes:
    """The same for tasks that can share a traced program.

    It is the task without the keys that reach a graph only as its inputs, or never.
    """
    task = Task.FromString(task.SerializeToString())
    _clear(task, "seed", "seed_high", "data", "execution")
    _clear(task.training, "rounds", "server_optimizer", "early_stopping")
    _clear(task.training.client_optimizer, "learning_rate", "schedule")
    _clear(task.privacy, "noise_multiplier", "target_epsilon", "max_epsilon", "delta")
    return task.SerializeToString(deterministic=True)


def _clear(section: Message, *names: str) -> None:
    for name in names:
        if section.HasField(name):  # Clearing a field would create a section that is absent.
            section.ClearField(name)
