"""The noise that a plan's server adds, as far as its graph and its state show it."""

from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.plans.graph import graph_defs, seeding
from fedbeam.core.plans.graph.graph_defs import Graph
from fedbeam.protos.graph_pb2 import NodeDef
from fedbeam.protos.plan_pb2 import Plan

_GAUSSIAN = ("RandomStandardNormal", "StatelessRandomNormal", "StatelessRandomNormalV2")


class ServerNoise:
    """The nodes at which the server's update draws from a normal distribution, or one like it."""

    def __init__(self, plan: Plan) -> None:
        phase = plan.phase[0]
        if phase.HasField("server_phase_v2"):
            graph = graph_defs.parse(plan.server_graph_result_bytes.value, "result graph")
            roots = list(phase.server_phase_v2.tensorflow_spec_result.target_node_names)
        else:
            graph = graph_defs.parse(plan.server_graph_bytes.value, "server graph")
            roots = [phase.server_phase.apply_aggregrated_updates_op]
        self._graph = graph.pruned(roots)
        self.nodes = [(scope, node) for scope, node in self._graph if "Normal" in node.op]

    def privacy_flaw(self) -> str:
        """Why the Gaussian mechanism's epsilon does not hold for this noise; empty if it does."""
        for scope, node in self.nodes:
            if "Truncated" in node.op:
                return f"its noise is truncated ({node.op}), and so is not Gaussian"
            if node.op not in _GAUSSIAN or not _is_unseeded(self._graph, scope, node):
                return (
                    f"it seeds its own noise ({node.op}), which therefore repeats, or can be "
                    "recomputed from the plan and its checkpoint"
                )
        return ""


def _is_unseeded(graph: Graph, scope: str, noise: NodeDef) -> bool:
    """Whether the op is unseeded or, if it is stateless, takes its seed from an unseeded one."""
    pending, seen = [(scope, noise)], set()
    while pending:
        scope, node = pending.pop()
        if node.op in seeding.STATELESS_OPS:
            if seeding.stream(scope, node).key is None:
                return True
        elif (scope, node.name) not in seen and not graph.named_functions(node):
            seen.add((scope, node.name))
            inputs = graph_defs.data_inputs(node)
            if node is noise:
                inputs = inputs[1:]  # The first input is the shape, which seeds nothing.
            sources = (graph.source(scope, reference) for reference in inputs)
            pending += [(each.scope, each.node) for each in sources if each.node]
    return False


def multiplier(state: Tensors) -> float | None:
    """The noise multiplier that a server's state shows; None if it shows none.

    It is read from TensorFlow Privacy's GaussianSumQuery states, each of which has `l2_norm_clip`
    and `stddev`. A `stddev` with no clip norm is noise of another kind, and gives None.

    Several queries on one cohort, such as an adaptive clip's count beside the update, act as one
    whose multiplier is (sum of z^-2)^-1/2 (McMahan et al., 2018).
    """
    multipliers = []
    for name, stddev in state.items():
        if name.endswith("/stddev"):
            clip = state.get(name.removesuffix("stddev") + "l2_norm_clip")
            if clip is None or clip.size != 1 or stddev.size != 1 or not clip.item() > 0:
                return None
            multipliers.append(abs(stddev.item()) / clip.item())
    if not multipliers:
        return None
    return sum(z**-2 for z in multipliers) ** -0.5 if all(multipliers) else 0.0
