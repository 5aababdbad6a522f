"""FedAvg in Flower's simulation runtime, with a Ray actor a core.

An actor loads the data once, and runs a client's epoch as one TensorFlow function. Flower's
scheduler slows with the number of nodes, so at most 50 stand in for all the clients.
"""

import functools
import os
import pathlib
import tempfile
import time
from typing import Any

os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Keeps Ray on loopback, on Linux too.
)

import networks
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from trial import Trial


@functools.cache
def actor(folder: str) -> tuple[list[Any], Any]:
    import tensorflow as tf
    import tensorflow_ops as ops

    ops.use_threads(1)
    trial = Trial(folder)
    clients, size = trial.clients(), trial.batch_size
    examples = [tf.TensorSpec((None, *part.shape[1:]), part.dtype) for part in clients[0]]

    @tf.function(input_signature=[[tf.TensorSpec(w.shape) for w in trial.weights], *examples])
    def epoch(weights: list[tf.Tensor], x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        for row in tf.range(0, tf.shape(y)[0], size):
            with tf.GradientTape() as tape:
                tape.watch(weights)
                logits = networks.logits(trial.network, ops, weights, x[row : row + size])
                loss = ops.loss(y[row : row + size], logits)
            gradients = tape.gradient(loss, weights)
            weights = [w - trial.learning_rate * gradients[n] for n, w in enumerate(weights)]
        return weights

    return clients, epoch


def train(message: Message, context: Any) -> Message:
    config = message.content["config"]
    clients, epoch = actor(config["folder"])
    x, y = clients[config["client"]]
    weights = epoch(message.content["arrays"].to_numpy_ndarrays(), x, y)
    arrays, count = (
        ArrayRecord([w.numpy() for w in weights]),
        MetricRecord({"num-examples": len(y)}),
    )
    return Message(RecordDict({"arrays": arrays, "metrics": count}), reply_to=message)


class Replayed(FedAvg):
    """With the workload's cohorts in place of random ones."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(fraction_evaluate=0.0)
        self.trial = trial

    def configure_train(self, server_round: int, arrays: Any, config: Any, grid: Any) -> list[Any]:
        self.trial.tick(arrays.to_numpy_ndarrays)
        nodes, messages = sorted(grid.get_node_ids()), []
        for slot, client in enumerate(self.trial.cohorts[server_round - 1]):
            config = ConfigRecord({"folder": str(self.trial.folder), "client": client})
            content = RecordDict({"arrays": arrays, "config": config})
            messages.append(Message(content, nodes[slot % len(nodes)], "train"))
        return messages


def main() -> None:
    trial, client_app, server_app = Trial(), ClientApp(), ServerApp()
    nodes = min(len(trial.cohorts[0]), 50)
    client_app.train()(train)

    @server_app.main()
    def serve(grid: Any, context: Any) -> None:
        while len(list(grid.get_node_ids())) < nodes:
            time.sleep(0.1)
        result = Replayed(trial).start(grid, ArrayRecord(trial.weights), len(trial.cohorts))
        trial.tick(result.arrays.to_numpy_ndarrays)

    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray queries cloud metadata addresses at start-up, even when its usage
        # statistics and dashboard are both off.
        pathlib.Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ["HOME"] = home
        backend = {
            "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
            "init_args": {
                "address": "local",
                "num_cpus": os.cpu_count(),
                "include_dashboard": False,
                "log_to_driver": False,
            },
        }
        run_simulation(server_app, client_app, nodes, backend_config=backend)


if __name__ == "__main__":
    # Imported by name, `train` is imported by the actors too and keeps its cache. A function of
    # __main__ would be sent anew with each message.
    import run_flower

    run_flower.main()
