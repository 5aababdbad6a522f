"""The first step of sharding: the input becomes pieces of bounded size that any worker can read.

Row groups of a large Parquet file are pieces as they lie. All else is read once, in order, and
staged in the scratch folder, where small files share a piece.
"""

import base64
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np
import pyarrow as pa

from fedbeam.core import files
from fedbeam.core.contracts import arrays
from fedbeam.core.contracts.population import RECORD
from fedbeam.core.errors import InputError
from fedbeam.core.stores import pages, providers, schemas
from fedbeam.core.stores.readers import draining, formats
from fedbeam.core.stores.recipe import Recipe

PIECE_BYTES = 32 << 20

_FILES_IN_A_SHARE = 1000


class CollectionKey(NamedTuple):
    """Names a collection."""

    uri: str
    selector: bytes | None = None


@dataclasses.dataclass(frozen=True)
class Share:
    """The input that one worker cuts into pieces: some files, or some of a provider's clients."""

    uri: str
    first: int
    """The position of its first file in the collection; for a provider, its own position."""
    files: Sequence[formats.File] = ()


class Span(NamedTuple):
    """Consecutive rows of one file."""

    number: int
    file: formats.File
    first_row: int
    rows: int


@dataclasses.dataclass(frozen=True)
class Piece:
    collection: CollectionKey
    spans: Sequence[Span]
    row_groups: Sequence[int] = ()
    page: pages.Page | None = None
    schema: pa.Schema | None = None
    """That of the page."""

    @property
    def position(self) -> tuple[int, int]:
        """Pieces sort by this into the files' order. A retried step gives the same value."""
        return self.spans[0].number, self.spans[0].first_row

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    def locate(self, row: int) -> str:
        """Where a row came from, for a message."""
        for span in self.spans:
            if row < span.rows:
                break
            row -= span.rows
        unit = "record" if span.file.format in formats.RECORDS else "row"
        return f"{span.file.path}, {unit} {span.first_row + row + 1:,}"

    def tables(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Its rows, in batches, with at least those columns."""
        if self.page:
            yield pages.read(self.schema, [self.page])
        else:
            yield from formats.read_parquet(self.spans[0].file, self.row_groups, columns)


@dataclasses.dataclass
class Receipt:
    """What a share holds besides rows."""

    checksums: dict[str, str] = dataclasses.field(default_factory=dict)
    clients: list[str] = dataclasses.field(default_factory=list)
    """Those that the input names, though they may have no rows."""
    unreadable: dict[CollectionKey, dict[str, str]] = dataclasses.field(default_factory=dict)
    """It has an entry for every collection that the share mentions."""


def shares(recipe: Recipe) -> list[Share]:
    found = (
        [Share("", number) for number in range(recipe.provider.shares)] if recipe.provider else []
    )
    for uri, listed in recipe.files.items():
        sizes = np.array([file.size for file in listed]) + PIECE_BYTES // _FILES_IN_A_SHARE
        bounds = arrays.cut(sizes, PIECE_BYTES).tolist()
        found += [Share(uri, a, listed[a:b]) for a, b in itertools.pairwise(bounds)]
    return found


def split(share: Share, recipe: Recipe, scratch: str) -> Iterator[Piece | Receipt]:
    """The share's pieces, and then its receipt."""
    stage = _PieceWriter(scratch)
    if recipe.provider:
        yield from _drain(share.first, recipe.provider, stage)
    for number, file in enumerate(share.files, share.first):
        try:
            stage.receipt.checksums[file.path] = _checksum(file.path)
        except OSError as error:
            raise InputError(f"cannot read {file.path}: {error.strerror}") from error
        if file.format == "parquet" and file.size > PIECE_BYTES // 32:
            yield from stage.flush()
            yield from _row_groups(CollectionKey(share.uri), number, file)
            continue
        for selector, table in formats.read(file, recipe.data):
            if selector is None or recipe.scheme != "test":
                yield from stage.add(_key(share.uri, selector), number, file, table)
    yield from stage.flush()
    yield stage.receipt


def _key(uri: str, selector: bytes | None) -> CollectionKey:
    if selector is None:
        return CollectionKey(uri)
    from fedbeam.protos.plan_pb2 import ExampleSelector

    return CollectionKey(
        providers.parse_selector(ExampleSelector, selector).collection_uri, selector
    )


def _checksum(path: str) -> str:
    """The file's CRC-32C. GCS already knows it."""
    if files.is_remote(path):
        (blob := files.blob(path)).reload()
        return base64.b64decode(blob.crc32c).hex()
    checksum = google_crc32c.Checksum()
    with files.open_read(path) as file:
        while block := file.read(1 << 20):
            checksum.update(block)
    return checksum.digest().hex()


def _row_groups(collection: CollectionKey, number: int, file: formats.File) -> Iterator[Piece]:
    with formats.open_parquet(file.path) as parquet:
        groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    starts = arrays.offsets_of(np.array([group.num_rows for group in groups], np.int64)).tolist()
    sizes = np.array([group.total_byte_size for group in groups], np.int64)
    for first, last in itertools.pairwise(arrays.cut(sizes, PIECE_BYTES).tolist()):
        if rows := starts[last] - starts[first]:
            span = Span(number, file, starts[first], rows)
            yield Piece(collection, [span], list(range(first, last)))


def _drain(number: int, source: draining.ProviderSource, stage: "_PieceWriter") -> Iterator[Piece]:
    mapping = draining.Providers(source)
    file = formats.File(draining.KEY, 0, (), "dataset")
    stage.receipt.clients = clients = mapping.ids[number :: source.shares]
    for selector in source.selectors:
        key = _key("", selector)
        unreadable = stage.receipt.unreadable.setdefault(key, {})
        owners: list[str] = []
        records: list[bytes] = []
        size = 0
        for client in clients:
            found = mapping.drain(client, selector)
            if isinstance(found, str):
                unreadable[client] = found
            else:
                owners += [client] * len(found)
                records += found
                size += sum(map(len, found)) + 64 * len(found)
            if size >= PIECE_BYTES // 4 or client == clients[-1]:
                yield from stage.add(key, number, file, formats.owned_records(owners, records))
                owners, records, size = [], [], 0


class _PieceWriter:
    """Gathers batches that have one schema, and writes them as a piece."""

    def __init__(self, scratch: str):
        self.receipt = Receipt()
        self._scratch = scratch
        self._rows_before: dict[tuple[CollectionKey, int], int] = {}
        self._key = CollectionKey("")
        self._spans: list[Span] = []
        self._tables: list[pa.Table] = []
        self._bytes = 0

    def add(
        self, key: CollectionKey, number: int, file: formats.File, table: pa.Table
    ) -> Iterator[Piece]:
        self.receipt.unreadable.setdefault(key, {})
        if file.format == "dataset" and table[RECORD].null_count:
            self.receipt.clients += (
                table[schemas.CLIENT].filter(table[RECORD].is_null()).to_pylist()
            )
            table = table.drop_null()
        if not table.num_rows:
            return
        if self._tables and not (
            key == self._key and table.schema.equals(self._tables[0].schema, check_metadata=True)
        ):
            yield from self.flush()
        before = self._rows_before.get((key, number), 0)
        self._rows_before[key, number] = before + table.num_rows
        self._key = key
        self._spans.append(Span(number, file, before, table.num_rows))
        self._tables.append(table)
        self._bytes += table.get_total_buffer_size()
        if self._bytes >= PIECE_BYTES:
            yield from self.flush()

    def flush(self) -> Iterator[Piece]:
        if self._tables:
            table, spans = pa.concat_tables(self._tables), self._spans
            self._spans, self._tables, self._bytes = [], [], 0
            [page] = pages.write(self._scratch, table, [0, table.num_rows])
            yield Piece(self._key, spans, page=page, schema=table.schema)
