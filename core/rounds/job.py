"""What a worker is sent: enough to rebuild the simulation, and no data."""

import bisect
import dataclasses
import functools
import importlib
import threading
from types import ModuleType
from typing import Any

import numpy as np

from fedbeam.core import files, randomness, user_code
from fedbeam.core.contracts import trial_cache
from fedbeam.core.contracts.computation import RunContext
from fedbeam.core.contracts.names import ENCODER_FILE
from fedbeam.core.contracts.population import Population
from fedbeam.core.errors import InputError
from fedbeam.core.privacy.ledger import Ledger, build_ledger
from fedbeam.core.programs import runtime
from fedbeam.core.rounds.simulation import Simulation
from fedbeam.core.sampling.scheduling import build_scheduler, cohort_size
from fedbeam.core.stores.store import Store
from fedbeam.protos.task_pb2 import Task

_built: dict[str, Simulation] = {}
_building = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Job:
    task: Task
    folder: str
    launch: str
    """A random token. Only the launch that run.json names may commit."""
    store: str
    test_store: str = ""
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)
    code: user_code.Bundle = dataclasses.field(default_factory=user_code.Bundle)
    sweep: str = ""
    """A random token that the trials of one sweep have in common."""

    def simulation(self) -> Simulation:
        """Built once in each process, and kept until `release`."""
        with _building:
            if self.launch not in _built:
                _built[self.launch] = self._build()
            return _built[self.launch]

    def release(self) -> None:
        _built.pop(self.launch, None)

    def _build(self) -> Simulation:
        task = self.task
        self.code.install()
        population = Store(self.store)
        clients, held_out = split_clients(task, population)
        tests = population if task.HasField("evaluation") else None
        # An evaluation plan with no clients of its own scores those who train.
        scored = clients if tests and not len(held_out) else held_out
        if self.test_store:
            tests = Store(self.test_store)
            scored = np.arange(len(tests.ids))
        module = computation_module(task)
        ledger = build_ledger(task, clients, _plans_own_noise(task))
        # A vocabulary can take megabytes, which Beam would compress anew for each step.
        path = files.join(self.folder, ENCODER_FILE)
        encoder = files.read(path).decode() if task.HasField("model") else ""
        data = (self.sweep, self.store, self.test_store, encoder)
        computation = module.build(
            RunContext(
                task=task,
                population=population,
                evaluation_population=tests,
                folder=self.folder,
                cohort_size=cohort_size(task, clients),
                noise_multiplier=ledger.noise_multiplier if ledger else 0.0,
                encoder=encoder,
                held_out=held_out,
                notes=self.notes,
                trial_cache=trial_cache.cache_for(data) if self.sweep else trial_cache.TrialCache(),
            )
        )
        private = ledger is not None or "privacy" in computation.notes
        scheduler = build_scheduler(task, population, clients, computation.workload, private)
        return Simulation(
            task, population, computation, scheduler, ledger, scored, _last_round(task, ledger)
        )


def kind_of(task: Task) -> str:
    """The folder of core/ that runs the task: training, plans or analytics."""
    if task.HasField("model"):
        return "training"
    if task.HasField("analytics"):
        return "analytics"
    return _kind_of_plan(task.plan.file, files.stat(task.plan.file))


@functools.lru_cache(maxsize=8)
def _kind_of_plan(path: str, version: files.FileInfo | None) -> str:
    from fedbeam.core.task.plan_files import is_query_plan

    return "analytics" if is_query_plan(path) else "plans"


def computation_module(task: Task) -> ModuleType:
    """Imported on demand, so that analytics never loads TensorFlow."""
    if kind_of(task) != "analytics":
        runtime.load_tensorflow(task.options)
    name = {"training": "keras", "plans": "plan", "analytics": "query"}[kind_of(task)]
    return importlib.import_module(f"fedbeam.core.{kind_of(task)}.{name}_computation")


def _plans_own_noise(task: Task) -> float | None:
    if kind_of(task) != "plans":
        return None
    from fedbeam.core.plans.validation import noise_multiplier

    return noise_multiplier(task)


def split_clients(task: Task, population: Population) -> tuple[np.ndarray, np.ndarray]:
    """The clients who may train, and those who are held out for evaluation."""
    count, share = len(population.ids), task.evaluation.held_out_clients
    if not share:
        return np.arange(count), np.arange(0)
    held = max(1, round(share * count))
    if held >= count:
        raise InputError(
            f"evaluation.held_out_clients: {share} of {count} clients leaves none to train"
        )
    bits, chosen = (
        randomness.client_bits(population.keys, task.seed, "held out"),
        np.zeros(count, bool),
    )
    chosen[np.argpartition(bits, held)[:held]] = True
    return np.flatnonzero(~chosen), np.flatnonzero(chosen)


def _last_round(task: Task, ledger: Ledger | None) -> int:
    rounds = task.training.rounds
    if ledger is None or not task.privacy.HasField("max_epsilon"):
        return rounds
    budget = task.privacy.max_epsilon
    if affordable := bisect.bisect_right(range(1, rounds + 1), budget, key=ledger.epsilon):
        return affordable
    raise InputError(
        f"privacy.max_epsilon is {budget:g}, but the first round alone spends "
        f"{ledger.epsilon(1):.3g}"
    )
