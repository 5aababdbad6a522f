"""Runs a block of clients in one call: a loop over clients, and in it a loop over steps."""

import dataclasses
import logging
import re

import numpy as np
import tensorflow as tf

from fedbeam.core.contracts.arrays import offsets_of
from fedbeam.core.programs import graphs
from fedbeam.core.programs.batches import Batches
from fedbeam.core.programs.calling import Traced
from fedbeam.core.programs.program import ClientProgram, Nest, Turn, Values
from fedbeam.core.programs.rewrites import xla

_log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

# A message that quotes a record which is not UTF-8 reaches Python as a UnicodeDecodeError.
CLIENT_ERRORS = (tf.errors.OpError, UnicodeDecodeError)

_REJECTED = "XLA could not compile the step"


@dataclasses.dataclass(frozen=True)
class BlockInputs:
    """A block's inputs."""

    download: Arrays
    arrays: Arrays
    """Decoded examples, which `batches.rows` index. Not copied if aligned to 64 bytes."""
    batches: Batches
    own: Arrays = dataclasses.field(default_factory=dict)
    """Inputs with a row for each client."""

    def take(self, clients: np.ndarray) -> "BlockInputs":
        own = {name: values[clients] for name, values in self.own.items()}
        return BlockInputs(self.download, self.arrays, self.batches.take(clients), own)

    def __len__(self) -> int:
        return len(self.batches.steps)


@dataclasses.dataclass(frozen=True)
class BlockOutputs:
    """A block's outputs, as NumPy arrays."""

    total: Nest
    """The fold of the uploads of the clients that ran to the end."""
    rows: Arrays
    """A row for every client: zeros for one that failed. No keys if all did."""
    errors: dict[int, str]
    """TensorFlow's message for each client that failed, by position in the block."""


class BlockRunner:
    """Traces a program on first use and never again. Safe to call from several threads.

    With `xla_batch`, steps on batches of exactly that size are compiled by XLA, unless the step
    has an operation that XLA lacks, runs slowly or does not check.
    """

    def __init__(self, program: ClientProgram, xla_batch: int | None = None) -> None:
        self._program = program
        self._xla_batch = xla_batch
        self._call = Traced(self._block)
        self._plain = BlockRunner(program) if xla_batch else None
        self._obstacle: str | None = None

    def obstacle(self, work: BlockInputs) -> str | None:
        """Why steps that were to be compiled are not. Traces, from the work's shapes alone."""
        self._call.trace(*self._inputs(work))
        return self._obstacle

    def run(self, work: BlockInputs) -> BlockOutputs:
        """A client on which TensorFlow fails is left out, and the others run as if alone."""
        if self._plain and self._obstacle is _REJECTED:
            return self._plain.run(work)
        try:
            return BlockOutputs(*self._attempt(work), {})
        except tf.errors.ResourceExhaustedError:
            raise  # The machine's fault, not a client's: the answer must not depend on it.
        except CLIENT_ERRORS as error:
            if self._plain and not self._obstacle:
                done = self._plain.run(work)
                if not done.errors:
                    _log.debug("XLA rejected the step: %s", error)
                    self._obstacle = _REJECTED
                return done
        errors = self._blame(work, np.arange(len(work)))
        healthy = np.setdiff1d(np.arange(len(work)), list(errors))
        total, rows = self._attempt(work.take(healthy))
        return BlockOutputs(total, spread(rows, healthy, len(work)), errors)

    def _inputs(self, work: BlockInputs) -> tuple[Nest, Nest]:
        batches = work.batches
        reading = (batches.rows, offsets_of(batches.sizes), offsets_of(batches.steps))
        return work.download, (work.arrays, work.own, reading)

    def _attempt(self, work: BlockInputs) -> tuple[Nest, Arrays]:
        total, rows = self._call(*self._inputs(work))
        return total, rows if len(work) else {}

    def _blame(self, work: BlockInputs, clients: np.ndarray) -> dict[int, str]:
        """Finds the failing clients by bisection."""
        errors: dict[int, str] = {}
        for part in filter(len, np.array_split(clients, 2)):
            try:
                self._attempt(work.take(part))
            except tf.errors.ResourceExhaustedError:
                raise
            except CLIENT_ERRORS as error:
                errors |= self._blame(work, part) if len(part) > 1 else {int(part[0]): cause(error)}
        return errors

    def _block(self, download: Values, inputs: Nest) -> tuple[Nest, Values]:
        arrays, own, (rows, step_edges, client_edges) = inputs
        program = self._program

        def read(first: tf.Tensor, last: tf.Tensor) -> Values:
            chosen = rows[step_edges[first] : step_edges[last]]
            return {name: tf.gather(values, chosen) for name, values in arrays.items()}

        @tf.function(autograph=False)
        def client(index: tf.Tensor, total: Nest) -> tuple[Nest, Values]:
            first, last = client_edges[index], client_edges[index + 1]
            mine = {name: values[index] for name, values in own.items()}
            turn = Turn(download, mine, read(first, last))
            state = program.start(turn)
            state = graphs.loop(
                first, last, state, lambda i, s: self._step(turn, s, read(i, i + 1))
            )
            upload, row = program.finish(turn, state)
            return program.fold(total, upload), row

        zero = program.zero(download)
        traced = client.get_concrete_function(tf.TensorSpec([], tf.int32), graphs.specs(zero))
        count = tf.size(client_edges) - 1
        table = {
            name: tf.TensorArray(value.dtype, count, element_shape=value.shape)
            for name, value in traced.structured_outputs[1].items()
        }

        def visit(index: tf.Tensor, carried: Nest) -> Nest:
            total, row = traced(index, carried[0])
            return total, {name: carried[1][name].write(index, row[name]) for name in row}

        total, table = graphs.loop(tf.constant(0), count, (zero, table), visit)
        stacked = {
            name: tf.cond(count > 0, column.stack, lambda c=column: tf.zeros([0], c.dtype))
            for name, column in table.items()
        }
        return total, stacked

    def _step(self, turn: Turn, state: Nest, batch: Values) -> Nest:
        def plain() -> Nest:
            return graphs.shaped_like(state, self._program.step(turn, state, batch))

        @tf.function(autograph=False, jit_compile=True)
        def compiled(state: Nest, batch: Values) -> tuple[Nest, tf.Tensor]:
            return xla.prepared(lambda: self._program.step(turn, state, batch))

        if not self._xla_batch:
            return plain()
        full = {
            name: tf.TensorSpec([self._xla_batch, *values.shape[1:]], values.dtype)
            for name, values in batch.items()
        }
        try:
            for value in tf.nest.flatten((state, full)):
                if value.dtype == tf.string or not value.shape.is_fully_defined():
                    raise xla.Unsuited("it takes a string, or a tensor whose shape varies")
            traced = compiled.get_concrete_function(graphs.specs(state), full)
        except xla.Unsuited as reason:
            self._obstacle = str(reason)
            return plain()

        def fast() -> Nest:
            after, valid = traced(state, batch)
            tf.raw_ops.Assert(condition=valid, data=[valid])
            return graphs.shaped_like(state, after)

        size = tf.shape(next(iter(batch.values())))[0]
        return tf.cond(size == self._xla_batch, fast, plain)


def spread(rows: Arrays, clients: np.ndarray, count: int) -> Arrays:
    """Puts some clients' rows at their positions among `count` rows of zeros."""
    table = {name: np.zeros((count, *rows[name].shape[1:]), rows[name].dtype) for name in rows}
    for name, values in rows.items():
        table[name][clients] = values
    return table


def cause(error: Exception) -> str:
    """What went wrong, without the stack of the code that built the operation."""
    if isinstance(error, UnicodeDecodeError):
        text = error.object.decode(errors="replace")
    else:
        text = getattr(error, "message", str(error))
    lines = re.sub(r"\[\[.*?\]\]|\[Op:.*?\]|\{\{.*?\}\}", "", text).splitlines()
    said = [line.strip() for line in lines if line.strip() and not line.startswith("  File ")]
    return said[-1] if said else type(error).__name__
