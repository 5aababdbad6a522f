"""An Arrow column as a flat array of numbers, categories or tokens, with a length for each row."""

import dataclasses
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbeam.core import randomness
from fedbeam.core.contracts import arrays
from fedbeam.core.stores.readers import text_readings

TOKENS = ("words", "characters")
CATEGORIES = ("index", "one_hot")

_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_MISSING = [spelling.lower() for spelling in text_readings.MISSING]
_PUNCTUATION = r"[[:punct:]\p{P}]"


@dataclasses.dataclass(frozen=True)
class Ragged:
    """Row i has the next `lengths[i]` values. A null row has none."""

    values: pa.Array
    lengths: np.ndarray
    null: np.ndarray

    def rows(self) -> np.ndarray:
        """The row of each value."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def expand(self, values: pa.Array, counts: np.ndarray) -> "Ragged":
        """Returns the same rows, with value j replaced by the next `counts[j]` of `values`."""
        offsets = arrays.offsets_of(counts)[arrays.offsets_of(self.lengths)]
        return Ragged(values, np.diff(offsets), self.null)


def leaf_type(kind: pa.DataType) -> pa.DataType:
    """The type of the values inside any lists."""
    while arrays.is_list(kind):
        kind = kind.value_type
    return kind


def is_text(kind: pa.DataType) -> bool:
    return leaf_type(kind) in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_numeric(kind: pa.DataType) -> bool:
    types = pa.types
    tests = types.is_integer, types.is_floating, types.is_decimal, types.is_boolean, types.is_null
    return any(test(leaf_type(kind)) for test in tests)


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def nulls(values: pa.Array) -> np.ndarray:
    """Returns a mask of the values that are null."""
    if not values.null_count:
        return np.zeros(len(values), bool)
    return values.is_null().to_numpy(zero_copy_only=False)


def flatten(column: pa.ChunkedArray) -> Ragged:
    """A scalar column has one value a row; lists, however deep, are read in row-major order."""
    values = arrays.whole(column)
    null = nulls(values) if arrays.is_list(values.type) else np.zeros(len(values), bool)
    flat = Ragged(values, np.ones(len(values), np.int64), null)
    while arrays.is_list(flat.values.type):
        flat = flat.expand(flat.values.flatten(), _lengths(flat.values))
    return flat


def usual_shape(column: pa.ChunkedArray) -> tuple[int, ...] | None:
    """Returns the commonest length at each depth of the lists; None if all at a depth are empty."""
    values, shape = arrays.whole(column), []
    while arrays.is_list(values.type):
        if isinstance(values.type, pa.FixedSizeListType):
            shape.append(values.type.list_size)
        elif (lengths := _lengths(values)).any():
            shape.append(int(np.bincount(lengths[lengths > 0]).argmax()))
        else:
            return None
        values = values.flatten()
    return tuple(shape)


def numbers(values: pa.Array) -> np.ndarray:
    """Returns the values as numbers, uncopied if possible.

    A missing value becomes NaN, and text that is not a number becomes infinity.
    """
    if is_text(values.type):
        text = pc.utf8_trim_whitespace(values.cast(pa.large_string())).fill_null("")
        parsed = pc.if_else(pc.match_substring_regex(text, _NUMBER), text, "inf").cast(pa.float64())
        values = pc.if_else(pc.is_in(pc.utf8_lower(text), pa.array(_MISSING)), None, parsed)
    elif not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
        values = values.cast(pa.float64())
    return values.to_numpy(zero_copy_only=False)


def symbols(flat: Ragged, method: str, fill: str | None = None) -> Ragged:
    """The categories or tokens, as text. A missing category is null; so is a missing text's row.

    Words are split at white space, in lower case and without punctuation, as Keras's
    TextVectorization has them. Characters are Unicode code points, unchanged.
    """
    text = flat.values.cast(pa.large_string())
    if method in CATEGORIES:
        text = pc.utf8_trim_whitespace(text)
        text = pc.if_else(pc.equal(text, ""), None, text)
    if fill is not None:
        text = text.fill_null(fill)
    if method in CATEGORIES:
        return dataclasses.replace(flat, values=text)
    null = flat.null.copy()
    null[flat.rows()[nulls(text)]] = True
    flat = Ragged(text.fill_null(""), flat.lengths, null)
    return _words(flat) if method == "words" else _characters(flat)


def _words(text: Ragged) -> Ragged:
    split = pc.utf8_split_whitespace(text.values)
    encoded = split.flatten().dictionary_encode()
    clean = pc.replace_substring_regex(pc.utf8_lower(encoded.dictionary), _PUNCTUATION, "")
    words = clean.take(encoded.indices)
    kept = pc.not_equal(words, "").to_numpy(zero_copy_only=False)
    return text.expand(words, _lengths(split)).expand(words.filter(kept), kept)


def _characters(text: Ragged) -> Ragged:
    data, _ = arrays.bytes_of(text.values)
    starts = np.flatnonzero(data & 0xC0 != 0x80)  # In UTF-8, only 10xxxxxx continues a character.
    characters = arrays.binary(data, np.append(starts, len(data))).view(pa.large_string())
    return text.expand(characters, pc.utf8_length(text.values).to_numpy())


def hash_to(values: pa.Array, buckets: int) -> np.ndarray:
    """Returns each text's hash bucket. Saved models depend on it, so it must never change."""
    coded = values.fill_null("").cast(pa.large_binary()).dictionary_encode()
    sums = np.fromiter(map(zlib.crc32, coded.dictionary.to_pylist()), np.uint64)
    return (randomness.mix(sums) % np.uint64(buckets)).astype(np.int64)[coded.indices.to_numpy()]
