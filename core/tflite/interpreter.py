"""LiteRT's interpreter, with its failures as InputErrors and its tensors by name."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from fedbeam.core.errors import InputError
from fedbeam.core.internals import litert_api
from fedbeam.core.lifting.flatbuffer import check_identifier, custom_ops
from fedbeam.core.quiet import native_output_dropped

MAX_THREADS = 256


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or an output of a model."""

    index: int
    names: tuple[str, ...]
    """Its name in the model's signature, if there is one, and its tensor's name."""
    dtype: np.dtype
    shape: tuple[int, ...]
    """With -1 for what the caller chooses."""
    scale: float
    """Above 0 for a quantised tensor, where value = scale * (stored - zero_point)."""
    zero_point: int


class PortValue(NamedTuple):
    port: Port
    value: np.ndarray


@contextlib.contextmanager
def as_input_errors(flatbuffer: bytes) -> Iterator[None]:
    """Turns LiteRT's refusal of the model into an InputError."""
    try:
        yield
    except InputError:
        raise
    except (RuntimeError, ValueError) as error:
        if custom := custom_ops(flatbuffer):
            raise InputError(f"LiteRT has no kernel for {', '.join(custom)}") from error
        raise InputError(f"LiteRT cannot run the model: {' '.join(str(error).split())}") from error


def open_model(flatbuffer: bytes, threads: int = 1) -> Interpreter:
    check_identifier(flatbuffer)
    if not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be from 1 to {MAX_THREADS}, but is {threads}")
    return Interpreter(model_content=flatbuffer, num_threads=threads)


def allocate(interpreter: Interpreter) -> None:
    """Allocates the tensors, and hides the notice of XNNPACK that LiteRT prints then."""
    with native_output_dropped():
        interpreter.allocate_tensors()


def ports(interpreter: Interpreter) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs of the first subgraph."""
    signature = litert_api.main_signature(interpreter)
    return (
        [_port(each, signature.inputs) for each in interpreter.get_input_details()],
        [_port(each, signature.outputs) for each in interpreter.get_output_details()],
    )


def ports_by_name(ports: Sequence[Port]) -> dict[str, Port]:
    """Each port under every name that it has."""
    return {name: port for port in ports for name in port.names}


def _port(details: dict[str, Any], signature: dict[str, int]) -> Port:
    aliases = [name for name, index in signature.items() if index == details["index"]]
    return Port(
        details["index"],
        (*aliases, details["name"]),
        np.dtype(details["dtype"]),
        tuple(details["shape_signature"].tolist()),
        *details["quantization"],
    )
