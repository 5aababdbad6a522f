"""Times each aggregation stage and each server optimizer, on a small and a large model.

python benchmarks/stages.py [--sizes 7850 25000000] [--only tree]

The client half runs inside a graph's loop over clients, on one thread. Its time includes making
the update and adding it to the total, so read each line against `mean`.
"""

import argparse
import time
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from fedbeam.core.contracts.computation import RunContext
from fedbeam.core.stages.aggregator import Aggregator, Totals, build_aggregator
from fedbeam.core.stages.server_optimizers import ServerOptimizer
from fedbeam.core.stages.stage import Sender
from fedbeam.core.task.optimizer_settings import with_defaults
from fedbeam.core.task.yaml_proto import fill
from fedbeam.protos.task_optimizer_pb2 import Optimizer
from fedbeam.protos.task_pb2 import Task

COHORT = 10
NOISE = {"clip_norm": 1.0, "noise_multiplier": 0.5}
STAGES = {
    "mean": {},
    "zeroing": {"aggregation": {"zero_norm": 1e6}},
    "adaptive clip": {"aggregation": {"clip_norm": 1.0, "adaptive_clip": {}}},
    "gaussian noise": {"privacy": NOISE},
    "tree noise": {"privacy": NOISE | {"mechanism": "tree"}},
    "top-k, 10%": {"aggregation": {"top_k_share": 0.1}},
    "quantise, 8 bits": {"aggregation": {"quantize_bits": 8}},
    "secure sum": {"aggregation": {"secure_sum": {"range": 4}}},
    "median": {"aggregation": {"method": "median"}},
    "trimmed mean": {"aggregation": {"method": "trimmed_mean"}},
}
OPTIMIZERS = {
    "sgd": Optimizer(),
    "nesterov": Optimizer(momentum=0.9, nesterov=True),
    **{name: Optimizer(name=name) for name in ("adagrad", "adam", "adamw", "yogi")},
}


def milliseconds(call: Callable[[int], Any], rounds: int) -> float:
    """The mean over rounds, after one to warm up. Tree noise costs more in some rounds."""
    call(1)
    started = time.perf_counter()
    for round in range(1, rounds + 1):
        call(round)
    return 1e3 * (time.perf_counter() - started) / rounds


def block(aggregator: Aggregator, update: np.ndarray, clients: int) -> Callable[[], Any]:
    state = {name: tf.constant(value) for name, value in aggregator.initial_state().items()}
    tensor = tf.constant(update)

    def run(update: tf.Tensor) -> Any:
        def upload(client: tf.Tensor) -> Any:
            sender = Sender(tf.constant(1.0), tf.stack([client, 0]), tf.constant(False))
            return aggregator.upload(update + tf.cast(client, update.dtype) / 1e3, sender, state)

        def add(client: tf.Tensor, total: Any) -> Any:
            return client + 1, tf.nest.map_structure(tf.add, total, upload(client))

        start = tf.constant(1), upload(tf.constant(0))
        return tf.while_loop(lambda client, _: client < clients, add, start, parallel_iterations=1)

    traced = tf.function(run, autograph=False).get_concrete_function(tensor)
    return lambda: traced(tensor)[1]


def time_stage(sections: dict[str, Any], updates: np.ndarray, rounds: int) -> str:
    task = Task()
    fill(task, sections)
    population: Any = types.SimpleNamespace(counts=np.ones(COHORT * 100, np.int64))
    context = RunContext(task, population, None, "", COHORT, task.privacy.noise_multiplier)
    size = updates.shape[1]
    aggregator = build_aggregator(context, size, np.float32)
    clients = min(1000, max(2, 10_000_000 // size))
    run = block(aggregator, updates[0], clients)
    client = milliseconds(lambda _: run(), 1) / clients
    total, measured = run()
    sums = {name: float(value) * COHORT / clients for name, value in measured.items()}
    totals = Totals(updates if aggregator.stacks else total.numpy(), sums, COHORT)
    state = aggregator.initial_state()
    server = milliseconds(lambda round: aggregator.conclude(state, totals, round), rounds)
    return f"{client:.3f} | {server:.3f} | {aggregator.upload_bytes:,}"


def time_optimizer(config: Optimizer, updates: np.ndarray, rounds: int) -> float:
    optimizer = ServerOptimizer(with_defaults(config, "server"))
    state = optimizer.initial_state(updates.shape[1], np.float32)
    state = optimizer.apply(updates[0], updates[1], state, 1)[1]
    return milliseconds(lambda round: optimizer.apply(updates[0], updates[1], state, round), rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[7_850, 25_000_000])
    parser.add_argument("--only", default="", help="run the lines whose name holds this")
    flags = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    print(f"| Part | Values | ms a client | ms on the server, {COHORT} clients | Upload, bytes |")
    print("|---|---|---|---|---|")
    for size in flags.sizes:
        updates = np.random.default_rng(0).random((COHORT, size), np.float32)
        updates -= 0.5
        rounds = min(256, max(4, 10_000_000 // size))
        for name, sections in STAGES.items():
            if flags.only in name:
                print(f"| {name} | {size:,} | {time_stage(sections, updates, rounds)} |")
        for name, config in OPTIMIZERS.items():
            if flags.only in name:
                print(f"| {name} | {size:,} | | {time_optimizer(config, updates, rounds):.3f} | |")


if __name__ == "__main__":
    main()
