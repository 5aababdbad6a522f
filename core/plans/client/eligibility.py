"""Eligibility plans: each client decides, from its own examples, whether it may run the task."""

from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from fedbeam.core import randomness
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.contracts.outcomes import Outcomes
from fedbeam.core.errors import InputError
from fedbeam.core.plans import checkpoints, validation
from fedbeam.core.plans.client.routing import ClientError, Contribution, invalid
from fedbeam.core.plans.client.whole_graph import Client
from fedbeam.core.plans.graph import graph_defs, hosting
from fedbeam.core.plans.graph.sessions import Sessions
from fedbeam.core.plans.server import protocol
from fedbeam.core.stores.store import Store
from fedbeam.core.task import plan_files
from fedbeam.protos.dataset_options_pb2 import Options
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult
from fedbeam.protos.plan_pb2 import Plan, TaskEligibilityContext, TaskEligibilityInfo
from fedbeam.protos.task_plan_pb2 import PlanSource


def require_eligible(answer: Contribution, task_name: str) -> None:
    """Raises ClientError unless the answer gives the task a positive weight."""
    (tensor,) = answer.outputs.values()
    if tensor.size != 1 or not tensor.dtype.hasobject:
        raise invalid("an eligibility plan must give one string")
    try:
        info = TaskEligibilityInfo.FromString(tensor.item())
    except DecodeError:
        raise invalid("the eligibility plan's output is not a TaskEligibilityInfo") from None
    weights = {each.task_name: each.weight for each in info.task_weights}
    if not weights.get(task_name, 0) > 0:
        verdict = "gives weight 0 to" if task_name in weights else f"lists {list(weights)}, not"
        raise ClientError(
            FLRunnerResult.NOT_ELIGIBLE, f"the eligibility plan {verdict} {task_name!r}"
        )


class _Ineligibility(NamedTuple):
    status: int
    message: str


class EligibilityCheck:
    """Runs a task's eligibility plan on each client, before the task's own plan. Thread-safe."""

    def __init__(self, source: PlanSource, options: Options, store: Store, seed: int) -> None:
        settings, self._seed = source.eligibility, seed
        self._task_name = settings.task_name
        plan = plan_files.load_plan(settings.file)
        with plan_files.naming(settings.file):
            if not plan.phase[0].client_phase.HasField("federated_compute_eligibility"):
                raise InputError("it is not an eligibility plan: it has another router")
            self._client = Client(plan, options, allowed=source.allow_ops)
            self._store = validation.checked_store(self._client.graph, store)
            self._download: Tensors | None = None
            if settings.checkpoint:
                self._download = checkpoints.read_checkpoint(settings.checkpoint)
            elif plan.phase[0].HasField("server_eligibility_phase"):
                self._download = _run_server_phase(plan, source, options, seed)
            if settings.policies and (settings.checkpoint or self._download is None):
                raise InputError("eligibility.policies has no effect, as no server phase runs")
        self._is_deterministic = not hosting.is_random(self._client.graph)
        self._failures: dict[int, _Ineligibility | None] = {}

    def screen(self, outcomes: Outcomes, round: int) -> None:
        """Fails, in place, each client that is not eligible or whose check fails."""
        keys = self._store.keys[outcomes.clients]
        seeds = randomness.client_bits(keys, self._seed, "eligibility", round) >> np.uint64(1)
        for row, client in enumerate(outcomes.clients.tolist()):
            if failure := self._check_client(client, int(seeds[row])):
                outcomes.fail(row, *failure)

    def _check_client(self, client: int, seed: int) -> _Ineligibility | None:
        """Says why a client may not run the task, or None. Caches answers that cannot change."""
        if client in self._failures:
            return self._failures[client]
        failure = None
        try:
            answer = self._client.run(self._download, self._store.provider(client), seed)
            require_eligible(answer, self._task_name)
        except ClientError as error:
            failure = _Ineligibility(error.status, str(error))
        if self._is_deterministic and (
            not failure or failure.status == FLRunnerResult.NOT_ELIGIBLE
        ):
            self._failures[client] = failure
        return failure


def _run_server_phase(plan: Plan, source: PlanSource, options: Options, seed: int) -> Tensors:
    """Returns the checkpoint that the plan's server writes for a population with this one task."""
    phase, settings = plan.phase[0].server_eligibility_phase, source.eligibility
    policies = [{"name": name} for name in settings.policies]
    context = TaskEligibilityContext(
        tasks=[{"task_name": settings.task_name, "policies": policies}]
    )
    path = phase.task_eligibility.output_filepath_tensor_name
    feeds = {
        phase.task_eligibility.context_proto_input_tensor_name: context.SerializeToString(),
        path: b"download",
    }
    graph = graph_defs.parse(plan.server_graph_bytes.value, "server graph")
    sessions = Sessions(
        graph, [*phase.target_node_names, *feeds], [path], options, source.allow_ops
    )
    with (
        protocol.step("write the eligibility checkpoint"),
        sessions.fresh(randomness.subseed(seed, "eligibility")) as session,
    ):
        session.host.files[b"download"] = None
        session.run(phase.target_node_names, feeds)
        return session.host.files[b"download"] or {}
