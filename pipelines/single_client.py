"""Runs one client of a plan, as a device would, and writes what the device would hand back."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedbeam.core import files, randomness
from fedbeam.core.contracts import tensors
from fedbeam.core.contracts.computation import Tensors
from fedbeam.core.contracts.outcomes import NO_STATUS, Outcomes
from fedbeam.core.errors import InputError
from fedbeam.core.plans import checkpoints, outline
from fedbeam.core.plans.client.records import PlanStore
from fedbeam.core.plans.client.routing import ClientError, Contribution, invalid
from fedbeam.core.programs import runtime
from fedbeam.core.stores.providers import ExternalDatasetProvider
from fedbeam.core.stores.readers import formats, tfrecord
from fedbeam.core.stores.store import Store
from fedbeam.core.stores.writing import write_store
from fedbeam.core.task import plan_files
from fedbeam.core.task.options.options_file import read_options
from fedbeam.protos import fl_runner_pb2
from fedbeam.protos.dataset_options_pb2 import Options
from fedbeam.protos.fl_runner_pb2 import FLRunnerResult, FLRunnerTensorflowSpecResult
from fedbeam.protos.plan_pb2 import Plan
from fedbeam.protos.task_analytics_pb2 import Analytics
from fedbeam.protos.task_data_pb2 import Data
from fedbeam.protos.task_plan_pb2 import PlanSource

RESULT, CHECKPOINT = "result.pb", "output.ckp"

PathLike = str | os.PathLike[str]


def run_client(
    plan: PathLike,
    data: PathLike | ExternalDatasetProvider,
    output: PathLike,
    checkpoint: PathLike | None = None,
    *,
    client: str | None = None,
    graph: str = "auto",
    task_name: str | None = None,
    checkpoint_format: str | None = None,
    options: Any = None,
    allow_ops: Sequence[str] = (),
    seed: int = 0,
) -> FLRunnerResult:
    """Writes an FLRunnerTensorflowSpecResult and the output checkpoint into the folder `output`.

    `data` is a file of one client's examples, or a store or Dataset proto with `client` naming
    one. `checkpoint` is the download or, for a whole Plan, the server's state. An eligibility
    plan fails with NOT_ELIGIBLE unless it admits `task_name`, where that is given.
    `checkpoint_format` is v1 or fcv1; left out, it is what the plan asks for.
    """
    if graph not in ("auto", "tflite", "graphdef") or checkpoint_format not in (None, "v1", "fcv1"):
        raise InputError("graph is auto, tflite or graphdef, and checkpoint_format v1 or fcv1")
    source = PlanSource(file=files.absolute(plan), graph=graph, allow_ops=allow_ops)
    if checkpoint:
        source.checkpoint = files.absolute(checkpoint)
    settings = Options() if options is None else read_options(options)
    runtime.load_tensorflow(settings)
    loaded, made = plan_files.load_plan(source.file), None
    phase = loaded.phase[0].client_phase
    if task_name and not phase.HasField("federated_compute_eligibility"):
        raise InputError(f"a task name has no effect, as {plan} is not an eligibility plan")
    outcome = Outcomes.success(np.zeros(1, np.int64))
    with _examples(data, client) as examples:
        try:
            if phase.HasField("example_query_spec"):
                made = _answer_queries(loaded, examples, seed)
            else:
                made = _run_graph(source, loaded, settings, examples, seed)
            outcome = Outcomes.success(outcome.clients, made.example_count, made.example_size_bytes)
            if task_name:
                from fedbeam.core.plans.client.eligibility import require_eligible

                require_eligible(made, task_name)
        except ClientError as error:
            outcome.fail(0, error.status, str(error))
    routes = phase.federated_example_query.aggregations.values()
    asks = any(route.HasField("federated_compute_checkpoint_aggregation") for route in routes)
    fcv1 = checkpoint_format == "fcv1" if checkpoint_format else asks
    _write(files.absolute(output), made, int(outcome.status[0]), fcv1)
    return outcome.result(0)


ClientExamples = ExternalDatasetProvider | tuple[Store, int]


@contextlib.contextmanager
def _examples(
    data: PathLike | ExternalDatasetProvider, client: str | None
) -> Iterator[ClientExamples]:
    if isinstance(data, ExternalDatasetProvider):
        yield data
        return
    path = files.absolute(data)
    with tempfile.TemporaryDirectory() as scratch:
        if not files.exists(path):
            raise InputError(f"there is no file or store at {path}")
        store = _stored(path, files.join(scratch, "store")) if files.stat(path) else Store(path)
        ids = store.ids.to_pylist()
        if client is None and len(ids) != 1:
            raise InputError(f"{path} has {len(ids):,} clients: name one with --client")
        if client is not None and client not in ids:
            raise InputError(f"{path} has no client {client!r}")
        yield store, 0 if client is None else ids.index(client)


def _stored(path: str, folder: str) -> Store:
    (file,) = formats.find([path], "data")
    if file.format == "tfrecord":
        records = [record for batch in tfrecord.read(path) for record in batch.to_pylist()]
        return write_store(folder, {file.stem: records})
    from fedbeam.pipelines.runners.beam_runner import BeamRunner
    from fedbeam.pipelines.sharding import ensure_store

    data = Data(files=[path], partition=None if file.format == "dataset" else {"by_file": True})
    return ensure_store(data, Options().distribute_options, 0, folder, BeamRunner())


def _run_graph(
    source: PlanSource, plan: Plan, options: Options, examples: ClientExamples, seed: int
) -> Contribution:
    from fedbeam.core.plans.client.whole_graph import Client

    download = checkpoints.read_checkpoint(source.checkpoint) if source.checkpoint else None
    with plan_files.naming(source.file):
        client = Client(plan, options, source.graph, source.allow_ops)
    if client.restores and download is None:
        raise InputError(f"{source.file} reads a checkpoint: give one with --checkpoint")
    if download and not client.restores.keys() <= download.keys():
        download = _broadcast(source, plan, options, download, seed)
    if isinstance(examples, tuple):
        store = PlanStore(examples[0].path, outline.features(client.graph))
        examples = store.provider(examples[1])
    return client.run(download, examples, randomness.subseed(seed, "client"))


def _broadcast(
    source: PlanSource, plan: Plan, options: Options, given: Tensors, seed: int
) -> Tensors:
    """The download, if the checkpoint is the server's. On any other, the client will fail."""
    from fedbeam.core.plans.plan_computation import build_server

    with plan_files.naming(source.file):
        specs = outline.state_specs(plan)
        if not specs or tensors.misfit(specs, given):
            return given
        return build_server(plan, given, options, source).broadcast(given, seed)


def _answer_queries(plan: Plan, examples: ClientExamples, seed: int) -> Contribution:
    """The client's records are the store's answers: serialized ExampleQueryResults."""
    from fedbeam.core.analytics import plan_clients

    if not isinstance(examples, tuple):
        raise InputError("an example query needs a file or a store, in place of a provider")
    try:
        plan_clients.check_phase(plan.phase[0].client_phase)
    except InputError as error:
        raise invalid(str(error)) from error
    clients = plan_clients.QueryClients(plan.phase[0].client_phase, examples[0], Analytics())
    outcome, uploads, _ = clients.run_queries(np.array([examples[1]]), seed)
    if not outcome.succeeded[0]:
        raise ClientError(int(outcome.status[0]), outcome.messages[0])
    count, size = int(outcome.example_count[0]), int(outcome.example_size_bytes[0])
    (upload,) = uploads
    return Contribution(upload.tensors, {}, count, size)


def _write(folder: str, made: Contribution | None, status: int, fcv1: bool) -> None:
    failure = fl_runner_pb2.INTERRUPTED if status == NO_STATUS else fl_runner_pb2.ERROR
    result = FLRunnerTensorflowSpecResult(outcome=fl_runner_pb2.COMPLETED if made else failure)
    path = files.join(folder, CHECKPOINT)
    if made and made.checkpoint is not None:
        result.checkpoint_output_filename = path
        if fcv1:
            files.write(path, checkpoints.encode_fcv1(made.checkpoint))
        else:
            checkpoints.write_v1(path, made.checkpoint)
    else:
        files.delete(path)  # An earlier run's.
    for name, value in made.outputs.items() if made else ():
        result.output_tensors[name].CopyFrom(tensors.to_proto(value))
    files.write(files.join(folder, RESULT), result.SerializeToString(deterministic=True))
