"""The server of a query plan that has a ServerPhase, whose graph restores each upload."""

from fedbeam.core.analytics.plan_clients import QueryClients
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.plans.server.server_v1 import ServerV1
from fedbeam.protos.plan_pb2 import Plan
from fedbeam.protos.task_pb2 import Task


class QueryServerV1(ServerV1):
    """Raises InputError unless the clients upload all that the server reads."""

    def __init__(self, task: Task, plan: Plan, clients: QueryClients) -> None:
        super().__init__(plan, task.options, task.plan.allow_ops)
        self.runs_empty_rounds = False
        for name, spec in self.upload_specs.items():
            clients.require_upload(name, spec.dtype)

    def broadcast(self, state: Tensors, seed: int) -> Tensors:
        """A query's clients download nothing."""
        return {}
