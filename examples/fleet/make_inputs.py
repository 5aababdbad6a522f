"""Writes the made-up data and the model that this folder's tasks use, beside this file."""

import pathlib

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

USERS, FEATURES, CLASSES = 20_000, 16, 4


def main(folder: pathlib.Path) -> None:
    rng = np.random.default_rng(0)
    centres = rng.normal(0, 0.6, (CLASSES, FEATURES))

    def examples(count: int) -> dict[str, pa.Array]:
        labels = rng.integers(CLASSES, size=count)
        values = (centres[labels] + rng.normal(size=(count, FEATURES))).astype(np.float32)
        return {"x": pa.FixedSizeListArray.from_arrays(values.ravel(), FEATURES), "y": labels}

    users = np.repeat(np.arange(USERS), 1 + rng.lognormal(2, 0.8, USERS).astype(int))
    pq.write_table(pa.table({"user": users, **examples(len(users))}), folder / "train.parquet")
    pq.write_table(pa.table(examples(2000)), folder / "test.parquet")
    layer = keras.layers.Dense(CLASSES, "softmax", kernel_initializer="zeros")
    keras.Sequential([keras.Input((FEATURES,)), layer]).save(folder / "model.keras")


if __name__ == "__main__":
    main(pathlib.Path(__file__).parent)
