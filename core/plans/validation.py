"""What a run asks of its plans and its data before any client runs."""

import logging

import numpy as np
import pyarrow as pa

from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.contracts.resolved_task import ResolvedTask
from fedbeam.core.errors import InputError, suggest
from fedbeam.core.plans import outline
from fedbeam.core.plans.client.records import PlanStore
from fedbeam.core.plans.graph.graph_defs import Graph
from fedbeam.core.plans.outline import Feature
from fedbeam.core.plans.server import server_noise, server_state
from fedbeam.core.stores.column_values import is_text, leaf_type
from fedbeam.core.stores.store import Store
from fedbeam.core.task import plan_files
from fedbeam.core.task.checks import privacy_keys
from fedbeam.protos.plan_pb2 import Plan
from fedbeam.protos.task_pb2 import Task

_log = logging.getLogger(__name__)


def load_plans(task: Task) -> list[tuple[Plan, Tensors]]:
    """The plan and then any evaluation plan, each with its initial state."""
    plan = _load_whole_plan(task.plan.file)
    initial = server_state.initial_state(task.plan, plan)
    if not task.evaluation.HasField("plan"):
        return [(plan, initial)]
    source = task.evaluation.plan
    scoring = _load_whole_plan(source.file)
    own = server_state.initial_state(source, scoring, initial)
    reads, trained = outline.state_specs(scoring), outline.state_specs(plan) or initial
    weights = [name for name in reads if own[name].ndim and own[name].dtype.kind == "f"]
    if weights and trained.keys().isdisjoint(weights):
        raise InputError(
            f"{source.file} would score the same weights after every round: it reads "
            f"{weights[0]!r}, and no weights that {task.plan.file} trains"
        )
    return [(plan, initial), (scoring, own)]


def _load_whole_plan(path: str) -> Plan:
    plan = plan_files.load_plan(path)
    phase = plan.phase[0]
    if phase.client_phase.HasField("federated_compute_eligibility"):
        raise InputError(f"{path} is an eligibility plan: give it as plan.eligibility.file")
    if not (phase.HasField("server_phase") or phase.HasField("server_phase_v2")):
        raise InputError(f"{path} has no server phase; `fedbeam run-client` runs a client alone")
    return plan


def check_plans(task: Task) -> None:
    """All that can be said of the plans and their checkpoints without the data."""
    plan, _ = load_plans(task)[0]
    with plan_files.naming(task.plan.file):
        flaw = server_noise.ServerNoise(plan).flaw()
    if flaw:
        _log.warning("%s has no epsilon, as %s", task.plan.file, flaw)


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
    asked = [query.example_selector.SerializeToString(deterministic=True) for query in queries]
    return asked or outline.selectors(outline.client_graph(plan, graph))


def check_features(task: Task, schema: pa.Schema) -> None:
    """An early look at the data's one collection. Named ones are checked once they are stored."""
    plan = plan_files.load_plan(task.plan.file)
    with plan_files.naming(task.plan.file):
        graph = outline.client_graph(plan, task.plan.graph)
        if len(outline.selectors(graph)) == 1 and task.data.files and not task.data.collections:
            _require_features(
                [f for f in outline.features(graph) if f.selector is not None], schema
            )


def checked_store(graph: Graph, store: Store) -> PlanStore:
    """The store as this client graph reads it, which must have its collections and features."""
    features = outline.features(graph)
    for selector in outline.selectors(graph):
        collection = store.select(selector)
        if collection.counts.any():
            parsed = [feature for feature in features if feature.selector == selector]
            _require_features(parsed, collection.schema, converts=not collection.has_records)
    return PlanStore(store.path, features)


def _require_features(features: list[Feature], schema: pa.Schema, converts: bool = True) -> None:
    """Refuses data on which every client would fail. `converts`: integers can serve as floats."""
    missing = [each for each in features if each.required and each.name not in schema.names]
    if missing:
        names = ", ".join(f"{each.name!r} ({each.spec})" for each in missing[:10])
        hint = suggest(missing[0].name, schema.names)
        raise InputError(f"the plan parses {names}, which no example in the data has; {hint}")
    for feature in features:
        if feature.name in schema.names:
            column = leaf_type(schema.field(feature.name).type)
            if not _feeds(column, feature.spec.dtype, converts):
                raise InputError(
                    f"the plan parses {feature.name!r} as {feature.spec}, "
                    f"but the data has it as {column}"
                )


def _feeds(column: pa.DataType, dtype: np.dtype, converts: bool) -> bool:
    types = pa.types
    if types.is_floating(column):
        return dtype.kind == "f"
    if types.is_integer(column):
        return dtype.kind == "i" or (converts and dtype.kind == "f")
    return dtype.hasobject or not is_text(column)


def checked_noise_multiplier(task: ResolvedTask) -> float | None:
    """The plan's noise multiplier, if it has one. Refuses the keys that this shows to be wrong."""
    multiplier = noise_multiplier(task.settings)
    if multiplier is None and task.settings.HasField("privacy"):
        raise privacy_keys.plan_adds_no_noise()
    if multiplier:
        privacy_keys.check_private_stopping(task)
    return multiplier


def noise_multiplier(task: Task) -> float | None:
    """The plan's own noise over its clip norm; None without both, or without sound noise."""
    plan = plan_files.load_plan(task.plan.file)
    initial = server_state.initial_state(task.plan, plan)
    drawn = server_noise.ServerNoise(plan)
    if not drawn.nodes or drawn.flaw():
        return None
    return server_noise.multiplier({n: initial[n] for n in outline.state_specs(plan)})
