"""Shards users' files into an indexed store."""

import dataclasses
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam

from fedbeam.core import files, user_code
from fedbeam.core.contracts.resolved_task import ResolvedTask
from fedbeam.core.contracts.seeds import whole_seed
from fedbeam.core.stores import folders
from fedbeam.core.stores.recipe import Recipe, for_task
from fedbeam.core.stores.sharding import building, pieces, planning, shuffling, surveying
from fedbeam.core.stores.sharding.pieces import CollectionKey
from fedbeam.core.task import resolving
from fedbeam.core.task.checks import data_keys
from fedbeam.core.task.reading import TaskSource, read_task

_RECEIPTS = "receipts"


def recipe_of(task: ResolvedTask, folder: str) -> Recipe:
    """What a task's store in `folder` is to be made of."""
    settings, selectors = task.settings, []
    if task.has_plan and settings.data.provider:  # It is asked for what the plans will ask for.
        from fedbeam.core.plans import validation

        selectors = validation.selectors(settings)
    distribute = settings.options.distribute_options
    tested = data_keys.files_kept_from_training(settings)
    return for_task(settings.data, distribute, whole_seed(settings), folder, selectors, tested)


class Shard(beam.PTransform):
    """Builds a store, and outputs the path that `fedbeam.Store` opens it by.

        path = pipeline | Shard.of_task("task.yaml", "stores/train")

    Workers must be able to reach the files and the folder. The store appears whole, at the end,
    and is the same for any workers, retries and duplicated bundles.

    Args:
        recipe: The files and the settings, as `of_task` takes them from a task.
        folder: A local or gs:// folder.
        fan_out: Without it, and for a small input, one worker does it all on its threads.
    """

    @classmethod
    def of_task(cls, task: TaskSource, folder: str | os.PathLike[str]) -> "Shard":
        """Shards a task's `data`. The task is a path or a dict, as for `fedbeam.simulate`."""
        loaded, path = read_task(task), files.absolute(folder)
        resolved = resolving.checked_for_sharding(loaded.settings)
        if loaded.settings.data.provider and not files.is_remote(loaded.folder):
            user_code.search_in(loaded.folder)
        return cls(recipe_of(resolved, path), path)

    def __init__(self, recipe: Recipe, folder: str, fan_out: bool = True):
        super().__init__()
        self._fan_out = fan_out and not building.is_small(recipe)
        self._recipe, self._folder = recipe, files.absolute(folder)
        self.edition = files.join(self._folder, recipe.edition_name())
        self.scratch = files.join(self.edition, f"scratch-{uuid.uuid4().hex}")
        """A job that fails leaves it behind."""

    def expand(self, begin: Any) -> Any:
        folders.claim(self._folder)
        edition, scratch = self.edition, self.scratch
        if not self._fan_out:
            build = beam.Map(lambda _, *task: _build(*task), edition, self._recipe, scratch)
            return begin | beam.Impulse() | "Build" >> build
        # The list of files may be long, so only the last step gets it.
        recipe = dataclasses.replace(self._recipe, files=dict.fromkeys(self._recipe.files, ()))
        split = (
            begin
            | "Shares" >> beam.Create(pieces.input_splits(self._recipe))
            | "Split"
            >> beam.FlatMap(_split, recipe, scratch).with_outputs(_RECEIPTS, main="pieces")
        )
        surveys = (
            split.pieces
            | "Spread" >> beam.Reshuffle()
            | "Survey" >> beam.Map(surveying.survey, recipe)
        )
        plans = beam.pvalue.AsDict(
            surveys
            | "Together" >> beam.GroupBy(lambda _: 0)
            | "Plan" >> beam.FlatMap(_plan, recipe)
        )
        parts = (
            surveys
            | "Scatter" >> beam.FlatMap(_scatter, plans, scratch)
            | "ByPart" >> beam.GroupByKey()
            | "Gather" >> beam.Map(_gather, plans, edition, scratch)
        )
        return (
            begin
            | "Once" >> beam.Create([edition])
            | "Commit"
            >> beam.Map(
                shuffling.finish,
                self._recipe,
                plans,
                beam.pvalue.AsIter(parts),
                beam.pvalue.AsIter(split[_RECEIPTS]),
            )
            | "Settle" >> beam.Reshuffle()  # Commit cannot be retried after this.
            | "CleanUp" >> beam.Map(_clean_up, scratch)
        )


def _build(edition: str, recipe: Recipe, scratch: str) -> str:
    own = f"{scratch}-{uuid.uuid4().hex}"  # Another attempt may be running.
    try:
        return building.build(edition, recipe, own)
    finally:
        files.delete_folder(own)


def _clean_up(edition: str, scratch: str) -> str:
    files.delete_folder(scratch)
    return edition


def _split(share: pieces.InputSplit, recipe: Recipe, scratch: str) -> Iterator[Any]:
    for found in pieces.read_pieces(share, recipe, scratch):
        is_piece = isinstance(found, pieces.Piece)
        yield found if is_piece else beam.pvalue.TaggedOutput(_RECEIPTS, found)


def _plan(
    group: tuple[int, Iterable[surveying.PieceSurvey]], recipe: Recipe
) -> Iterator[tuple[CollectionKey, planning.Routing]]:
    yield from planning.plan_all(group[1], recipe).items()


def _scatter(
    survey: surveying.PieceSurvey, plans: Mapping[CollectionKey, planning.Routing], scratch: str
) -> Iterator[tuple[Any, shuffling.Spill]]:
    collection = survey.piece.collection
    for number, spill in shuffling.scatter(survey, plans[collection], scratch):
        yield (*collection, number), spill


def _gather(
    group: tuple[Any, Iterable[shuffling.Spill]],
    plans: Mapping[CollectionKey, planning.Routing],
    edition: str,
    scratch: str,
) -> shuffling.WrittenPart:
    (uri, selector, number), spills = group
    collection = CollectionKey(uri, selector)
    return shuffling.gather(collection, number, spills, plans[collection], edition, scratch)
