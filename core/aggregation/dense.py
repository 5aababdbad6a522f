"""federated_sum, federated_mean and federated_weighted_mean, over tensors of one shape."""

import dataclasses
from typing import NamedTuple

import numpy as np

from fedbeam.core.aggregation.arguments import Config, UploadTensors
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.errors import InputError

SUM, MEAN, WEIGHTED_MEAN = "federated_sum", "federated_mean", "federated_weighted_mean"


class Term(NamedTuple):
    """The sum over clients of the tensor `value`, each times its scalar `weight` if it has one."""

    value: str
    weight: str | None = None


@dataclasses.dataclass
class WeightedSum:
    """A partial: the sum of some clients' weighted values, and the sum of their weights."""

    values: np.ndarray
    weight: float


class DenseIntrinsic:
    """A sum, divided by the total weight unless it is federated_sum.

    As on a real server, sums run in the tensor's dtype, so integers wrap and NaN spreads.
    With no uploads a sum is zeros and a mean is NaN.
    """

    def __init__(self, config: Config) -> None:
        weighted = config.uri == WEIGHTED_MEAN
        config.require(
            len(config.inputs) == (2 if weighted else 1)
            and not config.parameters
            and not config.inner,
            "a value and a weight, and no more" if weighted else "exactly one input",
        )
        config.require(len(config.outputs) == 1, "exactly one output")
        value, self._output = config.inputs[0], config.outputs[0]
        self._divides = config.uri != SUM
        if self._divides:
            config.require(value.dtype.kind == "f", "float or double values")
        config.require(value.dtype.kind in "if", "numeric values")
        config.require(-1 not in value.shape, "a fully known shape")
        config.require(
            (value.dtype, value.shape) == (self._output.dtype, self._output.shape),
            "an output of the input's dtype and shape",
        )
        weight = config.inputs[1] if weighted else None
        if weight:
            single = all(size == 1 for size in weight.shape)
            config.require(single and weight.dtype.kind in "if", "a weight of one number")
        self.term = Term(value.name, weight.name if weight else None)

    def accumulate(self, upload: UploadTensors, client: int) -> WeightedSum:
        values = np.array(upload[self.term.value])
        if self.term.weight is None:
            return WeightedSum(values, 1)
        weight = upload[self.term.weight].item()
        if weight <= 0:
            raise InputError(f"the weight {self.term.weight!r} must be above 0, but is {weight}")
        with np.errstate(all="ignore"):
            values *= weight
        return WeightedSum(values, weight)

    def presummed(self, values: np.ndarray, weight: float) -> WeightedSum:
        """Returns the partial of uploads that were weighted and added up elsewhere."""
        return WeightedSum(np.array(values, self._output.dtype).reshape(self._output.shape), weight)

    def merge(self, left: WeightedSum, right: WeightedSum) -> WeightedSum:
        with np.errstate(all="ignore"):
            left.values += right.values
        left.weight += right.weight
        return left

    def report(self, total: WeightedSum | None) -> Tensors:
        total = total or WeightedSum(np.zeros(self._output.shape, self._output.dtype), 0)
        with np.errstate(all="ignore"):
            values = total.values / total.weight if self._divides else total.values
        return {self._output.name: np.array(values)}
