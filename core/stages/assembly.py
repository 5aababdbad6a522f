"""From a task to its list of stages."""

import inspect
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fedbeam.core import user_code
from fedbeam.core.contracts.computation import RunContext
from fedbeam.core.errors import InputError
from fedbeam.core.stages.attacks import Attack
from fedbeam.core.stages.clipping import Clip, Zeroing
from fedbeam.core.stages.combining import FunctionOfUpdates, Mean, TrimmedMean
from fedbeam.core.stages.compression import Quantize, TopK
from fedbeam.core.stages.private import PrivateClip
from fedbeam.core.stages.secure_sum import SecureMean
from fedbeam.core.stages.stage import Stage

MAX_STACKED_BYTES = 4 << 30


def assemble(context: RunContext, size: int, dtype: DTypeLike) -> list[Stage]:
    """The clip comes last but one, so that its bound holds whatever the earlier stages do."""
    task, config = context.task, context.task.aggregation
    private = task.HasField("privacy")
    stages: list[Stage] = [Attack(config.attack.scale)] if config.HasField("attack") else []
    for index, reference in enumerate(config.stages):
        stages.append(_own_stage(reference, f"aggregation.stages[{index}]", private))
    if config.zero_norm:
        stages.append(Zeroing(config.zero_norm))
    if config.top_k_share:
        stages.append(TopK(config.top_k_share, size))
    if config.quantize_bits:
        stages.append(Quantize(config.quantize_bits, size))
    if private:
        stages.append(PrivateClip(context, size, dtype))
    elif config.clip_norm:
        adaptive = config.adaptive_clip if config.HasField("adaptive_clip") else None
        stages.append(Clip(config.clip_norm, adaptive))
    stages.append(_combiner(context, dtype))

    stacked = context.cohort_size * size * np.dtype(dtype).itemsize
    if stages[-1].stacks and stacked > MAX_STACKED_BYTES:
        raise InputError(
            f"this aggregation holds all of a round's updates, {stacked / 2**30:.1f} GiB; the "
            f"limit is {MAX_STACKED_BYTES >> 30} GiB: lower training.clients_per_round"
        )
    return stages


def _combiner(context: RunContext, dtype: DTypeLike) -> Stage:
    task, config = context.task, context.task.aggregation
    private = task.HasField("privacy")
    by_examples = task.training.weighting != "uniform" and not private
    if config.aggregator:
        own = _load(config.aggregator, "aggregation.aggregator")
        if isinstance(own, Stage):
            if task.training.weighting:
                raise InputError("training.weighting has no effect: your aggregator is a Stage")
            return own
        if not callable(own):
            raise InputError("aggregation.aggregator must be a function or a Stage")
        return FunctionOfUpdates(own, by_examples)
    if config.method != "mean":
        return TrimmedMean(0.5 if config.method == "median" else config.trim_share)
    mean = Mean(by_examples, float(context.cohort_size) if private else None)
    if not config.HasField("secure_sum"):
        return mean
    most = _most_contributors(context)
    weight = int(np.sort(context.population.counts)[-most:].sum()) if by_examples else most
    return SecureMean(config.secure_sum, mean, weight, private, dtype)


def _most_contributors(context: RunContext) -> int:
    training, everyone = context.task.training, len(context.population.counts)
    everyone = min(everyone, context.task.fleet.report_goal or everyone)
    if training.cohorts or training.sampler:
        return everyone
    most = float(training.clients_per_round or everyone)
    if training.sampling == "poisson":  # Exceeded with a chance below 1e-20, by Bernstein's bound.
        most += 10 * math.sqrt(most) + 32
    return min(math.ceil(most), everyone)


def _load(reference: str, key: str) -> Any:
    """A class stands for its instance."""
    own = user_code.load(reference, key)
    if not inspect.isclass(own):
        return own
    try:
        return own()
    except Exception as error:
        raise InputError(f"{key}: {own.__name__}() raised {error!r}") from error


def _own_stage(reference: str, key: str, private: bool) -> Stage:
    stage = _load(reference, key)
    if not isinstance(stage, Stage):
        raise InputError(f"{key} must be a fedbeam.core.stages.stage.Stage, or a subclass of it")
    if stage.stacks:
        raise InputError(f"{key} stacks updates, so give it as aggregation.aggregator")
    if private and type(stage).server is not Stage.server:
        raise InputError(
            f"privacy cannot be combined with {key}: its server half sees sums that have no noise"
        )
    return stage
