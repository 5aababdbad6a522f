"""A round of training: the clients' updates, their aggregate, and the server's step."""

import numpy as np

from fedbeam.core.contracts.computation import Conclusion, RunContext, Tensors
from fedbeam.core.programs.batches import Batches, Batching
from fedbeam.core.stages.aggregator import Aggregator, Totals
from fedbeam.core.stages.attacks import attackers
from fedbeam.core.stages.server_optimizers import ServerOptimizer
from fedbeam.core.stores.cache import ExampleCache
from fedbeam.core.task.options import external_state
from fedbeam.core.training import client_state, paths, weights
from fedbeam.core.training.keras_phase import BlockClients, BlockSums, KerasPhase
from fedbeam.core.training.keras_programs import AGGREGATOR, TrainingProgram, within
from fedbeam.core.training.local import LocalTraining
from fedbeam.core.training.probing import ModelFacts
from fedbeam.core.training.stragglers import local_epochs

OPTIMIZER = "optimizer/"
CONTROL = "scaffold/control"


class TrainingPhase(KerasPhase):
    name = "training"
    non_finite = "its update or its loss is not finite"

    def __init__(
        self,
        context: RunContext,
        cache: ExampleCache,
        local: LocalTraining,
        aggregator: Aggregator,
        survey: ModelFacts,
    ) -> None:
        task, population, layout = context.task, context.population, local.layout
        config = task.training
        self._aggregator = aggregator
        self._server = ServerOptimizer(config.server_optimizer)
        self._attackers = attackers(task, population.keys)
        self._controls = Controls(context, layout) if config.algorithm == "scaffold" else None
        self.reading = Batching(config.batch_size, config.epochs, config.max_steps or None)
        vectors = aggregator.stacks + 2 * (self._controls is not None)
        row_bytes = vectors * layout.size * layout.dtype.itemsize
        pads = survey.pads and not local.sparse
        counts, flops = population.counts, 3 * survey.flops
        share = min(max(context.cohort_size, 1) / len(counts), 1)
        demands = paths.CostModel(self.reading, counts, flops, pads, row_bytes, share)
        program = TrainingProgram(local, aggregator)
        super().__init__(context, population, cache, local, program, demands, survey.columns)

    def initial_state(self) -> Tensors:
        layout = self._layout
        return (
            layout.initial_state()
            | _prefixed(OPTIMIZER, self._server.initial_state(layout.trained_size, layout.dtype))
            | _prefixed(AGGREGATOR, self._aggregator.initial_state())
            | (self._controls.initial_state() if self._controls else {})
        )

    def broadcast(self, state: Tensors, round: int) -> Tensors:
        sent = (AGGREGATOR, CONTROL, client_state.PREFIX)
        more = {name: value for name, value in state.items() if name.startswith(sent)}
        return super().broadcast(state, round) | more

    def _for_graph(self, download: Tensors) -> Tensors:
        kept = (CONTROL, client_state.PREFIX)
        return {name: value for name, value in download.items() if not name.startswith(kept)}

    def _read(self, download: Tensors, readers: BlockClients) -> tuple[Batches, Tensors]:
        clients, counts = readers.clients, readers.counts
        epochs = local_epochs(self._task, self._population.keys[clients], readers.block.round)
        reading = Batching(self.reading.batch_size, epochs, self.reading.max_steps)
        own = {"examples": counts.astype(np.float32), "attacker": self._attackers[clients]}
        if self._controls:
            own["correction"] = download[CONTROL] - self._controls.states.read(download, clients)
        shuffle = readers.bits if self._task.training.shuffle else None
        return reading.batches(readers.starts, counts, shuffle), own

    def _more(self, download: Tensors, readers: BlockClients, rows: Tensors) -> BlockSums:
        more = BlockSums({})
        if self._aggregator.stacks:
            more.lists["uploads"] = [rows["flat"]]
        if self._controls:
            states, clients = self._controls.states, readers.clients
            changes = rows["control"] - states.read(download, clients)
            more.sums[CONTROL] = self._controls.change(clients, changes)
            more.lists["written"] = states.write(readers.block, clients, rows["control"])
        return more

    def conclude(self, state: Tensors, total: BlockSums | None, round: int) -> Conclusion:
        totals = self._totals(total) if total else None
        aggregate = self._aggregator.conclude(within(AGGREGATOR, state), totals, round)
        after = state | _prefixed(AGGREGATOR, aggregate.state)
        if "update" in aggregate.aggregate:
            after |= self._step(state, aggregate.aggregate["update"], round)
        if self._controls:
            written = total.lists["written"] if total else []
            after |= self._controls.states.commit(state, written, round)
            if total:
                after[CONTROL] = state[CONTROL] + total.sums[CONTROL]
        return Conclusion(after, self._scores(total) | aggregate.metrics, aggregate.aggregate)

    def _totals(self, total: BlockSums) -> Totals:
        layout, columns = self._layout, total.sums["columns"]
        if self._aggregator.stacks:
            uploads = np.concatenate(total.lists["uploads"])
        elif self._aggregator.linear:
            sums = {name: layout.turned(name, total.sums[name]) for name in layout.uploaded}
            uploads = layout.flatten(sums, layout.uploaded)
        else:
            uploads = total.sums["flat"]
        measured = columns[1 + len(self._metrics) :].tolist()
        names = self._program.measurements
        return Totals(uploads, dict(zip(names, measured, strict=True)), int(columns[0]))

    def _step(self, state: Tensors, update: np.ndarray, round: int) -> Tensors:
        layout, names = self._layout, weights.state_names(state)
        old = {key: state[name] for key, name in names.items()}
        flat, slots = self._server.apply(
            layout.flatten(old, layout.trained),
            update[: layout.trained_size],
            within(OPTIMIZER, state),
            round,
        )
        new = layout.split(flat, layout.trained)
        for key, change in layout.split(update[layout.trained_size :], layout.statistics).items():
            moved = old[key] + change
            new[key] = np.maximum(moved, 0) if key in layout.variances else moved
        model = {names[key]: np.asarray(value, old[key].dtype) for key, value in new.items()}
        return model | _prefixed(OPTIMIZER, slots)


class Controls:
    """SCAFFOLD's control variates: one for each client, and their mean on the server.

    The mean is weighted as the updates are, so that both aim at the same objective.
    """

    def __init__(self, context: RunContext, layout: weights.Layout) -> None:
        task, counts = context.task, context.population.counts
        external_state.report(task.options, "SCAFFOLD keeps a control variate for each client")
        self.states = client_state.ClientStates(context.folder, layout.trained_size, layout.dtype)
        self._zero = np.zeros(layout.trained_size, layout.dtype)
        sizes = counts > 0 if task.training.weighting == "uniform" else counts
        total = np.delete(sizes, context.held_out).sum()
        self._shares = (sizes / max(total, 1)).astype(layout.dtype)

    def initial_state(self) -> Tensors:
        return {CONTROL: self._zero} | self.states.initial_state()

    def change(self, clients: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """How the mean moves when these clients' variates do. No BLAS: its threads vary the sum."""
        return np.einsum("c,cw->w", self._shares[clients], changes)


def _prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: value for name, value in tensors.items()}
