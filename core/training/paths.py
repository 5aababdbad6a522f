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

TRAINING_PASSES = 3
"""A training step has the arithmetic of about this many forward passes."""
FLOPS_PER_SECOND = 5e10
PLAIN_STEP_SECONDS = 2e-4
"""What TensorFlow's executor spends on a step of a small model, beside its arithmetic."""
COMPILED_STEP_SECONDS = 5e-6
MAX_COMPILED_STEP_FLOPS = 5e7
"""A longer step gains too little from being compiled alone to pay for the compilation."""

# A second step, for short batches, doubles the compilation. It must save both of these in a round:
MIN_SAVED_SHARE = 0.1
MIN_SAVED_SECONDS = 0.002

ProgramRunner = BlockRunner | CompiledRunner


@dataclasses.dataclass(frozen=True)
class CostModel:
    """Estimates what a program costs on each path, from fixed constants and never a timing."""

    batching: Batching
    counts: np.ndarray
    """The examples of every client that it may run for."""
    flops: float
    """For each example that it reads."""
    can_pad: bool
    """Whether the program gives the same result on a padded batch."""
    row_bytes: int = 0
    """The size of one client's row and per-client inputs."""
    cohort_share: float = 1.0
    """The share of the clients that take part in one round."""

    @property
    def batch_size(self) -> int:
        """The largest batch that any client has."""
        return int(min(self.batching.batch_size, self.counts.max(initial=1)))

    @functools.cached_property
    def padded_sizes(self) -> tuple[int, ...]:
        """The sizes to compile steps for: (full,), or (short, full) if that saves enough."""
        full = self.batch_size
        short_sizes = np.arange(1, full)
        # For each short size: the clients whose last batch fits in it, and what they would save.
        last_batches = np.bincount(self.counts % self.batching.batch_size, minlength=full)
        fitting = np.cumsum(last_batches[1:full])
        saved = fitting * (full - short_sizes) * self.flops / FLOPS_PER_SECOND
        one_epoch = dataclasses.replace(self, batching=Batching(self.batching.batch_size))
        total = one_epoch.compiled_seconds(self.counts, (full,)).sum()
        needed = max(MIN_SAVED_SHARE * total, MIN_SAVED_SECONDS / self.cohort_share)
        if saved.max(initial=0) < needed:
            return (full,)
        return int(short_sizes[saved.argmax()]), full

    def plain_seconds(self, counts: np.ndarray) -> np.ndarray:
        """A rough estimate for each of some clients, on the plain path."""
        steps, rows = self.batching.steps(counts), self.batching.examples(counts)
        return (steps + 1) * PLAIN_STEP_SECONDS + rows * self.flops / FLOPS_PER_SECOND

    def compiled_seconds(self, counts: np.ndarray, padded_sizes: tuple[int, ...]) -> np.ndarray:
        """A rough estimate for each of some clients, in a compiled block."""
        short, full = padded_sizes[0], padded_sizes[-1]
        steps = self.batching.steps(counts)
        whole_epochs = self.batching.examples(counts) // np.maximum(counts, 1)
        last_batch = counts % self.batching.batch_size
        short_steps = np.where((last_batch > 0) & (last_batch <= short), whole_epochs, 0)
        rows = steps * full - short_steps * (full - short)
        return (steps + 1) * COMPILED_STEP_SECONDS + rows * self.flops / FLOPS_PER_SECOND

    def padding_pays(self) -> bool:
        padded = self.compiled_seconds(self.counts, self.padded_sizes).sum()
        return bool(padded <= 1.5 * self.plain_seconds(self.counts).sum())


@dataclasses.dataclass(frozen=True)
class ExecutionPath:
    name: str
    reason: str
    """Why a faster path is not taken, or that the paths were timed."""
    runner: ProgramRunner


def choose_path(
    program: ClientProgram,
    costs: CostModel,
    options: Options,
    recorded: str | None,
    empty_block: BlockInputs,
    timed_block: Callable[[], BlockInputs],
) -> ExecutionPath:
    """Takes the first path that suits the program: compiled block, compiled step, then plain.

    Args:
        program: What each client runs.
        costs: Its estimates.
        options: The task's. They may forbid a path, or ask for the paths to be timed.
        recorded: The path that a timing chose before this run was resumed.
        empty_block: Inputs with the shapes to trace for.
        timed_block: Makes the inputs to time the paths on.
    """
    timed = options.optimization_options.map_vectorization.use_choose_fastest
    runners: dict[str, ProgramRunner] = {}
    reason = _why_not_pad(costs, options)
    if not reason:
        compiled = CompiledRunner(program, costs.padded_sizes, costs.row_bytes)
        reason = compiled.why_not_compiled(empty_block)
        if not reason:
            runners[COMPILED_BLOCK] = compiled
    step_is_short = costs.flops * costs.batch_size <= MAX_COMPILED_STEP_FLOPS
    if choice.optimizes(options) and (timed or (step_is_short and not runners)):
        stepwise = BlockRunner(program, costs.batch_size)
        if step_reason := stepwise.why_not_compiled(empty_block):
            reason = step_reason
            runners[choice.PLAIN] = stepwise  # It has traced the plain step instead.
        else:
            runners[COMPILED_STEP] = stepwise
    plain = runners.setdefault(choice.PLAIN, BlockRunner(program))
    if len(runners) == 1:
        # This traces it, so that a mistake in a user's code shows now and not in a round.
        plain.why_not_compiled(empty_block)
    if timed:
        name = choice.choose(runners, options, recorded, lambda runner: runner.run(timed_block()))
        return ExecutionPath(name, "it was timed as the fastest", runners[name])
    name = next(iter(runners))
    return ExecutionPath(name, reason or "", runners[name])


def _why_not_pad(costs: CostModel, options: Options) -> str | None:
    """Why a compiled block, which pads its batches, is not worth tracing."""
    if forbidden := choice.unvectorized(options):
        return forbidden
    if not costs.can_pad:
        return "its batches cannot be padded"
    vectorization = options.optimization_options.map_vectorization
    if not (vectorization.use_choose_fastest or vectorization.enabled or costs.padding_pays()):
        return "its batches would be mostly padding"
    return None
