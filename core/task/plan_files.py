"""Reads a Plan or a ClientOnlyPlan, without TensorFlow."""

import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from typing import IO

from google.protobuf.message import DecodeError

from fedbeam.core import files
from fedbeam.core.errors import InputError
from fedbeam.protos.plan_pb2 import ClientOnlyPlan, Plan

MAX_BYTES = (1 << 31) - 1
"""The most that one protobuf message can hold."""


def read_unzipped(path: str) -> bytes:
    """A file's content. Servers keep plans and checkpoints gzipped, so that is undone."""
    try:
        with files.open_read(path) as file:
            content = _read_limited(file)
        if content.startswith(b"\x1f\x8b\x08"):
            content = _read_limited(gzip.GzipFile(fileobj=io.BytesIO(content)))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a truncated or corrupt gzip file") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} holds more than the limit of 2 GiB")
    return content


def _read_limited(file: IO[bytes] | gzip.GzipFile) -> bytes:
    """Stops once past the limit. One read of that size would reserve 2 GiB for any file."""
    content = io.BytesIO()
    while content.tell() <= MAX_BYTES and (chunk := file.read(1 << 22)):
        content.write(chunk)
    return content.getvalue()


def load_plan(path: str | os.PathLike[str]) -> Plan:
    """A ClientOnlyPlan comes back as a Plan with no server phase."""
    content = read_unzipped(os.fspath(path))
    with contextlib.suppress(DecodeError):
        plan = Plan.FromString(content)
        if plan.phase and plan.phase[0].client_phase.ListFields():
            return plan
    with contextlib.suppress(DecodeError):
        client = ClientOnlyPlan.FromString(content)
        if client.phase.ListFields():
            return Plan(
                phase=[Plan.Phase(client_phase=client.phase)],
                client_graph_bytes={"value": client.graph},
                client_tflite_graph_bytes=client.tflite_graph,
            )
    raise InputError(
        f"{path} is truncated or is not a plan: its {len(content):,} bytes hold neither a Plan "
        "nor a ClientOnlyPlan with a client phase"
    )


def is_query_plan(path: str) -> bool:
    """Whether its clients answer example queries, and run no graph."""
    return load_plan(path).phase[0].client_phase.HasField("example_query_spec")


def uses_tflite(plan: Plan, graph: str = "auto") -> bool:
    """Whether the TFLite client graph runs, given the task's `plan.graph`."""
    return graph == "tflite" or (graph == "auto" and bool(plan.client_tflite_graph_bytes))


@contextlib.contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Puts the plan's path before the message of an InputError about its content."""
    try:
        yield
    except InputError as error:
        if os.fspath(path) not in str(error):
            error.args = (f"{path}: {error}",)
        raise
