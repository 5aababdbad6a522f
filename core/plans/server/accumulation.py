"""What a ServerPhase's graph proves about how it accumulates. Where it proves nothing, the
server takes the slower way, which is right for any graph."""

from fedbeam.core.plans import outline
from fedbeam.core.plans.graph.graph_defs import Graph
from fedbeam.core.plans.lowered import inlining
from fedbeam.core.plans.lowered.inlining import NotLoweredError, Op
from fedbeam.protos.plan_pb2 import CheckpointOp, ServerPhase

_FILLERS = ("RestoreV2", "Const", "Fill")
_READING = ("VarHandleOp", "AssignVariableOp", "NoOp", *_FILLERS, *inlining.PLACEHOLDERS)
_ADDING = ("VarHandleOp", "ReadVariableOp", "AddV2", "Add", "NoOp")


def only_adds(graph: Graph, phase: ServerPhase) -> bool:
    """Whether reading an upload only adds it to accumulators, so that a sum can stand for many."""
    try:
        reading = inlining.of_graph(graph, outline.restore_ops(phase.read_update)).ops
        adding = inlining.of_graph(graph, [phase.aggregate_into_accumulators_op]).ops
    except NotLoweredError:
        return False
    stores = [op for op in reading if op.type == "AssignVariableOp"]
    buffers = {_variable(op) for op in stores if op.inputs[1].op.type == "RestoreV2"}
    return (
        all(op.type in _READING for op in reading)
        and all(_variable(op) in buffers and op.inputs[1].op.type in _FILLERS for op in stores)
        and all(_is_addition(op, buffers) for op in adding if op.type not in _ADDING)
    )


def _variable(op: Op) -> str:
    return op.inputs[0].op.node.name


def _is_addition(op: Op, buffers: set[str]) -> bool:
    """Whether the op is `accumulator += buffer`."""
    if op.type == "AssignAddVariableOp":
        terms, own = [op.inputs[1].op], []
    elif op.type == "AssignVariableOp" and op.inputs[1].op.type in ("Add", "AddV2"):
        terms, own = [each.op for each in op.inputs[1].op.inputs], [_variable(op)]
    else:
        return False
    if any(term.type != "ReadVariableOp" for term in terms) or _variable(op) in buffers:
        return False
    return [name for name in map(_variable, terms) if name not in buffers] == own


def merged_saver(graph: Graph, phase: ServerPhase) -> tuple[CheckpointOp, dict[str, str]] | None:
    """The op that saves the result of a merge, and each entry's name in an intermediate update.

    It need not be `write_intermediate_update`. Android's sample plans merge into other variables
    than that op saves, so it would give the last input alone. `write_accumulators` saves those,
    under names that differ in their first part.
    """
    wanted = outline.restored_by(graph, phase.read_intermediate_update)
    by_ending = {_ending(name): name for name in wanted}
    for op in phase.write_intermediate_update, phase.write_accumulators:
        saved = outline.saved(graph, op.saver_def.filename_tensor_name, outline.save_ops(op))
        names = {
            name: name if name in wanted else by_ending.get(_ending(name), "") for name in saved
        }
        fits = len(saved) == len(wanted) and {names[n]: spec for n, spec in saved.items()} == wanted
        if fits and _saves_only(graph, op, phase.intermediate_aggregate_into_accumulators_op):
            return op, names
    return None


def _ending(name: str) -> str:
    return name.partition("/")[2]


def _saves_only(graph: Graph, op: CheckpointOp, writer: str) -> bool:
    """Whether all that `op` saves is variables that `writer` assigns to."""
    try:
        saving = inlining.of_graph(graph, outline.save_ops(op)).ops
        writing = inlining.of_graph(graph, [writer]).ops
    except NotLoweredError:
        return False
    written = {_variable(each) for each in writing if each.type.startswith("Assign")}
    saved = [value.op for each in saving if each.type in outline.SAVES for value in each.inputs[3:]]
    return all(each.type == "ReadVariableOp" and _variable(each) in written for each in saved)
