"""The privacy that a run has spent after each round."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fedbeam.core.errors import InputError
from fedbeam.core.privacy.exposure import exposure
from fedbeam.protos.task_pb2 import Task


@dataclasses.dataclass(frozen=True)
class Ledger:
    noise_multiplier: float
    """The task's, the plan's, or the one solved for the target epsilon."""
    delta: float
    assumptions: str
    epsilon: Callable[[int], float]
    """After that many rounds, empty and abandoned ones included. Infinite without noise."""


def default_delta(population: int) -> float:
    """At 1 / population, publishing one client's data at random would pass as private."""
    return min(1e-5, 0.1 / population)


def build_ledger(
    task: Task, clients: np.ndarray, plan_noise_multiplier: float | None = None
) -> Ledger | None:
    """None where nothing is noised. `clients` are those not held out."""
    privacy = task.privacy
    if plan_noise_multiplier is None and not task.HasField("privacy"):
        return None
    from fedbeam.core.privacy import accounting

    exposed = exposure(task, len(clients))
    delta = privacy.delta or default_delta(len(clients))
    if plan_noise_multiplier is not None:
        noise = plan_noise_multiplier
    elif privacy.target_epsilon:
        noise = accounting.solve_noise(exposed, task.training.rounds, privacy.target_epsilon, delta)
    elif privacy.HasField("noise_multiplier"):
        noise = privacy.noise_multiplier
    else:
        raise InputError("privacy needs noise_multiplier or target_epsilon")
    cost = accounting.release_cost(exposed, noise)

    def epsilon(round: int) -> float:
        return accounting.epsilon(cost, exposed.releases(round), delta)

    return Ledger(noise, delta, exposed.statement, epsilon)
