"""The real population and cohort that a simulation stands for."""

import copy
import math

from fedbeam.core.errors import InputError
from fedbeam.protos.task_pb2 import Task


def deployed_task(task: Task, selected: float) -> Task:
    """The task as it runs on the deployment. `selected` is the simulation's mean cohort."""
    deployment, deployed = task.privacy.deployment, copy.deepcopy(task)
    deployed.training.clients_per_round = deployment.clients_per_round
    growth = deployment.clients_per_round / selected
    fleet = deployed.fleet
    if fleet.report_goal:
        fleet.report_goal = max(1, round(fleet.report_goal * growth))
    if fleet.min_reports > 1:
        fleet.min_reports = max(2, round(fleet.min_reports * growth))
    if deployment.HasField("min_separation"):
        fleet.min_separation = deployment.min_separation
    if deployment.HasField("max_participations"):
        fleet.max_participations = deployment.max_participations
    _check_supply(deployed)
    return deployed


def _check_supply(deployed: Task) -> None:
    """Limits that the population cannot meet would give an epsilon that no deployment has."""
    fleet, rounds = deployed.fleet, deployed.training.rounds
    deployment = deployed.privacy.deployment
    reports = min(fleet.report_goal or math.inf, deployment.clients_per_round)
    turns = math.ceil(rounds / (fleet.min_separation + 1))
    needs = {
        f"a min_separation of {fleet.min_separation}": min(fleet.min_separation + 1, rounds),
        f"a max_participations of {fleet.max_participations}": (
            rounds / (fleet.max_participations or turns)
        ),
    }
    for limit, cohorts in needs.items():
        if reports * cohorts > deployment.population:
            raise InputError(
                f"privacy.deployment: with {limit}, {rounds} rounds of {reports} reports need "
                f"{math.ceil(reports * cohorts)} clients, and the population is "
                f"{deployment.population}"
            )
