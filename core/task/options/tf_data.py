"""The part of Options that tf.data is given, wherever a plan's input pipeline runs on it."""

from typing import Any

from fedbeam.core.task.options.choice import optimizes
from fedbeam.protos.dataset_options_pb2 import ExternalStatePolicy, Options

SWITCHES = (
    "apply_default_optimizations",
    "filter_fusion",
    "map_and_batch_fusion",
    "map_and_filter_fusion",
    "map_fusion",
    "map_parallelization",
    "noop_elimination",
    "parallel_batch",
    "shuffle_and_repeat_fusion",
)
"""The fields of OptimizationOptions that today's tf.data has under the same name."""

_READ_AHEAD = (
    "inject_prefetch",
    "map_and_batch_fusion",
    "map_parallelization",
    "shuffle_and_repeat_fusion",
)


def to_tf_data(options: Options) -> Any:
    """A tf.data.Options.

    Rewrites that read ahead are off unless they are asked for, because examples that are read
    count in ExampleStats, and how far tf.data gets ahead is a matter of timing.
    """
    import tensorflow as tf

    given, threading = options.optimization_options, options.threading_options
    result = tf.data.Options()
    result.deterministic = _deterministic(options)
    result.experimental_slack = options.slack
    policy = ExternalStatePolicy.Name(options.external_state_policy)
    result.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy[policy]
    result.autotune.enabled = given.autotune
    for name in "cpu_budget", "ram_budget":
        if budget := getattr(given, f"autotune_{name}"):
            setattr(result.autotune, name, budget)
    for name in _READ_AHEAD:
        setattr(result.experimental_optimization, name, False)
    for name in filter(given.HasField, SWITCHES):
        setattr(result.experimental_optimization, name, getattr(given, name))
    for field, value in threading.ListFields():
        setattr(result.threading, field.name, value)
    return result


def keeps_read_ahead(options: Options) -> bool:
    """Whether a plan's own prefetches and parallel maps stay, at the cost of exact statistics."""
    asked = options.slack or options.optimization_options.autotune
    return asked or not _deterministic(options) or not optimizes(options)


def _deterministic(options: Options) -> bool:
    return options.deterministic or not options.HasField("deterministic")
