"""Times a model on LiteRT and measures its error, by the rules of ChromeOS's ML benchmark."""

import hashlib
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.contracts import tables
from fedbeam.core.contracts.names import LATENCY_COLUMNS
from fedbeam.core.errors import InputError
from fedbeam.core.tflite.benchmark_files import BenchmarkCase, BenchmarkSource, name_of, read_case
from fedbeam.core.tflite.binding import BoundTensor, bind
from fedbeam.core.tflite.interpreter import (
    Interpreter,
    allocate,
    as_input_errors,
    open_model,
    ports,
)

SCHEMA = pa.schema(
    {
        "model": pa.string(),
        "num_runs": pa.int64(),
        "threads": pa.int64(),
        **dict.fromkeys(LATENCY_COLUMNS.values(), pa.float64()),
        "load_ms": pa.float64(),
        "model_bytes": pa.int64(),
        "total_error": pa.float64(),
        "max_error": pa.float64(),
    },
    metadata={"format_version": "1"},
)
DEVICE_METRICS = (*SCHEMA.names[SCHEMA.names.index("threads") + 1 :], "accuracy_lost")
"""A threshold may name each of these, and each of the task's metrics, as `tflite_NAME`."""

_one_at_a_time = threading.Lock()
"""Two models that ran side by side in a worker would slow each other."""


def benchmark(source: BenchmarkSource, threads: int = 1) -> dict[str, Any]:
    """A row of SCHEMA. The errors are None where no output is expected."""
    name = name_of(source)
    try:
        case = read_case(source)
        with _one_at_a_time, as_input_errors(case.spec.model_string):
            measured = _measure(case, threads)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return {"model": name, "num_runs": case.num_runs, "threads": threads, **measured}


def percentile(ordered: np.ndarray, percent: int) -> float:
    """ChromeOS's rule, which gives a measured value and never one between two."""
    return float(ordered[percent * len(ordered) // 100])


def _measure(case: BenchmarkCase, threads: int) -> dict[str, Any]:
    flatbuffer = case.spec.model_string
    started = time.perf_counter()
    interpreter = open_model(flatbuffer, threads)
    load_seconds = time.perf_counter() - started

    inputs, outputs = ports(interpreter)
    given = expected = None
    if case.example is not None:
        given = case.example.input.features.feature
        if case.example.expected_output.features.feature:
            expected = case.example.expected_output.features.feature
    bound_inputs = bind("input", inputs, case.spec.required_inputs, given)
    bound_outputs = bind("output", outputs, case.spec.required_outputs, expected)
    feeds = [(node.port.index, node.feed()) for node in bound_inputs]

    started = time.perf_counter()
    for node, (index, tensor) in zip(bound_inputs, feeds, strict=True):
        if tensor.shape != tuple(map(abs, node.port.shape)):
            interpreter.resize_tensor_input(index, tensor.shape)
    allocate(interpreter)
    load_seconds += time.perf_counter() - started

    nanoseconds, total, largest = _run(interpreter, feeds, bound_outputs, case.num_runs)
    ordered = np.sort(nanoseconds) / 1e6
    return {
        **{name: percentile(ordered, percent) for percent, name in LATENCY_COLUMNS.items()},
        "load_ms": load_seconds * 1e3,
        "model_bytes": len(flatbuffer),
        "total_error": total / case.num_runs if expected else None,
        "max_error": largest if expected else None,
    }


def _run(
    interpreter: Interpreter,
    feeds: Sequence[tuple[int, np.ndarray]],
    nodes: list[BoundTensor],
    runs: int,
) -> tuple[list[int], float, float]:
    """Each run's time, the sum of all errors, and the largest one.

    Errors are worked out only when the output changes, as work between runs would cool the caches.
    """
    clock, invoke = time.perf_counter_ns, interpreter.invoke
    indices = [node.port.index for node in nodes]
    nanoseconds, previous = [], None
    total = run_total = largest = 0.0
    for _ in range(runs):
        interpreter.reset_all_variables()  # A fused LSTM would go on from its last state.
        for index, tensor in feeds:
            interpreter.set_tensor(index, tensor)
        started = clock()
        invoke()
        nanoseconds.append(clock() - started)
        outputs = [interpreter.get_tensor(index) for index in indices]
        content = [each.tolist() if each.dtype.hasobject else each.tobytes() for each in outputs]
        if content != previous:
            errors = [node.errors(each) for node, each in zip(nodes, outputs, strict=True)]
            run_total = float(sum(each.sum() for each in errors))
            largest = max([largest, *(float(each.max(initial=0)) for each in errors)])
            previous = content
        total += run_total
    return nanoseconds, total, largest


def row_path(output: str, model: str) -> str:
    """Each model has its own file, so that a benchmark replaces only its own earlier result."""
    digest = hashlib.sha256(model.encode()).hexdigest()[:16]
    return files.join(output, "tflite", f"part-{digest}.parquet")


def write_row(row: dict[str, Any], output: str) -> None:
    tables.write_part(row_path(output, row["model"]), pa.Table.from_pylist([row], SCHEMA))
