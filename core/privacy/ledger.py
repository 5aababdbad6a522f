"""The privacy that a run has spent after each round."""

import dataclasses

import numpy as np

from fedbeam.core.privacy.exposure import Participation, exposure
from fedbeam.protos.task_pb2 import Task

SCOPE = (
    "Epsilon covers the models of all rounds so far; metrics, per-client rows and the seed are "
    "outside it."
)


@dataclasses.dataclass(frozen=True)
class Ledger:
    """A run's noise multiplier and delta, and its epsilon after any round."""

    noise_multiplier: float
    """The task's, the plan's, or the one solved for the target epsilon."""
    delta: float
    assumptions: str
    participation: Participation
    cost: np.ndarray
    """The Renyi divergences of one release."""

    def epsilon(self, round: int) -> float:
        """After that many rounds, empty and abandoned ones included. Infinite without noise."""
        from fedbeam.core.privacy import accounting

        return accounting.epsilon(self.cost, self.participation.releases(round), self.delta)


def default_delta(population: int) -> float:
    """Returns a delta well below 1 / population, at which leaking one client would pass."""
    return min(1e-5, 0.1 / population)


def build_ledger(
    task: Task, clients: np.ndarray, plan_noise_multiplier: float | None = None
) -> Ledger | None:
    """None where the task has no privacy. `clients` are those not held out."""
    if plan_noise_multiplier is None and not task.HasField("privacy"):
        return None
    privacy, population = task.privacy, len(clients)
    noise = privacy.noise_multiplier if plan_noise_multiplier is None else plan_noise_multiplier
    exposed = exposure(task, population)
    delta = privacy.delta or default_delta(population)

    from fedbeam.core.privacy import accounting

    if privacy.target_epsilon:
        noise = accounting.solve_noise(exposed, task.training.rounds, privacy.target_epsilon, delta)
    kind = "tree" if privacy.mechanism == "tree" else "Gaussian"
    source = f"{kind} noise" if plan_noise_multiplier is None else "the plan's own clip and noise"
    sentences = [
        f"User-level privacy from {source} with multiplier {noise:.6g}, by the Renyi accountant.",
        exposed.statement,
        SCOPE,
    ]
    if delta * population >= 1:
        sentences.append(f"Delta is not below 1/{population}, so it can hide a client's exposure.")
    assumptions = " ".join(sentences) if noise else "No noise is added, so there is no guarantee."
    cost = accounting.release_cost(exposed, noise)
    return Ledger(noise, delta, assumptions, exposed.participation, cost)
