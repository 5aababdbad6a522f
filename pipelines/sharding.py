"""Builds a task's store, unless a fresh one is there."""

import dataclasses
import logging
import os
import time
from collections.abc import Sequence

import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.errors import InputError
from fedbeam.core.stores import folders, recipe
from fedbeam.core.stores.store import Store
from fedbeam.core.task import yaml_proto
from fedbeam.core.task.checks import data_keys
from fedbeam.core.task.reading import Overrides, TaskSource, load_task
from fedbeam.core.task.resolving import resolve
from fedbeam.pipelines.launch import preflight
from fedbeam.pipelines.runners.beam_runner import BeamRunner
from fedbeam.protos.dataset_options_pb2 import DistributeOptions
from fedbeam.protos.task_data_pb2 import Data
from fedbeam.transforms.shard import Shard

_log = logging.getLogger(__name__)


def shard(
    task: TaskSource,
    output: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
    beam_flags: Sequence[str] = (),
) -> Store:
    """Shards a task's data into `output`, or else `data.store`. Only `data` need be complete."""
    loaded = load_task(task, overrides)
    data = loaded.data
    if output:
        data.store = files.absolute(output)
    if not data.store:
        raise InputError("say where the store goes: give --output, or set data.store")
    if not data_keys.has_input(data):
        raise InputError("there is nothing to shard: give data.files or data.provider")
    data_keys.check_data(data)
    if not loaded.HasField("seed") and data_keys.has_random_partition(data):
        raise InputError("a random partition needs a seed, so that runs can reuse it: set seed")
    runner = BeamRunner(beam_flags, data.store)
    if runner.dataflow:
        runner.dataflow.check_task(loaded)
        runner.dataflow.join()
    return ensure_store(
        data,
        loaded.options.distribute_options,
        loaded.seed,
        "",
        runner,
        preflight.provider_selectors(resolve(loaded)),
    )


def ensure_store(
    data: Data,
    distribute: DistributeOptions,
    seed: int,
    folder: str,
    runner: BeamRunner,
    selectors: Sequence[bytes] = (),
) -> Store:
    """The store in `data.store`, or else in `folder`. `selectors` are what a provider is asked."""
    if data.store and not data_keys.has_input(data):
        return _open(data)
    folder = files.absolute(data.store or folder)
    wanted = recipe.for_task(data, distribute, seed, folder, selectors)
    if wanted.provider and runner.has_worker_processes:
        wanted = dataclasses.replace(wanted, provider=wanted.provider.for_other_processes())
    return _ensure(wanted, folder, runner)


def ensure_test_store(
    patterns: Sequence[str], data: Data, folder: str, runner: BeamRunner
) -> Store:
    """A central test set, as clients of 1,000 consecutive examples."""
    folder = files.absolute(folder)
    return _ensure(recipe.for_test_set(patterns, data, folder), folder, runner)


def _open(data: Data) -> Store:
    store = Store(data.store)
    for key, value in yaml_proto.to_mapping(data).items():
        if key != "store" and value != store.source.get(key):
            raise InputError(
                f"data.{key} is not what {data.store} was sharded with: leave it out, or give "
                "data.files to shard again"
            )
    return store


def _ensure(wanted: recipe.Recipe, folder: str, runner: BeamRunner) -> Store:
    started = time.monotonic()
    transform = Shard(wanted, folder, fan_out=runner.has_parallel_workers)
    edition = transform.edition
    try:
        folders.claim(folder)
        if store := _finished(edition):
            folders.publish(edition)
            _log.info("Reusing the store in %s", folder)
            return store
        folders.discard(edition)  # What a killed launch left.
        hold = folders.EditionLock(edition, create=True)
    except OSError as error:
        raise InputError(f"cannot write a store in {folder}: {error.strerror}") from error
    try:
        runner.run("shard", lambda pipeline: pipeline | transform)
        store = Store(edition)
    finally:
        files.delete_folder(transform.scratch)
        del hold
        folders.discard(edition)  # Only if the job failed: a Store holds its edition.
        pa.default_memory_pool().release_unused()
    _announce(store, wanted, f"in {time.monotonic() - started:.1f} s")
    return store


def _announce(store: Store, made: recipe.Recipe, when: str) -> None:
    examples, empty = f"{store.counts.sum():,}", int((store.counts == 0).sum())
    if made.scheme == "test":
        _log.info("Read %s test examples", examples)
    else:
        how = made.describe() + f"; {empty:,} have none" * bool(empty)
        _log.info(
            "Sharded %s examples into %s clients (%s) %s", examples, f"{len(store):,}", how, when
        )


def _finished(edition: str) -> Store | None:
    _hold = folders.EditionLock(edition)
    if folders.read_json(edition, folders.MANIFEST) and (store := Store(edition)).is_whole():
        return store
    return None
