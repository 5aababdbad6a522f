"""Large embedding tables, of which a client trains only the rows that it looks up."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import keras
import tensorflow as tf

from fedbeam.core.programs.program import Values

Tables = Mapping[str, keras.layers.Embedding]


def rows_used(tables: Tables, forward: Callable[[], object]) -> Values:
    """For each table, the ids that `forward` looks up: ascending, and each once.

    TensorFlow runs only as much of `forward` as the ids need.
    """
    seen: dict[str, list[tf.Tensor]] = {name: [] for name in tables}

    def note(name: str, ids: tf.Tensor) -> tf.Tensor:
        seen[name].append(tf.reshape(ids, [-1]))
        return tf.zeros(tf.concat([tf.shape(ids), [tables[name].output_dim]], 0))

    if tables:
        with _looking_up(tables, note):
            forward()
    return {name: tf.sort(tf.unique(tf.concat(ids, 0)).y) for name, ids in seen.items()}


def narrowed(tables: Tables, rows: Values, values: Values) -> contextlib.AbstractContextManager:
    """Within this, each layer reads `values`, which are its table's `rows` alone."""

    def look_up(name: str, ids: tf.Tensor) -> tf.Tensor:
        places = tf.searchsorted(rows[name], tf.reshape(ids, [-1]))
        return tf.gather(values[name], tf.reshape(places, tf.shape(ids)))

    return _looking_up(tables, look_up)


@contextlib.contextmanager
def _looking_up(tables: Tables, look_up: Callable[[str, tf.Tensor], tf.Tensor]) -> Iterator[None]:
    def replace(name: str, layer: keras.layers.Embedding) -> None:
        def call(inputs: tf.Tensor) -> tf.Tensor:
            ids = tf.cast(inputs, tf.int32)
            found = look_up(name, tf.where(ids < 0, ids + layer.input_dim, ids))
            found.set_shape([*inputs.shape, layer.output_dim])
            return tf.cast(found, layer.compute_dtype)

        layer.call = call

    for name, layer in tables.items():
        replace(name, layer)
    try:
        yield
    finally:
        for layer in tables.values():
            del layer.call
