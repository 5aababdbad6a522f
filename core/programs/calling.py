"""Calls a traced function from many threads, each on a core of its own."""

import collections
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import optree  # Many times quicker than tf.nest, which shows in a short round.
import tensorflow as tf

from fedbeam.core.internals import tensorflow_api
from fedbeam.core.programs import runtime
from fedbeam.core.programs.program import Nest

# Neither Keras nor a plan's importer may be traced from two threads at once.
_tracing = threading.RLock()

_LARGEST_CONSTANT = 10 << 20
"""In bytes: TensorFlow folds nothing larger."""

_leaves: Callable[[Nest], list[Any]] = optree.tree_leaves


class Traced:
    """`function(fixed, varying)` from NumPy arrays to NumPy arrays, traced at the first call.

    The arrays of `fixed` keep their shapes. Those of `varying` may change their first dimension.
    An array that is aligned to 64 bytes is read in place.

    Calls that overlap get a session each. XLA moves its work to the session's pool of threads, so
    they would take turns on a shared pool of one; and a larger pool would split the products,
    whose rounding would then depend on the machine.
    """

    def __init__(
        self, function: Callable[[Nest, Nest], Nest], xla: bool = False, optimize: bool = True
    ) -> None:
        """Without `optimize`, TensorFlow skips its graph rewrites, which take a while."""
        self._optimize = optimize and not xla
        self._function = function
        self._xla = xla
        self._traced: Any = None
        self._structure: Nest = None
        self._idle: collections.deque[Callable[..., list[Any]]] = collections.deque()

    def trace(self, fixed: Nest, varying: Nest) -> Any:
        """The concrete function. Its arguments and results are flat."""
        with _tracing:
            if self._traced is None:
                signature = [_spec(array, False) for array in _leaves(fixed)]
                signature += [_spec(array, True) for array in _leaves(varying)]
                both: Nest = (fixed, varying)
                nesting = optree.tree_structure(both)

                def flat(*values: tf.Tensor) -> list[tf.Tensor]:
                    result = self._function(*nesting.unflatten(values))
                    leaves, self._structure = optree.tree_flatten(result)
                    return leaves

                function = tf.function(flat, autograph=False, jit_compile=self._xla or None)
                self._traced = function.get_concrete_function(*signature)
            return self._traced

    def __call__(self, fixed: Nest, varying: Nest) -> Nest:
        try:
            call, first = self._idle.pop(), False
        except IndexError:
            with _tracing:
                call, first = _open(self.trace(fixed, varying), self._optimize), True
        inputs = [np.asarray(array) for array in _leaves((fixed, varying))]
        try:
            outputs = call(*inputs)
        finally:
            self._idle.append(call)
        if first and self._xla:
            runtime.release_memory()
        return self._structure.unflatten([_own(output, inputs) for output in outputs])


def _own(output: Any, inputs: list[np.ndarray]) -> np.ndarray:
    """A session's output may be an input's memory or a constant's, and callers may write to it."""
    large = isinstance(output, np.ndarray) and output.nbytes > _LARGEST_CONSTANT
    if large and not any(np.may_share_memory(output, array) for array in inputs):
        return output
    return np.array(output, object if isinstance(output, bytes) else None)


def _open(traced: Any, optimize: bool) -> Callable[..., list[Any]]:
    """A way to call the function that shares no threads with any other."""
    if any(value.dtype == tf.resource for value in traced.captured_inputs):
        # A lookup table, say, which lives in the eager context and which no session can reach.
        return lambda *arrays: [value.numpy() for value in traced(*map(tf.constant, arrays))]
    captured = [value.numpy() for value in traced.captured_inputs]
    with tf.Graph().as_default() as graph:
        specs = traced.structured_input_signature[0]
        inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
        constants = [tf.constant(value) for value in captured]
        outputs = tensorflow_api.call_with_captures(traced, inputs, constants)
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=runtime.private_pool(),
        inter_op_parallelism_threads=-1,  # The caller's thread.
        device_count={"GPU": 0},
    )
    config.graph_options.rewrite_options.disable_meta_optimizer = not optimize
    session = tf.compat.v1.Session(graph=graph, config=config)
    return tensorflow_api.session_callable(session, inputs, outputs)


def _spec(array: np.ndarray, varies: bool) -> tf.TensorSpec:
    array = np.asarray(array)
    dtype = tf.string if array.dtype.kind in "OS" else array.dtype
    return tf.TensorSpec([None, *array.shape[1:]] if varies else array.shape, dtype)
