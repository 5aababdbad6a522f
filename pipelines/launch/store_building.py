"""Builds a task's store, unless a fresh one is there."""

import dataclasses
import logging
import time
from collections.abc import Sequence

import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.contracts.resolved_task import ResolvedTask
from fedbeam.core.errors import InputError
from fedbeam.core.stores import folders, recipe, store_checks
from fedbeam.core.stores.store import REMEDY, Store
from fedbeam.core.task import yaml_proto
from fedbeam.core.task.checks import data_keys
from fedbeam.pipelines.runners.beam_runner import BeamRunner
from fedbeam.protos.task_data_pb2 import Data
from fedbeam.protos.task_pb2 import Task
from fedbeam.transforms.shard import Shard, recipe_of

_log = logging.getLogger(__name__)


def ensure_store(task: ResolvedTask, folder: str, runner: BeamRunner) -> Store:
    """The store in `data.store`, or else in `folder`."""
    data = task.settings.data
    if not data_keys.has_input(data):
        return _open(data)
    folder = files.absolute(data.store or folder)
    wanted = recipe_of(task, folder)
    if wanted.provider and runner.has_worker_processes:
        wanted = dataclasses.replace(wanted, provider=wanted.provider.for_other_processes())
    return _ensure(wanted, folder, runner)


def ensure_test_store(task: Task, training: Store, folder: str, runner: BeamRunner) -> Store:
    """A central test set, as clients of 1,000 consecutive examples, read as `training` was."""
    folder = files.absolute(folder)
    wanted = recipe.for_test_set(task.evaluation.files, task.data, folder, training)
    return _ensure(wanted, folder, runner)


def ensure_public_store(
    task: Task, patterns: Sequence[str], key: str, training: Store, folder: str
) -> Store:
    """The files that `key` names, read on this machine as a test set is."""
    wanted = recipe.for_test_set(patterns, task.data, folder, training, key)
    return _ensure(wanted, folder, BeamRunner())


def refuse_shared_files(task: Task, training: Store, test: Store) -> None:
    """Refuses a test file whose content is trained on. Files are known by size and checksum.

    A test set that is a copy of all the training files is taken as meant, to score on them.
    """
    trained, tested = (
        {(about["size"], about["crc32c"]): path for path, about in files_of.items()}
        for files_of in (training.source.get("files", {}), test.source["files"])
    )
    is_meant = data_keys.has_input(task.data) and trained.keys() == tested.keys()
    if is_meant or not data_keys.files_kept_from_training(task):
        return
    for (size, checksum), path in tested.items():
        if size and (same := trained.get((size, checksum))):
            known_as = "" if same == path else f", as {same}"
            raise InputError(
                f"evaluation.files: {path} was sharded into {task.data.store or 'the clients'}"
                f"{known_as}, so its rows would be trained on: shard again without it"
            )


def _open(data: Data) -> Store:
    store = Store(data.store)
    if cause := store_checks.damage(store):
        raise InputError(f"data.store: {cause}. {REMEDY}")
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
    _announce(store, wanted, time.monotonic() - started)
    return store


def _announce(store: Store, wanted: recipe.Recipe, seconds: float) -> None:
    examples = f"{store.counts.sum():,}"
    if wanted.scheme == "test":
        _log.info("Read %s test examples", examples)
        return
    how = wanted.describe()
    if empty := int((store.counts == 0).sum()):
        how += f"; {empty:,} have none"
    clients = f"{len(store):,}"
    _log.info("Sharded %s examples into %s clients (%s) in %.1f s", examples, clients, how, seconds)


def _finished(edition: str) -> Store | None:
    """The edition's store, if it was built to its end and none of its files is damaged."""
    _hold = folders.EditionLock(edition)
    if not folders.read_manifest(edition):
        return None
    store = Store(edition)
    if cause := store_checks.damage(store):
        _log.warning("Building the store again: %s", cause)
        return None
    return store
