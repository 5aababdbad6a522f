"""The rule that picks how blocks are run. It looks only at the task, the model and the data."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from fedbeam.core.programs.batches import Batching
from fedbeam.core.programs.block_runner import BlockInputs, BlockRunner
from fedbeam.core.programs.compiled import CompiledRunner
from fedbeam.core.programs.program import ClientProgram
from fedbeam.core.task.options import choice
from fedbeam.protos.dataset_options_pb2 import Options

COMPILED_BLOCK = "compiled_block"
COMPILED_STEP = "compiled_step"

FLOPS_PER_SECOND = 5e10
PLAIN_STEP_SECONDS = 2e-4
"""What TensorFlow's executor spends on a step of a small model, beside its arithmetic."""
COMPILED_STEP_SECONDS = 5e-6
MOST_COMPILED_STEP_FLOPS = 5e7
"""A longer step gains too little from being compiled alone to pay for the compilation."""

# A second, shorter step doubles the compilation. It must save both of these in a round:
LEAST_SHORT_SHARE = 0.1
LEAST_SHORT_SECONDS = 0.002

ProgramRunner = BlockRunner | CompiledRunner


@dataclasses.dataclass(frozen=True)
class CostModel:
    """What a program asks of a runner."""

    reading: Batching
    counts: np.ndarray
    """The examples of every client that it may run for."""
    flops: float
    """For each example that it reads."""
    pads: bool
    row_bytes: int = 0
    share: float = 1.0
    """Of the clients, in one round."""

    @property
    def batch_size(self) -> int:
        """The largest that there will be."""
        return int(min(self.reading.batch_size, self.counts.max(initial=1)))

    @functools.cached_property
    def padded_sizes(self) -> tuple[int, ...]:
        """The batch size, after a shorter one if that saves enough to be worth compiling."""
        full = self.batch_size
        lasts = np.bincount(self.counts % self.reading.batch_size, minlength=full)[1:full]
        saved = np.cumsum(lasts) * np.arange(full - 1, 0, -1) * self.flops / FLOPS_PER_SECOND
        epoch = dataclasses.replace(self, reading=Batching(self.reading.batch_size))
        whole = epoch.seconds(self.counts, (full,)).sum()
        least = max(LEAST_SHORT_SHARE * whole, LEAST_SHORT_SECONDS / self.share)
        return (int(saved.argmax()) + 1, full) if saved.max(initial=0) >= least else (full,)

    def seconds(self, counts: np.ndarray, sizes: tuple[int, ...] = ()) -> np.ndarray:
        """A rough estimate for each client: padded to `sizes` or, with none, on the plain path."""
        steps, rows = self.reading.steps(counts), self.reading.examples(counts)
        if not sizes:
            return (steps + 1) * PLAIN_STEP_SECONDS + rows * self.flops / FLOPS_PER_SECOND
        last = counts % self.reading.batch_size
        shorts = (last > 0) * (last <= sizes[0]) * (rows // np.maximum(counts, 1))
        rows = steps * sizes[-1] - shorts * (sizes[-1] - sizes[0])
        return (steps + 1) * COMPILED_STEP_SECONDS + rows * self.flops / FLOPS_PER_SECOND


@dataclasses.dataclass(frozen=True)
class ExecutionPath:
    name: str
    reason: str
    runner: ProgramRunner


def choose_path(
    program: ClientProgram,
    demands: CostModel,
    options: Options,
    recorded: str | None,
    sample: Callable[[bool], BlockInputs],
) -> ExecutionPath:
    """`sample(real)` gives a block's work: of a few real clients, or of none, for its shapes."""
    vectorization = options.optimization_options.map_vectorization
    timed, shapes = vectorization.use_choose_fastest, sample(False)
    runners: dict[str, ProgramRunner] = {}
    if forbidden := choice.unvectorized(options):
        reason: str | None = forbidden
    elif not demands.pads:
        reason = "its batches cannot be padded"
    elif not (timed or vectorization.enabled or _padding_pays(demands)):
        reason = "its batches would be mostly padding"
    else:
        compiled = CompiledRunner(program, demands.padded_sizes, demands.row_bytes)
        if not (reason := compiled.why_not_compiled(shapes)):
            runners[COMPILED_BLOCK] = compiled
    light = demands.flops * demands.batch_size <= MOST_COMPILED_STEP_FLOPS
    if choice.optimizes(options) and (timed or (light and not runners)):
        stepwise = BlockRunner(program, demands.batch_size)
        if obstacle := stepwise.why_not_compiled(shapes):
            reason = obstacle
        runners[choice.PLAIN if obstacle else COMPILED_STEP] = stepwise
    plain = runners.setdefault(choice.PLAIN, BlockRunner(program))
    if len(runners) == 1:
        plain.why_not_compiled(shapes)  # A mistake in a user's code shows now, and not in a round.
    if timed:
        name = choice.choose(runners, options, recorded, lambda runner: runner.run(sample(True)))
        return ExecutionPath(name, "it was timed as the fastest", runners[name])
    name = next(iter(runners))
    return ExecutionPath(name, reason or "", runners[name])


def _padding_pays(demands: CostModel) -> bool:
    padded, exact = (demands.seconds(demands.counts, s).sum() for s in (demands.padded_sizes, ()))
    return bool(padded <= 1.5 * exact)
