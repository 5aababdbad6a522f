"""Builds what a round runs from a task's plan and, if it has one, its evaluation plan."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from fedbeam.core import files, randomness
from fedbeam.core.contracts import tensors
from fedbeam.core.contracts.computation import Computation, RunContext, Tensors, Workload
from fedbeam.core.contracts.names import SERVER_FILE
from fedbeam.core.contracts.population import Population
from fedbeam.core.errors import InputError, RunError
from fedbeam.core.plans import checkpoints, outline, validation
from fedbeam.core.plans.client.eligibility import Gate
from fedbeam.core.plans.client.routing import ClientError
from fedbeam.core.plans.client.whole_graph import Client
from fedbeam.core.plans.lowered.inlining import NotLoweredError
from fedbeam.core.plans.lowered.lowering import Lowered
from fedbeam.core.plans.plan_phase import PlanPhase
from fedbeam.core.plans.server import server_state
from fedbeam.core.plans.server.protocol import Server
from fedbeam.core.plans.server.server_v1 import ServerV1
from fedbeam.core.plans.server.server_v2 import ServerV2
from fedbeam.core.stores.store import Store
from fedbeam.core.task import plan_files
from fedbeam.core.task.options import budgets, choice
from fedbeam.protos.dataset_options_pb2 import Options
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from fedbeam.protos.plan_pb2 import Plan
from fedbeam.protos.task_plan_pb2 import PlanSource

_log = logging.getLogger(__name__)

_TRIAL_CLIENTS = 16


def build(context: RunContext) -> Computation:
    task = context.task
    (plan, initial), *scoring = validation.load_plans(task)
    notes: dict[str, Any] = {}
    training, notes["plan"] = _phase(context, "plan", task.plan, plan, initial, context.population)
    evaluation = None
    for plan, own in scoring:
        source, population = task.evaluation.plan, context.evaluation_population
        evaluation, notes["evaluation_plan"] = _phase(
            context, "evaluation_plan", source, plan, own, population or context.population
        )
        evaluation = dataclasses.replace(evaluation, prepare=_borrowing(source, plan, own))
    download = training.broadcast(initial, 0)
    size = sum(value.nbytes for value in download.values())
    return Computation(
        initial_state=lambda: dict(initial),
        training=training,
        evaluation=evaluation,
        # A step takes some six operations for each four-byte weight and each example.
        workload=Workload(size, training.upload_bytes, training.examples, 1.5 * size),
        save=lambda final, folder: checkpoints.write_v1(files.join(folder, SERVER_FILE), final),
        notes=notes,
    )


def _borrowing(source: PlanSource, plan: Plan, own: Tensors) -> Callable[[Tensors], Tensors]:
    names = list(outline.state_specs(plan) or own)
    return lambda trained: server_state.overridden(source, own | trained, names)


def build_server(plan: Plan, initial: Tensors, options: Options, source: PlanSource) -> Server:
    if plan.phase[0].HasField("server_phase_v2"):
        return ServerV2(plan, initial, options, source.allow_ops)
    return ServerV1(plan, options, source.allow_ops)


def _phase(
    context: RunContext,
    role: str,
    source: PlanSource,
    plan: Plan,
    initial: Tensors,
    population: Population,
) -> tuple[PlanPhase, dict[str, str]]:
    """Also returns the notes on the path that it takes."""
    assert isinstance(population, Store)
    options, seed = context.task.options, randomness.subseed(context.task.seed, role)
    with plan_files.naming(source.file):
        try:
            client = Client(plan, options, source.graph, source.allow_ops)
        except ClientError as error:
            status = FLRunnerResult.ErrorStatus.Name(error.status)
            raise InputError(f"every client would fail with {status}: {error}") from error
        try:
            server = build_server(plan, initial, options, source)
            download = server.broadcast(initial, 0)
        except RunError as error:
            raise InputError(f"{error} (with {source.checkpoint or 'no checkpoint'})") from error
        _check_download(client, download)
        store = validation.checked_store(client.graph, population)
    gate = Gate(source, options, store, seed) if source.HasField("eligibility") else None
    phase = PlanPhase(client, server, store, seed, gate, None, None, lambda same: same)
    try:
        with plan_files.naming(source.file):
            phase, runner = _lower(phase, download, context, role, source)
        stages = phase.lowered.pipeline.stages if phase.lowered else ()
        steps = ", ".join(map(str, stages)) or "no batching"
        notes = {"path": "lowered", "reason": f"its input pipeline is known: {steps}", **runner}
    except NotLoweredError as error:
        notes = {"path": "whole graph", "reason": str(error)}
    if role not in context.notes:
        who = f"The {role.replace('_', ' ')}'s {client.format} client"
        _log.info("%s takes the %s path, as %s.", who, notes["path"], notes["reason"])
    return phase, {"graph": client.format, **notes}


def _check_download(client: Client, download: Tensors) -> None:
    dtypes = {name: tensors.Spec(spec.dtype) for name, spec in client.restores.items()}
    if problem := tensors.misfit(dtypes, download):
        raise InputError(f"every client would fail, as the server's download {problem}")


def _lower(
    phase: PlanPhase, download: Tensors, context: RunContext, role: str, source: PlanSource
) -> tuple[PlanPhase, dict[str, str]]:
    options, server = context.task.options, phase.server
    if forbidden := choice.unvectorized(options):
        raise NotLoweredError(forbidden)
    budget = budgets.cache_bytes(options) // (1 + context.task.evaluation.HasField("plan"))
    turns = context.task.training.rounds * context.cohort_size
    specs = tuple((name, tensors.Spec.of(value)) for name, value in download.items())
    lowered = context.trial_cache.get(
        (role, source.file, source.graph, options.SerializeToString(), budget, specs),
        lambda: Lowered(
            phase.client, server.upload_specs, server.terms, download, phase.store, budget, turns
        ),
    )
    clients = np.arange(min(_TRIAL_CLIENTS, len(phase.store)))

    def trial(runner: Any) -> None:
        lowered.trace(runner, download)
        lowered.run(runner, download, clients, phase.client_seeds(clients, 0))

    recorded = context.notes.get(role, {}).get("runner")
    name = choice.choose(lowered.runners, options, recorded, trial)
    notes = {"runner": name}
    if obstacle := lowered.trace(lowered.runners[name], download):
        notes["not_compiled_because"] = obstacle
    return dataclasses.replace(phase, lowered=lowered, runner=lowered.runners[name]), notes
