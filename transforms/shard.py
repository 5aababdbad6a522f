"""Shards users' files into an indexed store."""

import dataclasses
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam

from fedbeam.core import files
from fedbeam.core.stores import folders
from fedbeam.core.stores.recipe import Recipe
from fedbeam.core.stores.sharding import building, pieces, planning, shuffling, surveying
from fedbeam.core.stores.sharding.pieces import CollectionKey

_RECEIPTS = "receipts"


class Shard(beam.PTransform):
    """Builds the store that a recipe describes in `folder`, and outputs the path to open it by.

    Apply it to a pipeline. Workers must be able to reach the files and the folder. The store
    appears whole, at the end, and is the same for any workers, retries and duplicated bundles.
    Without `fan_out`, and for a small input, one worker does it all on its threads.

        recipe = fedbeam.core.stores.recipe.for_task(data, distribute_options, seed, folder)
        path = pipeline | Shard(recipe, folder)
    """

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
            | "ByCollection" >> beam.GroupBy(lambda survey: repr(survey.piece.collection))
            | "Plan" >> beam.Map(_plan, recipe)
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
    group: tuple[str, Iterable[surveying.PieceSurvey]], recipe: Recipe
) -> tuple[CollectionKey, planning.Routing]:
    listed = list(group[1])
    return listed[0].piece.collection, planning.plan(listed, recipe)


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
