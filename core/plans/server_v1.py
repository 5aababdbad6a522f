"""ServerPhase: a graph that accumulates, merges and applies the uploads itself."""

import dataclasses
from collections.abc import Collection, Iterable

from fedbeam.core.aggregation.dense import Term
from fedbeam.core.errors import InputError
from fedbeam.core.plans import graphs, hosting, inlining, outline, server, tensors
from fedbeam.core.plans.inlining import Op
from fedbeam.core.plans.server import Sums, Upload
from fedbeam.core.plans.sessions import Session, Sessions
from fedbeam.core.plans.side_channels import SideChannels
from fedbeam.core.randomness import subseed
from fedbeam.core.rounds.computation import Conclusion, Tensors
from fedbeam.protos.dataset_options_pb2 import Options
from fedbeam.protos.plan_pb2 import CheckpointOp, Plan


@dataclasses.dataclass(frozen=True)
class Partial:
    intermediate: Tensors
    """What `write_intermediate_update` saved."""
    secure_sums: Tensors
    seed: int


class ServerV1:
    def __init__(self, plan: Plan, options: Options, allowed: Collection[str] = ()) -> None:
        self._phase = phase = plan.phase[0].server_phase
        self._savepoint = plan.server_savepoint
        if phase.HasField("read_update") and not phase.HasField("write_intermediate_update"):
            raise InputError("the plan's ServerPhase has no write_intermediate_update")
        self._metrics = {m.stat_name: m.variable_name for m in (*plan.metrics, *phase.metrics)}
        reads = [phase.read_update, phase.read_intermediate_update, phase.read_aggregated_update]
        writes = [phase.write_client_init, phase.write_intermediate_update]
        names = [
            *(name for op in (self._savepoint, *reads) for name in outline.restore_ops(op)),
            *(name for op in (self._savepoint, *writes) for name in outline.save_ops(op)),
            *(c.restore_name for op in reads for c in op.side_channel_tensors.values()),
            *(op.session_token_tensor_name for op in (self._savepoint, *writes)),
            phase.phase_init_op,
            phase.aggregate_into_accumulators_op,
            phase.intermediate_aggregate_into_accumulators_op,
            phase.apply_aggregrated_updates_op,
            *self._metrics.values(),
        ]
        paths = [op.saver_def.filename_tensor_name for op in (self._savepoint, *reads, *writes)]
        graph = graphs.parse(plan.server_graph_bytes.value, "server graph")
        self._sessions = Sessions(graph, names, paths, options, allowed)
        self._secure = SideChannels(phase.read_aggregated_update)
        self._beside = SideChannels(phase.read_update)
        self.upload_specs = outline.restored_by(graph, phase.read_update)
        self.upload_specs |= self._secure.specs | self._beside.specs
        self.is_random = hosting.is_random(self._sessions.graph)
        self.terms = [Term(name) for name in self.upload_specs] if self._only_adds() else None

    def _only_adds(self) -> bool:
        """Whether the graph proves that reading an upload only adds it to accumulators."""
        graph, read = self._sessions.graph, self._phase.read_update
        if self._secure.specs or self._beside.specs:
            return False
        try:
            reading = inlining.of_graph(graph, outline.restore_ops(read)).ops
            adding = inlining.of_graph(graph, [self._phase.aggregate_into_accumulators_op]).ops
        except inlining.NotLoweredError:
            return False
        stores = [op for op in reading if op.type == "AssignVariableOp"]
        buffers = {_variable(op) for op in stores if op.inputs[1].op.type == "RestoreV2"}
        fillers = ("Const", "Fill")
        if any(
            _variable(op) not in buffers or op.inputs[1].op.type not in ("RestoreV2", *fillers)
            for op in stores
        ) or not {op.type for op in reading} <= {*_READING, *fillers}:
            return False
        return all(_is_addition(op, buffers) for op in adding if op.type not in _ADDING)

    def broadcast(self, state: Tensors, seed: int) -> Tensors:
        with server.step("broadcast"), self._sessions.fresh(subseed(seed, "broadcast")) as session:
            _restore(session, self._savepoint, state)
            return _save(session, self._phase.write_client_init, seed)

    def collect(
        self, download: Tensors, sums: Sums | None, uploads: Iterable[Upload], seed: int, block: int
    ) -> tuple[Partial, dict[int, str]]:
        phase, seed = self._phase, subseed(seed, "aggregate", block)
        rejected: dict[int, str] = {}
        secure_sums: Tensors = {}
        with server.step("aggregate"), self._sessions.fresh(seed) as session:
            session.run([phase.phase_init_op])
            if sums:
                _restore(session, phase.read_update, {t.value: v for t, v in sums.terms.items()})
                session.run([phase.aggregate_into_accumulators_op])
            for upload in uploads:
                sent = upload.tensors
                problem = tensors.misfit(self.upload_specs, sent) or self._secure.out_of_range(sent)
                if problem:
                    rejected[upload.position] = f"the upload {problem}"
                    continue
                _restore(session, phase.read_update, sent, self._beside.feeds(sent))
                session.run([phase.aggregate_into_accumulators_op])
                secure_sums = self._secure.add(secure_sums, sent)
            intermediate = _save(session, phase.write_intermediate_update, seed)
        return Partial(intermediate, secure_sums, seed), rejected

    def merge(self, left: Partial, right: Partial) -> Partial:
        seed = subseed(left.seed, right.seed)
        with server.step("merge"), self._sessions.fresh(seed) as session:
            self._take_in(session, [left.intermediate, right.intermediate])
            intermediate = _save(session, self._phase.write_intermediate_update, seed)
        return Partial(intermediate, self._secure.add(left.secure_sums, right.secure_sums), seed)

    def conclude(self, state: Tensors, total: Partial | None, seed: int) -> Conclusion:
        phase = self._phase
        total = total or self.collect({}, None, (), seed, 0)[0]
        if self._secure.specs:
            total = self.merge(total, self._unmasked(total))
        with server.step("update"), self._sessions.fresh(subseed(seed, "update")) as session:
            _restore(session, self._savepoint, state)
            self._take_in(session, [total.intermediate])
            session.run([phase.apply_aggregrated_updates_op])
            state = _save(session, self._savepoint, seed)
            values = session.run(fetches=list(self._metrics.values()))
        metrics = server.metric_columns(dict(zip(self._metrics, values, strict=True)))
        return Conclusion(state, metrics, total.intermediate)

    def _unmasked(self, total: Partial) -> Partial:
        """The partial of an aggregator that has received the secure sums and nothing else."""
        phase, seed = self._phase, subseed(total.seed, "secure sums")
        with server.step("read the secure sums"), self._sessions.fresh(seed) as session:
            session.run([phase.phase_init_op])
            feeds = self._secure.feeds(self._secure.add(total.secure_sums, {}))
            _restore(session, phase.read_aggregated_update, {}, feeds)
            return Partial(_save(session, phase.write_intermediate_update, seed), {}, seed)

    def _take_in(self, session: Session, intermediates: list[Tensors]) -> None:
        session.run([self._phase.phase_init_op])
        for intermediate in intermediates:
            _restore(session, self._phase.read_intermediate_update, intermediate)
            session.run([self._phase.intermediate_aggregate_into_accumulators_op])


_READING = ("VarHandleOp", "AssignVariableOp", "RestoreV2", "NoOp", *inlining.PLACEHOLDERS)
_ADDING = ("VarHandleOp", "ReadVariableOp", "AddV2", "Add", "NoOp")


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


def _restore(
    session: Session, op: CheckpointOp, file: Tensors, side: Tensors | None = None
) -> None:
    session.host.files = {b"server": file}
    feeds = {op.saver_def.filename_tensor_name: b"server", **(side or {})}
    for name in outline.restore_ops(op):
        session.run([name], feeds)


def _save(session: Session, op: CheckpointOp, seed: int) -> Tensors:
    session.host.files = {b"server": None}
    token = seed.to_bytes(16, "little").hex().encode()
    feeds = {op.saver_def.filename_tensor_name: b"server", op.session_token_tensor_name: token}
    for name in outline.save_ops(op):
        session.run([name], feeds)
    return session.host.files[b"server"] or {}
