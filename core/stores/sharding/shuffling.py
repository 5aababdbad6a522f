"""The last steps of sharding: scatter each piece's rows by part, gather each part, and commit.

Rows travel through the scratch folder, and only their addresses through the pipeline. So a worker
needs memory for one part, and a local runner, which keeps its shuffles in memory, for no more.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.contracts import arrays
from fedbeam.core.errors import InputError
from fedbeam.core.stores import folders, ids, pages, schemas, writing
from fedbeam.core.stores.readers import formats
from fedbeam.core.stores.recipe import Recipe
from fedbeam.core.stores.sharding.pieces import CollectionKey, Receipt
from fedbeam.core.stores.sharding.planning import Routing
from fedbeam.core.stores.sharding.surveying import PieceSurvey


@dataclasses.dataclass(frozen=True)
class Spill:
    """Some rows of one piece that belong to one part."""

    position: tuple[int, ...]
    rows: pages.Page | PieceSurvey
    """Where the collection has one part, the piece itself is read."""


@dataclasses.dataclass(frozen=True)
class Gathered:
    collection: CollectionKey
    number: int
    name: str
    size: int
    index: pages.Page
    index_schema: pa.Schema


def scatter(survey: PieceSurvey, plan: Routing, scratch: str) -> Iterator[tuple[int, Spill]]:
    """A piece's spills, each with the number of its part."""
    if not len(plan.splitters):
        yield 0, Spill(survey.piece.position, survey)
        return
    for batch, table in enumerate(plan.route(survey)):
        _, places = ids.rank(pa.chunked_array([plan.splitters, *table[schemas.CLIENT].chunks]))
        cuts = len(plan.splitters)
        parts = np.searchsorted(places[:cuts], places[cuts:], side="right")
        counts = np.bincount(parts)
        numbers = np.flatnonzero(counts)
        written = pages.write(scratch, _sorted(table, parts), arrays.offsets_of(counts[numbers]))
        for number, page in zip(numbers.tolist(), written, strict=True):
            yield number, Spill((*survey.piece.position, batch), page)


def _sorted(table: pa.Table, keys: np.ndarray) -> pa.Table:
    """Rows with equal keys keep their order."""
    if (keys[1:] >= keys[:-1]).all():
        return table
    return table.take(arrays.stable_order(keys))


def gather(
    collection: CollectionKey,
    number: int,
    spills: Iterable[Spill],
    plan: Routing,
    edition: str,
    scratch: str,
) -> Gathered:
    """Writes one part. The order of the spills does not matter, nor do duplicates."""
    distinct = {spill.position: spill.rows for spill in spills}
    ordered = [distinct[position] for position in sorted(distinct)]
    spilled = [rows for rows in ordered if isinstance(rows, pages.Page)]
    if spilled:
        table = pages.read(plan.routed_schema, spilled)
    else:
        surveys = (rows for rows in ordered if isinstance(rows, PieceSurvey))
        table = pa.concat_tables(table for survey in surveys for table in plan.route(survey))
    clients, places = ids.rank(table[schemas.CLIENT])
    counts = np.bincount(places)
    try:
        table = table.drop_columns(schemas.CLIENT)
        table = pa.table(list(map(arrays.whole, table.columns)), schema=table.schema)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"client {clients[counts.argmax()].as_py()!r} is too large: in one column, a client "
            "can have 2 GiB of text, or lists of 2 billion values"
        ) from error
    table = _sorted(table, places)
    part = writing.write_part(edition, table, clients, counts)
    [index] = pages.write(scratch, part.index, [0, len(clients)])
    return Gathered(collection, number, part.name, part.size, index, part.index.schema)


def finish(
    edition: str,
    recipe: Recipe,
    plans: Mapping[CollectionKey, Routing],
    gathered: Iterable[Gathered],
    receipts: Iterable[Receipt],
) -> str:
    """Writes the indexes and the manifest, makes the edition current, and returns it."""
    parts = {(each.collection, each.number): each for each in gathered}
    checksums: dict[str, str] = {}
    named: list[str] = []
    unreadable: dict[CollectionKey, dict[str, str]] = {key: {} for key in plans}
    for receipt in receipts:
        checksums |= receipt.checksums
        named += receipt.clients
        for key, causes in receipt.unreadable.items():
            unreadable.setdefault(key, {}).update(causes)
    listed = [file for some in recipe.files.values() for file in some]
    _check_unchanged(listed)
    if recipe.scheme != "named":
        unreadable = {CollectionKey(uri): {} for uri in recipe.files}
        named = [file.stem for file in listed if recipe.scheme == "by_file"]
    everyone = pa.concat_arrays(
        [pa.array(named, pa.string()), ids.numbered(np.arange(recipe.clients))]
    )
    # A plan can run on empty record files. A table with no rows has not even types.
    if not plans and not (len(everyone) and all(f.format in formats.RECORDS for f in listed)):
        raise InputError(
            f"there are no examples in {listed[0].path if listed else 'data.provider'}"
            + " or the other files" * (len(listed) > 1)
        )

    collections = []
    for key in sorted(unreadable, key=lambda key: _precedence(key, recipe)):
        mine = [parts[place] for place in sorted(place for place in parts if place[0] == key)]
        plan = plans.get(key)
        contents = writing.Contents(
            uri=key.uri,
            selector=key.selector,
            schema=plan.schema if plan else pa.schema([]),
            records=plan.records if plan else True,
            parts=[
                writing.Part(p.name, p.size, pages.read(p.index_schema, [p.index])) for p in mine
            ],
            unreadable=unreadable[key],
            copied=recipe.scheme == "OFF",
        )
        collections.append(contents)
    about = {file.path: {"size": file.size, "crc32c": checksums[file.path]} for file in listed}
    source = {**recipe.settings(), "files": about}
    writing.commit(edition, collections, everyone, source=source, split=recipe.describe())
    folders.publish(edition)
    return edition


def _precedence(key: CollectionKey, recipe: Recipe) -> tuple[int, bytes]:
    """The task's order. The first collection is the one that a store itself stands for."""
    given = [
        *map(CollectionKey, recipe.files),
        *(recipe.provider.selectors if recipe.provider else ()),
    ]
    wanted = key if key.selector is None else key.selector
    return given.index(wanted) if wanted in given else len(given), key.selector or b""


def _check_unchanged(listed: list[formats.File]) -> None:
    """On gs:// that would take a request for each file; there, a changed file's next listing has
    another generation, and so another edition."""
    for file in listed:
        if not files.is_remote(file.path):
            info = files.stat(file.path)
            if not info or formats.version(info) != file.version:
                raise InputError(f"{file.path} changed while it was being read: run again")
