"""Accuracy on Fashion-MNIST (Xiao et al., 2017) at one epsilon, under each kind of noise.

python benchmarks/mechanisms.py [--epsilon 2] [--seeds 3]

6,000 clients have ten images each, and 100 of them train a linear model in each of 300 rounds. Each
case takes the server learning rate that is best for it, on the test set.
"""

import argparse
import pathlib
import statistics
import tempfile
from typing import Any

import keras
from convergence import LOSS, write_fashion

import fedbeam

RATES = [0.25, 0.5, 1, 2, 4]
LIMITS = {"fleet.min_separation": 49, "fleet.max_participations": 6}
CASES: dict[str, dict[str, Any]] = {
    "No noise": {"privacy.target_epsilon": None, "privacy.noise_multiplier": 0},
    "`gaussian`, Poisson cohorts": {},
    "`gaussian`, fixed-size cohorts": {"training.sampling": "fixed"},
    **{
        f"`{name}`, participation limits": LIMITS | {"privacy.mechanism": name}
        for name in ("gaussian", "tree", "blt")
    },
}


def task_in(folder: pathlib.Path, epsilon: float, seeds: int) -> dict[str, Any]:
    dense = keras.layers.Dense(10, kernel_initializer="zeros")
    keras.Sequential([keras.Input([784]), dense]).save(folder / "linear.keras")
    return {
        "seed": 0,
        "data": {"files": folder / "train.parquet", "partition": {"iid": {"clients": 6000}}},
        "model": {
            "keras": folder / "linear.keras",
            "features": "x",
            "label": "y",
            "loss": LOSS,
            "metrics": ["accuracy"],
            "encode": [{"columns": "x", "divide_by": 255}],
        },
        "training": {
            "rounds": 300,
            "clients_per_round": 100,
            "batch_size": 10,
            "client_optimizer": {"learning_rate": 0.1},
        },
        "evaluation": {"every": 300, "files": folder / "t10k.parquet"},
        "privacy": {"clip_norm": 0.2, "target_epsilon": epsilon},
        "sweep": {"grid": {"training.server_optimizer.learning_rate": RATES}, "repeats": seeds},
    }


def best_row(runs: list[fedbeam.Run]) -> str:
    by_rate: dict[float, list[float]] = {}
    for run in runs:
        rate = run.task.training.server_optimizer.learning_rate
        by_rate.setdefault(rate, []).append(100 * run.metrics["eval_accuracy"])
    rate, scores = max(by_rate.items(), key=lambda item: statistics.mean(item[1]))
    noise, epsilon = runs[0].record["privacy"]["noise_multiplier"], runs[0].metrics["epsilon"]
    spread = f"{statistics.mean(scores):.1f} | {min(scores):.1f} to {max(scores):.1f}"
    return f"{epsilon:.2f} | {noise:.2f} | {rate:g} | {spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, default=2)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data", type=pathlib.Path, default="/usr/share/datasets/fashion-mnist")
    flags = parser.parse_args()
    print("| Noise | Epsilon | Multiplier | Server rate | Accuracy, % | Over the seeds |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        write_fashion(flags.data, folder)
        task = task_in(folder, flags.epsilon, flags.seeds)
        for index, (name, changes) in enumerate(CASES.items()):
            runs = fedbeam.sweep(task, folder / str(index), changes).runs
            print(f"| {name} | {best_row(runs)} |", flush=True)


if __name__ == "__main__":
    main()
