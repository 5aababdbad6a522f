"""Checks training against published figures. Exits with status 1 if a pass mark is missed.

python benchmarks/convergence.py synthetic
python benchmarks/convergence.py fashion [--stop-when-within] [--splits iid] [--output DIR]

`synthetic` is Synthetic(alpha, beta) of Li et al. (2020), with the mark of FedML's benchmark.
`fashion` is FedAvg on Fashion-MNIST (Xiao et al., 2017) in NIID-Bench's setting, against Flower's
reproduction of it. A split takes 30 million example passes; with `--output`, a stopped one resumes.
"""

import argparse
import json
import math
import pathlib
import runpy
import statistics
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from workloads import FASHION

from fedbeam.core.synthetic import CLASSES, FEATURES, synthetic
from fedbeam.pipelines import simulate

LOSS = {"name": "SparseCategoricalCrossentropy", "from_logits": True}
SPLITS = {  # The partition, and the published best accuracy over 50 rounds.
    "iid": ({"iid": {"clients": 10}}, 89.23),
    "dirichlet": (
        {"dirichlet": {"clients": 10, "label": "y", "balance": True, "min_examples": 10}},
        88.09,
    ),
}
MARGIN = 1.5


def accuracies(
    task: dict[str, Any], output: pathlib.Path, overrides: Sequence[str] = ()
) -> list[float]:
    """On the test set, in percent, at each evaluation."""
    shares = simulate(task, output, overrides).rounds["eval_accuracy"].drop_null()
    return [100 * share for share in shares.to_pylist()]


def verdict(passed: bool, text: str) -> bool:
    print(f"{'pass' if passed else 'MISS'}  {text}", flush=True)
    return passed


def lenet() -> keras.Model:
    """With PyTorch's default initialiser, as the reference has."""

    def start(fan_in: int) -> dict[str, Any]:
        bound = 1 / math.sqrt(fan_in)
        return {
            f"{part}_initializer": keras.initializers.RandomUniform(-bound, bound)
            for part in ("kernel", "bias")
        }

    keras.utils.set_random_seed(42)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input([28, 28, 1]),
            layers.Conv2D(6, 5, activation="relu", **start(25)),
            layers.MaxPooling2D(),
            layers.Conv2D(16, 5, activation="relu", **start(150)),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(120, activation="relu", **start(256)),
            layers.Dense(84, activation="relu", **start(120)),
            layers.Dense(10, **start(84)),
        ]
    )


def write_fashion(source: pathlib.Path, folder: pathlib.Path) -> None:
    splits = runpy.run_path(str(FASHION))["load"](source)
    for part, (images, labels) in zip(("train", "t10k"), splits, strict=True):
        pixels = pa.FixedSizeListArray.from_arrays(images.ravel(), 784)
        table = pa.table({"x": pixels, "y": labels.astype(np.int32)})
        pq.write_table(table, folder / f"{part}.parquet")
    lenet().save(folder / "lenet.keras")


def check_fashion(split: str, folder: pathlib.Path, flags: argparse.Namespace) -> bool:
    partition, published = SPLITS[split]
    task: dict[str, Any] = {
        "seed": 42,
        "data": {"files": folder / "train.parquet", "partition": partition},
        "model": {
            "keras": folder / "lenet.keras",
            "features": "x",
            "label": "y",
            "loss": LOSS,
            "metrics": ["accuracy"],
            "encode": [{"columns": "x", "divide_by": 255}],
        },
        "training": {
            "epochs": 10,
            "batch_size": 64,
            "client_optimizer": {"learning_rate": 0.01, "momentum": 0.9, "l2": 1e-5},
        },
        "evaluation": {"every": 1, "files": folder / "t10k.parquet"},
    }
    record = folder / split / "run.json"
    done = json.loads(record.read_text())["round"] if record.exists() else 0
    for rounds in range(max(done, 1), 51):  # Each call extends the run by a round.
        task["training"]["rounds"] = rounds
        curve = accuracies(task, folder / split, flags.set)
        print(f"{split}, round {rounds}: {curve[-1]:.2f}%", flush=True)
        if flags.stop_when_within and max(curve) >= published - MARGIN:
            break
    return verdict(
        abs(max(curve) - published) <= MARGIN,
        f"{split}: best {max(curve):.2f}% in {len(curve)} rounds; published {published}%",
    )


def synthetic_accuracy(folder: pathlib.Path, skew: float, seed: int, **training: Any) -> float:
    """After 200 rounds of logistic regression on a population drawn from the seed."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = pathlib.Path(name)
        for part, table in zip(("train", "test"), synthetic(skew, skew, seed=seed), strict=True):
            pq.write_table(table, scratch / f"{part}.parquet")
        keras.utils.set_random_seed(seed)
        model = keras.Sequential([keras.Input([FEATURES]), keras.layers.Dense(CLASSES)])
        columns = {"features": "x", "label": "y"}
        task = {
            "seed": seed,
            "data": {"files": scratch / "train.parquet", "partition": {"column": "user"}},
            "model": {"keras": model, "loss": LOSS, "metrics": ["accuracy"], **columns},
            "training": {
                "rounds": 200,
                "clients_per_round": 10,
                "batch_size": 10,
                "client_optimizer": {"learning_rate": 0.01},
                **training,
            },
            "evaluation": {"every": 200, "files": scratch / "test.parquet"},
        }
        return accuracies(task, scratch / "run")[-1]


def check_synthetic(folder: pathlib.Path, draws: int) -> bool:
    def median(label: str, skew: float, **training: Any) -> float:
        values = [synthetic_accuracy(folder, skew, seed, **training) for seed in range(draws)]
        print(f"{label}: {', '.join(f'{value:.1f}%' for value in values)}", flush=True)
        return statistics.median(values)

    passed = True
    for skew in (0, 0.5, 1):
        label = f"FedAvg on ({skew}, {skew})"
        value = median(label, skew)
        passed &= verdict(value > 60, f"{label}: median {value:.1f}%; the mark is 60%")
    # FedAvg drops its stragglers, which leaves one client of ten. FedProx keeps their partial work.
    fedavg = median("FedAvg, 90% stragglers", 1, epochs=20, clients_per_round=1)
    fedprox = median(
        "FedProx, 90% stragglers", 1, epochs=20, straggler_share=0.9, algorithm="fedprox", mu=1
    )
    text = f"90% stragglers on (1, 1): FedProx {fedprox:.1f}%, FedAvg {fedavg:.1f}%"
    return verdict(fedprox > fedavg, text) and passed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=["synthetic", "fashion"])
    parser.add_argument("--output", type=pathlib.Path, help="keep the runs here")
    parser.add_argument("--draws", type=int, default=5, help="Synthetic populations for a median")
    parser.add_argument("--splits", nargs="+", choices=list(SPLITS), default=list(SPLITS))
    parser.add_argument(
        "--stop-when-within", action="store_true", help="end a split once it reaches the mark"
    )
    parser.add_argument(
        "--data",
        type=pathlib.Path,
        default="/usr/share/datasets/fashion-mnist",
        help="the IDX files; the default is where Debian's dataset-fashion-mnist puts them",
    )
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE, for `fashion`")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.output or pathlib.Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if flags.check == "synthetic":
            passed = [check_synthetic(folder, flags.draws)]
        else:
            if not (folder / "lenet.keras").exists():
                write_fashion(flags.data, folder)
            passed = [check_fashion(name, folder, flags) for name in flags.splits]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
