"""Reads a ServerAggregationConfig into the form that the intrinsics take."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedbeam.core.aggregation.converters import TensorSpec, convert_tensor_spec
from fedbeam.core.errors import InputError
from fedbeam.protos.plan_pb2 import ServerAggregationConfig

UploadTensors = Mapping[str, np.ndarray]


class Parameter(NamedTuple):
    """A constant argument of an intrinsic, taken from the server's state."""

    name: str
    value: np.ndarray


@dataclasses.dataclass(frozen=True)
class Config:
    """A ServerAggregationConfig with its specs converted and its parameters looked up."""

    uri: str
    inputs: list[TensorSpec]
    parameters: list[Parameter]
    outputs: list[TensorSpec]
    inner: list["Config"]

    @classmethod
    def read(cls, message: ServerAggregationConfig, state: UploadTensors) -> "Config":
        inputs, parameters = [], []
        for argument in message.intrinsic_args:
            if argument.HasField("input_tensor"):
                inputs.append(convert_tensor_spec(argument.input_tensor, unknown_sizes=True))
            elif (name := argument.state_tensor.name) in state:
                parameters.append(Parameter(name, np.asarray(state[name])))
            else:
                raise InputError(
                    f"{message.intrinsic_uri}: the server's state has no parameter {name!r}"
                )
        outputs = [convert_tensor_spec(spec, unknown_sizes=True) for spec in message.output_tensors]
        inner = [cls.read(nested, state) for nested in message.inner_aggregations]
        return cls(message.intrinsic_uri, inputs, parameters, outputs, inner)

    def all_inputs(self) -> list[TensorSpec]:
        return [*self.inputs, *(spec for inner in self.inner for spec in inner.all_inputs())]

    def all_outputs(self) -> list[TensorSpec]:
        return [*self.outputs, *(spec for inner in self.inner for spec in inner.all_outputs())]

    def require(self, condition: object, need: str) -> None:
        """Raises InputError unless `condition` holds. `need` says what the config should have."""
        if not condition:
            names = ", ".join(repr(spec.name) for spec in self.all_inputs())
            raise InputError(f"{self.uri} of {names or 'nothing'} needs {need}")
