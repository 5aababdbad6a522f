"""Picks one of several ways to run the same program. They agree to within rounding."""

import timeit
from collections.abc import Callable, Mapping
from typing import TypeVar

from fedbeam.protos.dataset_options_pb2 import Options

PLAIN = "plain"

Candidate = TypeVar("Candidate")


def optimizes(options: Options) -> bool:
    """False where `apply_default_optimizations` is set to false."""
    chosen = options.optimization_options
    return chosen.apply_default_optimizations or not chosen.HasField("apply_default_optimizations")


def unvectorized(options: Options) -> str | None:
    """Why the options forbid running a whole block as one program, if they do."""
    vectorization = options.optimization_options.map_vectorization
    if vectorization.HasField("enabled"):
        return None if vectorization.enabled else "map_vectorization.enabled is false"
    return None if optimizes(options) else "apply_default_optimizations is false"


def choose(
    runners: Mapping[str, Candidate],
    options: Options,
    recorded: str | None,
    trial: Callable[[Candidate], object],
) -> str:
    """The name of the runner to use, for the run's notes.

    `runners` are in order of preference, and PLAIN is among them. The first is taken, unless a
    resumed run has `recorded` its choice, or `use_choose_fastest` has each of them do a `trial`.
    """
    if recorded is not None and recorded in runners:
        return recorded
    if options.optimization_options.map_vectorization.use_choose_fastest:

        def seconds(name: str) -> float:
            return min(timeit.repeat(lambda: trial(runners[name]), number=1, repeat=3))

        return min(runners, key=seconds)
    return next(iter(runners)) if optimizes(options) else PLAIN
