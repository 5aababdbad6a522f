"""Checks a task's plans, and the data against them, before any client runs."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.errors import InputError, suggest
from fedbeam.core.plans import outline
from fedbeam.core.plans.client.records import PlanStore
from fedbeam.core.plans.graph.graph_defs import Graph
from fedbeam.core.plans.outline import Feature
from fedbeam.core.plans.server import server_state
from fedbeam.core.stores.column_values import is_text, leaf_type
from fedbeam.core.stores.store import Store
from fedbeam.core.task import plan_files
from fedbeam.protos.plan_pb2 import Plan
from fedbeam.protos.task_pb2 import Task


class LoadedPlan(NamedTuple):
    plan: Plan
    initial_state: Tensors


class TaskPlans(NamedTuple):
    training: LoadedPlan
    evaluation: LoadedPlan | None


def load_plans(task: Task) -> TaskPlans:
    """Loads the task's plan and its evaluation plan, and checks them against their checkpoints."""
    plan = _load_runnable_plan(task.plan.file)
    initial = server_state.initial_state(task.plan, plan)
    if not task.evaluation.HasField("plan"):
        return TaskPlans(LoadedPlan(plan, initial), None)
    source = task.evaluation.plan
    evaluation_plan = _load_runnable_plan(source.file)
    evaluation_state = server_state.initial_state(source, evaluation_plan, initial)
    reads, trained = outline.state_specs(evaluation_plan), outline.state_specs(plan) or initial
    weights = [
        name
        for name in reads
        if evaluation_state[name].ndim and evaluation_state[name].dtype.kind == "f"
    ]
    if weights and trained.keys().isdisjoint(weights):
        raise InputError(
            f"{source.file} would score the same weights after every round: it reads "
            f"{weights[0]!r}, and no weights that {task.plan.file} trains"
        )
    return TaskPlans(LoadedPlan(plan, initial), LoadedPlan(evaluation_plan, evaluation_state))


def _load_runnable_plan(path: str) -> Plan:
    """Loads a plan that a round can run: one with a server phase, and not for eligibility."""
    plan = plan_files.load_plan(path)
    phase = plan.phase[0]
    if phase.client_phase.HasField("federated_compute_eligibility"):
        raise InputError(f"{path} is an eligibility plan: give it as plan.eligibility.file")
    if not (phase.HasField("server_phase") or phase.HasField("server_phase_v2")):
        raise InputError(f"{path} has no server phase; `fedbeam run-client` runs a client alone")
    return plan


def selectors(task: Task) -> list[bytes]:
    """The serialized ExampleSelectors that the task's plans read."""
    found = []
    for source in (task.plan, task.evaluation.plan):
        for path, graph in (source.file, source.graph), (source.eligibility.file, "auto"):
            if path:
                with plan_files.naming(path):
                    found += plan_selectors(plan_files.load_plan(path), graph)
    return list(dict.fromkeys(found))


def plan_selectors(plan: Plan, graph: str = "auto") -> list[bytes]:
    queries = plan.phase[0].client_phase.example_query_spec.example_queries
    of_queries = [query.example_selector.SerializeToString(deterministic=True) for query in queries]
    return of_queries or outline.selectors(outline.client_graph(plan, graph))


def check_features(task: Task, schema: pa.Schema) -> None:
    """Checks the plan's features against the data's columns, before the data is sharded.

    This covers a task with one collection. `checked_store` checks named collections later.
    """
    plan = plan_files.load_plan(task.plan.file)
    with plan_files.naming(task.plan.file):
        graph = outline.client_graph(plan, task.plan.graph)
        if len(outline.selectors(graph)) == 1 and task.data.files and not task.data.collections:
            _require_features(
                [f for f in outline.features(graph) if f.selector is not None], schema
            )


def checked_store(graph: Graph, store: Store) -> PlanStore:
    """Checks that a store has what a client graph reads, and returns it as the graph reads it."""
    features = outline.features(graph)
    for selector in outline.selectors(graph):
        collection = store.select(selector)
        if collection.counts.any():
            parsed = [feature for feature in features if feature.selector == selector]
            _require_features(parsed, collection.schema, ints_as_floats=not collection.has_records)
    return PlanStore(store.path, features)


def _require_features(
    features: list[Feature], schema: pa.Schema, ints_as_floats: bool = True
) -> None:
    """Raises InputError for data on which every client would fail to parse its features."""
    missing = [each for each in features if each.required and each.name not in schema.names]
    if missing:
        names = ", ".join(f"{each.name!r} ({each.spec})" for each in missing[:10])
        hint = suggest(missing[0].name, schema.names)
        raise InputError(f"the plan parses {names}, which no example in the data has; {hint}")
    for feature in features:
        if feature.name in schema.names:
            column = leaf_type(schema.field(feature.name).type)
            if not _can_parse_as(column, feature.spec.dtype, ints_as_floats):
                raise InputError(
                    f"the plan parses {feature.name!r} as {feature.spec}, "
                    f"but the data has it as {column}"
                )


def _can_parse_as(column: pa.DataType, dtype: np.dtype, ints_as_floats: bool) -> bool:
    types = pa.types
    if types.is_floating(column):
        return dtype.kind == "f"
    if types.is_integer(column):
        return dtype.kind == "i" or (ints_as_floats and dtype.kind == "f")
    return dtype.hasobject or not is_text(column)
