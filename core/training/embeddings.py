"""Large embedding tables, of which a client trains only the rows that it looks up."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import keras
import tensorflow as tf

from fedbeam.core.programs.program import Values

EmbeddingTables = Mapping[str, keras.layers.Embedding]
"""Layers, by the key of their one weight."""


def rows_used(tables: EmbeddingTables, forward: Callable[[], object]) -> Values:
    """For each table, the ids that `forward` looks up: ascending, and each once.

    TensorFlow runs only as much of `forward` as the ids need.
    """
    seen: dict[str, list[tf.Tensor]] = {name: [] for name in tables}

    def record(name: str, ids: tf.Tensor) -> tf.Tensor:
        seen[name].append(tf.reshape(ids, [-1]))
        return tf.zeros(tf.concat([tf.shape(ids), [tables[name].output_dim]], 0))

    if tables:
        with _replacing_lookups(tables, record):
            forward()
    return {name: tf.sort(tf.unique(tf.concat(ids, 0)).y) for name, ids in seen.items()}


def using_rows(
    tables: EmbeddingTables, rows: Values, values: Values
) -> contextlib.AbstractContextManager:
    """Within this, each layer looks its ids up in `values`, which hold only its table's `rows`."""

    def look_up(name: str, ids: tf.Tensor) -> tf.Tensor:
        positions = tf.searchsorted(rows[name], tf.reshape(ids, [-1]))
        return tf.gather(values[name], tf.reshape(positions, tf.shape(ids)))

    return _replacing_lookups(tables, look_up)


@contextlib.contextmanager
def _replacing_lookups(
    tables: EmbeddingTables, look_up: Callable[[str, tf.Tensor], tf.Tensor]
) -> Iterator[None]:
    """Within this, each layer calls `look_up(key, ids)` in place of reading its table."""

    def replace(name: str, layer: keras.layers.Embedding) -> None:
        def call(inputs: tf.Tensor) -> tf.Tensor:
            ids = tf.cast(inputs, tf.int32)
            ids = tf.where(ids < 0, ids + layer.input_dim, ids)  # Keras counts these from the end.
            found = look_up(name, ids)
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
