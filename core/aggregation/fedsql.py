"""Reads the configs of the fedsql_* and GoogleSQL:* intrinsics, and runs them on tensors."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa

from fedbeam.core import randomness
from fedbeam.core.aggregation.arguments import Config, UploadTensors
from fedbeam.core.aggregation.bounding import Bounds
from fedbeam.core.aggregation.converters import TensorSpec
from fedbeam.core.aggregation.domain import Domain
from fedbeam.core.aggregation.group_by import Column, GroupBy
from fedbeam.core.aggregation.group_selection import GroupSelection
from fedbeam.core.aggregation.mechanisms import Budget
from fedbeam.core.aggregation.parameters import Parameters
from fedbeam.core.aggregation.private_group_by import PrivateGroupBy
from fedbeam.core.aggregation.quantile import Quantile
from fedbeam.core.aggregation.statistic import (
    Draw,
    PartialTables,
    ReleasedTable,
    Statistic,
    Uploads,
    empty_partial,
)
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.errors import InputError

GROUP_BY, SUM = "fedsql_group_by", "GoogleSQL:sum"
PRIVATE_GROUP_BY, PRIVATE_SUM = "fedsql_dp_group_by", "GoogleSQL:$differential_privacy_sum"
BUNDLE = "differential_privacy_tensor_aggregator_bundle"
QUANTILE = "GoogleSQL:$differential_privacy_percentile_cont"
_MINIMUM = "min_contributors_to_group"
MAX_KEY_BYTES = 256
"""A real server's private group-by rejects an upload that has a longer key."""
_WIDENINGS = {("int32", "int64"), ("float32", "float64")}


@dataclasses.dataclass(frozen=True)
class StatisticIntrinsic:
    """Runs a statistic, which works on Arrow columns, as an intrinsic, which works on tensors."""

    statistic: Statistic
    outputs: Sequence[TensorSpec]
    seed: int

    def misfit(self, vectors: Mapping[str, Collection]) -> str:
        """Returns why an upload's lengths do not suit the statistic, or "" if they do."""
        lengths = {name: len(vectors[name]) for name in self.statistic.inputs}
        distinct = set(lengths.values())
        if len(distinct) > 1:
            return f"the columns of a group-by must have one length; found {lengths}"
        if distinct != {1} and isinstance(self.statistic, Quantile):
            return f"a quantile takes one number from each client; found {lengths}"
        for name in self._text_keys:
            if max(map(len, vectors[name]), default=0) > MAX_KEY_BYTES:
                return f"{name!r} has a key of over {MAX_KEY_BYTES} bytes, the server's limit"
        return ""

    @functools.cached_property
    def _text_keys(self) -> list[str]:
        """The uploaded columns whose values have a limit on their length."""
        keys = self.statistic.keys if isinstance(self.statistic, PrivateGroupBy) else ()
        return [key.input for key in keys if key.type == pa.binary()]

    def accumulate(self, upload: UploadTensors, client: int) -> PartialTables:
        tensors = {name: upload[name].ravel() for name in self.statistic.inputs}
        if cause := self.misfit(tensors):
            raise InputError(cause)
        rows = max(map(len, tensors.values()))
        columns = {name: pa.chunked_array([_to_arrow(values)]) for name, values in tensors.items()}
        return self.add(Uploads(columns, np.zeros(rows, np.int64), np.array([client], np.uint64)))

    def add(self, uploads: Uploads) -> PartialTables:
        return PartialTables([self.statistic.add(uploads, self.seed)])

    def merge(self, left: PartialTables, right: PartialTables) -> PartialTables:
        return left.merge(right, self.statistic)

    def total(self, partial: PartialTables | None) -> pa.Table:
        return self.statistic.compact(partial.tables) if partial else empty_partial(self.statistic)

    def draw(self, number: int, factor: float = 1.0) -> Draw:
        """Returns draw `number` of the noise, with epsilon multiplied by `factor`."""
        return Draw(randomness.stream(self.seed, "noise", number), factor)

    def release(self, total: pa.Table) -> ReleasedTable:
        """Returns the server's answer, which uses draw 0 of the noise."""
        return next(self.statistic.release(total, [self.draw(0)]))

    def report(self, total: PartialTables | None) -> Tensors:
        release = self.release(self.total(total))
        return {
            spec.name: release.table[spec.name].to_numpy().reshape(spec.shape)
            for spec in self.outputs
            if spec.name
        }


def arrow_type(dtype: np.dtype) -> pa.DataType:
    return pa.binary() if dtype.kind == "O" else pa.from_numpy_dtype(dtype)


def _to_arrow(values: np.ndarray) -> pa.Array:
    return pa.array(values, arrow_type(values.dtype))


def _as_columns(config: Config) -> Config:
    """Gives a sum's scalar specs the shape [-1]: inside a group-by, they describe columns."""
    inputs, outputs = (
        [dataclasses.replace(spec, shape=spec.shape or (-1,)) for spec in specs]
        for specs in (config.inputs, config.outputs)
    )
    return dataclasses.replace(config, inputs=inputs, outputs=outputs)


def normalize(configs: Sequence[Config]) -> list[Config]:
    """Wraps the sums that stand alone in one group-by with no keys, which comes last."""
    others = [config for config in configs if config.uri != SUM]
    if lone_sums := [config for config in configs if config.uri == SUM]:
        others.append(Config(GROUP_BY, [], [], [], lone_sums))
    return [
        dataclasses.replace(config, inner=[_as_columns(inner) for inner in config.inner])
        if config.uri in (GROUP_BY, PRIVATE_GROUP_BY)
        else config
        for config in others
    ]


def _min_contributors(config: Config, parameters: Parameters) -> int:
    """Takes the optional min_contributors_to_group, which is 0 if there is none."""
    if not parameters.has(_MINIMUM):
        return 0
    minimum = parameters.number(_MINIMUM)
    config.require(1 <= minimum < math.inf, f"{_MINIMUM} of 1 or more")
    return math.ceil(minimum)


def _key_columns(config: Config) -> list[Column]:
    config.require(config.inputs or config.inner, "a key or a sum")
    config.require(len(config.inputs) == len(config.outputs), "an output for each key")
    keys = []
    for key, output in zip(config.inputs, config.outputs, strict=True):
        config.require(key.shape == output.shape == (-1,), "keys of shape [-1]")
        config.require(key.dtype == output.dtype, "each key's output in the key's dtype")
        keys.append(Column(key.name, output.name, arrow_type(key.dtype)))
    return keys


def _sum_column(config: Config, uri: str) -> Column:
    config.require(config.uri == uri, f"to be {uri} here")
    config.require(len(config.inputs) == len(config.outputs) == 1, "one input and one output")
    value, output = config.inputs[0], config.outputs[0]
    config.require(value.shape == output.shape == (-1,), "the shape [-1], or a scalar's")
    config.require(value.dtype.kind in "if", "numeric values")
    config.require(
        value.dtype == output.dtype or (value.dtype.name, output.dtype.name) in _WIDENINGS,
        "an output of the same dtype, or of twice its width",
    )
    if uri == PRIVATE_SUM:
        limits = Parameters(config).numbers("L_inf", "L_1", "L_2")
        linf, l1, l2 = (limit if limit > 0 else math.inf for limit in limits)
        bounds = Bounds(linf, l1, l2, signed=linf == math.inf)  # Only L_inf clamps at 0.
    else:
        Parameters(config).numbers()  # A plain sum must have none.
        bounds = Bounds()
    return Column(value.name, output.name, arrow_type(output.dtype), bounds)


def group_by(config: Config, seed: int) -> list[StatisticIntrinsic]:
    sums = [_sum_column(inner, SUM) for inner in config.inner]
    parameters = Parameters(config)
    minimum = _min_contributors(config, parameters)
    parameters.numbers(optional=_MINIMUM)
    statistic = GroupBy(_key_columns(config), sums, minimum, as_server=True)
    return [StatisticIntrinsic(statistic, config.all_outputs(), seed)]


def private_group_by(config: Config, seed: int) -> list[StatisticIntrinsic]:
    keys, parameters = _key_columns(config), Parameters(config)
    domain, minimum = _domain(config, parameters), _min_contributors(config, parameters)
    epsilon, delta, max_groups = parameters.numbers(
        "epsilon", "delta", "max_groups_contributed", optional=_MINIMUM
    )
    max_groups = max_groups if keys else 1
    config.require(epsilon > 0 and 0 < delta < 1, "epsilon above 0, and delta between 0 and 1")
    config.require(1 <= max_groups < math.inf, "max_groups_contributed of 1 or more")
    config.require(config.inner, "a private sum")
    selection = GroupSelection.SUMS if keys and not domain else GroupSelection.ALL
    statistic = PrivateGroupBy(
        keys,
        [_sum_column(inner, PRIVATE_SUM) for inner in config.inner],
        minimum,
        as_server=True,
        spends=Budget(epsilon, delta),
        max_groups=int(max_groups),
        selection=GroupSelection.SERVER if minimum else selection,
        domain=domain or Domain(),
    )
    if statistic.selection is not GroupSelection.SUMS:
        # Release 0.2.0 bounded or scaled these differently. If a round of its run were played again
        # with the same noise, the two answers together would cancel it.
        seed = randomness.subseed(seed, statistic.selection.name)
    return [StatisticIntrinsic(statistic, config.all_outputs(), seed)]


def _domain(config: Config, parameters: Parameters) -> Domain | None:
    tensors = parameters.domain()
    if tensors is None:
        return None
    config.require(
        [values.dtype for values in tensors] == [key.dtype for key in config.inputs],
        "key_names, and a domain for each key, in the key's dtype",
    )
    pairs = zip(config.inputs, tensors, strict=True)
    return Domain([(key.name, _to_arrow(values.ravel())) for key, values in pairs])


def quantiles(config: Config, seed: int) -> list[StatisticIntrinsic]:
    epsilon, delta = Parameters(config).numbers("epsilon", "delta")
    config.require(epsilon > 0 and 0 <= delta < 1, "epsilon above 0, and delta in [0, 1)")
    config.require(config.inner and not config.inputs, "inner quantiles, and no input of its own")
    budget = Budget(epsilon, delta).share(1 / len(config.inner))
    parts = []
    for index, inner in enumerate(config.inner):
        inner.require(inner.uri == QUANTILE, f"to be {QUANTILE} here")
        inner.require(len(inner.inputs) == len(inner.outputs) == 1, "one input and one output")
        value, output = inner.inputs[0], inner.outputs[0]
        inner.require(value.dtype.kind in "if", "numeric values")
        single = output.dtype == np.float64 and output.shape in ((), (1,))
        inner.require(single, "one double as its output")
        (quantile,) = Parameters(inner).numbers("quantile")
        inner.require(0 < quantile < 1, "a quantile between 0 and 1")
        statistic = Quantile(value.name, output.name, quantile, budget)
        parts.append(StatisticIntrinsic(statistic, [output], randomness.subseed(seed, index)))
    return parts
