"""What is proven to keep rows apart does, by running it; and each way of mixing them is seen."""

import numpy as np
import pytest
import tensorflow as tf

from fedbeam.core.programs.row_tracking import ONE_ROW_EACH, follow_rows


def size(x):
    return tf.shape(x)[0]


def time_major(x):
    return tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, 4])


APART = {
    "tensordot": lambda x: tf.tensordot(x, tf.ones([4, 2]), 1),
    "attention": lambda x: tf.nn.softmax(tf.einsum("...td,...sd->...ts", x, x)),
    "another length": lambda x: x / tf.cast(tf.shape(x)[-1], tf.float32),
    "merged axes": lambda x: tf.transpose(tf.reshape(time_major(x), [3, -1, 4]), [1, 0, 2]),
    "backwards in time": lambda x: tf.cumsum(x[:, ::-1], 1),
    "a look-up": lambda x: tf.gather(tf.range(9.0), tf.cast(tf.abs(x), tf.int32)),
    "a fill": lambda x: tf.concat([x, tf.ones([size(x), 1, 4])], 1),
}
MIXED = {
    "mean": lambda x: x - tf.reduce_mean(x, 0),
    "the batch's size": lambda x: x / tf.cast(size(x), tf.float32),
    "a count": lambda x: x / tf.reduce_sum(tf.ones([size(x)])),
    "pairs": lambda x: tf.reduce_sum(tf.matmul(x[:, 0], x[:, 0], transpose_b=True), 1),
    "pairs in an einsum": lambda x: tf.einsum("atd,btd->at", x, x),
    "softmax": lambda x: tf.nn.softmax(x, 0),
    "cumsum": lambda x: tf.cumsum(x, 0),
    "reversed": lambda x: x[::-1],
    "rolled": lambda x: tf.concat([x[1:], x[:1]], 0),
    "shuffled": lambda x: tf.gather(x, tf.argsort(x[:, 0, 0])),
    "a wrong reshape": lambda x: tf.reshape(time_major(x), [-1, 3, 4]),
    "pooled": lambda x: tf.nn.avg_pool2d(x[None], 3, 1, "SAME")[0],
    "a condition": lambda x: tf.cond(size(x) > 2, lambda: x, lambda: -x),
}


@pytest.mark.parametrize("name", [*APART, *MIXED])
def test_the_proof_agrees_with_running_a_part_of_the_batch(name):
    function = (APART | MIXED)[name]
    x = tf.constant(np.random.default_rng(0).normal(size=(5, 3, 4)), tf.float32)
    assert np.allclose(function(x)[1:3], function(x[1:3]), atol=1e-5) == (name in APART)
    traced = tf.function(function, autograph=False)
    (found,) = follow_rows(traced.get_concrete_function(tf.TensorSpec([None, 3, 4])))
    assert (found == ONE_ROW_EACH) == (name in APART), found
