"""Runs a whole block, loops and all, as one XLA program."""

import logging
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from fedbeam.core.contracts.arrays import offsets_of
from fedbeam.core.internals import tensorflow_api
from fedbeam.core.programs import graphs
from fedbeam.core.programs.block_runner import BlockInputs, BlockOutputs, BlockRunner, cause
from fedbeam.core.programs.calling import Traced
from fedbeam.core.programs.program import REAL, ClientProgram, Nest, Turn, Values
from fedbeam.core.programs.rewrites import xla
from fedbeam.core.stores.examples import aligned_empty

_log = logging.getLogger(__name__)

# Inputs are handed over in buffers of at least these sizes, since each new size is a compilation.
_LEAST_ROWS = 1 << 16
_LEAST_CLIENTS = 1 << 11
_CLIENT_BYTES = 1 << 18


class CompiledRunner:
    """Like BlockRunner, for a program whose step takes padded batches and heeds their REAL.

    The program does not get `Turn.examples`. A block in which an index is out of range is run
    again by TensorFlow's own kernels, which say which client it was.
    """

    def __init__(self, program: ClientProgram, sizes: Sequence[int], row_bytes: int = 0) -> None:
        """A batch is padded to the smaller of one or two rising `sizes` that holds it.

        `row_bytes` is about the size of a client's row and own inputs.
        """
        self._program = program
        self._sizes = sizes
        self._call = Traced(self._block, xla=True)
        self._plain = BlockRunner(program)
        self._rejected = False
        self._room = (_LEAST_ROWS, min(_LEAST_CLIENTS, 1 + _CLIENT_BYTES // (1 + row_bytes)))

    def obstacle(self, work: BlockInputs) -> str | None:
        """Why this runner cannot be used. Traces, from the work's shapes alone."""
        try:
            self._call.trace(*self._inputs(work))
        except xla.Unsuited as reason:
            return str(reason)
        return None

    def run(self, work: BlockInputs) -> BlockOutputs:
        if not self._rejected:
            try:
                total, rows, valid = self._call(*self._inputs(work))
                if valid:
                    return BlockOutputs(total, {name: rows[name][: len(work)] for name in rows}, {})
            except tf.errors.ResourceExhaustedError:
                raise
            except tf.errors.OpError as error:  # Compiled code never fails on its data.
                _log.warning("XLA cannot compile the model, so it runs slower: %s", cause(error))
                self._rejected = True
        return self._plain.run(work)

    def _inputs(self, work: BlockInputs) -> tuple[Nest, Nest]:
        batches = work.batches
        rows, clients = self._room = (
            _grown(self._room[0], len(batches.rows)),
            _grown(self._room[1], len(work)),
        )
        reading = (
            _within(batches.rows, rows),
            _within(offsets_of(batches.sizes), rows + 1),
            _within(offsets_of(batches.steps), clients + 1),
        )
        own = {name: _within(values, clients) for name, values in work.own.items()}
        return (work.download, np.int32(len(work))), (work.arrays, own, reading)

    def _block(self, fixed: Nest, varying: Nest) -> tuple[Nest, Values, tf.Tensor]:
        (download, count), (arrays, own, (rows, step_edges, client_edges)) = fixed, varying
        program = self._program

        def read(first: tf.Tensor, end: tf.Tensor, size: int) -> Values:
            """A partial batch repeats its last row, so it is finite if its real rows are."""
            places = first + tf.range(size, dtype=tf.int64)
            chosen = tf.gather(rows, tf.minimum(places, end - 1))
            batch = {name: tf.gather(values, chosen) for name, values in arrays.items()}
            return batch | {REAL: tf.cast(places < end, tf.float32)}

        @tf.function(autograph=False)
        def client(index: tf.Tensor, total: Nest) -> tuple[Nest, Values, tf.Tensor]:
            turn = Turn(download, {name: tf.gather(own[name], index) for name in own}, {})

            def step(at: tf.Tensor, carried: Nest) -> Nest:
                first, end = tf.gather(step_edges, at), tf.gather(step_edges, at + 1)

                def padded(size: int) -> Nest:
                    batch = read(first, end, size)
                    state, valid = xla.prepared(lambda: program.step(turn, carried[0], batch))
                    return state, carried[1] & valid

                short, full = self._sizes[0], self._sizes[-1]
                if short == full:
                    return padded(full)
                return tf.cond(end - first <= short, lambda: padded(short), lambda: padded(full))

            def end(state: Nest) -> Nest:
                upload, row = program.finish(turn, state)
                return program.fold(total, upload), row

            first, last = tf.gather(client_edges, index), tf.gather(client_edges, index + 1)
            state, stepped = graphs.loop(
                first, last, xla.prepared(lambda: program.start(turn)), step
            )
            (after, row), ended = xla.prepared(lambda: end(state))
            return after, row, stepped & ended

        zero = program.zero(download)
        traced = client.get_concrete_function(tf.TensorSpec([], tf.int32), graphs.specs(zero))
        table = {
            name: tf.zeros([tf.size(client_edges) - 1, *value.shape], value.dtype)
            for name, value in traced.structured_outputs[1].items()
        }

        def visit(index: tf.Tensor, carried: Nest) -> Nest:
            total, row, valid = traced(index, carried[0])
            table = {name: _write(carried[1][name], index, row[name]) for name in row}
            return total, table, carried[2] & valid

        return graphs.loop(tf.constant(0), count, (zero, table, tf.constant(True)), visit)


def _write(table: tf.Tensor, index: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    corner = [index] + [0] * row.shape.rank
    return tensorflow_api.dynamic_update_slice(table, row[None], corner)


def _grown(room: int, needed: int) -> int:
    return room if needed <= room else 1 << (needed + needed // 4).bit_length()


def _within(values: np.ndarray, room: int) -> np.ndarray:
    buffer = aligned_empty((room, *values.shape[1:]), values.dtype)
    buffer[: len(values)] = values
    return buffer
