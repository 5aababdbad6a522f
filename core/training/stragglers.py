"""Clients that do only part of their work, as in FedProx's experiments (Li et al., 2020)."""

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.contracts.seeds import whole_seed
from fedbeam.protos.task_pb2 import Task


def local_epochs(task: Task, keys: np.ndarray, round: int) -> np.ndarray:
    """How many epochs each client does in a round, whoever else takes part."""
    training = task.training
    epochs = np.full(len(keys), training.epochs, np.int64)
    if share := training.straggler_share:
        draws = randomness.client_uniform(keys, whole_seed(task), "straggle", round)
        slow = draws < share
        # A straggler's `draws / share` is uniform too, and picks from 1 to all but one epoch.
        epochs[slow] = 1 + (draws[slow] / share * (training.epochs - 1)).astype(np.int64)
    return epochs
