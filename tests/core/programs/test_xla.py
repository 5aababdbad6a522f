"""The rewritten operations against TensorFlow's own kernels."""

import numpy as np
import pytest
import tensorflow as tf

from fedbeam.core.programs.calling import Traced
from fedbeam.core.programs.rewrites import xla
from fedbeam.core.stores.examples import aligned_empty


def tied(x):
    """Rounds, so that windows have equal values, and lets the gradient through."""
    return x + tf.stop_gradient(tf.round(x) - x)


CASES = {
    "winograd": (lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"), (2, 9, 7, 16), (3, 3, 16, 17)),
    "winograd 5": (lambda x, k: tf.nn.conv2d(x, k, 1, "VALID"), (2, 11, 6, 16), (5, 5, 16, 16)),
    "winograd even": (lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"), (1, 3, 8, 17), (4, 2, 17, 16)),
    "winograd in 1D": (lambda x, k: tf.nn.conv1d(x, k, 1, "SAME"), (3, 10, 16), (3, 16, 18)),
    "transposed": (
        lambda x, k: tf.nn.conv2d_transpose(x, k, (2, 8, 6, 2), 2),
        (2, 4, 3, 3),
        (3, 3, 2, 3),
    ),
    "strided": (lambda x, k: tf.nn.conv2d(x, k, 2, "SAME"), (2, 8, 7, 3), (3, 4, 3, 2)),
    "cropped": (lambda x, k: tf.nn.conv2d(x, k, 3, "VALID"), (2, 9, 7, 3), (2, 2, 3, 2)),
    "max": (lambda x, k: tf.nn.max_pool2d(tied(x), 2, 2, "VALID") * k, (2, 5, 6, 3), (3,)),
    "mean": (lambda x, k: tf.nn.avg_pool2d(x, (2, 3), (2, 3), "VALID") * k, (2, 5, 7, 3), (3,)),
    "dense": (lambda x, k: x @ k, (5, 3), (3, 20)),
    "large kernel": (lambda x, k: x @ k, (3, 300), (300, 250)),
    "large batch": (lambda x, k: x @ k, (20, 300), (300, 250)),
    "dropout": (lambda x, k: tf.random.stateless_uniform((5, 3), [-7, 2]) * x * k, (5, 3), (3,)),
}


@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_agree(case):
    function, *shapes = CASES[case]
    rng = np.random.default_rng(0)
    inputs = [rng.integers(-64, 64, shape).astype(np.float32) / 32 for shape in shapes]

    def both_ways(values, _):
        output = function(*values)
        slopes = np.cos(np.arange(output.shape.num_elements(), dtype=np.float32))
        return [output, *tf.gradients(output, values, tf.reshape(slopes, output.shape))]

    expected = Traced(both_ways)(inputs, ())
    found, valid = Traced(lambda *a: xla.trace_and_rewrite(lambda: both_ways(*a)), xla=True)(
        inputs, ()
    )
    assert valid
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5 * np.abs(other).max())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.unique(x).y,
        lambda x: tf.strings.length(tf.as_string(x)),
        lambda x: tf.debugging.check_numerics(x, ""),
        lambda x: tf.cond(x[0] > 0, lambda: tf.gather(x, tf.cast(x, tf.int32)), lambda: x),
    ],
)
def test_what_xla_would_get_wrong_is_refused(function):
    traced = Traced(lambda x, _: xla.trace_and_rewrite(lambda: function(x)), xla=True)
    with pytest.raises(xla.NotCompilable):
        traced.trace(np.ones(3, np.float32), ())


def test_an_input_that_is_read_in_place_is_never_written():
    shared = aligned_empty((1 << 16,), np.float32)
    shared[:] = 1
    same, changed = Traced(lambda x, _: (x, x + 1))(shared, ())
    same += Traced(lambda x, _: x + 1)(shared, ())
    assert (shared.max(), changed.min(), same.min()) == (1, 2, 3)
