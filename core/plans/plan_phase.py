"""One exchange of a plan: its server broadcasts, its clients run, and its server concludes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.contracts.computation import Block, BlockResult, Conclusion, Tensors
from fedbeam.core.contracts.names import CLIENT_COLUMNS, ROUND_COLUMNS
from fedbeam.core.contracts.outcomes import Outcomes
from fedbeam.core.plans.client.eligibility import Gate
from fedbeam.core.plans.client.routing import ClientError
from fedbeam.core.plans.client.whole_graph import Client
from fedbeam.core.plans.lowered.inlining import NotLoweredError
from fedbeam.core.plans.lowered.input_pipeline import InputPipeline
from fedbeam.core.plans.lowered.lowering import Lowered
from fedbeam.core.plans.lowered.plan_program import NON_FINITE, ClientLoop
from fedbeam.core.plans.server.protocol import Server, Upload
from fedbeam.core.programs import blocks
from fedbeam.core.programs.block_runner import BlockRunner
from fedbeam.core.stores.store import Store
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult

_RUN_COLUMNS = {*ROUND_COLUMNS, *CLIENT_COLUMNS, NON_FINITE}


def _column(name: str) -> str:
    """The column of a number that the plan names, which must not replace one of the run's."""
    return f"plan/{name}" if name in _RUN_COLUMNS else name


@dataclasses.dataclass(frozen=True)
class PlanPartial:
    partial: Any
    uploads: int
    non_finite: int


@dataclasses.dataclass(frozen=True)
class PlanPhase:
    client: Client
    server: Server
    store: Store
    seed: int
    gate: Gate | None
    lowered: Lowered | None
    runner: BlockRunner | None
    prepare: Callable[[Tensors], Tensors]
    """From the run's state to this plan's."""

    def broadcast(self, state: Tensors, round: int) -> Tensors:
        return self.server.broadcast(self.prepare(state), self._round_seed(round))

    def _round_seed(self, round: int) -> int:
        return randomness.subseed(self.seed, "server", round)

    @property
    def upload_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.server.upload_specs.values())

    @functools.cached_property
    def _pipeline(self) -> InputPipeline | None:
        try:
            return (self.lowered or ClientLoop(self.client)).pipeline
        except NotLoweredError:
            return None

    def examples(self, counts: np.ndarray) -> np.ndarray:
        """What clients read, on either path. Where the graph does not show it: all, once."""
        pipeline = self._pipeline
        return pipeline.work(counts)[1] if pipeline and pipeline.ends else counts

    def cut(self, clients: np.ndarray) -> Sequence[np.ndarray]:
        """The estimates of seconds need only be rough."""
        if self.lowered:
            steps, _ = self.lowered.pipeline.work(self.lowered.population.counts[clients])
            seconds = (steps + 2) * (3e-5 + 2e-10 * self.lowered.download_bytes)
            sizes = self.lowered.population.sizes[clients]
            sizes = sizes + (self.upload_bytes if self.server.terms is None else 0)
        else:
            seconds, sizes = 1e-2 + 2e-4 * self.store.counts[clients], np.zeros(len(clients))
        overhead = 4e-3 + 2e-9 * self.upload_bytes
        return [clients[positions] for positions in blocks.cut(seconds, sizes, overhead)]

    def client_seeds(self, clients: np.ndarray, round: int) -> np.ndarray:
        bits = randomness.client_bits(self.store.keys[clients], self.seed, "client", round)
        return (bits >> np.uint64(1)).astype(np.int64)

    @functools.cached_property
    def _numbers(self) -> dict[str, str]:
        """The uploads that are single numbers, by their columns."""
        return {
            _column(name): name
            for name, spec in self.server.upload_specs.items()
            if spec.size == 1 and not spec.dtype.hasobject
        }

    def run(self, download: Tensors, block: Block) -> BlockResult:
        clients, seeds = block.clients, self.client_seeds(block.clients, block.round)
        columns = {name: np.zeros(len(clients)) for name in (NON_FINITE, *self._numbers)}
        outcomes = Outcomes.success(clients, metrics=columns)
        if self.gate:
            self.gate.screen(outcomes, block.round)
        waiting, sums = np.flatnonzero(outcomes.succeeded), None
        done, sent = waiting[:0], {}
        if self.lowered and self.runner and len(waiting) and self.lowered.accepts(download):
            ran = self.lowered.run(self.runner, download, clients[waiting], seeds[waiting])
            done, sent, sums = waiting[ran.positions], ran.uploaded, ran.sums
            outcomes.example_count[done] = ran.example_count
            outcomes.example_size_bytes[done] = ran.example_size_bytes
            outcomes.metrics[NON_FINITE][done] = ran.non_finite
            for column, name in self._numbers.items() if len(done) else ():
                outcomes.metrics[column][done] = sent[name].ravel()

        def uploads() -> Iterator[Upload]:
            keys = self.store.keys[clients].tolist()
            for index, row in enumerate(done.tolist() if sums is None else ()):
                yield Upload(row, keys[row], {name: v[index, ...] for name, v in sent.items()})
            for row in np.setdiff1d(waiting, done).tolist():
                if (upload := self._run_whole(download, outcomes, row, seeds[row])) is not None:
                    yield Upload(row, keys[row], upload)

        seed = self._round_seed(block.round)
        partial, rejected = self.server.collect(download, sums, uploads(), seed, block.index)
        for row, why in rejected.items():
            outcomes.fail(row, FLRunnerResult.INVALID_ARGUMENT, f"the server rejected it: {why}")
        counts = int(outcomes.succeeded.sum()), int(np.nansum(outcomes.metrics[NON_FINITE]))
        return BlockResult(PlanPartial(partial, *counts), outcomes)

    def _run_whole(
        self, download: Tensors, outcomes: Outcomes, row: int, seed: int
    ) -> Tensors | None:
        """Fills in the client's outcome, and returns its upload if it has one."""
        try:
            made = self.client.run(download, self.store.provider(outcomes.clients[row]), int(seed))
        except ClientError as error:
            outcomes.fail(row, error.status, str(error))
            return None
        upload = made.upload
        outcomes.example_count[row] = made.example_count
        outcomes.example_size_bytes[row] = made.example_size_bytes
        for column, name in self._numbers.items():
            if name in upload and upload[name].size == 1 and not upload[name].dtype.hasobject:
                outcomes.metrics[column][row] = upload[name].item()
        floats = (value for value in upload.values() if value.dtype.kind == "f")
        outcomes.metrics[NON_FINITE][row] = not all(np.isfinite(value).all() for value in floats)
        return upload

    def merge(self, left: PlanPartial, right: PlanPartial) -> PlanPartial:
        partial = self.server.merge(left.partial, right.partial)
        return PlanPartial(
            partial, left.uploads + right.uploads, left.non_finite + right.non_finite
        )

    def conclude(self, state: Tensors, total: PlanPartial | None, round: int) -> Conclusion:
        """With no uploads the state stays, unless the server adds noise: then it must still."""
        if not (total and total.uploads) and not self.server.is_random:
            return Conclusion(state, {NON_FINITE: 0})
        partial = total.partial if total else None
        conclusion = self.server.conclude(self.prepare(state), partial, self._round_seed(round))
        metrics: dict[str, Any] = {NON_FINITE: total.non_finite if total else 0}
        metrics |= {_column(name): value for name, value in conclusion.metrics.items()}
        for short in ("loss", "accuracy"):  # The names that reports and early stopping look for.
            names = [name for name in conclusion.metrics if name.endswith(f"/{short}")]
            if len(names) == 1:
                metrics.setdefault(short, metrics[names[0]])
        return dataclasses.replace(conclusion, metrics=metrics)
