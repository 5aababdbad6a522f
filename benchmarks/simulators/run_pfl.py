"""FedAvg in pfl, on whichever of PyTorch and TensorFlow is installed, with a process a core."""

import atexit
import dataclasses
import importlib.util
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import networks
import numpy as np
from trial import Trial

Backend = tuple[Any, list[Any], Callable[[], list[np.ndarray]]]
"""pfl's model, each client's tensors, and a reader of the weights."""


def on_torch(trial: Trial, threads: int) -> Backend:
    import torch
    import torch_ops as ops

    torch.set_num_threads(threads)
    from pfl.model.pytorch import PyTorchModel

    if torch.distributed.is_initialized():  # Left to itself, its thread may abort the exit.
        atexit.register(torch.distributed.destroy_process_group)

    axes = [ops.stored_axes(n, w.ndim) for n, w in zip(trial.names, trial.weights, strict=True)]

    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            stored = map(np.transpose, trial.weights, axes)
            self.arrays = torch.nn.ParameterList(torch.from_numpy(w.copy()) for w in stored)
            self.to(memory_format=torch.channels_last)
            self.listed = list(self.arrays)

        def loss(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            return ops.loss(y, networks.logits(trial.network, ops, self.listed, x))

        def metrics(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, Any]:
            return {}

    def weights() -> list[np.ndarray]:
        stored = (weight.detach().numpy() for weight in network.listed)
        return list(map(np.transpose, stored, map(np.argsort, axes)))

    network = Network()
    model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1.0))
    clients = [(torch.from_numpy(x), torch.from_numpy(y).long()) for x, y in trial.clients()]
    return model, clients, weights


def on_tensorflow(trial: Trial, threads: int) -> Backend:
    import tensorflow as tf
    import tensorflow_ops as ops

    ops.use_threads(threads)
    from pfl.model.tensorflow import TFModel

    class Network(tf.keras.Model):
        def __init__(self) -> None:
            super().__init__()
            named = zip(trial.names, trial.weights, strict=True)
            self.arrays = [self.add_weight(name=name, shape=w.shape) for name, w in named]
            self.set_weights(trial.weights)

        def call(self, x: tf.Tensor) -> tf.Tensor:
            return networks.logits(trial.network, ops, map(tf.convert_to_tensor, self.arrays), x)

    network, clients = Network(), [(tf.constant(x), tf.constant(y)) for x, y in trial.clients()]
    network(clients[0][0])
    network.compile(tf.keras.optimizers.SGD(trial.learning_rate), loss=ops.loss)
    model = TFModel(network, {}, tf.keras.optimizers.SGD(1.0))
    return model, clients, lambda: [weight.numpy() for weight in network.arrays]


def start_other_workers(count: int) -> list[subprocess.Popen[bytes]]:
    """This process becomes worker 0. They meet on loopback."""
    servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    addresses = ",".join("{}:{}".format(*server.getsockname()) for server in servers)
    for server in servers:
        server.close()
    os.environ.update(PFL_WORKER_ADDRESSES=addresses, PFL_WORKER_RANK="0", GLOO_SOCKET_IFNAME="lo")
    settings = (os.environ | {"PFL_WORKER_RANK": str(rank)} for rank in range(1, count))
    return [subprocess.Popen([sys.executable, *sys.argv], env=each) for each in settings]


def balanced(cohort: list[int], sizes: np.ndarray, workers: int) -> list[int]:
    """pfl deals a cohort out to its workers in turn. This order evens out their examples."""
    hands: list[list[int]] = [[] for _ in range(workers)]
    loads = [0] * workers
    for client in sorted(cohort, key=lambda client: -sizes[client]):
        open_hands = (n for n in range(workers) if len(hands[n]) < len(cohort) // workers)
        lightest = min(open_hands, key=loads.__getitem__)
        hands[lightest].append(client)
        loads[lightest] += sizes[client]
    return list(itertools.chain(*zip(*hands, strict=True)))


def main() -> None:
    trial, cores, leads = Trial(), os.cpu_count() or 1, "PFL_WORKER_RANK" not in os.environ
    cohort_size = len(trial.cohorts[0])
    # With any other number of workers, pfl would draw other clients than the cohort's.
    workers = max(count for count in range(1, cores + 1) if cohort_size % count == 0)
    others = start_other_workers(workers) if leads and workers > 1 else []
    backend = on_torch if importlib.util.find_spec("torch") else on_tensorflow
    model, clients, weights = backend(trial, cores // workers)

    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.hyperparam import NNTrainHyperParams

    class Timed(FederatedAveraging):
        """It also drops the evaluation that pfl adds to the first round."""

        def get_next_central_contexts(self, *args: Any, **kwargs: Any) -> Any:
            if leads:
                trial.tick(weights)
            contexts, *rest = super().get_next_central_contexts(*args, **kwargs)
            plain = tuple(dataclasses.replace(c, do_evaluation=False) for c in contexts or ())
            return plain or None, *rest

    rounds, datasets = len(trial.cohorts), list(map(Dataset, clients))
    order = itertools.chain(*(balanced(each, trial.sizes, workers) for each in trial.cohorts))
    population = FederatedDataset(datasets.__getitem__, order.__next__)
    Timed().run(
        NNAlgorithmParams(rounds, rounds, train_cohort_size=cohort_size, val_cohort_size=None),
        SimulatedBackend(population, None, postprocessors=[WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=trial.learning_rate,
            local_batch_size=trial.batch_size,
        ),
        send_metrics_to_platform=False,
    )
    sys.exit(sum(worker.wait() != 0 for worker in others))


if __name__ == "__main__":
    main()
