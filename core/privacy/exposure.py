"""What the privacy accountant may assume: how clients are sampled, and how often each returns."""

import dataclasses
import math
from typing import Literal

import numpy as np

from fedbeam.core.privacy.tree import squared_sensitivity
from fedbeam.core.sampling.fleet.devices import describes
from fedbeam.core.sampling.pool import NO_LIMIT
from fedbeam.core.sampling.replay import Cohorts, read_cohorts
from fedbeam.core.sampling.scheduling import sampler_name, selection_sizes
from fedbeam.protos.task_pb2 import Task


@dataclasses.dataclass(frozen=True)
class Participation:
    """The rounds that one client can contribute to. By default, all of them."""

    max_rounds: int = NO_LIMIT
    separation: int = 0
    """The least number of rounds that a client sits out between two contributions."""
    tree: bool = False
    """Whether the noise is tree-aggregated."""
    replayed: np.ndarray | None = None
    """By round, the bound on `releases` that the cohorts file gives, if there is one."""

    def releases(self, round: int) -> int:
        """Returns how many Gaussian releases of a round's sum cost as much as these rounds."""
        if self.tree:
            bound = squared_sensitivity(round, self.max_rounds, self.separation)
        else:
            bound = min(self.max_rounds, math.ceil(round / (self.separation + 1)))
        return bound if self.replayed is None else min(bound, int(self.replayed[round]))


@dataclasses.dataclass(frozen=True)
class Exposure:
    """How exposed one client is: the assumptions that epsilon is computed from."""

    participation: Participation
    statement: str
    """The assumptions, in plain words."""
    sampling: Literal["poisson", "fixed"] | None = None
    """The kind of draw, if it amplifies privacy."""
    selected: int = 0
    population: int = 0
    sensitivity: int = 1
    """How many clip norms one client can move a round's sum by, given who was selected."""


def _time_dependencies(task: Task) -> dict[str, bool]:
    """The ways in which the time decides who can be selected."""
    return {
        "daily availability": describes(task, "availability", "hours"),
        "retry delays": any(delay for _, delay in task.fleet.retry.ListFields()),
    }


def _amplification_obstacles(task: Task) -> list[str]:
    """What keeps rounds from being independent, secret and uniform draws from the population."""
    fleet = task.fleet
    causes = {
        "tree noise": task.privacy.mechanism == "tree",
        "replayed cohorts": task.training.cohorts,
        "the task's own sampler": task.training.sampler,
        **_time_dependencies(task),
        "minimum separation": fleet.min_separation,
        "the participation limit": fleet.max_participations,
        # One client can tip a round over the threshold, and so bring in everyone else's update.
        # With a threshold of one there is nobody else, and an empty round is noised anyway.
        "abandoned rounds": fleet.min_reports > 1,
    }
    return [cause for cause, present in causes.items() if present]


def _replayed_sensitivity(cohorts: Cohorts, tree: bool) -> np.ndarray:
    """The greatest squared sensitivity of any client, after 0, 1, 2, ... of the file's rounds."""
    clients = cohorts.ids.dictionary_encode().indices.to_numpy()
    rounds = len(cohorts.offsets) - 1
    order = np.argsort(clients, kind="stable")
    clients = clients[order].astype(np.int64)
    round_of = np.repeat(np.arange(rounds), np.diff(cohorts.offsets))[order]
    positions = np.arange(len(clients))
    first_positions = np.maximum.accumulate(np.where(np.diff(clients, prepend=-1), positions, 0))
    if not tree:
        worst = np.zeros(rounds + 1, np.int64)
        np.maximum.at(worst, round_of + 1, positions - first_positions + 1)
        return np.maximum.accumulate(worst)
    # A node adds the square of a client's participations in it, in the round that completes it.
    span = 2 * rounds + 1
    nodes = [
        np.unique(clients * span + (((round_of >> height) + 1) << height), return_counts=True)
        for height in range(rounds.bit_length())
    ]
    events, counts = (np.concatenate(part) for part in zip(*nodes, strict=True))
    order = np.argsort(events, kind="stable")
    (owners, ends), squares = np.divmod(events[order], span), counts[order] ** 2
    totals = np.cumsum(squares)
    totals -= np.maximum.accumulate(np.where(np.diff(owners, prepend=-1), totals - squares, 0))
    worst = np.zeros(span, np.int64)
    np.maximum.at(worst, ends, totals)
    return np.maximum.accumulate(worst[: rounds + 1])


def _sizes_affect_schedule(task: Task, displaces: bool) -> bool:
    """Whether one client's number of examples can change who else reports.

    `displaces` says that the report goal turns clients away.
    """
    fleet, training = task.fleet, task.training
    several_rounds = training.rounds > 1
    depends_on_time = several_rounds and any(_time_dependencies(task).values())
    size_sets_time = describes(task, "examples_per_second", "examples_per_second")
    has_limits = fleet.min_separation or fleet.max_participations
    limits_change_draws = several_rounds and training.clients_per_round and has_limits
    clients_interact = fleet.min_reports > 1 or displaces or depends_on_time or limits_change_draws
    size_decides_report = fleet.min_examples or (
        size_sets_time and (fleet.deadline_seconds or fleet.report_goal)
    )
    return bool(
        training.sampler
        or (size_sets_time and depends_on_time)
        or (clients_interact and size_decides_report)
    )


def _public_schedule(task: Task, displaces: bool) -> str:
    statement = "who reports in which round is taken as public"
    if _sizes_affect_schedule(task, displaces):
        statement += ", and so are the numbers of examples, on which that can depend"
    return statement + "."


def analytics_assumptions(task: Task) -> str:
    """Returns the assumptions behind a private query's epsilon, in plain words."""
    statement = (
        "Epsilon covers result/ alone. Neighbouring data sets differ in one client's data being "
        "replaced, as on a real server, which takes up to twice the noise of adding or removing one"
    )
    # In one round, displacing a client is the same as replacing it, which epsilon covers. Over
    # several rounds, one client can displace many.
    displaces = bool(task.fleet.report_goal) and task.training.rounds > 1
    if _amplification_obstacles(task) or displaces:
        return f"{statement}; {_public_schedule(task, displaces)}"
    return statement + "."


def _unamplified(task: Task, obstacles: list[str], displaces: bool) -> Exposure:
    """Accounts without amplification, for the worst schedule that the limits allow."""
    fleet, tree = task.fleet, task.privacy.mechanism == "tree"
    most, separation = fleet.max_participations or NO_LIMIT, fleet.min_separation
    replayed = (
        _replayed_sensitivity(read_cohorts(task.training), tree) if task.training.cohorts else None
    )
    limits = {
        "only to the rounds that the cohorts file gives it": task.training.cohorts,
        f"to no more rounds than {most}": fleet.max_participations,
        f"to one round in every {separation + 1} at most": separation,
    }
    often = " and ".join(limit for limit, present in limits.items() if present)
    statement = (
        f"No amplification by sampling is claimed, because of {', '.join(obstacles)}. "
        f"A client may contribute {often or 'to every round'}. Neighbouring runs differ in one "
        "client's updates being zero; " + _public_schedule(task, displaces)
    )
    return Exposure(Participation(most, separation, tree, replayed), statement)


def exposure(task: Task, population: int) -> Exposure:
    """The best sound account of the task's sampler and fleet, for that many training clients.

    Dropouts, the deadline and `min_examples` only take a client's own update away, whoever else
    was drawn, so they leave amplification as it is.
    """
    mean, most = selection_sizes(task, population)
    displaces = 0 < task.fleet.report_goal < most
    if obstacles := _amplification_obstacles(task):
        return _unamplified(task, obstacles, displaces)
    name, selected = sampler_name(task), int(mean)
    sampling: Literal["poisson", "fixed"] | None
    if selected == population:
        sampling = None
        statement = (
            f"All {population} clients are in every round, so there is no amplification. "
            "Neighbouring data sets differ by adding or removing one client."
        )
    elif name == "poisson":
        sampling = "poisson"
        statement = (
            f"Amplified by Poisson sampling of {selected} in {population} clients; the draw must "
            "stay secret. Neighbouring data sets differ by adding or removing one client."
        )
    else:
        sampling = "fixed"
        statement = (
            f"Fixed-size sampling of {selected} of {population} clients without replacement; the "
            "draw must stay secret. Neighbouring data sets differ in one client having its "
            "examples or none. Amplification is bounded as for replacing one client, at twice the "
            "clip norm; the bound without amplification is used where it is lower."
        )
    if displaces:
        statement += (
            " Under the report goal one client can displace another, so the sensitivity is twice "
            "the clip norm throughout."
        )
    sensitivity = 2 if displaces else 1
    return Exposure(Participation(), statement, sampling, selected, population, sensitivity)
