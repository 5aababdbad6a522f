"""Your own aggregator and your own stage, tried against clients that reverse their updates.

    python examples/own_aggregator.py

In a task file beside this module, the same two are named as

    aggregation: {aggregator: "own_aggregator:multi_krum", stages: ["own_aggregator:Clamp"]}
"""

import pathlib
import tempfile
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

from fedbeam import Measurements, Sender, Stage, simulate


def multi_krum(updates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Averages the half of the updates that lie nearest to others (after Blanchard et al., 2017).

    It runs on the server, in NumPy, with a row and a weight for each contributor.
    """
    products = updates @ updates.T
    distances = np.diag(products)[:, None] + np.diag(products) - 2 * products
    half = len(updates) // 2 + 1
    chosen = np.argsort(np.sort(distances)[:, :half].sum(1))[:half]
    return np.average(updates[chosen], axis=0, weights=weights[chosen])


class Clamp(Stage):
    """Bounds each value. It runs on the client, in TensorFlow; `clamped` becomes a column."""

    def client(
        self, update: tf.Tensor, sender: Sender, state: dict[str, tf.Tensor]
    ) -> tuple[tf.Tensor, Measurements]:
        clamped = tf.clip_by_value(update, -1.0, 1.0)
        return clamped, {"clamped": tf.math.count_nonzero(clamped != update)}


def main() -> None:
    x = np.random.default_rng(0).standard_normal((2000, 5), np.float32)
    table = pa.table({"user": np.arange(2000) % 20, "x": x.tolist(), "y": (x.sum(1) > 0) * 1})
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([5]), keras.layers.Dense(2, activation="softmax")])
    loss = "sparse_categorical_crossentropy"
    defences: dict[str, dict[str, Any]] = {
        "mean": {},
        "own": {"aggregator": multi_krum, "stages": [Clamp]},
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        pq.write_table(table, folder / "data.parquet")
        for name, defence in defences.items():
            task = {
                "seed": 0,
                "data": {"files": folder / "data.parquet", "partition": {"column": "user"}},
                "model": {"keras": model, "features": "x", "label": "y", "loss": loss},
                "training": {"rounds": 20, "client_optimizer": {"learning_rate": 0.1}},
                "aggregation": {"attack": {"share": 0.2, "scale": -10}, **defence},
            }
            rounds = simulate(task, folder / name).rounds
            print(f"{name}: accuracy {rounds['accuracy'][-1].as_py():.3f}")


if __name__ == "__main__":
    main()
