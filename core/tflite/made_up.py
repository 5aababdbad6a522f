"""The example in a benchmark's files. It is shipped with the model, so no data decides it."""

import numpy as np

from fedbeam.core import randomness
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.lifting.flatbuffer import read_subgraphs
from fedbeam.core.models.features.encoder import Encoder
from fedbeam.core.models.features.fields import Field


def made_up_example(encoder: Encoder, scales: dict[str, float]) -> Tensors:
    """A batch of one that the model can take. `scales` multiplies an array's plain numbers."""
    rng, arrays = randomness.stream(0, "benchmark"), {}
    for feed in encoder.inputs:
        parts = [_values(field, scales.get(feed.name, 1.0), rng) for field in feed.fields]
        arrays[feed.name] = np.concatenate(parts).astype(feed.dtype).reshape(1, *feed.shape)
    return arrays


def _values(field: Field, scale: float, rng: np.random.Generator) -> np.ndarray:
    if field.method == "text":
        return np.full(field.width, b"text", object)
    if field.method == "one_hot":
        return np.arange(field.width) == rng.integers(field.width)
    if field.method != "number":
        last = field.first_id + (field.buckets or len(field.vocabulary)) - 1
        return rng.integers(min(field.first_id, last), last, field.width, endpoint=True)
    if field.whole:  # It may be an id for a table whose size is not known. 0 would be padding.
        return np.full(field.width, min([1, *field.bounds[1:]]))
    return scale * rng.uniform(0.1, 0.9, field.width)


def input_scales(flatbuffer: bytes) -> dict[int, float]:
    """By input tensor: the factor that brings numbers from 0 to 1 within its int8 range.

    Numbers outside that range would be clipped, and the benchmark would count that as an error.
    """
    graph, scales = read_subgraphs(flatbuffer)[0], {}
    for op in graph.operators:
        if op.name == "QUANTIZE" and op.inputs[0] in graph.inputs:
            rounding = graph.tensors[op.outputs[0]].quantization
            low, high = rounding.scale[0] * (np.array([-128, 127]) - rounding.zeroPoint[0])
            scales[op.inputs[0]] = float(np.clip(max(low, high, key=abs), -1, 1))
    return scales
