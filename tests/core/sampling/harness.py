"""Runs a scheduler's rounds with no training: everyone who arrives succeeds, unless told not to."""

import dataclasses
import types

import numpy as np
import pyarrow as pa

from fedbeam.core.contracts.computation import Workload
from fedbeam.core.contracts.outcomes import Outcomes
from fedbeam.core.sampling.scheduling import build_scheduler
from fedbeam.core.stores import ids as client_ids
from fedbeam.core.task.checks.sampling_keys import check_sampling
from fedbeam.core.task.reading import load_task
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult

# Eight megabits down and four up.
WORKLOAD = Workload(1_000_000, 500_000, examples=lambda counts: counts)


def population(counts, ids=None):
    """`counts` is each client's number of examples, or a number of clients that hold ten."""
    counts = np.full(counts, 10) if isinstance(counts, int) else np.array(counts)
    ids = pa.array(ids or [str(number) for number in range(len(counts))])
    return types.SimpleNamespace(ids=ids, keys=client_ids.keys(ids), counts=counts)


def scheduler(counts, clients=None, ids=None, **sections):
    people = population(counts, ids)
    clients = np.arange(len(people.counts)) if clients is None else np.array(clients)
    task = load_task({"seed": 0, **sections})
    check_sampling(task)
    return build_scheduler(task, people, clients, WORKLOAD)


@dataclasses.dataclass
class Played:
    participants: list
    selected: list
    outcomes: Outcomes
    row: dict
    clients: dict
    """Each column of `clients/`, as a mapping from the client."""
    abandoned: bool
    state: dict


def play(scheduler, rounds, failing=(), state=None, first=1):
    state = state or scheduler.initial_state()
    played = []
    for round in range(first, first + rounds):
        for value in state.values():
            value.flags.writeable = False
        cohort = scheduler.select(state, round)
        ran = Outcomes.success(cohort.participants[::-1])
        ran.fail(np.isin(ran.clients, failing), FLRunnerResult.TENSORFLOW_ERROR, "not finite")
        outcomes = Outcomes.concatenate([cohort.absent, ran])
        closing = scheduler.close(state, cohort, outcomes)
        state = closing.state
        order = outcomes.clients.tolist()
        columns = {
            name: dict(zip(order, values.tolist(), strict=True))
            for name, values in closing.client_columns.items()
        }
        facts = outcomes, closing.round_columns, columns, closing.abandoned, state
        played.append(Played(cohort.participants.tolist(), sorted(order), *facts))
    return played


def cohorts(played):
    return [round.participants for round in played]
