"""Building and calling TensorFlow graphs with the least cost for each call."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.core.programs.examples import ALIGNMENT
from fedbeam.core.programs.program import Nest


def tensor(array: np.ndarray) -> tf.Tensor:
    """Shares the array's memory where TensorFlow can, and otherwise copies it."""
    array = np.asarray(array)
    if array.dtype.kind in "OS":
        return tf.constant(array, tf.string)
    if array.nbytes > 4096 and array.flags.carray and array.ctypes.data % ALIGNMENT == 0:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.constant(array)


def specs(nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda value: tf.TensorSpec(value.shape, value.dtype), nest)


def shaped_like(before: Nest, after: Nest) -> Nest:
    """Gives tensors back the static shapes that a loop needs them to keep."""

    def restore(old: Any, new: Any) -> Any:
        if isinstance(old, tf.TensorArray) or new.shape.is_subtype_of(old.shape):
            return new
        return tf.ensure_shape(new, old.shape)

    return tf.nest.map_structure(restore, before, after)


def loop(
    first: tf.Tensor, last: tf.Tensor, carried: Nest, body: Callable[[tf.Tensor, Nest], Nest]
) -> Nest:
    """`for index in range(first, last): carried = body(index, carried)`, in the graph."""

    def once(index: tf.Tensor, *flat: Any) -> list[Any]:
        before = tf.nest.pack_sequence_as(carried, flat)
        return [index + 1, *tf.nest.flatten(shaped_like(before, body(index, before)))]

    flat = [first, *tf.nest.flatten(carried)]
    flat = tf.while_loop(lambda index, *_: index < last, once, flat, parallel_iterations=1)
    return tf.nest.pack_sequence_as(carried, tf.nest.flatten(flat)[1:])


class Traced:
    """`function(fixed, varying)` from NumPy arrays to NumPy arrays, traced at the first call.

    The arrays of `fixed` keep their shapes. Those of `varying` may change their first dimension.
    """

    def __init__(self, function: Callable[[Nest, Nest], Nest]) -> None:
        self._function = function
        self._lock = threading.Lock()
        self._traced: Any = None

    def __call__(self, fixed: Nest, varying: Nest) -> Nest:
        fixed, varying = tf.nest.map_structure(tensor, (fixed, varying))
        with self._lock:
            if self._traced is None:
                loose = tf.nest.map_structure(
                    lambda value: tf.TensorSpec([None, *value.shape[1:]], value.dtype), varying
                )
                function = tf.function(self._function, autograph=False)
                self._traced = function.get_concrete_function(specs(fixed), loose)
        outputs = self._traced(fixed, varying)
        return tf.nest.map_structure(
            lambda value: np.asarray(value.numpy(), _dtype(value)), outputs
        )


def _dtype(value: tf.Tensor) -> Any:
    return object if value.dtype == tf.string else None
