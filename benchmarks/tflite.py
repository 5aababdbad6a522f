"""Compares `bench-tflite` with a bare interpreter loop, and times export and lifting.

python benchmarks/tflite.py [--repeats 9] [--plan plan.pb ...]
"""

import argparse
import pathlib
import statistics
import tempfile
import time
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from ai_edge_litert.interpreter import Interpreter
from keras import layers

from fedbeam.core.lifting.lift import lift
from fedbeam.core.tflite.benchmark_files import DEFAULT_RUNS
from fedbeam.pipelines import bench_tflite, export, simulate
from fedbeam.protos.plan_pb2 import Plan

ROWS = 2000


def cases(rng: np.random.Generator) -> dict[str, tuple[np.ndarray, list[Any]]]:
    pixels = rng.random((ROWS, 784), np.float32)
    convolutions = [
        layers.Reshape((28, 28, 1)),
        layers.Conv2D(32, 3, activation="relu"),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(128, "relu"),
    ]
    tokens = rng.integers(0, 5000, (ROWS, 20), np.int32)
    return {
        "softmax": (pixels, []),
        "mlp": (pixels, [layers.Dense(200, "relu"), layers.Dense(200, "relu")]),
        "cnn": (pixels, convolutions),
        "lstm": (tokens, [layers.Embedding(5000, 64), layers.LSTM(128)]),
    }


def train(folder: pathlib.Path, x: np.ndarray, hidden: list[Any]) -> pathlib.Path:
    folder.mkdir()
    rows = pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])
    table = pa.table({"user": np.arange(ROWS) // 10, "x": rows, "y": np.arange(ROWS) % 10})
    pq.write_table(table, folder / "data.parquet")
    source = keras.Input(x.shape[1:], dtype=x.dtype.name)
    model = keras.Sequential([source, *hidden, layers.Dense(10, "softmax")])
    loss = "sparse_categorical_crossentropy"
    task = {
        "seed": 0,
        "data": {"files": str(folder / "data.parquet"), "partition": {"column": "user"}},
        "model": {"keras": model, "features": "x", "label": "y", "loss": loss},
        "training": {"rounds": 1, "clients_per_round": 2},
    }
    simulate(task, folder / "run")
    return folder / "run"


def bare_loop(path: pathlib.Path, example: np.ndarray) -> float:
    """The median time of `invoke` in ms, with nothing else in the loop."""
    interpreter = Interpreter(model_content=path.read_bytes(), num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], example)
    times = []
    for _ in range(DEFAULT_RUNS):
        start = time.perf_counter_ns()
        interpreter.invoke()
        times.append(time.perf_counter_ns() - start)
    return statistics.median(times) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--plan", nargs="*", type=pathlib.Path, default=[], help="plans to lift")
    args = parser.parse_args()
    for path in args.plan:
        flatbuffer = Plan.FromString(path.read_bytes()).client_tflite_graph_bytes
        start = time.perf_counter()
        lift(flatbuffer)
        print(f"lifted {path}, {len(flatbuffer):,} bytes, in {time.perf_counter() - start:.3f} s")
    print("model    export float32 s  export int8 s  bench-tflite ms  bare loop ms  ratio")
    with tempfile.TemporaryDirectory() as scratch:
        for name, (x, hidden) in cases(np.random.default_rng(0)).items():
            folder = pathlib.Path(scratch, name)
            run, seconds = train(folder, x, hidden), {}
            for precision in ("int8", "float32"):
                start = time.perf_counter()
                export(run, folder, precision=precision)
                seconds[precision] = time.perf_counter() - start
            pairs = [
                (
                    bench_tflite(folder / "config.pbtxt", folder)["latency_p50_ms"][0].as_py(),
                    bare_loop(folder / "model.tflite", x[:1]),
                )
                for _ in range(args.repeats)
            ]
            ours, bare = np.median(pairs, axis=0)
            print(
                f"{name:8} {seconds['float32']:16.2f} {seconds['int8']:14.2f} "
                f"{ours:16.4f} {bare:13.4f} {ours / bare:6.2f}"
            )


if __name__ == "__main__":
    main()
