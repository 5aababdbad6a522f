"""Writes Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) as Parquet, and the model of task.yaml.

python examples/fashion_mnist/make_inputs.py [FOLDER]

FOLDER holds the four idx files, plain or gzip. Left out: those of Debian's dataset-fashion-mnist
if it is installed, and else Keras downloads them.
"""

import gzip
import pathlib
import sys

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DEBIAN = pathlib.Path("/usr/share/datasets/fashion-mnist")

Split = tuple[np.ndarray, np.ndarray]


def read_idx(folder: pathlib.Path, name: str) -> np.ndarray:
    """An idx file of bytes: its fourth byte is the rank, and the big-endian shape follows."""
    if (folder / name).is_file():
        content = (folder / name).read_bytes()
    elif (folder / f"{name}.gz").is_file():
        content = gzip.decompress((folder / f"{name}.gz").read_bytes())
    else:
        raise SystemExit(f"{folder} has neither {name} nor {name}.gz")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def load(source: pathlib.Path | None = None) -> tuple[Split, Split]:
    """The images and labels of the training set, and of the test set."""
    if source is None and not DEBIAN.is_dir():
        return keras.datasets.fashion_mnist.load_data()
    folder = source or DEBIAN
    train, test = (
        (read_idx(folder, f"{s}-images-idx3-ubyte"), read_idx(folder, f"{s}-labels-idx1-ubyte"))
        for s in ("train", "t10k")
    )
    return train, test


def write_tables(folder: pathlib.Path, source: pathlib.Path | None = None) -> None:
    for name, (images, labels) in zip(("train", "test"), load(source), strict=True):
        pixels = pa.FixedSizeListArray.from_arrays(images.ravel(), 28 * 28)
        pq.write_table(pa.table({"x": pixels, "y": labels}), folder / f"{name}.parquet")


def main(folder: pathlib.Path, source: pathlib.Path | None = None) -> None:
    write_tables(folder, source)
    keras.utils.set_random_seed(0)
    layers = [
        keras.Input((28, 28)),
        keras.layers.Flatten(),
        keras.layers.Dense(200, "relu"),
        keras.layers.Dense(200, "relu"),
        keras.layers.Dense(10, "softmax"),
    ]
    keras.Sequential(layers).save(folder / "model.keras")


if __name__ == "__main__":
    main(pathlib.Path(__file__).parent, *map(pathlib.Path, sys.argv[1:2]))
