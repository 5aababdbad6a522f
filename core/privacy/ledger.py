"""The privacy that a run has spent after each round."""

import dataclasses

import numpy as np

from fedbeam.core.errors import InputError
from fedbeam.core.privacy.exposure import Participation, exposure
from fedbeam.core.task.checks.keys import refuse_others
from fedbeam.core.task.stopping import watched_metric
from fedbeam.protos.task_pb2 import Task

PLAN_KEYS = ("delta", "max_epsilon")
SCOPE = (
    "Epsilon covers the models of all rounds so far; metrics, per-client rows and the seed are "
    "outside it."
)


@dataclasses.dataclass(frozen=True)
class Ledger:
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
    """At 1 / population, publishing one client's data at random would pass as private."""
    return min(1e-5, 0.1 / population)


def _check_source(task: Task, plan_noise_multiplier: float | None) -> None:
    """The noise must come from exactly one place."""
    privacy = task.privacy
    if plan_noise_multiplier is not None:
        refuse_others(privacy, "privacy", PLAN_KEYS, "where the plan does its own clip and noise")
    elif task.HasField("plan"):
        raise InputError(
            "privacy has no effect, as no clip norm and noise can be read from this plan, and "
            "fedbeam adds none to a plan"
        )
    elif privacy.HasField("noise_multiplier") == privacy.HasField("target_epsilon"):
        raise InputError("privacy needs exactly one of noise_multiplier and target_epsilon")


def _check_stopping(task: Task) -> None:
    metric, evaluation = watched_metric(task), task.evaluation
    # An evaluation plan with no clients of its own scores the training clients.
    apart = metric.startswith("eval_") and (evaluation.files or evaluation.held_out_clients)
    if task.training.HasField("early_stopping") and not apart:
        raise InputError(
            f"training.early_stopping voids the privacy guarantee: {metric!r} is measured on the "
            "training clients without noise, and would choose the model. Watch an eval_ metric, "
            "of evaluation.files or evaluation.held_out_clients"
        )


def build_ledger(
    task: Task, clients: np.ndarray, plan_noise_multiplier: float | None = None
) -> Ledger | None:
    """None where the task has no privacy. `clients` are those not held out."""
    if plan_noise_multiplier is None and not task.HasField("privacy"):
        return None
    _check_source(task, plan_noise_multiplier)
    privacy, population = task.privacy, len(clients)
    noise = privacy.noise_multiplier if plan_noise_multiplier is None else plan_noise_multiplier
    if task.training.sampler and task.HasField("model") and not task.training.clients_per_round:
        raise InputError(
            "privacy with training.sampler needs training.clients_per_round: the noised sum is "
            "divided by that fixed number"
        )
    exposed = exposure(task, population)
    if noise or privacy.target_epsilon:
        _check_stopping(task)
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
